"""An interpolation that the user gives as two functions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from .interpolations import Interpolation, Point
from .scalars import Scalar

_BRACKETS = 1024
_MOST_REFINEMENTS = 60


@dataclass(frozen=True)
class Affine(Interpolation):
    """Any α(t) and β(t) with α/β strictly increasing.

    Both take a tensor of times and are written in torch, since autograd finds their derivatives.
    """

    alpha: Callable[[Tensor], Tensor | float]
    beta: Callable[[Tensor], Tensor | float]
    # The points last expected, by time and by progress. One solved alone takes 0.3 ms.
    _at_time: ClassVar[Mapping[float, Point]] = {}
    _at_progress: ClassVar[Mapping[float, Point]] = {}

    def __post_init__(self) -> None:
        if not (callable(self.alpha) and callable(self.beta)):
            raise TypeError("alpha and beta must be functions of a tensor of times.")
        angles = self._angles
        if not (angles[0] > -1e-12 and angles[-1] < torch.pi / 2 + 1e-12):
            raise ValueError("alpha(t) and beta(t) must be finite and not negative on [0, 1].")
        if not ((angles.diff() >= 0).all() and angles[0] < angles[-1]):
            raise ValueError(
                "alpha(t)/beta(t) must increase from t=0 to t=1: alpha weighs the data, "
                "which is at t=1, and beta the noise."
            )

    def at(self, t: Scalar) -> Point:
        if not isinstance(t, Tensor):
            return self._at_time.get(t) or self.points([t])[0]
        alpha, dalpha = _with_slope(self.alpha, t)
        beta, dbeta = _with_slope(self.beta, t)
        return Point(t, alpha, beta, dalpha, dbeta)

    def points(self, times: Sequence[float]) -> list[Point]:
        columns = self.at(torch.tensor(times, dtype=torch.float64, device="cpu"))
        return [Point(*row) for row in torch.stack(columns, dim=1).tolist()]  # type: ignore[arg-type]

    def time_of(self, alpha: Scalar, beta: Scalar) -> Scalar:
        if not isinstance(alpha + beta, Tensor):
            if known := self._at_progress.get(_key(alpha / (alpha + beta))):
                return known.t
            pair = torch.tensor([alpha, beta], dtype=torch.float64, device="cpu")
            return self._solve(torch.atan2(*pair)).item()
        angle = torch.atan2(torch.as_tensor(alpha), torch.as_tensor(beta))
        t = self._solve(angle.detach().double()).to(angle.dtype)
        # The last term is zero, and carries the derivative of the inverse.
        _, a, b, da, db = self.at(t)
        slowness = torch.nan_to_num(torch.as_tensor((a * a + b * b) / (da * b - a * db)), 0, 0, 0)
        return t + slowness * (angle - angle.detach())

    def expect(self, progresses: Sequence[float]) -> None:
        wanted = torch.tensor(progresses, dtype=torch.float64, device="cpu")
        points = self.points(self._solve(torch.atan2(wanted, 1 - wanted)).tolist())
        vars(self)["_at_time"] = {point.t: point for point in points}
        vars(self)["_at_progress"] = dict(zip(map(_key, progresses), points, strict=True))

    def _angle(self, t: Tensor) -> Tensor:
        return torch.atan2(_evaluate(self.alpha, t), _evaluate(self.beta, t))

    @cached_property
    def _angles(self) -> Tensor:
        times = torch.linspace(0, 1, _BRACKETS + 1, dtype=torch.float64, device="cpu")
        return self._angle(times).detach()

    def _solve(self, angle: Tensor) -> Tensor:
        """Invert atan2(α, β) by false position, halving a stale end's weight (Illinois)."""
        angles = self._angles.to(angle.device)
        angle = angle.clamp(angles[0], angles[-1]).contiguous()
        index = torch.bucketize(angle, angles).clamp(1, _BRACKETS)
        old, old_miss = (index - 1).double() / _BRACKETS, angles[index - 1] - angle
        new, new_miss = index.double() / _BRACKETS, angles[index] - angle
        for _ in range(_MOST_REFINEMENTS):
            if new_miss.abs().max() < 1e-15:
                break
            t = new - torch.nan_to_num(new_miss / (new_miss - old_miss)) * (new - old)
            miss = self._angle(t) - angle
            crossed = miss * new_miss < 0
            old, old_miss = new.where(crossed, old), new_miss.where(crossed, old_miss / 2)
            new, new_miss = t, miss
        return new


def _key(progress: Scalar) -> float:
    return round(float(progress), 14)


def _evaluate(function: Callable[[Tensor], Tensor | float], t: Tensor) -> Tensor:
    return torch.as_tensor(function(t), dtype=t.dtype, device=t.device).expand_as(t)


def _with_slope(function: Callable[[Tensor], Tensor | float], t: Tensor) -> tuple[Tensor, Tensor]:
    with torch.inference_mode(False):
        value, pull_back = torch.func.vjp(lambda t: _evaluate(function, t), t.clone())[:2]
        return value, pull_back(torch.ones_like(value))[0]
