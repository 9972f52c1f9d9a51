"""Where in time a loss looks: samplers of t, and weights on it."""

import math
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from ..theory.conversion import matching_time
from ..theory.flow import Flow, check_flow
from ..theory.interpolations import Interpolation, Point
from ..theory.readings import PREDICTIONS, Direct
from ..theory.scalars import Scalar, checked_number

Weight: TypeAlias = Callable[[Tensor], Tensor]

# Drawn times keep this far from the ends, where some velocities and weights are infinite.
_MARGIN = 1e-5


def uniform_times(
    rows: int, *, generator: torch.Generator | None = None, device: torch.device | str | None = None
) -> Tensor:
    """A time for each row, uniform between 0 and 1."""
    return _inside(draw(torch.rand, (rows,), torch.float32, generator, device))


def logit_normal_times(
    rows: int,
    mean: float = 0.0,
    std: float = 1.0,
    *,
    generator: torch.Generator | None = None,
    device: torch.device | str | None = None,
) -> Tensor:
    """A time for each row, with log(t/(1 − t)) normal. A positive `mean` leans toward the data."""
    mean, std = _logit_normal(mean, std)
    normal = draw(torch.randn, (rows,), torch.float32, generator, device)
    return _inside((mean + std * normal).sigmoid())


def logit_normal_weight(mean: float = 0.0, std: float = 1.0) -> Weight:
    """The density of `logit_normal_times`: on uniform times it gives the same expected loss."""
    mean, std = _logit_normal(mean, std)

    def weight(t: Tensor) -> Tensor:
        bell = torch.exp(-(((t.logit() - mean) / std) ** 2) / 2)
        return (bell / (math.sqrt(2 * math.pi) * std * t * (1 - t))).where(bell > 0, 0.0)

    return weight


def equivalent_weight(
    flow: Flow,
    interpolation: Interpolation,
    prediction: str = "velocity",
    weight: Weight | None = None,
) -> Weight:
    """The weight that turns `flow`'s squared loss into that of another way of training.

    That way predicts `prediction` on `interpolation`, with `weight` on uniform times. The two
    losses agree over the ratios α/β that both curves reach, and the weight is 0 at any other.
    It may have no value at an end, so a time within 10⁻⁵ of one gets the weight at that distance.
    """
    check_flow(flow)
    theirs = Direct(interpolation, prediction)
    first, last = (now.progress for now in interpolation.points([0.0, 1.0]))

    def equivalent(t: Tensor) -> Tensor:
        here = flow.interpolation.at(_inside(t.double()))
        there = interpolation.at(tau := torch.as_tensor(matching_time(here, interpolation)))
        ratio = _error_factor(theirs.prediction, there) / _error_factor(flow.prediction, here)
        value = ratio**2 * _speed(here) / _speed(there) * (1.0 if weight is None else weight(tau))
        reached = (here.progress >= first) & (here.progress <= last)
        return torch.where(torch.as_tensor(reached), value, 0.0).to(t.dtype)

    return equivalent


def _error_factor(prediction: str, now: Point) -> Scalar:
    """An error of 1 − s in the predicted data is this much in the output, up to its sign."""
    p, q = PREDICTIONS[prediction](now)
    return (now.alpha * q - now.beta * p) / now.scale


def _speed(now: Point) -> Scalar:
    """ds/dt."""
    return (now.dalpha * now.beta - now.alpha * now.dbeta) / now.scale**2


def draw(
    law: Callable[..., Tensor],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    generator: torch.Generator | None,
    device: torch.device | str | None,
) -> Tensor:
    """Drawn where the generator is, and then moved."""
    where = device if generator is None else generator.device
    return law(shape, dtype=dtype, generator=generator, device=where).to(device=device)


def _logit_normal(mean: float, std: float) -> tuple[float, float]:
    return checked_number("mean", mean, -math.inf), checked_number("std", std, 1e-6)


def _inside(t: Tensor) -> Tensor:
    return t.clamp(_MARGIN, 1 - _MARGIN)
