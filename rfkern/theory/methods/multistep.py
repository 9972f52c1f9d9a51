"""A predictor-corrector at one network call a step."""

from dataclasses import dataclass

from ..interpolations import Point
from ..scalars import Value
from .base import Method, MethodFlow
from .runge_kutta import along


@dataclass(frozen=True)
class Multistep(Method):
    """Each call corrects the last step by the trapezoidal rule, and predicts the next."""

    def step(self, flow: MethodFlow[Value], z: Value, now: Point, then: Point) -> Value:
        slope = flow.slope(z, now)
        if self in flow.memory:
            before, earlier = flow.memory[self]
            z = z + (now.scale * (now.progress - before.progress) / 2) * (slope - earlier)
        flow.memory[self] = now, slope
        return along(z, now, then, slope)
