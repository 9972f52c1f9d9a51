"""A Gaussian source N(μ, LLᵀ) in place of standard noise.

Methods work on the centred state x − β·μ, and draw L·ξ. Both fold into the step's coefficients,
unless L is more than a number: then each draw, and nothing else, takes a pass of its own.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, MultivariateNormal, Normal

from .devices import Resident
from .networks import Network, check_output, row_sums, wrapping


class SourceKind(NamedTuple):
    """What a plan needs to know of the source."""

    has_mean: bool = False
    std: float | None = 1.0  # None if L is not a number.


@dataclass(frozen=True, eq=False)
class Source:
    mean: Resident
    factor: Resident  # L: the standard deviations, or if `dense` a lower triangle.
    dense: bool
    kind: SourceKind

    @classmethod
    def of(cls, distribution: Distribution) -> "Source":
        while isinstance(distribution, Independent):
            distribution = distribution.base_dist
        if isinstance(distribution, Normal):
            factor, dense = distribution.scale, False
        elif isinstance(distribution, MultivariateNormal) and not distribution.batch_shape:
            factor, dense = distribution.scale_tril, True
        else:
            raise TypeError(
                "source must be a torch.distributions.Normal, or one MultivariateNormal over a "
                f"sample's elements, not {distribution!r:.60}."
            )
        mean, factor = distribution.loc.detach(), factor.detach()
        first = factor.flatten()[0]
        alike = first * torch.eye(len(factor), device=factor.device) if dense else first
        std = float(first) if (factor == alike).all() else None
        return cls(Resident(mean), Resident(factor), dense, SourceKind(bool(mean.any()), std))

    def mean_for(self, shape: torch.Size, like: Tensor) -> Tensor:
        """μ for a batch of this shape, with a first dimension of 1 if rows share it."""
        mean = self.mean.like(like)
        if self.dense and mean.numel() == shape[1:].numel():
            return mean.view(1, *shape[1:])
        sizes = zip(reversed(mean.shape), reversed(shape), strict=False)
        if self.dense or mean.ndim > len(shape) or any(a not in (1, b) for a, b in sizes):
            raise ValueError(
                f"source has shape {tuple(mean.shape)}, "
                f"which does not fit a batch of shape {tuple(shape)}."
            )
        return mean.expand(len(mean) if mean.ndim == len(shape) else 1, *shape[1:])

    def colour(self, noise: Tensor) -> Tensor:
        """L·noise."""
        return self._times(noise, self.factor.like(noise))

    def covary(self, x: Tensor) -> Tensor:
        """LLᵀ·x."""
        factor = self.factor.like(x)
        return self._times(self._times(x, factor.mT if self.dense else factor), factor)

    def covarying(self, net: Network) -> Network:
        """A score network with its output times LLᵀ, since x0 = μ − β·LLᵀ·score."""

        def covaried(x: Tensor, t: Tensor, **cond: Any) -> Tensor:
            shape, score = x.shape, net(x, t, **cond)
            check_output(score, shape)
            return self.covary(score.to(t.dtype))

        return wrapping(net, covaried)

    def precision(self, x: Tensor) -> Tensor:
        """(LLᵀ)⁻¹·x."""
        factor = self.factor.like(x)
        if not self.dense:
            return x / factor**2
        return torch.cholesky_solve(x.reshape(len(x), len(factor)).T, factor).T.reshape(x.shape)

    def log_volume(self, like: Tensor) -> Tensor:
        """log det L for each row of a batch."""
        factor = self.factor.like(like)
        if self.dense:
            return factor.diagonal().log().sum()
        return row_sums(factor.log().expand_as(like))

    def _times(self, x: Tensor, factor: Tensor) -> Tensor:
        if not self.dense:
            return factor * x
        with torch.autocast(x.device.type, enabled=False):
            return (x.reshape(len(x), len(factor)) @ factor.T).view(x.shape)
