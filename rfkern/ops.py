"""Single steps as plain functions on tensors, for a loop of your own."""

from .features.ops import natural_euler_step, noise, sde_step
from .features.probe_ops import probe_dot, probes
from .features.tilt_ops import tilt_input, tilt_output

__all__ = [
    "natural_euler_step",
    "noise",
    "probe_dot",
    "probes",
    "sde_step",
    "tilt_input",
    "tilt_output",
]
