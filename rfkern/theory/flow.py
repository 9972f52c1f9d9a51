"""A network, and what its output means."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .cond import Cond, per_row
from .interpolations import Interpolation, Point, Straight
from .networks import Network, check_dtype, check_output, check_state, first_weight, state_dtype
from .readings import Direct, Reading, Span, velocity
from .scalars import Scalar, checked_number


@dataclass(frozen=True, eq=False)
class Prediction:
    """What a flow says at (x, t): the conditional means of data and noise, and what follows."""

    data: Tensor
    noise: Tensor
    _now: Point

    @property
    def velocity(self) -> Tensor:
        """α̇·data + β̇·noise."""
        return velocity(self.data, self.noise, self._now)

    @property
    def score(self) -> Tensor:
        """∇ log ρ_t(x) = −noise/β."""
        if isinstance(self._now.beta, float) and self._now.beta == 0:
            raise ValueError(f"The score is not defined at t={self._now.t:g}, where β is 0.")
        return -self.noise / self._now.beta


class Flow:
    """A network `net(x, t, **cond)`, the interpolation it was trained on and what it predicts.

    Args:
        net: Returns a tensor of x's shape. t has one value a row, in float32 (float64 if the
            network is). It may edit x and t, and must not keep them: they are reused.
        interpolation: The curve from noise at t = 0 to data at t = 1.
        prediction: "velocity", "reverse_velocity", "data", "noise", "v" or "score".
        time: Maps a tensor of our times to the network's, such as `lambda t: 1000 * (1 - t)`.
        dtype: What the network takes. By default that of its weights, else of the state.
        device: Where it runs, with the same defaults.
    """

    net: Network
    reading: Reading
    time: Callable[[Tensor], Scalar] | None
    dtype: torch.dtype | None
    device: torch.device | None

    def __init__(
        self,
        net: Network,
        interpolation: Interpolation = Straight(),  # noqa: B008
        prediction: str = "velocity",
        *,
        time: Callable[[Tensor], Scalar] | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        if not callable(net):
            raise TypeError(f"net must be callable as net(x, t), not {type(net).__name__}.")
        if time is not None and not callable(time):
            raise TypeError(f"time must be a function of t, not {type(time).__name__}.")
        if dtype is not None:
            check_dtype("dtype", dtype)
        place = None if device is None else torch.device(device)
        reading = Direct(interpolation, prediction)
        vars(self).update(net=net, reading=reading, time=time, dtype=dtype, device=place)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"A Flow is immutable. Make a new one to change its {name}.")

    def __repr__(self) -> str:
        name = getattr(self.net, "__name__", type(self.net).__name__)
        return f"Flow({name}, {self.interpolation!r}, {self.prediction!r})"

    @property
    def interpolation(self) -> Interpolation:
        return self.reading.interpolation

    @property
    def prediction(self) -> str:
        return self.reading.prediction

    @property
    def span(self) -> Span:
        """The times over which the flow can be sampled."""
        return self.reading.span

    def placement(self, state: Tensor | None = None) -> tuple[torch.dtype, torch.device]:
        """The dtype and device of the network's input."""
        dtype, device = self.dtype, self.device
        if dtype is None or device is None:
            weight = first_weight(self.net)
            like = weight if weight is not None else state if state is not None else torch.empty(0)
            dtype, device = dtype or like.dtype, device or like.device
        return dtype, indexed(device)

    def predict(self, x: Tensor, t: Scalar, cond: Cond | None = None) -> Prediction:
        """One network call, read in the state's precision. `t` is a number or one for each row."""
        check_state("x", x)
        dtype, device = self.placement(x)
        x = x.to(device, state_dtype(dtype))
        cond = per_row(cond, len(x), device)
        now = self._point(t, x)

        def query(x: Tensor, t: Scalar, guided: bool | Tensor) -> Tensor:
            times = self.network_time(t, x)
            output = self.net(x.to(dtype, copy=True), times, **cond)
            check_output(output, x.shape)
            return output.to(x.dtype)

        data, noise = self.reading.endpoints(query, x, now)
        return Prediction(data, noise, now)

    def velocity(self, x: Tensor, t: Scalar, cond: Cond | None = None) -> Tensor:
        """dx/dt at (x, t), whatever the network predicts."""
        return self.predict(x, t, cond).velocity

    def network_time(self, t: Scalar, x: Tensor) -> Tensor:
        """The network's own time for each row of `x`."""
        if isinstance(t, Tensor):
            t = t.reshape(-1)
            mapped = t if self.time is None else torch.as_tensor(self.time(t))
            return mapped.to(x).expand(len(x)).clone()
        return x.new_full((len(x),), self.map_time(t))

    def map_time(self, t: float) -> float:
        if self.time is None:
            return t
        mapped = self.time(torch.tensor(t, dtype=torch.float64, device="cpu"))
        return checked_number(f"time({t:g})", mapped, -torch.inf)

    def _point(self, t: Scalar, x: Tensor) -> Point:
        if not isinstance(t, Tensor):
            t = checked_number("t", t, 0.0, 1.0)
            self.reading.check_call(t)
            return self.interpolation.at(t)
        return self.interpolation.at(row_values("t", t, x))


def indexed(device: torch.device) -> torch.device:
    """`device` as a tensor on it would report it."""
    if device.type == "cpu" or device.index is not None:
        return device
    return torch.empty(0, device=device).device


def row_values(name: str, values: Tensor, x: Tensor) -> Tensor:
    """One value or one for each row, in the state's precision and shaped to broadcast with `x`."""
    if values.numel() != 1 and (values.numel() != len(x) or len(values) != len(x)):
        raise ValueError(
            f"{name} has shape {tuple(values.shape)}, but needs one value, "
            f"or one for each of the {len(x)} rows."
        )
    return values.to(x.device, state_dtype(x.dtype)).reshape(values.numel(), *[1] * (x.ndim - 1))
