"""One call's arguments, checked and resolved."""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..kernels.contract import Backend
from ..theory.cond import Cond
from ..theory.networks import check_state
from .schedule import Schedule

Start: TypeAlias = Tensor | Sequence[int]


class Layout(NamedTuple):
    """All that decides a workspace's buffers, and the launches made on them."""

    backend: Backend
    device: torch.device
    dtype: torch.dtype
    shape: torch.Size
    signature: bytes
    seeds: int
    scales: int


class Observer(NamedTuple):
    """Watches the state at each time of the grid, numbered from 0."""

    buffer: Callable[[int], Tensor]  # Where the kernel is to put it.
    seen: Callable[[int, Tensor], Tensor]  # Returns the state to go on from.


class Request(NamedTuple):
    layout: Layout
    schedule: Schedule
    start: Tensor | None
    seed: int | Tensor | None
    scale: float | Tensor | None
    conds: dict[int, Cond]  # By the number of branches in a network call.
    observer: Observer | None = None
    on_call: Callable[[], object] | None = None


def parse_start(start: Start) -> tuple[Tensor | None, torch.Size]:
    """The starting state, if one is given, and its shape."""
    if isinstance(start, Tensor):
        check_state("start", start)
        return start, start.shape
    return None, parse_shape("start", start, "a tensor or ")


def parse_shape(name: str, shape: Sequence[int], other: str = "") -> torch.Size:
    try:
        if not isinstance(shape, tuple | list):
            raise TypeError
        size = torch.Size(map(operator.index, shape))
    except TypeError:
        raise TypeError(
            f"{name} must be {other}a shape with the batch first, such as (64, 3, 32, 32), "
            f"not {type(shape).__name__} {shape!r:.40}."
        ) from None
    if not size or min(size) < 0:
        raise ValueError(f"{name} needs a batch dimension and no negative size, not {tuple(size)}.")
    return size
