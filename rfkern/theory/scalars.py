"""Arithmetic on a float or a tensor, so that each formula is written once.

Planning runs on floats, which are far quicker than scalar tensors. A time for each
row runs through the same lines as a tensor.
"""

import math
import numbers
from typing import Any, Protocol, Self, TypeAlias, TypeVar

import torch
from torch import Tensor

Scalar: TypeAlias = float | Tensor


class Linear(Protocol):
    """A state or a prediction: it can be added to another and scaled, and nothing more."""

    def __add__(self, other: Self, /) -> Self: ...
    def __sub__(self, other: Self, /) -> Self: ...
    def __rmul__(self, factor: Any, /) -> Self: ...
    def __truediv__(self, divisor: Any, /) -> Self: ...
    def __neg__(self) -> Self: ...


Value = TypeVar("Value", bound=Linear)


def library(value: Scalar) -> Any:
    """`torch` or `math`, whichever computes `sin`, `exp`, `hypot` and so on for `value`."""
    return torch if isinstance(value, Tensor) else math


def where(condition: bool | Tensor, chosen: Scalar, otherwise: Scalar) -> Scalar:
    if isinstance(condition, Tensor):
        return torch.where(condition, chosen, otherwise)
    return chosen if condition else otherwise


def clamp(value: Scalar, low: float = -math.inf, high: float = math.inf) -> Scalar:
    return value.clamp(low, high) if isinstance(value, Tensor) else min(max(value, low), high)


def divide(numerator: Scalar, denominator: Scalar) -> Scalar:
    """The quotient, infinite where the denominator is 0."""
    if isinstance(denominator, Tensor) or denominator != 0:
        return numerator / denominator
    return numerator * math.inf


def root(value: Scalar) -> Scalar:
    """The square root of a value that only rounding can have made negative."""
    return library(value).sqrt(clamp(value, low=0.0))


def checked_number(name: str, value: object, low: float = 0.0, high: float = math.inf) -> float:
    """`value` as a finite float from `low` to `high`, or an error that names the argument."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}.")
    number = float(value)
    if not -math.inf < number < math.inf:
        raise ValueError(f"{name} must be finite, not {number}.")
    if not low <= number <= high:
        bounds = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
        raise ValueError(f"{name} must be {bounds}, not {number!r}.")
    return number


def snapped(t: float) -> float:
    """A time that has passed an end only by rounding, as a sum of steps may, is that end."""
    return 0.0 if -1e-6 < t < 0 else 1.0 if 1 < t < 1 + 1e-6 else t


def checked_time(name: str, t: object, earliest: float = 0.0) -> float:
    return checked_number(name, snapped(checked_number(name, t, -math.inf)), earliest, 1.0)


def keep_number(owner: object, name: str, low: float = 0.0, high: float = math.inf) -> None:
    """Check a field of a frozen dataclass, and store it as a float."""
    object.__setattr__(owner, name, checked_number(name, getattr(owner, name), low, high))
