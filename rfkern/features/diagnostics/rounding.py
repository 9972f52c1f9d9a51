"""Reads the clock of a network that rounds its time, which a derivative passes over in silence."""

import contextlib
import math
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_CASTS = ("long", "int", "short", "to", "type", "type_as", "as_tensor", "tensor")
_ROUNDINGS = ("round", "floor", "ceil", "trunc")
_QUOTIENTS = ("floor_divide", "floordiv", "ifloordiv", "div")
_REMAINDERS = ("frac", "remainder", "mod", "imod", "fmod")
_OPAQUE = ("bucketize", "searchsorted", "argmin", "item", "float", "tolist", "numpy")
_WATCHED = frozenset((*_CASTS, *_ROUNDINGS, *_QUOTIENTS, *_REMAINDERS, *_OPAQUE))

_STANCE = threading.RLock()


class Ticks(NamedTuple):
    """A value before and after it was rounded. Where the size of a tick is unknown, they agree."""

    smooth: float
    whole: float


class RoundingWatch(TorchFunctionMode):
    """Notes each rounding of what may be a time: one value, or one for each row."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._seen: list[Ticks] = []

    def over(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            with _uncompiled(), self:
                return function(*args, **kwargs)

        return watched

    def take(self) -> list[Ticks]:
        seen, self._seen = self._seen, []
        return seen

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        if name not in _WATCHED:
            return func(*args, **kwargs)
        operands = [*args, *kwargs.values()]
        time = self._time(name, operands)  # First, since `func` may write over it.
        result = func(*args, **kwargs)
        if time is not None and (ticks := _ticks(name, time, operands, kwargs, result)):
            self._seen.append(ticks)
        return result

    def _time(self, name: str, operands: Sequence[Any]) -> float | None:
        value = operands[1 if name == "searchsorted" else 0]
        if not (isinstance(value, Tensor) and value.is_floating_point() and value.numel()):
            return None
        if name == "argmin" and value.ndim in (1, 2):  # Of the distances to a list of times.
            value = value[..., 0] if len(value) == self._rows else value[0]
        first = _first(value)
        alike = value.numel() <= self._rows or bool((value == first).all())
        return first if alike and math.isfinite(first) else None


@contextlib.contextmanager
def _uncompiled() -> Iterator[None]:
    """Compiled code would hide its operators. The stance belongs to the process, hence the lock."""
    if "torch._dynamo" not in sys.modules:
        yield
        return
    with _STANCE, torch.compiler.set_stance("force_eager"):
        yield


def _ticks(
    name: str, time: float, operands: Sequence[Any], kwargs: Mapping[str, Any], result: Any
) -> Ticks | None:
    if name in _OPAQUE:
        return None if name == "float" and isinstance(result, Tensor) else Ticks(time, time)
    if name in _CASTS:
        return Ticks(time, _first(result)) if _is_integral(result) else None
    if name in _ROUNDINGS:
        rate = 10.0 ** kwargs.get("decimals", 0)
        return Ticks(rate * time, rate * _first(result))
    tick = 1.0 if name == "frac" else _first(operands[1])
    if not tick or (name == "div" and not kwargs.get("rounding_mode")):
        return None
    whole = _first(result) if name in _QUOTIENTS else (time - _first(result)) / tick
    return Ticks(time / tick, whole)


def _first(values: Tensor | float) -> float:
    return float(values.detach().flatten()[0] if isinstance(values, Tensor) else values)


def _is_integral(value: object) -> bool:
    if isinstance(value, Tensor):
        return not (value.is_floating_point() or value.is_complex() or value.dtype is torch.bool)
    return isinstance(value, int)


def stretch(early: Sequence[Ticks], late: Sequence[Ticks]) -> float | None:
    """The factor that makes the time between two calls whole ticks. None if no clock ran."""
    if len(early) != len(late):
        return 1.0
    passed = [
        Ticks(abs(after.smooth - before.smooth), abs(after.whole - before.whole))
        for before, after in zip(early, late, strict=True)
        if after.smooth != before.smooth
    ]
    uneven = [ticks for ticks in passed if not math.isclose(*ticks, rel_tol=1e-3)]
    if not uneven:
        return 1.0 if passed else None
    smooth, whole = min(uneven)  # The coarsest clock makes the largest error.
    return (round(whole) or round(smooth) + 1) / smooth
