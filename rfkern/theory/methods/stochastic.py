"""Methods that add noise as they go."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor

from ..interpolations import Point
from ..scalars import Scalar, Value, checked_number, clamp, keep_number, root
from .base import Method, MethodFlow

Rate: TypeAlias = float | Callable[[Any], Scalar]


def keep_rate(owner: object, name: str) -> None:
    if not callable(getattr(owner, name)):
        keep_number(owner, name)


def rate_at(name: str, rate: Rate, t: Scalar) -> Scalar:
    if not callable(rate):
        return rate
    return rate(t) if isinstance(t, Tensor) else checked_number(f"{name}({t:g})", rate(t))


def refresh(flow: MethodFlow[Value], z: Value, now: Point, then: Point, kept: Scalar) -> Value:
    """A natural step that keeps a share of the predicted noise, and draws the rest afresh."""
    data, noise = flow.endpoints(z, now)
    return then.alpha * data + then.beta * (kept * noise + root(1 - kept**2) * flow.noise())


@dataclass(frozen=True)
class NaturalSDE(Method):
    """Natural Euler, renewing the noise at `rate` per unit time: a number or a function of t.

    z′ = α′·x1 + β′·((1 − ϑ)·x0 + √(1 − (1 − ϑ)²)·ξ), with ϑ = min(1, ε·rate).
    """

    rate: Rate = 1.0

    def __post_init__(self) -> None:
        keep_rate(self, "rate")

    def step(self, flow: MethodFlow[Value], z: Value, now: Point, then: Point) -> Value:
        renewed = clamp((then.t - now.t) * rate_at("rate", self.rate, now.t), high=1.0)
        return refresh(flow, z, now, then, 1 - renewed)


@dataclass(frozen=True)
class Ancestral(Method):
    """DDPM's step at `eta` = 1 and DDIM's at 0, on any interpolation.

    The fresh noise has weight β′·eta·√(1 − r²), with r = αβ′/(α′β).
    """

    eta: float = 1.0

    def __post_init__(self) -> None:
        keep_number(self, "eta", high=1.0)

    def step(self, flow: MethodFlow[Value], z: Value, now: Point, then: Point) -> Value:
        ratio = now.alpha * then.beta / (then.alpha * now.beta)
        return refresh(flow, z, now, then, root(1 - self.eta**2 + (self.eta * ratio) ** 2))
