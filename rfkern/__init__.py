"""A compiled-kernel sampling engine for rectified flows."""

from importlib import import_module
from pkgutil import extend_path
from typing import TYPE_CHECKING

# In a checkout this folder hides the installed package, which has the compiled extension.
__path__ = extend_path(__path__, __name__)

from . import grids, ops
from .features.density import LogProb
from .features.divergence import Estimate, divergence
from .features.likelihood import log_prob, sample_with_log_prob
from .features.ops import noise
from .features.sampler import Sampler, Trajectory
from .features.sampling import invert, sample, trajectory
from .features.steering import steer
from .features.swarm import Steered
from .runtime.failure import NonFiniteError
from .runtime.pending import Pending
from .runtime.rehearsal import CaptureError
from .theory.affine import Affine
from .theory.flow import Flow
from .theory.interpolations import (
    Interpolation,
    Slerp,
    Spherical,
    Straight,
    Tabulated,
    VariancePreserving,
)
from .theory.methods import (
    RK4,
    SDE,
    Ancestral,
    Euler,
    Heun,
    Langevin,
    Method,
    Midpoint,
    Multistep,
    NaturalEuler,
    NaturalSDE,
    Overshoot,
    Renoise,
)
from .theory.methods.stored import load_method
from .theory.methods.tuned import Tuned
from .theory.mixture import GaussianMixture
from .theory.prediction import Prediction
from .version import __version__

if TYPE_CHECKING:
    from . import diagnostics, diffusers, training
    from .features.engine import DeadlineError, Engine, EngineError, QueueFullError
    from .features.tuning import tune
else:

    def __getattr__(name: str) -> object:
        """Loads the larger features at their first use, which halves the time of an import."""
        if name in ("diagnostics", "diffusers", "training"):
            return import_module(f".{name}", __name__)
        if name not in __all__:
            raise AttributeError(f"module 'rfkern' has no attribute {name!r}")
        home = import_module(".features.tuning" if name == "tune" else ".features.engine", __name__)
        return globals().setdefault(name, getattr(home, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "RK4",
    "SDE",
    "Affine",
    "Ancestral",
    "CaptureError",
    "DeadlineError",
    "Engine",
    "EngineError",
    "Estimate",
    "Euler",
    "Flow",
    "GaussianMixture",
    "Heun",
    "Interpolation",
    "Langevin",
    "LogProb",
    "Method",
    "Midpoint",
    "Multistep",
    "NaturalEuler",
    "NaturalSDE",
    "NonFiniteError",
    "Overshoot",
    "Pending",
    "Prediction",
    "QueueFullError",
    "Renoise",
    "Sampler",
    "Slerp",
    "Spherical",
    "Steered",
    "Straight",
    "Tabulated",
    "Trajectory",
    "Tuned",
    "VariancePreserving",
    "__version__",
    "diagnostics",
    "diffusers",
    "divergence",
    "grids",
    "invert",
    "load_method",
    "log_prob",
    "noise",
    "ops",
    "sample",
    "sample_with_log_prob",
    "steer",
    "training",
    "trajectory",
    "tune",
]
