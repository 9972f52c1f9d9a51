"""The curves X_t = α·X1 + β·X0, from noise X0 at t = 0 to data X1 at t = 1."""

import bisect
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .devices import Resident
from .scalars import Scalar, clamp, divide, keep_number, library, root, where


class Point(NamedTuple):
    """An interpolation at one time: α, β and their derivatives in t."""

    t: Scalar
    alpha: Scalar
    beta: Scalar
    dalpha: Scalar
    dbeta: Scalar

    @property
    def scale(self) -> Scalar:
        """α + β. Divided by it, any interpolation is the straight one, at the time `progress`."""
        return self.alpha + self.beta

    @property
    def progress(self) -> Scalar:
        """α/(α + β)."""
        return self.alpha / self.scale


class Interpolation(ABC):
    """A pair of functions (α, β) of t, with α/β strictly increasing.

    One must never change, since what is worked out from it is cached.
    """

    @abstractmethod
    def at(self, t: Scalar) -> Point:
        """The curve at a time, or at a tensor of times."""

    @abstractmethod
    def time_of(self, alpha: Scalar, beta: Scalar) -> Scalar:
        """The time at which the ratio α : β is `alpha` : `beta`, or the nearest end."""

    def points(self, times: Sequence[float]) -> list[Point]:
        return [self.at(t) for t in times]

    def expect(self, progresses: Sequence[float]) -> None:  # noqa: B027
        """A hint that `time_of` is about to be asked for these values of α/(α + β)."""


@dataclass(frozen=True)
class Straight(Interpolation):
    """α = t, β = 1 − t: the rectified flow."""

    def at(self, t: Scalar) -> Point:
        return Point(t, t, 1 - t, 1.0, -1.0)

    def time_of(self, alpha: Scalar, beta: Scalar) -> Scalar:
        return alpha / (alpha + beta)


@dataclass(frozen=True)
class Slerp(Interpolation):
    """α = sin(ωt)/sin ω, β = sin(ω(1 − t))/sin ω, for 0 < ω < π."""

    omega: float

    def __post_init__(self) -> None:
        keep_number(self, "omega", -math.inf)
        if not 0 < self.omega < math.pi:
            raise ValueError(f"omega must be between 0 and π, exclusive, not {self.omega:g}.")

    def at(self, t: Scalar) -> Point:
        lib, scale = library(t), math.sin(self.omega)
        gone, left, speed = self.omega * t, self.omega * (1 - t), self.omega / scale
        alpha, beta = lib.sin(gone) / scale, lib.sin(left) / scale
        return Point(t, alpha, beta, speed * lib.cos(gone), -speed * lib.cos(left))

    def time_of(self, alpha: Scalar, beta: Scalar) -> Scalar:
        across, along = alpha * math.sin(self.omega), beta + alpha * math.cos(self.omega)
        return clamp(library(along).atan2(across, along) / self.omega, 0.0, 1.0)


@dataclass(frozen=True)
class Spherical(Slerp):
    """α = sin(πt/2), β = cos(πt/2)."""

    omega: float = field(default=math.pi / 2, init=False, repr=False)


class _UnitCircle(Interpolation):
    """α² + β² = 1, given by log α. β's derivative is infinite at t = 1."""

    @abstractmethod
    def _log_alpha(self, t: Scalar) -> tuple[Scalar, Scalar]:
        """log α and its derivative."""

    @abstractmethod
    def _time_of_log_alpha(self, log_alpha: Scalar) -> Scalar: ...

    def at(self, t: Scalar) -> Point:
        log_alpha, slope = self._log_alpha(t)
        alpha = library(t).exp(log_alpha)
        beta = abs(library(t).expm1(2 * log_alpha)) ** 0.5
        return Point(t, alpha, beta, alpha * slope, divide(-alpha * alpha * slope, beta))

    def time_of(self, alpha: Scalar, beta: Scalar) -> Scalar:
        ratio = clamp(divide(beta, alpha), high=1e18)
        return clamp(self._time_of_log_alpha(-0.5 * library(ratio).log1p(ratio**2)), 0.0, 1.0)


