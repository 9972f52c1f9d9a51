"""Runs a plan inside a loop that someone else owns: each network output is one launch."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.native import current_stream
from ..plan import record
from ..plan.planner import Plan
from .pool import Pool
from .request import Request
from .workspace import Workspace

_SAME = 1e-12


class Stepper:
    """One run of a request whose every action is a network call.

    The caller holds the network's input, in the layout's dtype, and the planes hold it in the
    state's. They part when the caller edits or replaces its tensor, and `step` joins them again.
    """

    def __init__(self, request: Request, pool: Pool) -> None:
        layout, self._plan = request.layout, request.schedule.plan
        stream = current_stream(layout.device.index) if layout.device.type == "cuda" else 0
        self._pool, self._key = pool, (layout, stream)
        self._space = pool.take(self._key) or Workspace(layout, self._plan)
        self._space.load(request)
        self._stages, self._next = self._plan.stages, 0
        self._given: Tensor | None = None
        self._version = 0

    def continues(self, x: Tensor, dtype: torch.dtype) -> bool:
        """Whether this run's buffers serve a step from `x` to a result of `dtype`."""
        layout = self._space.layout
        return dtype is layout.dtype and (
            x is self._given or (x.shape == layout.shape and x.device == layout.device)
        )

    def step(self, output: Tensor, x: Tensor) -> Tensor:
        """The next input, or the result, as a new tensor. `output` is the network's for `x`."""
        space, head = self._space, None
        if x is not self._given or x._version != self._version:
            if self._next:
                exact = x.dtype is space.layout.dtype is space.state_dtype and x.numel()
                head = _heads(self._plan).get(self._next) if exact else None
                if head is None:
                    self._adopt(x)
            elif calls_at_start(self._plan):
                space.step(0, self._stages[0].needs, space.as_source(x, x.shape), space.input)
                self._next = 1
            else:
                output = x  # The call was not one of the plan's, whose first input is made now.
        source = space.as_source(output, space.layout.shape)
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):  # Or it would have no version to betray an edit.
                result = torch.empty_like(space.input)
        else:
            result = torch.empty_like(space.input)
        if head is None:
            space.step(self._next, self._stages[self._next].needs, source, result)
            self._given, self._version = result, result._version
        else:
            x = space.as_source(x, x.shape)
            space.layout.backend.immediate(head, space.seeds, source, x, result)
            self._given = None  # The planes are stale now, so later steps must come this way too.
        self._next += 1
        if self._next == len(self._stages):
            self._pool.put(self._key, space)
        return result

    def _adopt(self, x: Tensor) -> None:
        space, holder = self._space, _holder(self._plan, self._next - 1)
        if holder is None:
            return
        plane = self._planes[holder.plane]
        if holder.factor == 1 and not holder.on_target:
            self._overwrite(plane, x)
            return
        offset = holder.on_target * space.target if holder.on_target else 0.0
        held = holder.factor * plane + offset
        self._overwrite(held, x)
        torch.div(held - offset, holder.factor, out=plane)

    def _overwrite(self, held: Tensor, x: Tensor) -> None:
        """Copy `x`, but where it is only `held` rounded, as it was given or since, keep that."""
        layout = self._space.layout
        coarser = layout.dtype if layout.dtype.itemsize < x.dtype.itemsize else x.dtype
        if coarser.itemsize >= held.dtype.itemsize:
            held.copy_(x)
        else:
            layout.backend.merge(held, x, coarser)

    @functools.cached_property
    def _planes(self) -> list[Tensor]:
        shape = self._space.layout.shape
        return [plane[: shape.numel()].view(shape) for plane in self._space.planes]


def calls_at_start(plan: Plan) -> bool:
    """Whether the network's first input is the starting state as it is. A tilt's is not."""
    on_source, *others = plan.table[0, record.OUTPUTS : record.OUTPUTS + record.PLANE].tolist()
    return abs(on_source - 1) < _SAME and not any(others)


class _Holder(NamedTuple):
    """A stage's destination is `factor` times this plane, plus `on_target` times the target."""

    plane: int
    factor: float
    on_target: float


@functools.lru_cache(maxsize=1024)
def _holder(plan: Plan, stage: int) -> _Holder | None:
    """None if no later stage reads the destination, as for the inner calls of Runge–Kutta."""
    words = plan.table[stage].tolist()
    dest = words[record.OUTPUTS : record.OUTPUTS + record.OUTPUT_WORDS]
    own = [word for word in range(len(dest)) if word not in (record.ON_TARGET, record.PLANE)]
    largest = max(own, key=lambda word: abs(dest[word]))
    for plane, terms in _planes_after(words):
        if not (dest[largest] and terms[largest]):
            continue
        factor = dest[largest] / terms[largest]
        if all(abs(dest[w] - factor * terms[w]) <= _SAME * abs(dest[largest]) for w in own):
            return _Holder(plane, factor, dest[record.ON_TARGET] - factor * terms[record.ON_TARGET])
    return None


@functools.lru_cache(maxsize=64)
def _heads(plan: Plan) -> dict[int, list[float]]:
    """The last stages that need only the network's input, as short records with that as target."""
    heads = {}
    for stage in range(len(plan.stages) - 1, 0, -1):
        words, holder = plan.table[stage].tolist(), _holder(plan, stage - 1)
        uses = int(words[record.USES])
        reads = words[record.READS : record.READS + record.reads_of(uses)]
        if holder is None or holder.on_target or uses & record.TARGET or reads != [holder.plane]:
            break
        head = heads[stage] = words[: record.SHORT_WORDS]
        head[record.USES] = uses & (record.SOURCE | record.NOISE) | record.TARGET
        on_plane = words[record.OUTPUTS + record.ON_PLANES]
        head[record.OUTPUTS + record.ON_TARGET] = on_plane / holder.factor
    return heads


def _planes_after(words: list[float]) -> Iterator[tuple[int, list[float]]]:
    """Each plane that a stage touches, with what it then holds in the stage's operands."""
    uses, written = int(words[record.USES]), set()
    for output in range(1, 1 + record.writes_of(uses)):
        start = record.OUTPUTS + output * record.OUTPUT_WORDS
        written.add(words[start + record.PLANE])
        yield int(words[start + record.PLANE]), words[start : start + record.OUTPUT_WORDS]
    for read in range(record.reads_of(uses)):
        if (plane := words[record.READS + read]) not in written:
            itself = [float(w == record.ON_PLANES + read) for w in range(record.OUTPUT_WORDS)]
            yield int(plane), itself
