"""Sequential Monte Carlo: sample π1(x)·r(x) for a reward with no gradient."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..plan.trace import Action
from ..runtime.request import Start, Varying, parse_start
from ..runtime.seeds import Seed, parse_seed
from ..runtime.untraced import untraced
from ..theory.cond import Cond, map_leaves, per_row
from ..theory.flow import Flow
from ..theory.methods import Ancestral, Method
from ..theory.reward import LogReward, log_rewards
from ..theory.scalars import checked_number
from ..theory.steps import Steps, parse_count
from .ops import noise
from .sampler import Sampler

_ANCESTRAL = Ancestral()
# Odd constants that keep the seeds of particles, and of resampling, clear of those that users type.
_PARTICLE_STRIDE, _RESAMPLING = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D


class Steered(NamedTuple):
    """Weighted particles for each problem."""

    samples: Tensor  # (problems, particles, *sample shape)
    weights: Tensor  # (problems, particles); each problem's add up to 1.
    effective_sizes: Tensor  # (problems, network calls + 1); the last is that of `weights`.
    log_mean_reward: Tensor  # (problems,): an estimate of log E[r(X1)].


@untraced
def steer(
    flow: Flow,
    start: Start,
    log_reward: LogReward,
    *,
    particles: int,
    steps: Steps = 50,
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
            each. −inf rules a sample out.
        particles: For each problem.
        method: A stochastic one, so that copies of a particle part again.
        seed: One for the batch, or one for each problem.
        cond: With one entry for each problem, or shared.
        threshold: Resample when the effective size falls below this share of `particles`.
    """
    if not callable(log_reward):
        raise TypeError(f"log_reward must be a function, not {type(log_reward).__name__}.")
    count, threshold = (
        parse_count(particles, "particles"),
        checked_number("threshold", threshold, 0, 1),
    )
    sampler = Sampler(flow, steps=steps, method=method, backend=backend)
    state, (problems, *one) = parse_start(start)
    device, key = flow.placement(state)[1], parse_seed(seed, problems)

    def repeated(leaf: Any, path: str = "") -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        return leaf[:, None].expand(-1, count, *leaf.shape[1:]).flatten(0, 1)

    keys = key
    if isinstance(key, Tensor) and len(key) == problems:
        keys = (key[:, None] + _PARTICLE_STRIDE * torch.arange(count, device=key.device)).flatten()
    rows = (problems * count, *one) if state is None else repeated(state)
    cond = map_leaves(repeated, per_row(cond, problems, device))
    request = sampler._request(rows, Varying(keys, cond), weighed=True)
    plan = request.schedule.plan
    if plan.calls > 1 and not plan.stochastic:
        raise ValueError(f"steer needs a stochastic method, such as Ancestral(), not {method!r}.")

    normals = noise(
        (problems, plan.calls), seed=key ^ _RESAMPLING, dtype=torch.float64, device=device
    )
    swarm = _Swarm(log_reward, count, threshold, torch.special.ndtr(normals))
    as_data = (lambda x: x) if (by := flow.deformation) is None else (lambda x: by.push(x, 1.0))
    request.hosts[Action.WEIGH] = lambda _, data: swarm.advance(as_data(data))
    samples = sampler._sample(request, progress, grad=False)
    with torch.no_grad():
        return swarm.finish(samples)


class _Swarm:
    """Each weight is a ratio of the rewards at two calls, so their product is the last reward."""

    def __init__(
        self, log_reward: LogReward, count: int, threshold: float, uniforms: Tensor
    ) -> None:
        self._log_reward, self._threshold, self._uniforms = log_reward, threshold, uniforms
        self._counted = uniforms.new_zeros(len(uniforms), count)  # The log reward weighed so far.
        self._log_weights = torch.full_like(self._counted, -math.log(count))
        self._log_mean = uniforms.new_zeros(len(uniforms))
        self._sizes: list[Tensor] = []

    def advance(self, data: Tensor) -> Tensor:
        """Weigh a prediction, and return the row that each row is to go on from."""
        values = self._rewards(data)
        # A prediction is only a guide: one that is ruled out may yet lead to a sample that is not.
        weights = self._weigh(values.where(values.isfinite(), self._counted))
        problems, count = weights.shape
        own = torch.arange(count, device=weights.device)
        spokes = (own + self._uniforms[:, len(self._sizes) - 1, None]) / count
        drawn = torch.searchsorted(weights.cumsum(dim=1), spokes).clamp(max=count - 1)
        due = (self._sizes[-1] < self._threshold * count)[:, None]
        ancestors = drawn.where(due, own)
        self._counted = self._counted.gather(1, ancestors)
        self._log_weights = self._log_weights.masked_fill(due, -math.log(count))
        return (ancestors + count * torch.arange(problems, device=own.device)[:, None]).flatten()

    def finish(self, samples: Tensor) -> Steered:
        values = self._rewards(
            samples.to(torch.promote_types(samples.dtype, torch.float32), copy=True)
        )
        for problem in (~(values < math.inf).all(dim=1)).nonzero()[:1].flatten().tolist():
            raise ValueError(f"log_reward returned NaN or +inf for a sample of problem {problem}.")
        for problem in (values == -math.inf).all(dim=1).nonzero()[:1].flatten().tolist():
            raise ValueError(
                f"log_reward rules out every particle of problem {problem}. "
                "Use more particles, or a reward that falls off gradually."
            )
        weights = self._weigh(values)
        sizes = torch.stack(self._sizes, dim=1)
        return Steered(samples.unflatten(0, weights.shape), weights, sizes, self._log_mean)

    def _rewards(self, x: Tensor) -> Tensor:
        return log_rewards(self._log_reward, x).to(self._counted).view_as(self._counted)

    def _weigh(self, values: Tensor) -> Tensor:
        log_weights = self._log_weights + values - self._counted
        total = log_weights.logsumexp(dim=1)
        self._log_mean = self._log_mean + total
        self._counted, self._log_weights = values, log_weights - total[:, None]
        weights = self._log_weights.exp()
        self._sizes.append(1 / weights.square().sum(dim=1))
        return weights
