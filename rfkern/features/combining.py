"""a·x + b·y + c·noise, by the quickest route that whatever is watching the tensors can follow."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..kernels import library
from ..theory.networks import row_values, state_dtype
from ..theory.scalars import Scalar, checked_time


class Draw(NamedTuple):
    """A step's noise. `keys`, if given, replace `key`."""

    weight: Scalar
    t: Scalar
    key: int
    keys: Tensor | None


def is_watched() -> bool:
    """Whether a tracer or a dispatch mode must see each operator."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._get_tracing_state() is not None
    )


def is_on_hand(t: Any) -> bool:
    """Whether a value is one number that the host can read now.

    A trace keeps numbers as tensors, so that a new one is no reason to compile again.
    """
    if torch.compiler.is_compiling():
        return False
    if isinstance(t, Tensor):
        plain = not (t.requires_grad or is_watched() or _is_transformed())
        return plain and t.is_cpu and t.numel() == 1
    return type(t) is float or np.ndim(t) == 0


def as_number(t: Any) -> float:
    return t.item() if isinstance(t, Tensor | np.ndarray) else t


def time_column(name: str, t: Any, x: Tensor) -> Tensor:
    return number_column(name, checked_time(name, as_number(t)) if is_on_hand(t) else t, x)


def number_column(name: str, value: Any, x: Tensor) -> Tensor:
    """One value or one for each row, on x's device."""
    dtype = state_dtype(x.dtype)
    if isinstance(value, list | tuple | np.ndarray):
        value = torch.as_tensor(value, dtype=dtype, device=x.device)
    elif not isinstance(value, Tensor):
        value = torch.ones((), dtype=dtype, device=x.device) * value
    return row_values(name, value, x).flatten()


def combine(
    x: Tensor, y: Tensor, a: Scalar, b: Scalar, draw: Draw | None, backend: str | None
) -> Tensor:
    """Each weight is a number, or a tensor of one value or of one for each row."""
    columns = [v for v in (a, b, draw and draw.weight) if isinstance(v, Tensor)]
    if _is_transformed() or (columns and any(column.requires_grad for column in columns)):
        return _in_torch(x, y, a, b, draw, backend)
    if draw is None and _both_channels_last(x, y):
        moved = combine(x.movedim(1, -1), y.movedim(1, -1), a, b, None, backend)
        return moved.movedim(-1, 1)
    # The dispatcher costs as much as a small step, so plain tensors go round it.
    plain = type(x) is type(y) is Tensor and not (x.requires_grad or y.requires_grad)
    operators: Any = library if plain and not is_watched() else torch.ops.rfkern
    c, t, key, keys = draw or (0.0, 0.0, 0, None)
    if not columns:
        return operators.step(x, y, float(a), float(b), c, float(t), key, keys, backend)
    if draw is not None and keys is None:
        keys = torch.full((1,), key, dtype=torch.int64, device=x.device)
    records = library.records_of(a, b, c, t, noisy=draw is not None)
    return operators.step_rows(x, y, records, keys, backend)


def _both_channels_last(x: Tensor, y: Tensor) -> bool:
    return (
        not x.is_contiguous()
        and x.ndim > 2
        and x.shape == y.shape
        and all(values.movedim(1, -1).is_contiguous() for values in (x, y))
    )


def _is_transformed() -> bool:
    """Under `torch.func` or forward-mode differentiation, which the operators have no rules for."""
    return not torch.compiler.is_compiling() and (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


def _in_torch(
    x: Tensor, y: Tensor, a: Scalar, b: Scalar, draw: Draw | None, backend: str | None
) -> Tensor:
    def times(weight: Scalar, values: Tensor) -> Tensor:
        weight = row_values("t", weight, x) if isinstance(weight, Tensor) else weight
        return weight * values.to(state_dtype(x.dtype))

    library.check_alike(x, y)
    total = times(a, x) + times(b, y)
    if draw is not None:
        t = time_column("t", draw.t, x).detach()
        seeds = torch.full((1,), draw.key, device=x.device) if draw.keys is None else draw.keys
        zeros = torch.zeros(x.shape, dtype=total.dtype, device=x.device)
        records = library.records_of(0.0, 0.0, 1.0, t, noisy=True)
        with torch.no_grad():
            noise = torch.ops.rfkern.step_rows(zeros, zeros, records, seeds, backend)
        total = total + times(draw.weight, noise)
    return total.to(x.dtype)
