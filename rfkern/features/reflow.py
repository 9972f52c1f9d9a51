"""Reflow's training pairs: noises, and where the flow itself takes them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.request import parse_shape
from ..runtime.schedule import Route, schedule_for
from ..runtime.seeds import Seed
from ..theory.cond import Cond
from ..theory.flow import Flow, check_flow
from ..theory.methods import Method, Multistep
from ..theory.methods.base import check_method, steps_for
from ..theory.networks import state_dtype
from ..theory.steps import Steps, parse_count
from .ops import noise
from .rows import check_fit, picked
from .sampling import sample

_MULTISTEP, _STEPS = Multistep(), 32


class Pairs(NamedTuple):
    """In the order that `flow_loss` takes them."""

    data: Tensor
    noise: Tensor


def reflow_pairs(
    flow: Flow,
    shape: Sequence[int],
    *,
    steps: Steps | None = None,
    method: Method = _MULTISTEP,
    seed: Seed = None,
    cond: Cond | None = None,
    batch: int | None = None,
    backend: str | None = None,
) -> Pairs:
    """Noises from the flow's source and their samples. Training on them straightens the flow.

    Args:
        shape: Of the result, with the count of pairs first.
        steps: By default 32, or the grid that the method brings.
        method: A deterministic one, so that a sample belongs to its noise.
        batch: The most rows in a network call. By default all. It does not change the noises.

    The other arguments are as for `sample`. The pairs are on the network's device, in float32, or
    in float64 if the network is.
    """
    check_flow(flow)
    check_method(method)
    if flow.deformation is not None:
        raise ValueError("A deformed flow's noise is not its source. Make the pairs before deform.")
    grid = steps_for(method, _STEPS if steps is None and method.grid is None else steps)
    schedule = schedule_for(flow, Route(method, grid, False, False, False))
    if schedule.plan.stochastic:
        raise ValueError(f"reflow_pairs needs a deterministic method, not {method!r}.")
    size, (dtype, device) = parse_shape("shape", shape), flow.placement()
    check_fit(flow, size, cond)

    drawn = noise(size, seed=seed, dtype=state_dtype(dtype), device=device, backend=backend)
    drawn = drawn if flow.source is None else flow.source.colour(drawn)
    mean = 0.0 if flow.source is None else flow.source.mean_for(size, drawn)
    first = flow.interpolation.at(schedule.times[0])
    data = math.hypot(first.alpha, first.beta) * drawn + first.beta * mean
    most = max(size[0], 1) if batch is None else parse_count(batch, "batch")
    for rows in torch.arange(size[0], device="cpu").split(most):
        part, given = picked(flow, size, cond, rows)
        data[rows] = sample(
            part, data[rows], steps=grid, method=method, cond=given, backend=backend
        )
    return Pairs(data, drawn + mean)
