"""Deterministic methods of first order."""

from dataclasses import dataclass

from ..interpolations import Point
from ..scalars import Value
from .base import Method, MethodFlow


@dataclass(frozen=True)
class NaturalEuler(Method):
    """Follow the interpolation curve through the current point: z′ = α′·x1 + β′·x0.

    This is Euler's method on a straight path, and DDIM where α² + β² = 1.
    """

    def step(self, flow: MethodFlow[Value], z: Value, now: Point, then: Point) -> Value:
        data, noise = flow.endpoints(z, now)
        return then.alpha * data + then.beta * noise


@dataclass(frozen=True)
class Euler(Method):
    """Follow the tangent: z′ = z + ε·v."""

    def step(self, flow: MethodFlow[Value], z: Value, now: Point, then: Point) -> Value:
        return z + (then.t - now.t) * flow.velocity(z, now)
