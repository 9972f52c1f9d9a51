"""From traced stages to a table: which forms stay live, in which planes, and their weights."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from ..theory.interpolations import Interpolation
from ..theory.methods import Method
from ..theory.readings import Reading
from . import record
from .forms import Form
from .trace import Action, Brief, TracedStage, trace

_OPERAND_FLAGS = {
    record.ON_SOURCE: record.SOURCE,
    record.ON_TARGET: record.TARGET,
    record.ON_NOISE: record.NOISE,
}
_ACTION_FLAGS = {Action.CALL: record.TIME, Action.CALL_GUIDED: record.TIME | record.DOUBLED}


class Stage(NamedTuple):
    """What the host needs to run one launch."""

    number: int
    needs: int  # Covers the stage's `uses`, and is the same for all stages but the first.
    action: Action
    step: int
    reached: int


@dataclass(frozen=True, eq=False)
class Plan:
    """A run as a table of float64 records. Its network times are ours, not yet the network's."""

    table: npt.NDArray[np.float64]
    stages: tuple[Stage, ...]
    planes: int
    calls: int
    from_first_call_to_last: range
    noisy: bool
    branches: tuple[Action, ...]  # The kinds of network call that it makes.
    signature: bytes  # Equal for plans with the same launches after the first.


def plan(brief: Brief) -> Plan:
    """Cached by value, unless it holds a user's function: that might keep a whole model alive."""
    return (make_plan if any(map(_holds_function, brief[:2])) else _cached_plan)(brief)


def _holds_function(value: object) -> bool:
    if isinstance(value, Method | Reading | Interpolation):
        return any(map(_holds_function, vars(value).values()))
    return callable(value)


def make_plan(brief: Brief) -> Plan:
    traced = trace(brief)
    table, planes = _tabulate(traced)
    broken = ~np.isfinite(table).all(axis=1)
    if broken.any():
        t = brief.times[max(traced[broken.argmax()].step, 0)]
        raise ValueError(
            f"{brief.method!r} has a coefficient that is not finite in the step from t={t:g}."
        )
    table.flags.writeable = False

    first, *rest = table[:, record.USES].astype(int).tolist()
    needs = [first, *[record.covering(rest)] * len(rest)] if rest else [first]
    stages = tuple(
        Stage(i, needs[i], stage.action, stage.step, stage.reached)
        for i, stage in enumerate(traced)
    )
    actions = [stage.action for stage in traced]
    calls = [number for number, action in enumerate(actions) if action in _ACTION_FLAGS]
    return Plan(
        table,
        stages,
        planes,
        calls=len(calls),
        from_first_call_to_last=range(calls[0], calls[-1] + 1) if calls else range(0),
        noisy=bool((first | needs[-1]) & record.NOISE),
        branches=tuple(action for action in _ACTION_FLAGS if action in actions),
        signature=np.array([planes, needs[-1]]).tobytes() + bytes(actions),
    )


_cached_plan = functools.lru_cache(maxsize=128)(make_plan)


def _liveness(stages: list[TracedStage]) -> tuple[list[list[Form]], dict[Form, int]]:
    """The forms that each stage must store, and the last stage that reads each of them."""
    stored: list[list[Form]] = [[] for _ in stages]
    last_read: dict[Form, int] = {}
    for index in reversed(range(len(stages))):
        for terms in (stages[index].dest, *(form.terms for form in stored[index])):
            for operand in terms:
                if isinstance(operand, Form) and operand not in last_read:
                    last_read[operand] = index
                    stored[operand.stage].append(operand)
    return stored, last_read


def _tabulate(stages: list[TracedStage]) -> tuple[npt.NDArray[np.float64], int]:
    stored, last_read = _liveness(stages)
    table = np.zeros((len(stages), record.WORDS))
    plane_of: dict[Form, int] = {}
    free: list[int] = []
    planes = 0
    guided = False
    for index, (stage, writes) in enumerate(zip(stages, stored, strict=True)):
        outputs = stage.dest, *(form.terms for form in writes)
        reads = list({op: None for terms in outputs for op in terms if isinstance(op, Form)})
        _check_size(len(reads), len(writes))
        # A kernel loads before it stores, so a plane read for the last time can be written at once.
        free += [plane_of[form] for form in reads if last_read[form] == index]
        for form in writes:
            plane_of[form] = free.pop() if free else planes
            planes = max(planes, plane_of[form] + 1)
        table[index] = _record(stage, reads, writes, plane_of, guided)
        guided = stage.action is Action.CALL_GUIDED
    return table, planes


def _record(
    stage: TracedStage,
    reads: list[Form],
    writes: list[Form],
    plane_of: dict[Form, int],
    guided: bool,
) -> list[float]:
    words = [0.0] * record.WORDS
    flags = _ACTION_FLAGS.get(stage.action, 0)
    for output, terms in enumerate((stage.dest, *(form.terms for form in writes))):
        start = record.OUTPUTS + output * record.OUTPUT_WORDS
        if output:
            words[start + record.PLANE] = plane_of[writes[output - 1]]
        for operand, weight in terms.items():
            if isinstance(operand, Form):
                words[start + record.ON_PLANES + reads.index(operand)] = weight
            else:
                words[start + operand] = weight
                flags |= _OPERAND_FLAGS[operand]
    if guided and flags & record.SOURCE:
        flags |= record.GUIDED
    words[record.USES] = record.uses(flags, len(reads), len(writes))
    words[record.NOISE_TIME], words[record.DRAW] = stage.counter or (0.0, 0)
    words[record.NEXT_TIME] = stage.time
    words[record.READS : record.READS + len(reads)] = [plane_of[form] for form in reads]
    return words


def _check_size(reads: int, writes: int) -> None:
    if reads > record.MAX_READS or writes > record.MAX_WRITES:
        raise ValueError(
            f"Between two network calls the method reads {reads} earlier values and keeps {writes} "
            f"new ones. The limits are {record.MAX_READS} and {record.MAX_WRITES}: add values up "
            "before the next call, where it needs only their sum."
        )