@dataclass(frozen=True)
class VariancePreserving(_UnitCircle):
    """DDPM's path in continuous time: α = exp(−a(1 − t)²/4 − b(1 − t)/2), β = √(1 − α²)."""

    a: float = 19.9
    b: float = 0.1

    def __post_init__(self) -> None:
        keep_number(self, "a")
        keep_number(self, "b", low=1e-12)

    def _log_alpha(self, t: Scalar) -> tuple[Scalar, Scalar]:
        left = 1 - t
        return -left * (self.a * left / 4 + self.b / 2), (self.a * left + self.b) / 2

    def _time_of_log_alpha(self, log_alpha: Scalar) -> Scalar:
        return 1 + 4 * log_alpha / (self.b + root(self.b**2 - 4 * self.a * log_alpha))


class Tabulated(_UnitCircle):
    """A discrete diffusion schedule: α = √ᾱ_n at t = 1 − (n + 1)/N, and 1 at t = 1.

    log α is linear between those times. A network trained on the schedule takes n as its time:
    pass `time=interpolation.timestep` to `Flow`.
    """

    def __init__(self, alphas_cumprod: Sequence[float] | Tensor) -> None:
        table = torch.as_tensor(alphas_cumprod, dtype=torch.float64, device="cpu").detach()
        if table.ndim != 1 or len(table) == 0:
            raise ValueError(f"alphas_cumprod must be a list of numbers, not {tuple(table.shape)}.")
        if not (table[0] < 1 and table[-1] >= 0 and (table.diff() < 0).all()):
            raise ValueError("alphas_cumprod must fall strictly, from below 1 to no less than 0.")
        # A schedule may end at exactly 0. The floor keeps its logarithm finite.
        self._knots = (*(table.clamp(min=1e-36).log().flip(0) / 2).tolist(), 0.0)
        self._table = Resident(torch.tensor(self._knots, dtype=torch.float64, device="cpu"))
        self._hash = hash(self._knots)
        self.segments = len(table)

    def __repr__(self) -> str:
        return f"Tabulated({self.segments} values)"

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tabulated) and self._knots == other._knots

    def timestep(self, t: Scalar) -> Scalar:
        """The schedule's own time, n = N(1 − t) − 1, never below 0."""
        n = clamp(self.segments * (1 - t) - 1, low=0.0)
        # A network that truncates n must get 399, and not the 398.99997 of a float32 time.
        whole = library(n).floor(n + 0.5)
        whole = whole + (n - n.detach() if isinstance(n, Tensor) else 0.0)  # Keeps dn/dt.
        return where(abs(n - whole) < 2e-7 * self.segments, whole, n)

    def _segment(self, index: Scalar) -> tuple[Scalar, Scalar, Scalar]:
        """The segment that `index` falls in: its number, and log α at its two ends."""
        index = clamp(library(index).floor(index), 0, self.segments - 1)
        if isinstance(index, Tensor):
            knots = self._table.like(index)
            return index, knots[index.long()], knots[index.long() + 1]
        return index, self._knots[int(index)], self._knots[int(index) + 1]

    def _log_alpha(self, t: Scalar) -> tuple[Scalar, Scalar]:
        # At a knot, to rounding, the slope is that of the segment ahead.
        index, low, high = self._segment(t * self.segments + 1e-9)
        return high - (index + 1 - t * self.segments) * (high - low), (high - low) * self.segments

    def _time_of_log_alpha(self, log_alpha: Scalar) -> Scalar:
        above: Scalar
        if isinstance(log_alpha, Tensor):
            knots = self._table.like(log_alpha)
            above = torch.bucketize(log_alpha.detach().contiguous(), knots).to(log_alpha.dtype)
        else:
            above = bisect.bisect_left(self._knots, log_alpha)
        index, low, high = self._segment(above - 1)
        return (index + (log_alpha - low) / (high - low)) / self.segments
