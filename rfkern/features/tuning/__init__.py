"""Fits the times and weights of a method to one model."""

from .tuner import tune

__all__ = ["tune"]
