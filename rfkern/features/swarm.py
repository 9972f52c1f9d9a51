"""The weights and the resampling of sequential Monte Carlo."""

import math
from typing import NamedTuple

import numpy as np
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
    values = values.detach().nan_to_num(nan=torch.finfo(values.dtype).min).mul_(signal)
    order, ranked = _ranked(values)
    heights = torch.zeros_like(values)
    torch.sub(ranked[:, 1:], ranked[:, :-1], out=heights[:, 1:])
    heights.clamp_(max=1).cumsum_(dim=1)
    spread = heights.std(dim=1, keepdim=True, correction=0).mul_(math.sqrt(1 - signal))
    heights.sub_(heights[:, -1:].clone()).mul_(spread.clamp_(min=1).reciprocal_())
    return values.scatter_(1, order, heights)


def _ranked(values: Tensor) -> tuple[Tensor, Tensor]:
    """The order that sorts each row of finite float64s, and the sorted rows."""
    if values.is_cpu:
        # NumPy sorts integers in a third of the time of its `argsort`, so each value's last bits
        # give way to its index. That serves unless two values differ in those bits alone.
        bits, count = values.numpy().view(np.int64), values.shape[1]
        index_mask = (1 << count.bit_length()) - 1
        keys = np.where(bits < 0, bits ^ (2**63 - 1), bits)
        keys &= ~index_mask
        keys |= np.arange(count)
        keys.sort()
        order = torch.from_numpy(keys).bitwise_and_(index_mask)
        ranked = values.gather(1, order).numpy()
        if (ranked[:, 1:] >= ranked[:, :-1]).all():
            return order, torch.from_numpy(ranked)
    order = torch.from_numpy(values.numpy().argsort()) if values.is_cpu else values.argsort()
    return order, values.gather(1, order)


def _systematic(weights: Tensor, uniforms: Tensor) -> Tensor:
    """The particle that each spoke (k + uniform)/count falls on: how many end before it."""
    count = weights.shape[1]
    next_spoke = weights[:, :-1].cumsum(dim=1).mul_(count).sub_(uniforms).ceil_().long()
    ended = next_spoke.new_zeros(len(weights), count + 1)
    ended.scatter_add_(1, next_spoke.clamp_(0, count), ended.new_ones(()).expand_as(next_spoke))
    return ended[:, :count].cumsum(dim=1)


class Swarm:
    """A weight is a reward over that at the last resampling, so only the last reward remains."""

    def __init__(
        self, log_reward: LogReward, count: int, threshold: float, uniforms: Tensor
    ) -> None:
        self._log_reward, self._threshold, self._uniforms = log_reward, threshold, uniforms
        self._counted = uniforms.new_zeros(len(uniforms), count)  # Log rewards, when resampled.
        self._log_mean = uniforms.new_zeros(len(uniforms), 1)
        self._sizes: list[Tensor] = []
        self._own = torch.arange(count, device=uniforms.device)
        self._firsts = count * torch.arange(len(uniforms), device=uniforms.device)[:, None]

    def advance(self, data: Tensor, signal: float) -> Tensor:
        """Weigh a prediction. Returns each row's ancestor, or an empty tensor if no row moves."""
        values = _tempered(self._rewards(data), signal)
        weights, log_mean = self._weigh(values)
        due = self._sizes[-1] < self._threshold * len(self._own)
        if due.is_cpu and not due.any():  # A device would have to be waited for.
            return self._own[:0]
        drawn = _systematic(weights, self._uniforms[:, len(self._sizes) - 1, None])
        self._counted = values.gather(1, drawn).where(due, self._counted)
        self._log_mean = log_mean.where(due, self._log_mean)
        return drawn.where(due, self._own).add_(self._firsts).view(-1)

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
        weights, log_mean = self._weigh(values)
        sizes = torch.cat(self._sizes, dim=1)
        return Steered(samples.unflatten(0, weights.shape), weights, sizes, log_mean[:, 0])

    def _rewards(self, x: Tensor) -> Tensor:
        return log_rewards(self._log_reward, x).to(self._counted).view_as(self._counted)

    def _weigh(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The weights, and the estimate of log E[r] that they give."""
        log_weights = values - self._counted
        weights = log_weights.softmax(dim=1)
        self._sizes.append(torch.linalg.vector_norm(weights, dim=1, keepdim=True).pow_(-2))
        largest, log_largest = weights.amax(1, keepdim=True), log_weights.amax(1, keepdim=True)
        return weights, self._log_mean + log_largest - (largest * len(self._own)).log()
