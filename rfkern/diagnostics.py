"""What the theory can measure of a flow. The two plots need the `plot` extra."""

from .edges.plots import plot, plot_trajectories
from .features.diagnostics.bending import curvature
from .features.diagnostics.fit import kl_divergence, least_loss, wasserstein_bound
from .features.diagnostics.local import monotone_step, posterior_covariance
from .features.diagnostics.paths import (
    entropy,
    mean_curvature,
    straightness,
    transport_bound,
    transport_cost,
)
from .features.diagnostics.profile import Profile

__all__ = [
    "Profile",
    "curvature",
    "entropy",
    "kl_divergence",
    "least_loss",
    "mean_curvature",
    "monotone_step",
    "plot",
    "plot_trajectories",
    "posterior_covariance",
    "straightness",
    "transport_bound",
    "transport_cost",
    "wasserstein_bound",
]
