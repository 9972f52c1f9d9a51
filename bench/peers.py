"""The peers' sampling loops, at their fastest settings. Each is None if it is not installed."""

import importlib.util
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

Net: TypeAlias = Callable[[Tensor, Tensor], Tensor]
Loop: TypeAlias = Callable[[Tensor], Tensor]


def installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def diffusers_loop(scheduler: Any, net: Net, blended: Tensor | None = None) -> Loop:
    """A pipeline's loop, without the cost of `set_timesteps` or of searching for the first step.

    With `blended`, that is added to the latents after each step, as inpainting replaces them.
    """
    timesteps = list(scheduler.timesteps)

    def loop(x: Tensor) -> Tensor:
        scheduler.set_begin_index(0)
        scheduler._step_index = None
        for t in timesteps:
            x = scheduler.step(net(x, t), t, x, return_dict=False)[0]
            x = x if blended is None else x + blended
        return x

    return loop


def diffusers_euler(
    net: Net,
    steps: int,
    device: torch.device,
    stochastic: bool = False,
    blended: Tensor | None = None,
) -> Loop | None:
    if not installed("diffusers"):
        return None
    from diffusers import FlowMatchEulerDiscreteScheduler

    scheduler = FlowMatchEulerDiscreteScheduler(stochastic_sampling=stochastic)
    scheduler.set_timesteps(sigmas=np.linspace(1, 0, steps + 1)[:-1], device=device)
    return diffusers_loop(scheduler, net, blended)


def diffusers_unipc(net: Net, steps: int, device: torch.device) -> Loop | None:
    if not installed("diffusers"):
        return None
    from diffusers import UniPCMultistepScheduler

    scheduler = UniPCMultistepScheduler(use_flow_sigmas=True, prediction_type="flow_prediction")
    scheduler.set_timesteps(steps, device=device)
    loop = diffusers_loop(scheduler, net)

    def from_the_start(x: Tensor) -> Tensor:
        scheduler.lower_order_nums, scheduler.last_sample = 0, None
        return loop(x)

    return from_the_start


def rectified_flow(
    sampler: str, net: Net, steps: int, like: Tensor, path: str, **options: Any
) -> Loop | None:
    """`sampler` is the module and class, such as "sde_sampler.SDESampler"."""
    if not installed("rectified_flow"):
        return None
    if "torchvision" not in sys.modules and not installed("torchvision"):
        stub_import("torchvision")  # It is imported only to plot.
    from rectified_flow import RectifiedFlow

    module, name = sampler.split(".")
    with warnings.catch_warnings(action="ignore"):
        flow = RectifiedFlow(like.shape[1:], net, path, device=like.device, dtype=like.dtype)
        kind = getattr(importlib.import_module(f"rectified_flow.samplers.{module}"), name)
        solver = kind(flow, num_steps=steps, record_traj_period=steps + 1, **options)
    return lambda x: solver.sample_loop(x_0=x).x_t


def stub_import(name: str) -> None:
    sys.modules[name] = types.ModuleType(name)
    try:
        importlib.import_module("rectified_flow")
    finally:
        del sys.modules[name]


def flow_matching(net: Net, steps: int, device: torch.device) -> Loop | None:
    if not installed("flow_matching"):
        return None
    from flow_matching.solver import ODESolver

    solver = ODESolver(lambda x, t: net(x, t))
    ends = torch.tensor([0.0, 1.0], device=device)
    return lambda x: solver.sample(x, step_size=1 / steps, method="euler", time_grid=ends)
