"""Pipelines of diffusers. Needs the `diffusers` extra, which is imported on first use."""

from typing import TYPE_CHECKING

from .edges.diffusers.loading import load_flow

if TYPE_CHECKING:
    from .edges.diffusers.scheduler import FlowScheduler

__all__ = ["FlowScheduler", "load_flow"]


def __getattr__(name: str) -> object:
    # To reload a saved scheduler, diffusers looks for its base class beside it.
    if name in ("FlowScheduler", "SchedulerMixin"):
        from .edges.diffusers import scheduler

        return getattr(scheduler, name)
    raise AttributeError(f"module 'rfkern.diffusers' has no attribute {name!r}")
