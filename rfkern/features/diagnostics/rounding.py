"""Reads the clock of a network that rounds its time, which a derivative passes over in silence."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.overrides import TorchFunctionMode

from ...theory.switches import uncompiled

_CASTS = ("long", "int", "short", "to", "type", "type_as", "as_tensor", "tensor")
_ROUNDINGS = ("round", "floor", "ceil", "trunc")
_QUOTIENTS = ("floor_divide", "floordiv", "ifloordiv")
_SEARCHES = ("bucketize", "searchsorted")
_FRACTIONS = ("sub", "isub", "frac", "remainder", "mod", "fmod")

# A tensor with more values a row is an embedding of the time, and is followed no further.
_MOST_A_ROW = 4


class Ticks(NamedTuple):
    """A time before and after it was rounded. `whole` is NaN where no tick can be told."""

    smooth: float
    whole: float


class RoundingWatch(TorchFunctionMode):
    """Follows a time through a function's operators, and notes each rounding of it."""

    def __init__(self) -> None:
        self._times: dict[int, Tensor] = {}  # By id, which holding them keeps unique.
        self._most = 0
        self._seen: list[Ticks] = []
        self._fractions: list[float] = []

    def over(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, whose last positional argument is a time."""

        def watched(*args: Any, **kwargs: Any) -> Any:
            self._times, self._most = {id(args[-1]): args[-1]}, _MOST_A_ROW * args[-1].numel()
            with uncompiled(), self:  # Compiled code would hide its operators.
                return function(*args, **kwargs)

        return watched

    def take(self) -> list[Ticks]:
        """The roundings since the last call. One whose fraction is used too only interpolates."""
        seen, fractions, self._seen, self._fractions = self._seen, self._fractions, [], []
        return [
            Ticks(smooth, math.nan if smooth - whole in fractions else whole)
            for smooth, whole in seen
        ]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = [*args, *(kwargs := kwargs or {}).values()]
        listed = operands[0] if operands and isinstance(operands[0], list | tuple) else operands
        time = next((each for each in listed if id(each) in self._times), None)
        if time is None:
            return func(*args, **kwargs)
        smooth, result = _first(time), func(*args, **kwargs)  # In this order: it may be in place.
        name = getattr(func, "__name__", "").strip("_")
        if ticks := _ticks(name, smooth, operands, kwargs, result):
            self._seen.append(ticks)
        for each in result if isinstance(result, tuple) else [result]:
            if _is_plain(each) and each.is_floating_point() and each.numel() <= self._most:
                self._times[id(each)] = each
                if name in _FRACTIONS:
                    self._fractions.append(_first(each))
        return result


def _ticks(
    name: str, time: float, operands: Sequence[Any], kwargs: Mapping[str, Any], result: Any
) -> Ticks | None:
    if name in _SEARCHES:
        return Ticks(time, math.nan)
    if name in _CASTS and _is_integral(result):
        return Ticks(time, _first(result))
    if name in _ROUNDINGS:
        rate = 10.0 ** kwargs.get("decimals", 0)
        return Ticks(rate * time, rate * _first(result))
    if name in _QUOTIENTS or kwargs.get("rounding_mode"):
        divisor = _first(kwargs["other"] if "other" in kwargs else operands[1])
        return Ticks(time / (divisor or math.nan), _first(result))
    return None


def _is_plain(value: object) -> bool:
    """Whether it is a tensor whose first element can be read."""
    if not (type(value) is Tensor and value.layout == torch.strided and value.numel()):
        return False
    return not (value.is_meta or value.is_nested or is_functorch_wrapped_tensor(value))


def _first(values: Any) -> float:
    if isinstance(values, int | float):
        return values
    return values.detach().flatten()[0].item() if _is_plain(values) else math.nan


def _is_integral(value: object) -> bool:
    if isinstance(value, Tensor):
        return not (value.is_floating_point() or value.is_complex() or value.dtype is torch.bool)
    return isinstance(value, int)


def stretch(early: Sequence[Ticks], late: Sequence[Ticks]) -> float:
    """The factor that makes the time between two calls a whole number of ticks."""
    pairs = zip(early, late, strict=True) if len(early) == len(late) else ()
    passed = (Ticks(abs(b.smooth - a.smooth), abs(b.whole - a.whole)) for a, b in pairs)
    known = (ticks for ticks in passed if ticks.smooth and math.isfinite(sum(ticks)))
    uneven = [ticks for ticks in known if not math.isclose(*ticks, rel_tol=1e-3)]
    if not uneven:
        return 1.0
    smooth, whole = min(uneven)  # The coarsest clock makes the largest error.
    return (round(whole) or round(smooth) + 1) / smooth
