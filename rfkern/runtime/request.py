"""One call's arguments, checked and resolved."""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..kernels.backends import backend_for
from ..kernels.contract import Backend
from ..plan.trace import Action
from ..theory.cond import Cond, per_row
from ..theory.flow import Flow
from ..theory.guidance import PerRow, check_rows, parse_per_row
from ..theory.networks import check_state, state_dtype
from .schedule import Route, Schedule, schedule_for
from .seeds import Seed, parse_seed

Start: TypeAlias = Tensor | Sequence[int]


# Given how many steps are complete and a state of its own, returns the state to go on from.
Host: TypeAlias = Callable[[int, Tensor], Tensor]


class Layout(NamedTuple):
    """All that decides a workspace's buffers, and the launches made on them."""

    backend: Backend
    device: torch.device
    dtype: torch.dtype
    shape: torch.Size
    signature: bytes
    seeds: int  # These three count entries.
    scales: int
    targets: int


class Request(NamedTuple):
    layout: Layout
    schedule: Schedule
    start: Tensor | None
    seed: int | Tensor | None
    scale: float | Tensor | None
    target: Tensor | None
    conds: dict[int, Cond]  # By the number of branches in a network call.
    hosts: dict[Action, Host]
    states: Tensor | None = None  # Where observed states are to be kept.
    on_call: Callable[[], object] | None = None


def make_request(
    flow: Flow,
    route: Route,
    start: Tensor | None,
    shape: torch.Size,
    backend: str | None,
    seed: Seed,
    cond: Cond | None,
    guidance: PerRow | None,
) -> Request:
    dtype, device = flow.placement(start)
    schedule, rows = schedule_for(flow, route), shape[0]
    conds = {1: per_row(cond, rows, device)}
    scale = None
    if flow.guidance is not None:
        conds[2] = flow.guidance.both(conds[1], rows, device)
        scale = flow.guidance.scale if guidance is None else parse_per_row("guidance", guidance)
        check_rows("scale" if guidance is None else "guidance", scale, rows)
    elif guidance is not None:
        raise ValueError("guidance replaces a guided flow's scale. Call flow.guide(...) first.")
    target = None
    if flow.source is not None:
        mean = flow.source.mean_for(shape, torch.empty(0, dtype=state_dtype(dtype), device=device))
        target = mean if flow.source.kind.has_mean else None
    key = None if seed is None and not schedule.plan.noisy else parse_seed(seed, rows)

    entries = [len(v) if isinstance(v, Tensor) else 1 for v in (key, scale)]
    entries.append(0 if target is None else len(target))
    kernel = backend_for(backend, device)
    layout = Layout(kernel, device, dtype, shape, schedule.plan.signature, *entries)
    return Request(layout, schedule, start, key, scale, target, conds, _hosts(flow, schedule))


def _hosts(flow: Flow, schedule: Schedule) -> dict[Action, Host]:
    hosts: dict[Action, Host] = {}
    source, deformation, times = flow.source, flow.deformation, schedule.times
    if source is not None:
        hosts[Action.COLOUR] = lambda _, noise: source.colour(noise)
    if deformation is not None:
        hosts[Action.PUSH] = lambda reached, x: deformation.push(x, times[reached])
        hosts[Action.PULL] = lambda reached, x: deformation.pull(x, times[reached])
    return hosts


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
        size = torch.Size([n if isinstance(n, int) else operator.index(n) for n in shape])
    except TypeError:
        raise TypeError(
            f"{name} must be {other}a shape with the batch first, such as (64, 3, 32, 32), "
            f"not {type(shape).__name__} {shape!r:.40}."
        ) from None
    if not size or any(n < 0 for n in size):
        raise ValueError(f"{name} needs a batch dimension and no negative size, not {tuple(size)}.")
    return size
