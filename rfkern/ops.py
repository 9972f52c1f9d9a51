"""Single steps as plain functions on tensors, for a loop of your own."""

from .features.ops import natural_euler_step, noise, sde_step

__all__ = ["natural_euler_step", "noise", "sde_step"]
