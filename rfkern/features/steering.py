"""Sequential Monte Carlo: sample π1(x)·r(x) for a reward with no gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..plan.trace import Action
from ..runtime.request import Start, Varying, parse_start
from ..runtime.seeds import Seed, parse_seed
from ..runtime.untraced import untraced
from ..theory.cond import Cond, map_leaves, per_row
from ..theory.flow import Flow, check_flow
from ..theory.methods import Ancestral, Method
from ..theory.methods.base import check_method
from ..theory.reward import LogReward, check_reward
from ..theory.scalars import checked_number
from ..theory.steps import Steps, parse_count
from .ops import noise
from .rows import with_rows
from .sampler import Sampler
from .swarm import Steered, Swarm

_ANCESTRAL, _STEPS = Ancestral(), 50
# Odd constants that keep the seeds of particles, and of resampling, clear of those that users type.
_PARTICLE_STRIDE, _RESAMPLING = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D


@untraced
def steer(
    flow: Flow,
    start: Start,
    log_reward: LogReward,
    *,
    particles: int,
    steps: Steps | None = None,
    method: Method = _ANCESTRAL,
    seed: Seed = None,
    cond: Cond | None = None,
    threshold: float = 0.5,
    backend: str | None = None,
    progress: bool = False,
) -> Steered:
    """Weighted samples of the flow's data law times a reward, exact in the limit.

    Particles are weighed by the reward of their predicted data at each network call, and resampled.

    Args:
        start: A shape or a state, as for `sample`. Each row is a problem of its own.
        log_reward: From a batch of problems × particles rows, problem by problem, to a value for
            each. −inf rules a sample out. It gets the state's precision, as `tilt_by`'s does.
        particles: For each problem.
        steps: By default 50, or the grid that the method brings.
        method: A stochastic one, so that copies of a particle part again.
        seed: One for the batch, or one for each problem.
        cond: With one entry for each problem, or shared.
        threshold: Resample when the effective size falls below this share of `particles`.
    """
    check_reward(log_reward)
    count, threshold = (
        parse_count(particles, "particles"),
        checked_number("threshold", threshold, 0, 1),
    )
    state, (problems, *one) = parse_start(start)
    check_flow(flow)
    flow = with_rows(flow, problems, 1 + len(one), lambda leaf: _repeated(leaf, count))
    check_method(method)
    steps = _STEPS if steps is None and method.grid is None else steps
    sampler = Sampler(flow, steps=steps, method=method, backend=backend)
    device, key = flow.placement(state)[1], parse_seed(seed, problems)

    keys = key
    if isinstance(key, Tensor) and len(key) == problems:
        keys = (key[:, None] + _PARTICLE_STRIDE * torch.arange(count, device=key.device)).flatten()
    rows = (problems * count, *one) if state is None else _repeated(state, count)
    cond = map_leaves(lambda leaf, _: _repeated(leaf, count), per_row(cond, problems, device))
    request = sampler._request(rows, Varying(keys, cond), weighed=True)
    plan = request.schedule.plan
    if plan.calls > 1 and not plan.stochastic:
        raise ValueError(f"steer needs a stochastic method, such as Ancestral(), not {method!r}.")

    normals = noise(
        (problems, plan.calls), seed=key ^ _RESAMPLING, dtype=torch.float64, device=device
    )
    swarm = Swarm(log_reward, count, threshold, torch.special.ndtr(normals))
    signals = _signals(flow, request.schedule.times)
    as_data = (lambda x: x) if (by := flow.deformation) is None else (lambda x: by.push(x, 1.0))
    request.hosts[Action.WEIGH] = lambda step, data: swarm.advance(as_data(data), signals[step])
    samples = sampler._sample(request, progress, grad=False)
    with torch.no_grad():
        return swarm.finish(samples)


def _signals(flow: Flow, times: Sequence[float]) -> list[float]:
    inner = times if flow.deformation is None else list(map(flow.deformation.inner_time, times))
    points = flow.interpolation.points(inner)
    return [float(now.alpha**2 / (now.alpha**2 + now.beta**2)) for now in points]


def _repeated(leaf: Any, count: int) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    return leaf[:, None].expand(-1, count, *leaf.shape[1:]).flatten(0, 1)
