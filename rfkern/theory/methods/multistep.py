"""A predictor-corrector at one network call a step."""

import math
from dataclasses import dataclass

from ..interpolations import Point
from ..scalars import Scalar, Value, clamp
from .base import Method, MethodFlow
from .runge_kutta import along

# The spread of data about a mode that the corrector assumes; the order does not depend on it. At
# 0.2 a guided flow's error in 5 calls is 6% larger, and at 0.125 a ring of Gaussians' is 8% larger.
_SPREAD = 0.15


@dataclass(frozen=True)
class Multistep(Method):
    """An Adams predictor-corrector of second order, at one network call a step.

    It integrates dy/ds = w = x1 − x0 in straight coordinates. A step of size h, r times the last,
    guesses the slope at its end, ŵ = w + min(1, r)·(w − w_before), and moves by h·(w + ŵ)/2. A
    step that ends on the data is never corrected, so it guesses with r/2.

    The next call measures w′. With m = (w′ − ŵ)/(1 + γ·h·k), the state gains γ·h·m and the slope
    becomes ŵ + m: a Newton step on the implicit rule, where k is a Gaussian's −∂w/∂y. γ is
    Adams–Moulton's 5/12, rising to the trapezoid's 1/2 where steps grow and the guess falls short.
    """

    def step(self, flow: MethodFlow[Value], z: Value, now: Point, then: Point) -> Value:
        slope, size = flow.slope(z, now), then.progress - now.progress
        earlier, reach, weight = slope, 0.0, 0.5
        if self in flow.memory:
            # Forming the guess again from its two slopes saves writing a third plane.
            last_size, last_reach, last_weight, earlier, earliest = flow.memory[self]
            guess = earlier + last_reach * (earlier - earliest)
            miss = (slope - guess) / (1 + last_weight * last_size * _contraction(now))
            z, slope = z + (now.scale * last_weight * last_size) * miss, guess + miss
            ratio = abs(size / last_size) if last_size else math.inf
            reach = min(1.0, ratio if then.beta else ratio / 2)
            weight = float(clamp(5 / 12 * ratio, 5 / 12, 1 / 2))
        flow.memory[self] = size, reach, weight, slope, earlier
        return along(z, now, then, slope + (reach / 2) * (slope - earlier))


def _contraction(now: Point) -> Scalar:
    """−∂w/∂y for Gaussian data of standard deviation `_SPREAD`."""
    s = now.progress
    return (1 - s - _SPREAD**2 * s) / ((1 - s) ** 2 + (_SPREAD * s) ** 2)
