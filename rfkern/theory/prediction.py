"""What a flow says at one state and time."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from .combination import Combination
from .deformation import Deformation
from .interpolations import Point
from .readings import velocity
from .scalars import Scalar
from .source import Source


@dataclass(frozen=True, eq=False)
class Prediction:
    """The conditional means of data and noise given X_t = x, and what follows from them."""

    data: Tensor
    noise: Tensor
    _velocity: Callable[[], Tensor] = field(repr=False)
    _score: Callable[[], Tensor] = field(repr=False)

    @property
    def velocity(self) -> Tensor:
        """dx/dt = α̇·data + β̇·noise."""
        return self._velocity()

    @property
    def score(self) -> Tensor:
        """∇ log ρ_t(x), which is −noise/β for a standard source."""
        return self._score()


class Read(NamedTuple):
    """The two means as sums of `operands`, which may include a buffer of the network's."""

    data: Combination
    noise: Combination
    now: Point
    operands: list[Tensor]

    def data_alone(self) -> Tensor:
        return self.data.of(self.operands)

    def velocity(self) -> Tensor:
        return velocity(self.data, self.noise, self.now).of(self.operands)

    def prediction(self, source: Source | None) -> Prediction:
        data, noise, now = self.data_alone(), self.noise.of(self.operands), self.now

        def score() -> Tensor:
            if isinstance(now.beta, float) and now.beta == 0:
                raise ValueError(f"The score is not defined at t={now.t:g}, where β is 0.")
            if source is None:
                return noise / -now.beta
            return source.precision(source.mean_for(noise.shape, noise) - noise) / now.beta

        return Prediction(data, noise, lambda: velocity(data, noise, now), score)


def deformed_prediction(inner: Prediction, x: Tensor, t: Scalar, by: Deformation) -> Prediction:
    """`data` and `noise` are the ends of the deformed curve through the point."""

    def score() -> Tensor:
        raise ValueError("A deformed flow has no score: that would need the map's determinant.")

    data, noise = by.push(inner.data, 1.0), by.push(inner.noise, 0.0)
    return Prediction(data, noise, lambda: by.velocity(x, inner.velocity, t), score)
