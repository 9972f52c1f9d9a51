"""diffusers' multistep schedulers, run on a grid of ours."""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

import rfkern as rf
from rfkern.theory.cond import Cond

Options: TypeAlias = dict[str, Any]

# Both work in log α/β, which is infinite at the ends of a grid. The first margin is UniPC's own.
# The second stands for 0, at which its `bh1` and noise-prediction forms return NaN.
_LEAST_ALPHA = 1e-6
_LEAST_BETA = 1e-12


def _product(**choices: Sequence[Any]) -> list[Options]:
    return [dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values())]


# Thresholding and the SDE forms are left out, since they solve another equation.
SETTINGS = {
    "UniPC": _product(
        solver_order=(1, 2, 3),
        solver_type=("bh1", "bh2"),
        predict_x0=(True, False),
        disable_corrector=([], [0]),
    ),
    "DPM-Solver++": [
        *_product(solver_order=(1,)),
        *_product(solver_order=(2, 3), solver_type=("midpoint", "heun")),
        *_product(solver_order=(3,), solver_type=("midpoint", "heun"), lower_order_final=(False,)),
    ],
}


def _scheduler(peer: str, options: Options, flow: rf.Flow, times: Sequence[float]) -> Any:
    """The scheduler on `times`, for a flow that is straight or has α² + β² = 1."""
    from diffusers import DPMSolverMultistepScheduler, UniPCMultistepScheduler

    kind = UniPCMultistepScheduler if peer == "UniPC" else DPMSolverMultistepScheduler
    straight = flow.interpolation == rf.Straight()
    scheduler = kind(prediction_type="sample", use_flow_sigmas=straight, **options)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        scheduler.set_timesteps(len(times) - 1)
    levels = []
    for now in flow.interpolation.points(times):
        alpha, beta = max(float(now.alpha), _LEAST_ALPHA), max(float(now.beta), _LEAST_BETA)
        levels.append(beta / (alpha + beta) if straight else beta / alpha)
    scheduler.sigmas = torch.tensor(levels, dtype=torch.float64)
    scheduler.set_begin_index(0)
    return scheduler


def sample(
    peer: str, options: Options, flow: rf.Flow, x: Tensor, times: Sequence[float], cond: Cond | None
) -> Tensor:
    """The peer's sample from the noise `x`, at one network call a step."""
    scheduler, x = _scheduler(peer, options, flow, times), x.double()
    for t, timestep in zip(times[:-1], scheduler.timesteps, strict=True):
        data = flow.predict(x, max(t, _LEAST_ALPHA), cond).data
        x = scheduler.step(data.double(), timestep, x, return_dict=False)[0]
    return x
