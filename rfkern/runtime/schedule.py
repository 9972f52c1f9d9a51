"""A plan made ready for one flow: its grid, and its table with the network's own times."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..plan import record
from ..plan.planner import Plan, plan, probed, stacked
from ..plan.quadrature import quadrature
from ..plan.trace import Brief
from ..theory.flow import Flow
from ..theory.methods import Method
from ..theory.source import SourceKind
from ..theory.steps import grid_on

_KEPT_FOR_A_FLOW = 128
_MOST_KEPT_BYTES = 2**26


class Route(NamedTuple):
    """What is asked of a flow."""

    method: Method
    steps: int | tuple[float, ...]
    from_noise: bool
    observed: bool
    inverted: bool
    weighed: bool = False
    etas: tuple[float, ...] = ()  # Of a tilt. The table is not linear in η, so each has its own.
    probed: bool = False


@dataclass(frozen=True, eq=False)
class Schedule:
    plan: Plan
    times: tuple[float, ...]  # As the user counts them, in the order of the run.
    table: Tensor  # In float64, on the host.
    # With a row for each table: the weights of the probed calls, and the quadrature's constant.
    weights: Tensor | None = None
    constants: Tensor | None = None


def schedule_for(flow: Flow, route: Route) -> Schedule:
    kept = flow.cache
    schedule = kept.get(route)
    if schedule is None:
        size = sum(old.table.nbytes for old in list(kept.values()))
        if len(kept) >= _KEPT_FOR_A_FLOW or size > _MOST_KEPT_BYTES:
            kept.clear()
        schedule = kept[route] = _make(flow, route)
    return schedule


def _make(flow: Flow, route: Route) -> Schedule:
    span, deformation = flow.span, flow.deformation
    steps = route.steps
    if route.method.grid is not None and deformation is not None and not isinstance(steps, int):
        steps = tuple(map(deformation.outer_time, steps))  # A method sees the undeformed times.
    times = grid_on(span, flow.prediction, steps, route.inverted)
    times = times[::-1] if route.inverted else times
    inner = times if deformation is None else tuple(map(deformation.inner_time, times))
    source = SourceKind() if flow.source is None else flow.source.kind
    from_data = route.inverted and isinstance(route.steps, int) and times[0] < span.end
    ends = route.from_noise, route.observed, source, deformation is not None, from_data
    brief = Brief(flow.reading, route.method, inner, *ends, weighed=route.weighed)
    weights = constants = None
    if route.probed:  # First, since it names the trouble with a stochastic method.
        rules = [quadrature(brief._replace(eta=eta)) for eta in route.etas or (None,)]
        constants, weights = (torch.from_numpy(np.array(part)) for part in zip(*rules, strict=True))
    if route.etas:
        # Some η, such as 0, need fewer operands. They get the usual launches, and so its graph.
        typical, *plans = (plan(brief._replace(eta=eta)) for eta in (1.0, *route.etas))
        made = stacked(plans, typical)
    else:
        made = plan(brief)

    table = made.table.copy()
    if flow.time is not None:
        calls = (table[:, record.USES].astype(np.int64) & record.TIME) != 0
        called_at = table[calls, record.NEXT_TIME].tolist()
        table[calls, record.NEXT_TIME] = [flow.network_time(t) for t in called_at]
    if weights is not None:
        wanted = (weights.abs() > 1e-13 * weights.abs().max()).any(dim=0)
        made, weights = probed(made, wanted.tolist()), weights[:, wanted]
    times = (span.end, *times[1:]) if from_data else times
    return Schedule(made, times, torch.from_numpy(table), weights, constants)
