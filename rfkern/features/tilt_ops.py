"""The two halves of Gaussian tilting, around a network call in a loop of your own."""

import math

from torch import Tensor

from ..theory.combination import Combination
from ..theory.interpolations import Interpolation, Straight
from ..theory.networks import check_state, state_dtype
from ..theory.readings import Direct, Oracle
from ..theory.scalars import Scalar, checked_number, checked_time
from ..theory.tilt import check_target
from .combining import as_number, combine, is_on_hand, number_column, time_column

_STRAIGHT = Straight()


def tilt_input(
    x: Tensor,
    t: Scalar,
    target: Tensor,
    eta: Scalar,
    *,
    interpolation: Interpolation = _STRAIGHT,
    prediction: str = "velocity",
    backend: str | None = None,
) -> tuple[Tensor, Scalar]:
    """The input and the time at which to call the network, for the tilted flow at (x, t).

    `target` has a first dimension of 1 or one entry a row. `t` and `eta` are each a number or one
    a row. The time is a number if both are, and else a tensor of one value a row.
    """
    reading = Direct(interpolation, prediction)
    t, eta = _scalars(x, t, eta)
    warp = reading.warp(interpolation.at(t), eta)
    a, b = warp.input(*Combination.basis(2)).listed(2)
    time = warp.there.t
    y = combine(x, _expanded(target, x), a, b, None, backend)
    return y, time.expand(len(x)).clone() if isinstance(time, Tensor) else time


def tilt_output(
    x: Tensor,
    output: Tensor,
    t: Scalar,
    target: Tensor,
    eta: Scalar,
    *,
    interpolation: Interpolation = _STRAIGHT,
    prediction: str = "velocity",
    backend: str | None = None,
) -> Tensor:
    """What the tilted flow's network would return at (x, t), from the `output` at `tilt_input`."""
    check_state("output", output)
    reading = Direct(interpolation, prediction)
    (t, eta), (on_x, on_output, on_target) = _scalars(x, t, eta), Combination.basis(3)
    now = interpolation.at(t)
    if not isinstance(t, Tensor):
        reading.check_call(t)
    if prediction == "score":
        tilted = reading.warp(now, eta).score(on_output, on_x, on_target)
    else:
        oracle = Oracle(lambda x, t, guided: on_output, eta=eta, target=lambda: on_target)
        tilted = reading.output(*reading.endpoints(oracle, on_x, now), now)
    a, b, c = tilted.listed(3)
    known = combine(x.to(state_dtype(x.dtype)), _expanded(target, x), a, c, None, backend)
    return combine(known, output, 1.0, b, None, backend).to(x.dtype)


def _scalars(x: Tensor, t: Scalar, eta: Scalar) -> tuple[Scalar, Scalar]:
    """t and η, both as numbers or both as tensors."""
    check_state("x", x)
    if is_on_hand(t) and is_on_hand(eta):
        return checked_time("t", as_number(t)), checked_number("eta", as_number(eta), -math.inf)
    return time_column("t", t, x), number_column("eta", eta, x)


def _expanded(target: Tensor, x: Tensor) -> Tensor:
    check_state("target", target)
    check_target(target, x.shape)
    return target.expand_as(x)
