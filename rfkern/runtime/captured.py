"""One layout's graphs, with the buffers that they read."""

import numbers
from collections.abc import Hashable, Sequence
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from ..kernels.contract import NO_FAILURE
from ..plan import record
from ..plan.planner import Stage
from ..theory.cond import Cond, map_leaves
from ..theory.devices import upload
from ..theory.differentiating import trusting
from ..theory.networks import Network
from .loop import Calls, advance, bind_calls, run
from .recorder import Recorder
from .rehearsal import Rehearsal
from .request import Request
from .weights import Watch
from .workspace import Workspace

# A longer trajectory would take longer to capture than its replays are likely to save.
MOST_UNROLLED_CALLS = 64

_IMMUTABLE = type(None), numbers.Number, str, bytes, Enum, torch.dtype, torch.device


def flatten(request: Request) -> tuple[list[Tensor], Hashable]:
    """The tensors of the conds that the plan uses, and everything else about them."""
    tensors: list[Tensor] = []
    structure: list[tuple[object, ...]] = []

    def note(leaf: Any, path: str) -> None:
        if isinstance(leaf, Tensor):
            tensors.append(leaf)
            structure.append((path, leaf.dtype, leaf.shape))
        elif isinstance(leaf, _IMMUTABLE):
            structure.append((path, type(leaf), leaf))
        else:
            raise TypeError(
                f"{path} is a {type(leaf).__name__}, whose contents a graph cannot follow. "
                "Pass its tensors in a dict, a list or a dataclass."
            )

    for count in request.schedule.plan.branches:
        if cond := request.conds[count]:
            map_leaves(note, cond)
    return tensors, tuple(structure)


def unrolls(request: Request) -> bool:
    """Whether one graph may hold every network call, with nothing for the host between them."""
    plan = request.schedule.plan
    unbroken = len(plan.from_first_call_to_last) == plan.calls
    return unbroken and plan.calls <= MOST_UNROLLED_CALLS and request.on_call is None


class Captured:
    """The first and last stages are launched outside any graph, on the caller's own tensors."""

    def __init__(self, request: Request) -> None:
        self.unrolled = unrolls(request)
        self.space = Workspace(request.layout, request.schedule.plan)
        self.cond_buffers: list[Tensor] = []
        self._conds: dict[int, Cond] = {
            count: map_leaves(self._buffer_for, request.conds[count])
            for count in request.schedule.plan.branches
        }
        self._calls: Calls = {}

    def _buffer_for(self, leaf: Any, path: str) -> Any:
        if isinstance(leaf, Tensor):
            leaf = torch.empty(leaf.shape, dtype=leaf.dtype, device=leaf.device).copy_(leaf)
            self.cond_buffers.append(leaf)
        return leaf

    def capture(
        self, request: Request, plain: Network, net: Network, recorder: Recorder, watch: Watch
    ) -> None:
        """Record `net`, which is `plain` or its compiled form."""
        space, plan = self.space, request.schedule.plan
        space.load(request)
        space.input.zero_()
        space.times.fill_(
            float(request.schedule.table[plan.from_first_call_to_last[0], record.NEXT_TIME])
        )

        rehearsal = Rehearsal(space.layout.device)
        for call in bind_calls(space, plain, self._conds).values():
            call()  # What a network sets up in its first call is no obstacle.
            with trusting():
                rehearsal.run(call)
        watch.extend(rehearsal.modules, rehearsal.tensors.values())
        with trusting():
            self._record(request, bind_calls(space, net, self._conds), recorder)
        watch.settle()

    def _record(self, request: Request, calls: Calls, recorder: Recorder) -> None:
        space, plan = self.space, request.schedule.plan
        first, *between = (plan.stages[number] for number in plan.from_first_call_to_last)
        for call in calls.values():
            call()

        def unrolled(stages: Sequence[Stage] = between) -> Tensor:
            output = advance(space, request, stages, calls[first.action](), calls)
            assert output is not None
            return output

        if self.unrolled:
            space.planes.zero_()
            unrolled(between[:1])  # The kernel is loaded at its first launch.
            self._calls = {first.action: recorder.record(unrolled)}
        else:
            self._calls = {count: recorder.record(call) for count, call in calls.items()}

    def run(self, request: Request, cond_tensors: list[Tensor]) -> Tensor:
        for tensor, buffer in zip(cond_tensors, self.cond_buffers, strict=True):
            upload(tensor, buffer)
        plan = request.schedule.plan
        stages = plan.stages
        if self.unrolled:
            held = plan.from_first_call_to_last
            stages = stages[: held.start + 1] + stages[held.stop :]
        try:
            return run(self.space, request, self._calls, stages)
        except BaseException:
            self.clear_failure()
            raise

    def clear_failure(self) -> None:
        self.space.failure.fill_(NO_FAILURE)
