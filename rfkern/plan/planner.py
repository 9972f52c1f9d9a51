"""From traced stages to a table: which forms stay live, in which planes, and their weights."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from ..theory.interpolations import Interpolation
from ..theory.methods import Method
from ..theory.readings import Reading
from . import record
from .forms import Form
from .liveness import liveness
from .trace import PROBED, Action, Brief, TracedStage, trace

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
    branches: tuple[Action, ...]  # The kinds of network call that it makes.

    @cached_property
    def signature(self) -> bytes:
        """Equal for plans with the same launches after the first."""
        sizes = np.array([self.planes, self.stages[-1].needs])
        return sizes.tobytes() + bytes(stage.action for stage in self.stages)

    @cached_property
    def noisy(self) -> bool:
        return any(stage.needs & record.NOISE for stage in self.stages[:2])

    @property
    def stochastic(self) -> bool:
        """Whether a step draws noise, as the start may too."""
        drawing = (self.table[:, record.USES].astype(int) & record.NOISE) != 0
        return bool((self.table[drawing, record.DRAW] >= record.STEP_STREAM).any())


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
        branches=tuple(action for action in _ACTION_FLAGS if action in actions),
    )


_cached_plan = functools.lru_cache(maxsize=128)(make_plan)


def stacked(plans: Sequence[Plan], typical: Plan) -> Plan:
    """Plans of the same actions, table after table, with launches that cover `typical` too."""
    every = [typical, *plans]
    first, rest = (record.covering([one.stages[i].needs for one in every]) for i in (0, -1))
    stages = tuple(s._replace(needs=rest if s.number else first) for s in typical.stages)
    table, planes = np.concatenate([one.table for one in plans]), max(one.planes for one in every)
    # η = 0 reads the target too, with no weight, so that its rows can run beside the others.
    uses = table[:, record.USES].astype(np.int64).reshape(len(plans), -1)
    table[:, record.USES] = (uses | [s.needs & record.TARGET for s in stages]).flatten()
    return dataclasses.replace(typical, table=table, stages=stages, planes=planes)


def probed(made: Plan, wanted: Iterable[bool]) -> Plan:
    """The plan, with the divergence taken in each network call that is `wanted`."""
    flags, probing = iter(wanted), {call: probe for probe, call in PROBED.items()}
    stages = tuple(
        s._replace(action=probing[s.action]) if s.action in probing and next(flags) else s
        for s in made.stages
    )
    return dataclasses.replace(made, stages=stages)


def _tabulate(stages: list[TracedStage]) -> tuple[npt.NDArray[np.float64], int]:
    stored, last_read = liveness(stages)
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
