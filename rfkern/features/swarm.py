"""The weights and the resampling of sequential Monte Carlo."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..theory.reward import LogReward, log_rewards


class Steered(NamedTuple):
    """Weighted particles for each problem."""

    samples: Tensor  # (problems, particles, *sample shape)
    weights: Tensor  # (problems, particles); each problem's add up to 1.
    effective_sizes: Tensor  # (problems, network calls + 1); the last is that of `weights`.
    log_mean_reward: Tensor  # (problems,): an estimate of log E[r(X1)].


def _tempered(values: Tensor, signal: float) -> Tensor:
    """What to count of the log rewards of predictions, when `signal` is α²/(α² + β²).

    An early prediction is a blur, and a sharp reward taken at its word would leave one particle.
    So the log rewards are scaled by `signal`, and their spread is held to one nat at first. A cliff
    counts for one nat throughout, since a particle may yet cross it. Any such choice leaves the
    limit exact. Without these, log E[r] for a Gaussian reward of precision 100 is off by 75 with
    2,000 particles.
    """
    ranked, order = (signal * values.nan_to_num(nan=-math.inf)).sort(dim=1, descending=True)
    gaps = -ranked.diff(dim=1, prepend=ranked[:, :1]).nan_to_num(nan=0.0)
    shortfall = torch.empty_like(values).scatter_(1, order, gaps.clamp(0, 1).cumsum(dim=1))
    spread = shortfall.std(dim=1, keepdim=True, correction=0)
    return -shortfall / (spread * math.sqrt(1 - signal)).clamp(min=1)


class Swarm:
    """Each weight is a ratio of the rewards at two calls, so their product is the last reward."""

    def __init__(
        self, log_reward: LogReward, count: int, threshold: float, uniforms: Tensor
    ) -> None:
        self._log_reward, self._threshold, self._uniforms = log_reward, threshold, uniforms
        self._counted = uniforms.new_zeros(len(uniforms), count)  # The log reward weighed so far.
        self._log_weights = torch.full_like(self._counted, -math.log(count))
        self._log_mean = uniforms.new_zeros(len(uniforms))
        self._sizes: list[Tensor] = []

    def advance(self, data: Tensor, signal: float) -> Tensor:
        """Weigh a prediction, and return the row that each row is to go on from."""
        values = self._rewards(data)
        weights = self._weigh(_tempered(values, signal))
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
        log_weights = self._log_weights + (values - self._counted)
        largest = log_weights.amax(dim=1)
        log_weights = log_weights - largest[:, None]
        total = log_weights.logsumexp(dim=1)
        self._log_mean = self._log_mean + (largest + total)
        self._counted, self._log_weights = values, log_weights - total[:, None]
        weights = self._log_weights.exp()
        self._sizes.append(1 / weights.square().sum(dim=1))
        return weights
