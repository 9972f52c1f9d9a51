"""Runs requests by calling the network from Python."""

from collections.abc import Callable
from typing import TypeAlias, TypeVar

import torch
from torch import Tensor

from ..kernels.native import current_stream
from ..theory.networks import Network
from .loop import bind_calls, run
from .pool import Pool
from .request import Request
from .workspace import Workspace

Outcome = TypeVar("Outcome")

# Reads the failure flag, or arranges to, while the run still has its workspace.
Finish: TypeAlias = Callable[[Tensor, Workspace, Request], Outcome]


def run_eagerly(net: Network, request: Request, pool: Pool, finish: Finish[Outcome]) -> Outcome:
    layout, plan = request.layout, request.schedule.plan
    # Work on one stream is ordered, so a workspace may be reused there before the device is done.
    key = layout, current_stream(layout.device.index) if layout.device.type == "cuda" else 0
    space = pool.take(key) or Workspace(layout, plan)
    with torch.no_grad():
        result = run(space, request, bind_calls(space, net, request.conds), plan.stages)
    outcome = finish(result, space, request)
    pool.put(key, space)
    return outcome


def run_with_grad(net: Network, request: Request, finish: Finish[Outcome]) -> Outcome:
    """Autograd records the buffers' history, so they serve this run alone."""
    if torch.is_inference_mode_enabled():
        raise ValueError("grad=True needs autograd, which torch.inference_mode() turns off.")
    plan = request.schedule.plan
    with torch.enable_grad():
        space = Workspace(request.layout, plan)
        result = run(space, request, bind_calls(space, net, request.conds), plan.stages)
    return finish(result, space, request)
