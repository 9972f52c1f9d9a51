"""Notices a network that rounds its time, which a derivative would pass over in silence."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...theory.differentiating import carries_derivative
from ...theory.networks import Network

_STEPPED = frozenset(
    ("round", "floor", "ceil", "trunc", "floor_divide", "floordiv", "bucketize", "searchsorted")
)
_CASTS = frozenset(("long", "int", "short", "to", "type", "type_as"))


class RoundingWatch(TorchFunctionMode):
    """Stands for a network in forward mode. A time is a value a row that has a derivative."""

    def __init__(self, net: Network) -> None:
        self.wrapped_network, self.rounded, self._rows = net, False, 0

    def __call__(self, x: Tensor, t: Tensor, **cond: Any) -> Tensor:
        self._rows = len(t)
        with self:
            return self.wrapped_network(x, t, **cond)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        result, stepped = func(*args, **kwargs), name in _STEPPED or kwargs.get("rounding_mode")
        if stepped or (name in _CASTS and _is_integral(result)):
            self.rounded |= any(map(self._is_time, args))
        return result

    def _is_time(self, value: object) -> bool:
        if not isinstance(value, Tensor) or value.numel() > self._rows:
            return False
        return carries_derivative(value, forward_only=True)


def _is_integral(value: object) -> bool:
    if isinstance(value, Tensor):
        return not (value.is_floating_point() or value.is_complex())
    return isinstance(value, int)
