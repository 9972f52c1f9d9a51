"""A plan made ready for one flow: its table with the network's own times."""

import threading
import weakref
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..plan import record
from ..plan.planner import Plan, plan
from ..theory.flow import Flow
from ..theory.methods import Method
from ..theory.steps import sampling_times

_KEPT_FOR_A_FLOW = 64


@dataclass(frozen=True, eq=False)
class Schedule:
    plan: Plan
    table: Tensor  # In float64, on the host.


# Kept apart from the cache of plans, because `flow.time` may hold on to a whole model.
_schedules: weakref.WeakKeyDictionary[Flow, dict[tuple[object, ...], Schedule]]
_schedules = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def schedule_for(
    flow: Flow, method: Method, steps: int | tuple[float, ...], from_noise: bool, observed: bool
) -> Schedule:
    key = method, steps, from_noise, observed
    with _lock:
        kept = _schedules.setdefault(flow, {})
        schedule = kept.get(key)
    if schedule is None:
        times = sampling_times(steps, flow.reading)
        schedule = _with_network_times(
            plan(flow.reading, method, times, from_noise, observed), flow
        )
        with _lock:
            if len(kept) >= _KEPT_FOR_A_FLOW:
                del kept[next(iter(kept))]
            kept[key] = schedule
    return schedule


def _with_network_times(plan: Plan, flow: Flow) -> Schedule:
    table = plan.table.copy()
    if flow.time is not None:
        calls = (table[:, record.USES].astype(np.int64) & record.TIME) != 0
        times = table[calls, record.NEXT_TIME].tolist()
        table[calls, record.NEXT_TIME] = [flow.map_time(t) for t in times]
    return Schedule(plan, torch.from_numpy(table))
