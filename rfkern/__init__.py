"""A compiled-kernel sampling engine for rectified flows."""

from pkgutil import extend_path

# In a checkout this folder hides the installed package, which has the compiled extension.
__path__ = extend_path(__path__, __name__)

from .features.sampler import Sampler, Trajectory
from .features.sampling import noise, sample, trajectory
from .runtime.failure import NonFiniteError
from .theory.affine import Affine
from .theory.flow import Flow, Prediction
from .theory.interpolations import (
    Interpolation,
    Slerp,
    Spherical,
    Straight,
    Tabulated,
    VariancePreserving,
)
from .theory.methods import Ancestral, Euler, Method, NaturalEuler, NaturalSDE
from .theory.mixture import GaussianMixture

__all__ = [
    "Affine",
    "Ancestral",
    "Euler",
    "Flow",
    "GaussianMixture",
    "Interpolation",
    "Method",
    "NaturalEuler",
    "NaturalSDE",
    "NonFiniteError",
    "Prediction",
    "Sampler",
    "Slerp",
    "Spherical",
    "Straight",
    "Tabulated",
    "Trajectory",
    "VariancePreserving",
    "noise",
    "sample",
    "trajectory",
]
