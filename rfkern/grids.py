"""Grids of times, for `steps`."""

from .theory.grids import flux, karras, log_uniform, matching, shifted, uniform

__all__ = ["flux", "karras", "log_uniform", "matching", "shifted", "uniform"]
