"""Sampling methods, each written as its formula. The planner turns them into tables."""

from .base import Method, MethodFlow
from .euler import Euler, NaturalEuler
from .multistep import Multistep
from .runge_kutta import RK4, Heun, Midpoint
from .stochastic import SDE, Ancestral, Langevin, NaturalSDE, Overshoot, Renoise
from .tuned import Tuned

__all__ = [
    "RK4",
    "SDE",
    "Ancestral",
    "Euler",
    "Heun",
    "Langevin",
    "Method",
    "MethodFlow",
    "Midpoint",
    "Multistep",
    "NaturalEuler",
    "NaturalSDE",
    "Overshoot",
    "Renoise",
    "Tuned",
]
