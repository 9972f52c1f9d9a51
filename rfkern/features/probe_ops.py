"""The two halves of Hutchinson's estimate, around a derivative of your own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels import library
from ..runtime.probing import is_gaussian
from ..runtime.request import parse_shape
from ..runtime.seeds import Seed
from ..theory.networks import check_dtype, check_state
from ..theory.watching import is_watched
from .ops import seeds_for


def probes(
    shape: Sequence[int],
    *,
    seed: Seed,
    draw: int | Tensor = 0,
    distribution: str = "rademacher",
    dtype: torch.dtype | None = None,
    device: torch.device | str | int | None = None,
    backend: str | None = None,
) -> Tensor:
    """Probes of `shape`, which is (count, rows, ...): each ±1, or standard normal.

    Each `draw` gives new ones under the same seed. As a tensor it may change under a graph.
    """
    if dtype is not None:
        check_dtype("dtype", dtype)
    size, like = parse_shape("shape", shape), torch.empty(0, dtype=dtype, device=device)
    which = _which(size, like, seed, draw, distribution)
    operator: Any = torch.ops.rfkern.probes if is_watched() else library.probes
    return operator(size, like.dtype, like.device, *which, backend)


def probe_dot(
    values: Tensor,
    *,
    seed: Seed,
    draw: int | Tensor = 0,
    distribution: str = "rademacher",
    backend: str | None = None,
) -> Tensor:
    """The sum of `probes(values.shape, ...) * values` over each row, of shape (count, rows).

    The probes are made again from the seed, and never read. The sum is in at least float32.
    """
    check_state("values", values)
    which = _which(values.shape, values, seed, draw, distribution)
    plain = type(values) is Tensor and not (values.requires_grad or is_watched())
    operator: Any = library.probe_dot if plain else torch.ops.rfkern.probe_dot
    return operator(values, *which, backend)


def _which(
    shape: torch.Size, like: Tensor, seed: Seed, draw: int | Tensor, distribution: str
) -> tuple[object, ...]:
    if len(shape) < 2:
        raise ValueError(f"Probes have the shape (count, rows, ...), not {tuple(shape)}.")
    if seed is None:
        raise TypeError("seed must be given, since `probes` and `probe_dot` need the same one.")
    if isinstance(draw, Tensor) and draw.numel() == 1 and not draw.is_floating_point():
        draws: tuple[int, Tensor | None] = 0, draw.to(like.device, torch.int64).reshape(1)
    elif isinstance(draw, int | np.integer) and 0 <= draw < 2**32:
        draws = int(draw), None
    else:
        raise ValueError(f"draw must be one integer from 0 to 2³² − 1, not {draw!r:.40}.")
    return *seeds_for(seed, shape[1], like), *draws, is_gaussian(distribution)
