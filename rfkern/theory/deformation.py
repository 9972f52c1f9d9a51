"""A pointwise map with a change of time: X′_t = φ_t(X_τ(t))."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from .networks import check_output
from .readings import Span
from .scalars import checked_number

# (x, t) to a tensor like x. t has one value a row, shaped to broadcast with x.
Map: TypeAlias = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Deformation:
    forward: Map
    inverse: Map
    time: Callable[[Tensor], Tensor] | None

    def __post_init__(self) -> None:
        if not all(map(callable, (self.forward, self.inverse, self.time or callable))):
            raise TypeError("forward and inverse must be functions of (x, t), and time one of t.")
        times = self.clock(torch.linspace(0, 1, 257, dtype=torch.float64, device="cpu"))
        if not (abs(times[0]) < 1e-9 and abs(times[-1] - 1) < 1e-9 and (times.diff() > 0).all()):
            raise ValueError("time must increase strictly, with time(0) = 0 and time(1) = 1.")

    def clock(self, t: Tensor) -> Tensor:
        """τ(t)."""
        return t if self.time is None else self.time(t)

    def inner_time(self, t: float) -> float:
        if t in (0, 1):
            return t
        inner = self.clock(torch.tensor(t, dtype=torch.float64, device="cpu"))
        return checked_number(f"time({t:g})", inner, 0.0, 1.0)

    def outer_time(self, inner: float) -> float:
        """τ⁻¹, by bisection."""
        low, high = (inner, inner) if inner in (0, 1) or self.time is None else (0.0, 1.0)
        while low < (middle := (low + high) / 2) < high and not math.isclose(
            low, high, rel_tol=1e-15
        ):
            low, high = (middle, high) if self.inner_time(middle) <= inner else (low, middle)
        return low

    def outer_span(self, span: Span) -> Span:
        return Span(*map(self.outer_time, span))

    def push(self, x: Tensor, t: float | Tensor) -> Tensor:
        return _apply(self.forward, x, t, "forward")

    def pull(self, x: Tensor, t: float | Tensor) -> Tensor:
        return _apply(self.inverse, x, t, "inverse")

    def velocity(self, inner: Tensor, inner_velocity: Tensor, t: float | Tensor) -> Tensor:
        """The derivative of φ along (τ̇·v, 1), at the undeformed state `inner`."""
        with torch.inference_mode(False), torch.set_grad_enabled(inner_velocity.requires_grad):
            t = _column(t, inner).clone()
            ones = torch.ones_like(t)
            speed = torch.func.jvp(self.clock, (t,), (ones,))[1]
            return torch.func.jvp(self.forward, (inner.clone(), t), (speed * inner_velocity, ones))[
                1
            ]

    def after(self, first: "Deformation") -> "Deformation":
        return Deformation(
            lambda x, t: self.forward(first.forward(x, self.clock(t)), t),
            lambda x, t: first.inverse(self.inverse(x, t), self.clock(t)),
            lambda t: first.clock(self.clock(t)),
        )


def _column(t: float | Tensor, x: Tensor) -> Tensor:
    shape = len(x), *[1] * (x.ndim - 1)
    return t.expand(shape) if isinstance(t, Tensor) else x.new_full(shape, t)


def _apply(function: Map, x: Tensor, t: float | Tensor, name: str) -> Tensor:
    mapped = function(x, _column(t, x))
    check_output(mapped, x.shape, name)
    return mapped.to(x.dtype)
