"""A density from a run's two ends: the noise's own, and the change of volume on the way."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..runtime.failure import NonFiniteError
from ..runtime.request import Request
from ..runtime.seeds import Seed
from ..theory.flow import Flow
from ..theory.networks import state_dtype
from .divergence import Estimate
from .ops import noise as standard_noise


@dataclass(frozen=True, eq=False)
class LogProb(Estimate):
    """Each row's log density in nats. `stderr` is the probes' error, and not the grid's."""

    noise: Tensor  # The state at the grid's first time.

    @property
    def bits_per_dim(self) -> Tensor:
        """−value/(d·log 2). For 8-bit data, dequantised and scaled to [−1, 1], add 7."""
        return -self.value / (self.noise.shape[1:].numel() * math.log(2))


def starting_state(flow: Flow, shape: torch.Size, t: float, seed: Seed) -> Tensor:
    """What `sample` starts from, on a grid that begins at `t`."""
    dtype, device = flow.placement()
    standard = standard_noise(shape, seed=seed, dtype=state_dtype(dtype), device=device)
    return flow.noise_at(t).state(standard)


def log_density(flow: Flow, request: Request, noise: Tensor, inverted: bool) -> LogProb:
    """From a finished run of `request`, and the state at its noisy end."""
    schedule, width = request.schedule, noise.shape[1:].numel()
    assert request.sums is not None
    assert schedule.constants is not None
    total, variance = request.sums
    constants = schedule.constants if request.tables is None else schedule.constants[request.tables]
    volume = total + (width * constants).to(total)
    prior = flow.noise_at(min(schedule.times)).log_prob(noise)
    value = prior + volume if inverted else prior - volume
    broken = ~value.isfinite()
    if broken.any():
        row = int(broken.byte().argmax())
        raise NonFiniteError(
            f"The log density of row {row} is not finite, though its trajectory is. The network's "
            f"derivative was NaN or infinite, or the state too large for {value.dtype}.",
            row,
        )
    return LogProb(value, torch.sqrt(variance.detach()), noise)
