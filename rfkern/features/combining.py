"""a·x + b·y + c·noise, by the quickest route that whatever is watching the tensors can follow."""

from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..kernels import library
from ..kernels.library import Weights
from ..theory.networks import row_values, state_dtype
from ..theory.scalars import Scalar
from ..theory.watching import is_transformed, is_watched
from .row_weights import Records, column

# A key by value, or else keys on the device.
Keys: TypeAlias = tuple[int, Tensor | None]


def combine(
    x: Tensor,
    y: Tensor,
    weights: Weights | Records,
    keys: Keys | None,
    dtype: torch.dtype,
    backend: str | None,
) -> Tensor:
    """A new tensor of `dtype`, with noise if there are `keys`. An expanded `x` is not copied."""
    # Where a weight is a tensor, so is b.
    by_row = type(weights) is Weights and isinstance(weights.b, Tensor)
    if is_transformed() or (by_row and any(map(_needs_gradient, weights))):
        assert isinstance(weights, Weights)
        return _in_torch(x, y, weights, keys, dtype, backend)
    if keys is None and _both_channels_last(x, y):
        moved = combine(x.movedim(1, -1), y.movedim(1, -1), weights, None, dtype, backend)
        return moved.movedim(-1, 1)
    # The dispatcher costs as much as a small step, so plain tensors go round it.
    plain = type(x) is type(y) is Tensor and not (x.requires_grad or y.requires_grad)
    operators: Any = library if plain and not is_watched() else torch.ops.rfkern
    key, seeds = keys or (0, None)
    if isinstance(weights, Weights) and not by_row:
        a, b, c, t, _ = weights
        return operators.step(x, y, a, b, c, t, key, seeds, dtype, backend)
    table = weights.table if isinstance(weights, Records) else library.records_of(weights)
    return operators.step_rows(x, y, table, keys is not None, key, seeds, dtype, backend)


def _needs_gradient(weight: Scalar) -> bool:
    return isinstance(weight, Tensor) and weight.requires_grad


def _both_channels_last(x: Tensor, y: Tensor) -> bool:
    return (
        not y.is_contiguous()
        and x.ndim > 2
        and x.shape == y.shape
        and all(values.movedim(1, -1).is_contiguous() for values in (library.unexpanded(x), y))
    )


def _in_torch(
    x: Tensor,
    y: Tensor,
    weights: Weights,
    keys: Keys | None,
    dtype: torch.dtype,
    backend: str | None,
) -> Tensor:
    def times(weight: Scalar, values: Tensor) -> Tensor:
        values = values.to(state_dtype(dtype))
        return (row_values("t", weight, values) if isinstance(weight, Tensor) else weight) * values

    library.check_alike(x, y)
    total = times(weights.a, x) + times(weights.b, y)
    if keys is not None:
        zeros = torch.zeros(x.shape, dtype=total.dtype, device=x.device)
        alone = Weights(0.0, 0.0, 1.0, column("t", weights.t, zeros).detach())
        records = library.records_of(alone)
        with torch.no_grad():
            noise = torch.ops.rfkern.step_rows(
                zeros, zeros, records, True, *keys, zeros.dtype, backend
            )
        total = total + times(weights.c, noise)
    return total.to(dtype)
