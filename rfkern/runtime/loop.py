"""The step loop: launch a stage, then hand its destination to the network or to the host."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from ..plan.planner import Stage
from ..plan.trace import PROBED, Action
from ..theory.cond import Cond
from ..theory.networks import Network
from .request import Request
from .tally import Tally
from .workspace import Workspace

# The network's output for what is in the workspace, by the action that asks for it.
Calls: TypeAlias = Mapping[int, Callable[[], Tensor]]


def bind_calls(space: Workspace, net: Network, conds: Mapping[int, Cond]) -> Calls:
    def bind(count: Action, tally: Tally | None = None) -> Callable[[], Tensor]:
        (x, t), cond, as_source = space.arguments[count], conds[count], space.as_source
        shape = x.shape
        if not shape.numel():  # Many networks cannot take an empty batch, and none need to.
            return lambda: x
        if tally is not None:
            return lambda: as_source(tally.call(net, x, t, cond), shape)
        # New aliases, so that a network's `requires_grad_` or `unsqueeze_` lasts for one call.
        alias = Tensor.clone if torch.is_grad_enabled() else Tensor.detach
        return lambda: as_source(net(alias(x), alias(t), **cond), shape)

    calls: dict[int, Callable[[], Tensor]] = {count: bind(count) for count in space.arguments}
    if space.tally is not None:
        calls |= {action: bind(PROBED[action], space.tally) for action in space.tally.actions}
    return calls


def advance(
    space: Workspace, request: Request, stages: Sequence[Stage], source: Tensor | None, calls: Calls
) -> Tensor | None:
    """Run stages that each hand something to the network or the host. Returns the last answer."""
    step, net_input = space.step, space.input
    for number, needs, action, _, reached in stages:
        if action in calls:
            step(number, needs, source, net_input)
            del source  # The network may want its memory.
            source = calls[action]()
        else:
            state = _buffer(space, request, action, reached)
            step(number, needs, source, state)
            answer = request.hosts[action](reached, state)
            if action is Action.WEIGH:
                space.reorder(answer)
                source = state
            else:
                source = space.as_source(answer, space.layout.shape, "callback")
    return source


def run(space: Workspace, request: Request, calls: Calls, stages: Sequence[Stage]) -> Tensor:
    """A whole trajectory, into a new tensor. The last stage writes it."""
    start, layout = request.start, space.layout
    space.load(request)
    if request.on_call is not None:
        calls = {count: _followed_by(call, request.on_call) for count, call in calls.items()}
    source = None if start is None else space.as_source(start, layout.shape)
    source = advance(space, request, stages[:-1], source, calls)
    if request.sums is not None and space.tally is not None:
        request.sums.copy_(space.tally.sums)

    dtype = layout.dtype if start is None else start.dtype
    written = dtype if dtype in space.dtypes else space.state_dtype
    result = torch.empty(layout.shape, dtype=written, device=layout.device)
    space.step(stages[-1].number, stages[-1].needs, source, result)
    if start is None or (written == dtype and start.is_contiguous()):
        return result
    return torch.empty_like(start, device=layout.device).copy_(result)


def _buffer(space: Workspace, request: Request, action: Action, reached: int) -> Tensor:
    if action is Action.OBSERVE and request.states is not None:
        return request.states[reached]
    return torch.empty(space.layout.shape, dtype=space.state_dtype, device=space.layout.device)


def _followed_by(call: Callable[[], Tensor], notify: Callable[[], object]) -> Callable[[], Tensor]:
    def call_and_notify() -> Tensor:
        output = call()
        notify()
        return output

    return call_and_notify
