"""A trajectory's acceleration: by forward mode, or by a difference where time moves in steps."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ...runtime.untraced import untraced
from ...theory.cond import Cond
from ...theory.flow import Flow
from ...theory.interpolations import Tabulated
from ...theory.networks import Network, wrapping
from ...theory.scalars import Scalar, checked_time
from .local import is_forward, placed, savables, slope
from .rounding import RoundingWatch, stretch

# Two ticks of a clock of 1,000, the usual one, which then needs no second attempt.
_TIME_STEP = 2e-3
# A longer tick, such as a switch between two experts, is a jump of the flow and not a clock.
_WIDEST = 0.125
_ATTEMPTS = 6


@untraced
def curvature(
    flow: Flow, x: Tensor, t: float, *, estimator: str = "jvp", cond: Cond | None = None
) -> Tensor:
    """∂v/∂t + (∇v)·v, the acceleration of the trajectory through each row."""
    x, t, cond = placed(flow, x), checked_time("t", t), savables(cond)
    # A table bends only at its knots, where no derivative sees it.
    by_derivative = is_forward(estimator) and not isinstance(flow.interpolation, Tabulated)
    watch = RoundingWatch()

    def moved(flow: Flow, shift: Scalar) -> Tensor:
        return flow.velocity(x + shift * velocity, t + shift, cond)

    def slope_with(net: Network) -> Tensor:
        return slope(partial(moved, flow._with(net=net)), x)

    with torch.no_grad():
        watched = flow._with(net=wrapping(flow.net, watch.over(flow.net)))
        velocity = watched.velocity(x, t, cond)
        rounded = watch.take()
        if by_derivative and not rounded:
            found = slope_with(flow.net)
            stopped = wrapping(flow.net, lambda x, t, **cond: flow.net(x, t.detach(), **cond))
            # With no derivative at all in its time, a network may yet depend on it.
            if not torch.equal(found, slope_with(stopped)):
                return found
        watched = (watched if rounded else flow)._with(time=flow.time and watch.over(flow.time))
        return _difference(partial(moved, watched), watch, flow, t, _step(flow, x))


def _difference(
    moved: Callable[[float], Tensor], watch: RoundingWatch, flow: Flow, t: float, step: float
) -> Tensor:
    """Over whole ticks of the network's clock, or else over t ± `step`."""
    rooms = (flow.span.end - t) / 2, (t - flow.span.start) / 2
    attempts = []
    for _ in range(_ATTEMPTS):
        # The velocity jumps at the ends of an interval of guidance.
        ahead = _within(flow, t, min(step, rooms[0]))
        behind = _within(flow, t, -min(step, rooms[1]))
        early, before, late, after = moved(behind), watch.take(), moved(ahead), watch.take()
        attempts.append((late - early) / (ahead - behind))
        if (factor := stretch(before, after)) == 1:
            return attempts[-1]
        if (width := factor * (ahead - behind)) > _WIDEST:
            break
        step = max(width / 2, width - min(rooms))
    return attempts[0]


def _step(flow: Flow, x: Tensor) -> float:
    step, path = _TIME_STEP * (1 if flow.placement(x)[0] == x.dtype else 25), flow.interpolation
    if isinstance(path, Tabulated):
        return math.ceil(step * path.segments) / path.segments
    return step


def _within(flow: Flow, t: float, shift: float) -> float:
    """`shift`, halved until guidance is the same at both ends of it."""
    clock = float if flow.deformation is None else flow.deformation.inner_time
    guided = flow.reading.guides_at(clock(t))
    if flow.reading.guides_at(clock(t + shift)) == guided:
        return shift
    return _within(flow, t, shift / 2) if abs(shift) > _TIME_STEP / 8 else 0.0
