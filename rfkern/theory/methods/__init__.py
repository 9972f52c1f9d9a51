"""Sampling methods, each written as its formula. The planner turns them into tables."""

from .base import Method, MethodFlow
from .euler import Euler, NaturalEuler
from .stochastic import Ancestral, NaturalSDE

__all__ = ["Ancestral", "Euler", "Method", "MethodFlow", "NaturalEuler", "NaturalSDE"]
