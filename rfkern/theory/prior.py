"""The law from which a run starts."""

import math
from dataclasses import dataclass

from torch import Tensor

from .interpolations import Point
from .networks import row_sums
from .source import Source


@dataclass(frozen=True)
class Prior:
    """N(β·μ, (α² + β²)·LLᵀ): the source at t = 0, and near it where α is not quite 0."""

    now: Point
    source: Source | None

    def state(self, standard: Tensor) -> Tensor:
        """A draw, from standard noise."""
        coloured = standard if self.source is None else self.source.colour(standard)
        return self._spread * coloured + self._mean(standard)

    def log_prob(self, z: Tensor) -> Tensor:
        centred = (z - self._mean(z)) / self._spread
        weighted = centred if self.source is None else self.source.precision(centred)
        squares = row_sums(centred * weighted)
        return z.shape[1:].numel() / 2 - squares / 2 - self.entropy(z)

    def entropy(self, like: Tensor) -> float | Tensor:
        """Of one row."""
        each = math.log(self._spread * math.sqrt(2 * math.pi * math.e))
        volume = 0.0 if self.source is None else self.source.log_volume(like)
        return like.shape[1:].numel() * each + volume

    @property
    def _spread(self) -> float:
        return math.hypot(self.now.alpha, self.now.beta)

    def _mean(self, like: Tensor) -> float | Tensor:
        return (
            0.0 if self.source is None else self.now.beta * self.source.mean_for(like.shape, like)
        )
