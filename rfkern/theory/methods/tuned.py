"""A method whose times and weights were fitted to one model."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from ..interpolations import Interpolation, Point
from ..scalars import Value, checked_number, keep_number
from ..steps import parse_count, parse_steps
from .base import Method, MethodFlow
from .multistep import Multistep

# A launch reads eight planes: the state, and seven slopes beside the one just measured.
MOST_SLOPES = 8

_MARKED_TIMES = (0.0, 0.25, 0.5, 0.75, 1.0)
_SAME_CURVE = 1e-4  # A schedule's table differs by 1e-6 between float32 and float64.
_SAME_TIME = 1e-9


@dataclass(frozen=True)
class Curve:
    """An interpolation as numbers that a file can hold: α and β at t = 0, ¼, ½, ¾ and 1."""

    name: str = field(compare=False)
    alphas: tuple[float, ...]
    betas: tuple[float, ...]

    def __post_init__(self) -> None:
        for name in ("alphas", "betas"):
            count = len(_MARKED_TIMES)
            object.__setattr__(self, name, _numbers(name, getattr(self, name), count, count))

    @classmethod
    def of(cls, interpolation: Interpolation) -> "Curve":
        points = interpolation.points(_MARKED_TIMES)
        alphas, betas = (tuple(float(now[part]) for now in points) for part in (1, 2))
        return cls(repr(interpolation), alphas, betas)

    def matches(self, other: "Curve") -> bool:
        return math.dist(self.alphas + self.betas, other.alphas + other.betas) < _SAME_CURVE


@dataclass(frozen=True)
class Report:
    """What `rfkern.tune` measured: RMS distances from accurate solutions, on held-out noises."""

    error: float
    multistep_error: float  # On the better of the uniform grid and the fitted one.
    held_out: int
    calls: int  # What tuning cost, counting one for each row of each network call.

    def __post_init__(self) -> None:
        keep_number(self, "error")
        keep_number(self, "multistep_error")
        parse_count(self.held_out, "held_out")
        checked_number("calls", self.calls)

    def __str__(self) -> str:
        return (
            f"RMS error {self.error:.3g} on {self.held_out:,} held-out noises, against "
            f"{self.multistep_error:.3g} for Multistep; tuned in {self.calls:,} network calls"
        )


@dataclass(frozen=True, repr=False)
class Tuned(Method):
    """A linear multistep method with a grid of its own, at one network call a step.

    In straight coordinates, with y = z/(α + β) and the slope w = x1 − x0, step i is
    y′ = a·y + b₀·wᵢ + b₁·wᵢ₋₁ + …, where (a, b₀, b₁, …) is `weights[i]`. It runs over its whole
    grid, from noise to data, and refuses anything else. `rfkern.tune` makes one.

    Args:
        interpolation: What it was fitted on. It is kept as a `Curve`.
        grid: The N + 1 times.
        weights: A row for each step. None stands for `Multistep`'s.
        lead: The first call takes the starting state as if it were this far through the first
            step, since a network says little at pure noise.
        report: What tuning measured.
    """

    interpolation: Interpolation | Curve
    grid: tuple[float, ...] = field()
    weights: tuple[tuple[float, ...], ...] | None
    lead: float = 0.0
    report: Report | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if isinstance(self.interpolation, Interpolation):
            object.__setattr__(self, "interpolation", Curve.of(self.interpolation))
        if not isinstance(self.interpolation, Curve):
            raise TypeError(f"interpolation must be an Interpolation, not {self.interpolation!r}.")
        if not isinstance(self.report, Report | None):
            raise TypeError(f"report must be a Report or None, not {self.report!r:.60}.")
        grid = _numbers("grid", self.grid, 2, math.inf)
        object.__setattr__(self, "grid", parse_steps(grid, "grid"))
        keep_number(self, "lead", high=0.0 if self.weights is None else 1.0)
        if self.weights is not None:
            object.__setattr__(self, "weights", _rows(self.weights, len(grid) - 1))

    def __repr__(self) -> str:
        return f"Tuned({len(self.grid) - 1} steps)"

    def step(self, flow: MethodFlow[Value], z: Value, now: Point, then: Point) -> Value:
        # Keyed by identity: hashing every weight at every step would make planning quadratic.
        index, slopes = flow.memory.get(id(self), (0, ()))
        if index == 0:
            self._check_curve(flow.interpolation)
        self._check_times(index, now, then)
        if self.weights is None:
            flow.memory[id(self)] = index + 1, ()
            return Multistep().step(flow, z, now, then)

        called = flow.between(now, then, self.lead) if index == 0 and self.lead else now
        slopes = flow.slope(z, called), *slopes[: MOST_SLOPES - 1]
        flow.memory[id(self)] = index + 1, slopes
        kept, *weights = self.weights[index]
        y = (kept / now.scale) * z
        for weight, slope in zip(weights, slopes, strict=False):
            y = y + weight * slope
        return then.scale * y

    def _check_curve(self, interpolation: Interpolation) -> None:
        ours, theirs = self.interpolation, Curve.of(interpolation)
        assert isinstance(ours, Curve)
        if not ours.matches(theirs):
            other = "another " if ours.name == theirs.name else ""
            raise ValueError(
                f"This method was tuned on the interpolation {ours.name}, but the flow is on "
                f"{other}{theirs.name}. Tune one for this flow with rfkern.tune."
            )

    def _check_times(self, index: int, now: Point, then: Point) -> None:
        expected, asked = self.grid[index : index + 2], (float(now.t), float(then.t))
        if len(expected) < 2 or math.dist(expected, asked) > _SAME_TIME:
            raise ValueError(
                f"{self!r} is fitted to one whole run from t={self.grid[0]:g} to "
                f"t={self.grid[-1]:g} on its own grid, so step {index + 1} cannot go from "
                f"t={now.t:g} to t={then.t:g}. To invert, or to start part of the way, use "
                "rfkern.Multistep()."
            )


def _rows(weights: Any, steps: int) -> tuple[tuple[float, ...], ...]:
    weights = _listed(weights)
    if not isinstance(weights, tuple | list) or len(weights) != steps:
        raise ValueError(f"weights must be a list with a row for each of the grid's {steps} steps.")
    return tuple(
        _numbers(f"weights[{index}]", row, 2, 1 + min(index + 1, MOST_SLOPES))
        for index, row in enumerate(weights)
    )


def _listed(values: Any) -> Any:
    return values.tolist() if isinstance(values, Tensor | np.ndarray) else values


def _numbers(name: str, values: Any, least: int, most: float) -> tuple[float, ...]:
    values = _listed(values)
    if not isinstance(values, tuple | list):
        raise TypeError(f"{name} must be a list of numbers, not {values!r:.60}.")
    if not least <= len(values) <= most:
        more = "" if most == least else " or more" if most == math.inf else f" to {most}"
        raise ValueError(f"{name} must hold {least}{more} numbers, not {len(values)}.")
    return tuple(checked_number(f"{name}[{i}]", value, -math.inf) for i, value in enumerate(values))
