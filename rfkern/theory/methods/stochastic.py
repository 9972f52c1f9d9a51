"""Methods that add noise as they go."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor

from ..interpolations import Point
from ..readings import velocity
from ..scalars import Scalar, Value, checked_number, clamp, divide, keep_number, root
from .base import Method, MethodFlow, check_method
from .euler import NaturalEuler

Rate: TypeAlias = float | Callable[[Any], Scalar]


def keep_rate(owner: object, name: str) -> None:
    if not callable(getattr(owner, name)):
        keep_number(owner, name)


def rate_at(name: str, rate: Rate, t: Scalar) -> Scalar:
    if not callable(rate):
        return rate
    if isinstance(t, Tensor):
        return rate(t)
    try:
        value = rate(t)
    except (ArithmeticError, TypeError) as error:
        raise ValueError(f"{name} must give a number for the float t={t:g}: {error}.") from error
    return checked_number(f"{name}({t:g})", value)


def refresh(flow: MethodFlow[Value], z: Value, now: Point, then: Point, kept: Scalar) -> Value:
    """A natural step that keeps a share of the predicted noise, and draws the rest afresh."""
    data, noise = flow.endpoints(z, now)
    if isinstance(kept, Tensor) or kept != 1:
        noise = kept * noise + root(1 - kept**2) * flow.noise()
    return then.alpha * data + then.beta * noise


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
        ratio = _noise_ratio(now, then) if self.eta else 0.0
        return refresh(flow, z, now, then, root(1 - self.eta**2 + (self.eta * ratio) ** 2))


@dataclass(frozen=True)
class Renoise(Method):
    """Predict the data, and noise it afresh: z′ = α′·x1 + β′·ξ.

    This is for models distilled to a few steps. It does not converge to an ordinary model's law.
    """

    def step(self, flow: MethodFlow[Value], z: Value, now: Point, then: Point) -> Value:
        return refresh(flow, z, now, then, 0.0)


@dataclass(frozen=True)
class SDE(Method):
    """Euler's step with Langevin noise: z′ = z + ε·v − γε·x0 + σ·ξ.

    `gamma` is a number or a function of t. σ² is β² − (β − γε)², with γε at most β, or 2βγε
    (Euler–Maruyama) if not `stable`. No later step would remove the noise of one that ends near
    the data, so γε is scaled by β′/(β − β′) where that is below 1.
    """

    gamma: Rate = 1.0
    stable: bool = True

    def __post_init__(self) -> None:
        keep_rate(self, "gamma")

    def step(self, flow: MethodFlow[Value], z: Value, now: Point, then: Point) -> Value:
        data, noise = flow.endpoints(z, now)
        size, fall = then.t - now.t, clamp(now.beta - then.beta, low=0.0)
        removed = size * rate_at("gamma", self.gamma, now.t)
        removed = removed * clamp(divide(then.beta, fall), high=1.0)
        if self.stable:
            removed = now.beta - clamp(now.beta - removed, low=0.0)
        variance = 2 * now.beta * removed - (removed**2 if self.stable else 0)
        drift = size * velocity(data, noise, now) - removed * noise
        return z + drift + root(variance) * flow.noise()


@dataclass(frozen=True)
class Overshoot(Method):
    """Natural Euler to o = min(1, t′ + c·ε), then noise back: z′ = k·z_o + √(β′² − k²β_o²)·ξ.

    k is α′/α_o.
    """

    c: float = 1.0

    def __post_init__(self) -> None:
        keep_number(self, "c")

    def step(self, flow: MethodFlow[Value], z: Value, now: Point, then: Point) -> Value:
        beyond = flow.interpolation.at(clamp(then.t + self.c * (then.t - now.t), 0.0, 1.0))
        return refresh(flow, z, now, then, _noise_ratio(then, beyond) if then.beta else 0.0)


@dataclass(frozen=True)
class Langevin(Method):
    """A step of `method`, then `repeats` corrections at the new time, of one network call each.

    Each renews a small share ϑ of the noise: z ← α·x1 + β·((1 − ϑ)·x0 + √(1 − (1 − ϑ)²)·ξ).
    `renewal` is ϑ, a number or a function of t. There is no correction once β is 0.
    """

    method: Method = NaturalEuler()  # noqa: RUF009
    renewal: Rate = 0.05
    repeats: int = 1

    def __post_init__(self) -> None:
        check_method(self.method)
        keep_rate(self, "renewal")
        if not 0 <= operator.index(self.repeats) <= 1000:
            raise ValueError(f"repeats must be from 0 to 1,000, not {self.repeats}.")

    def step(self, flow: MethodFlow[Value], z: Value, now: Point, then: Point) -> Value:
        z = self.method.step(flow, z, now, then)
        for _ in range(self.repeats if then.beta > 0 and flow.can_call(then) else 0):
            renewed = clamp(rate_at("renewal", self.renewal, then.t), high=1.0)
            z = refresh(flow, z, then, then, 1 - renewed)
        return z


def _noise_ratio(now: Point, then: Point) -> Scalar:
    """αβ′/(α′β): the correlation between the noises at two times of the forward process."""
    return divide(now.alpha * then.beta, then.alpha * now.beta)
