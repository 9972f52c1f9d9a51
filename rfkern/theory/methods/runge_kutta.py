"""Runge–Kutta methods in straight coordinates.

They integrate dy/ds = x1 − x0, with y = z/(α + β) and s = α/(α + β). That is finite at both ends,
and the result depends on the grid of α/β alone, whatever the interpolation.
"""

from dataclasses import dataclass

from ..interpolations import Point
from ..scalars import Value
from .base import Method, MethodFlow


def along(z: Value, now: Point, then: Point, slope: Value) -> Value:
    """The state at `then`, moving from `z` at `now` with a constant slope dy/ds."""
    return then.scale * (z / now.scale + (then.progress - now.progress) * slope)


@dataclass(frozen=True)
class Midpoint(Method):
    """The midpoint rule: second order, at two network calls a step."""

    def step(self, flow: MethodFlow[Value], z: Value, now: Point, then: Point) -> Value:
        middle = flow.between(now, then, 1 / 2)
        first = flow.slope(z, now)
        return along(z, now, then, flow.slope(along(z, now, middle, first), middle))


@dataclass(frozen=True)
class Heun(Method):
    """The trapezoidal rule: second order, at two network calls a step.

    A step to an end where the network says nothing is `Midpoint`'s.
    """

    def step(self, flow: MethodFlow[Value], z: Value, now: Point, then: Point) -> Value:
        if not flow.can_call(then):
            return Midpoint().step(flow, z, now, then)
        first = flow.slope(z, now)
        second = flow.slope(along(z, now, then, first), then)
        return along(z, now, then, (first + second) / 2)


@dataclass(frozen=True)
class RK4(Method):
    """The classical fourth-order method, at four network calls a step.

    A step to an end where the network says nothing has nodes 0, ⅓ and ⅔, which keeps the order.
    """

    def step(self, flow: MethodFlow[Value], z: Value, now: Point, then: Point) -> Value:
        def slope_at(point: Point, guess: Value) -> Value:
            return flow.slope(along(z, now, point, guess), point)

        first = flow.slope(z, now)
        if not flow.can_call(then):
            second = slope_at(flow.between(now, then, 1 / 3), first)
            third = slope_at(flow.between(now, then, 2 / 3), second)
            return along(z, now, then, (first + 3 * third) / 4)
        middle = flow.between(now, then, 1 / 2)
        second = slope_at(middle, first)
        third = slope_at(middle, second)
        fourth = slope_at(then, third)
        return along(z, now, then, (first + 2 * second + 2 * third + fourth) / 6)
