"""A Gaussian mixture, whose flow is known in closed form: the reference for everything else."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .devices import Resident
from .flow import Flow
from .interpolations import Interpolation, Point, Straight
from .readings import Direct
from .scalars import Scalar


class GaussianMixture:
    """Σ w_k·N(m_k, s_k²·I). With `stds` of 0 it is a finite data set.

    Args:
        weights: One for each component. They need not sum to 1.
        means: Of shape (components, *sample shape).
        stds: A number, or one for each component.
    """

    def __init__(
        self,
        weights: Sequence[float] | Tensor,
        means: Sequence[Any] | Tensor,
        stds: Sequence[float] | Scalar,
    ) -> None:
        weights, means, stds = (
            torch.as_tensor(values, dtype=torch.float64, device="cpu").clone()
            for values in (weights, means, stds)
        )
        if (
            weights.ndim != 1
            or means.shape[:1] != weights.shape
            or stds.shape not in ((), weights.shape)
        ):
            shapes = ", ".join(str(tuple(values.shape)) for values in (weights, means, stds))
            raise ValueError(f"weights, means and stds need one entry a component, not {shapes}.")
        if not (weights.isfinite().all() and (weights >= 0).all() and weights.sum() > 0):
            raise ValueError("weights must be finite, not negative, and not all 0.")
        if not (means.isfinite().all() and stds.isfinite().all() and (stds >= 0).all()):
            raise ValueError("means and stds must be finite, and stds not negative.")
        self.weights, self.means, self.stds = (
            weights / weights.sum(),
            means,
            stds.expand_as(weights),
        )
        constants = self.weights.log(), self._flatten(self.means), self.stds**2
        self._constants = [Resident(constant) for constant in constants]

    def flow(
        self,
        interpolation: Interpolation = Straight(),  # noqa: B008
        prediction: str = "velocity",
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> Flow:
        """The exact flow from standard noise to this mixture."""
        net = _Field(self, Direct(interpolation, prediction))
        return Flow(net, interpolation, prediction, dtype=dtype, device=device)

    def log_prob(self, x: Tensor) -> Tensor:
        """The log density of each row."""
        if not (self.stds > 0).all():
            raise ValueError("A mixture with a std of 0 has no density.")
        return self._components(self._flatten(x), 1.0, 0.0)[0].logsumexp(dim=1)

    def sample(
        self, count: int, *, seed: int | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        """`count` exact samples on the CPU, drawn by torch's generator."""
        generator = None if seed is None else torch.Generator().manual_seed(int(seed))
        uniform = torch.rand(count, dtype=torch.float64, generator=generator)
        chosen = torch.bucketize(uniform, self.weights.cumsum(0)[:-1], right=True)
        means = self.means[chosen]
        noise = torch.randn(means.shape, dtype=torch.float64, generator=generator)
        stds = self.stds[chosen].reshape(count, *[1] * (means.ndim - 1))
        return (means + stds * noise).to(dtype or torch.get_default_dtype())

    def _flatten(self, x: Tensor) -> Tensor:
        if x.shape[1:] != self.means.shape[1:]:
            raise ValueError(
                f"This mixture's samples have shape {tuple(self.means.shape[1:])}, "
                f"but the rows given have shape {tuple(x.shape[1:])}."
            )
        return x.reshape(len(x), self.means[0].numel())

    def _parameters(self, like: Tensor) -> list[Tensor]:
        """Log weights, flat means and variances."""
        return [constant.like(like) for constant in self._constants]

    def _components(self, x: Tensor, alpha: Scalar, beta: Scalar) -> tuple[Tensor, Tensor]:
        """For each row and component: log w_k·N(x; α·m_k, c_k·I), and (x − α·m_k)/c_k."""
        log_weights, means, variances = self._parameters(x)
        spreads = (alpha**2 * variances + beta**2).clamp(min=1e-24)
        centres = alpha[:, :, None] * means if isinstance(alpha, Tensor) else alpha * means
        offsets = x[:, None] - centres
        pulls = offsets / spreads[..., None]
        volume = x.shape[1] * (2 * math.pi * spreads).log()
        return log_weights - ((offsets * pulls).sum(dim=2) + volume) / 2, pulls

    def _means_given(self, x: Tensor, now: Point) -> tuple[Tensor, Tensor]:
        """E[X1 | x] and E[X0 | x]/β."""
        _, means, variances = self._parameters(x)
        log_joint, pulls = self._components(x, now.alpha, now.beta)
        posterior = log_joint.softmax(dim=1)
        shift = ((posterior * variances)[:, :, None] * pulls).sum(dim=1)
        return posterior @ means + now.alpha * shift, (posterior[:, :, None] * pulls).sum(dim=1)


class _Field:
    """What a perfect network for a mixture returns."""

    def __init__(self, mixture: GaussianMixture, reading: Direct) -> None:
        self._mixture, self._reading = mixture, reading
        self.sample_shape = tuple(mixture.means.shape[1:])
        self.__name__ = "mixture"

    def __call__(self, x: Tensor, t: Tensor) -> Tensor:
        mixture, now = self._mixture, self._reading.interpolation.at(t[:, None])
        data, noise_over_beta = mixture._means_given(mixture._flatten(x).to(t.dtype), now)
        if self._reading.prediction == "score":  # Finite at t = 1, where noise/β is 0/0.
            output = -noise_over_beta
        else:
            output = self._reading.output(data, now.beta * noise_over_beta, now)
        return output.reshape(x.shape).to(x.dtype)
