"""Trajectories and diagnostics, drawn with matplotlib."""

from typing import TYPE_CHECKING

from ..features.diagnostics.profile import Profile
from ..features.sampler import Trajectory
from .extras import needs_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_PATHS, _MOST_POINTS = 200, 5000


def plot(
    *profiles: Profile, labels: "list[str] | None" = None, axes: "Axes | None" = None
) -> "Axes":
    """Each profile's integrand against t, in a band of two standard errors."""
    if not profiles or not all(isinstance(profile, Profile) for profile in profiles):
        raise TypeError("plot takes what straightness, least_loss and the like return.")
    if labels is not None and len(labels) != len(profiles):
        raise ValueError(f"labels has {len(labels)} entries for {len(profiles)} profiles.")
    axes = axes or _new_axes()
    for profile, label in zip(profiles, labels or map(repr, profiles), strict=True):
        (line,) = axes.plot(profile.times, profile.values, label=label)
        low, high = (profile.values + side * profile.stderrs for side in (-2, 2))
        axes.fill_between(profile.times, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    axes.set(xlabel="t", ylabel="integrand", xlim=(0, 1))
    for text in axes.legend(frameon=False).get_texts():
        text.set_parse_math(False)
    return axes


def plot_trajectories(trajectory: Trajectory, *, axes: "Axes | None" = None) -> "Axes":
    """The first 200 paths: in the plane of the first two elements, or a lone one against t."""
    if not isinstance(trajectory, Trajectory):
        raise TypeError(f"Pass what rfkern.trajectory returns, not {type(trajectory).__name__}.")
    times, states = trajectory
    points = states[:, :_MOST_POINTS, None].flatten(2)[:, :, :2].detach().float().cpu()
    axes, up = axes or _new_axes(), points[:, :, -1]
    if points.shape[2] == 2:
        across = points[:, :, 0]
        axes.set_aspect("equal")
    else:
        across = times[:, None].expand_as(up)
        axes.set_xlabel("t")
    axes.plot(across[:, :_MOST_PATHS], up[:, :_MOST_PATHS], color="C0", alpha=0.6, linewidth=0.6)
    axes.scatter(across[0], up[0], s=2, color="0.75", label="noise")
    axes.scatter(across[-1], up[-1], s=2, color="C1", label="data")
    return axes


def _new_axes() -> "Axes":
    with needs_extra("plot", "Plotting"):
        from matplotlib import pyplot
    return pyplot.subplots(layout="constrained")[1]
