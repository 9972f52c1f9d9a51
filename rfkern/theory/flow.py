"""A network, and what its output means."""

import copy
import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from .combination import Combination
from .cond import Cond, per_row
from .conversion import Converted
from .deformation import Deformation, Map
from .devices import indexed
from .differentiating import followed
from .guidance import Guidance, Guided
from .interpolations import Interpolation, Straight
from .networks import (
    Network,
    check_dtype,
    check_output,
    check_state,
    first_weight,
    row_values,
    state_dtype,
    wrapping,
)
from .per_row import PerRow, parse_per_row
from .prediction import Prediction, Read, deformed_prediction
from .prior import Prior
from .readings import Direct, Oracle, Reading, Span
from .reward import LogReward, check_reward, differentiable, rewarded
from .scalars import Scalar, checked_number, checked_time
from .source import Source
from .tilt import Tilt


class Flow:
    """A network `net(x, t, **cond)`, the interpolation it was trained on and what it predicts.

    A flow is immutable. Each transform returns a new one, and they compose.

    Args:
        net: Returns a tensor of x's shape. t has one value a row, in float32 (float64 if the
            network is). It may edit x and t, and must not keep them: they are reused.
        interpolation: The curve from noise at t = 0 to data at t = 1.
        prediction: "velocity", "reverse_velocity", "data", "noise", "v" or "score".
        time: Maps a tensor of our times to the network's, such as `lambda t: 1000 * (1 - t)`.
        source: The noise that the network was trained from, if not standard: a `Normal` that
            broadcasts with the batch, or a `MultivariateNormal` over a sample's elements.
        dtype: What the network takes. By default that of its weights, else of the state.
        device: Where it runs, with the same defaults.
    """

    net: Network
    reading: Reading
    time: Callable[[Tensor], Scalar] | None
    source: Source | None
    dtype: torch.dtype | None
    device: torch.device | None
    guidance: Guidance | None = None
    deformation: Deformation | None = None
    tilted: Tilt | None = None

    def __init__(
        self,
        net: Network,
        interpolation: Interpolation = Straight(),  # noqa: B008
        prediction: str = "velocity",
        *,
        time: Callable[[Tensor], Scalar] | None = None,
        source: Distribution | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        if not callable(net):
            raise TypeError(f"net must be callable as net(x, t), not {type(net).__name__}.")
        if time is not None and not callable(time):
            raise TypeError(f"time must be a function of t, not {type(time).__name__}.")
        if dtype is not None:
            check_dtype("dtype", dtype)
        reading = Direct(interpolation, prediction)
        gaussian = None if source is None else Source.of(source)
        if gaussian is not None and prediction == "score":
            net = gaussian.covarying(net)
        place = None if device is None else torch.device(device)
        vars(self).update(net=net, reading=reading, time=time, source=gaussian)
        vars(self).update(dtype=dtype, device=place)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"A Flow is immutable. Make a new one to change its {name}.")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "cache"}

    def __repr__(self) -> str:
        name = getattr(self.net, "__name__", type(self.net).__name__)
        applied = {"guided": self.guidance, "tilted": self.tilted, "deformed": self.deformation}
        marks = "".join(f", {word}" for word, transform in applied.items() if transform)
        return f"Flow({name}, {self.interpolation!r}, {self.prediction!r}{marks})"

    @cached_property
    def cache(self) -> dict[Any, Any]:
        """For the runtime: what it works out from this flow lives as long as the flow does."""
        return {}

    @property
    def interpolation(self) -> Interpolation:
        return self.reading.interpolation

    @property
    def prediction(self) -> str:
        return self.reading.prediction

    @property
    def span(self) -> Span:
        """The times over which the flow can be sampled."""
        span = self.reading.span
        return span if self.deformation is None else self.deformation.outer_span(span)

    def predict(self, x: Tensor, t: Scalar, cond: Cond | None = None) -> Prediction:
        """One network call, read in the state's precision. `t` is a number or one for each row."""
        x, t, cond, dtype = self._checked(x, t, cond)
        if (by := self.deformation) is None:
            return self._read(x, t, cond, dtype).prediction(self.source)
        inner, inner_t = by.pull(x, t), by.clock(t) if isinstance(t, Tensor) else by.inner_time(t)
        undeformed = self._read(inner, inner_t, cond, dtype).prediction(self.source)
        return deformed_prediction(undeformed, inner, t, by)

    def velocity(self, x: Tensor, t: Scalar, cond: Cond | None = None) -> Tensor:
        """dx/dt at (x, t), whatever the network predicts."""
        if self.deformation is not None:
            return self.predict(x, t, cond).velocity
        return self._read_at(x, t, cond).velocity()

    def convert(self, interpolation: Interpolation) -> "Flow":
        """The same flow read on another interpolation, with the same end points and no training."""
        return self._with(reading=Converted(self.reading, interpolation))

    def guide(self, scale: PerRow, *, null: Cond, interval: tuple[float, float] = (0, 1)) -> "Flow":
        """Classifier-free guidance: null + scale·(conditional − null), from one network call.

        Args:
            scale: A number, or one for each row. 1 is the conditional flow.
            null: The entries of `cond` that the null branch replaces.
            interval: The times at which to guide. Outside it the null branch is not computed.
        """
        if not isinstance(null, Mapping) or not null:
            raise TypeError("null must be a dict of the cond entries to replace, as {'y': empty}.")
        if not isinstance(interval, tuple | list) or len(interval) != 2:
            raise TypeError(f"interval must be a pair of times, not {interval!r}.")
        low = checked_number("interval's start", interval[0], 0.0, 1.0)
        high = checked_number("interval's end", interval[1], low, 1.0)
        if self.deformation is not None:
            low, high = map(self.deformation.inner_time, (low, high))
        guidance = Guidance(parse_per_row("scale", scale), dict(null), (low, high) == (0, 1))
        net, reading = self.net, self.reading
        if self.guidance is not None:
            net, reading = self.guidance.folded_into(net), reading.unguided()
        return self._with(net=net, reading=Guided(reading, low, high), guidance=guidance)

    def tilt(self, target: Tensor, eta: PerRow) -> "Flow":
        """The flow to the data law times exp(−eta·‖x − target‖²/2): exact, and with no gradient.

        Args:
            target: With a first dimension of 1, or one entry a row.
            eta: A number, or one for each row. A negative one repels, approximately.
        """
        self.check_tiltable()
        new = Tilt.of(target, eta)
        return self._with(tilted=new if self.tilted is None else self.tilted.and_then(new))

    def tilt_by(self, log_reward: LogReward, *, jacobian: bool = True) -> "Flow":
        """Approximately the flow to the data law times r(x): the gradient of log r(x1) is added.

        Guidance and tilts made before this become part of the new flow's network, and are fixed.

        Args:
            log_reward: From a batch of data to a value for each row, written in torch.
            jacobian: Differentiate through the network too, for one backward pass a call.
        """
        check_reward(log_reward)
        span, by = self.reading.span, self.deformation
        reward = log_reward if by is None else lambda data: log_reward(by.push(data, 1.0))
        reading = Direct(self.interpolation, "v", span)
        inner = self._with(deformation=None, net=differentiable(self.net) if jacobian else self.net)
        net = rewarded(inner._read_at, reading, self.source, reward, jacobian)
        absorbed = dict.fromkeys(["time", "guidance", "tilted"])
        return self._with(net=wrapping(self.net, net), reading=reading, **absorbed)

    def deform(
        self, forward: Map, inverse: Map, *, time: Callable[[Tensor], Tensor] | None = None
    ) -> "Flow":
        """The flow of X′_t = forward(X_τ, t), with τ = time(t).

        Args:
            forward: An invertible map of each sample, `(x, t)` to a tensor like x, written in
                torch. t has one value a row, and broadcasts with x.
            inverse: Its inverse in x.
            time: An increasing map of [0, 1] onto itself. By default the identity.
        """
        new, old = Deformation(forward, inverse, time), self.deformation
        return self._with(deformation=new if old is None else new.after(old))

    def noise_at(self, t: float) -> Prior:
        """The law of the starting state of a grid that begins at `t`."""
        if self.deformation is not None:
            raise ValueError(
                "A deformed flow's density needs the determinant of its map. Use the undeformed "
                "flow, and add that yourself."
            )
        return Prior(self.interpolation.at(t), self.source)

    def check_tiltable(self) -> None:
        if self.deformation is not None:
            raise ValueError("A deformed flow has no exact tilt. Tilt it first, or use tilt_by.")
        if self.source is not None and self.source.kind.std is None:
            raise ValueError(
                "An exact tilt needs a source with one variance. Use tilt_by or steer."
            )

    def placement(self, state: Tensor | None = None) -> tuple[torch.dtype, torch.device]:
        """The dtype and device of the network's input."""
        dtype, device = self.dtype, self.device
        if dtype is None or device is None:
            weight = first_weight(self.net)
            like = weight if weight is not None else state if state is not None else torch.empty(0)
            dtype, device = dtype or like.dtype, device or like.device
        return dtype, indexed(device)

    def network_time(self, t: float) -> float:
        if self.time is None:
            return t
        mapped = self.time(torch.tensor(t, dtype=torch.float64, device="cpu"))
        return checked_number(f"time({t:g})", mapped, -math.inf)

    def _with(self, **fields: Any) -> "Flow":
        changed = copy.copy(self)
        vars(changed).update(fields)
        return changed

    def _checked(
        self, x: Tensor, t: Scalar, cond: Cond | None
    ) -> tuple[Tensor, Scalar, Cond, torch.dtype]:
        check_state("x", x)
        dtype, device = self.placement(x)
        x, cond = x.to(device, state_dtype(dtype)), per_row(cond, len(x), device)
        if torch.compiler.is_compiling() and isinstance(t, int | float):
            t = x.new_ones(()) * t  # As a tensor, a new time is no reason to compile again.
        if isinstance(t, Tensor) or np.ndim(t):
            t = row_values("t", torch.as_tensor(t, dtype=x.dtype, device=device), x)
        else:
            t = checked_time("t", t)
        return x, t, cond, dtype

    def _call(self, x: Tensor, t: Scalar, guided: bool | Tensor, cond: Cond) -> Tensor:
        """The network's output, for an input that it may edit."""
        precision = state_dtype(x.dtype)
        if isinstance(t, Tensor):
            mapped = t.reshape(-1) if self.time is None else self.time(t.reshape(-1))
            times = torch.as_tensor(mapped).to(x.device, precision).expand(len(x)).clone()
        else:
            times = x.new_full((len(x),), self.network_time(t), dtype=precision)
        if self.guidance is not None and guided is not False:
            return self.guidance.call(self.net, x, times, cond, guided)
        shape, output = x.shape, self.net(x, times, **cond)
        check_output(output, shape)
        return output

    def _read_at(self, x: Tensor, t: Scalar, cond: Cond | None) -> Read:
        """`predict` with its sums put off, for a flow that is not deformed."""
        return self._read(*self._checked(x, t, cond))

    def _read(self, x: Tensor, t: Scalar, cond: Cond, dtype: torch.dtype) -> Read:
        operands: list[Tensor] = []

        def named(operand: Tensor) -> Combination:
            operands.append(operand)
            return Combination({len(operands) - 1: 1.0})

        def call(at: Combination, t: Scalar, guided: bool | Tensor) -> Combination:
            output = followed(lambda y: self._call(y, t, guided, cond), at.of(operands).to(dtype))
            return named(output.to(x.dtype))

        if not isinstance(t, Tensor):
            self.reading.check_call(t)
        state, now = named(x), self.interpolation.at(t)
        mean = None if self.source is None else named(self.source.mean_for(x.shape, x))
        oracle = Oracle(call, None if mean is None else lambda: mean)
        if (tilt := self.tilted) is not None:
            tilt.check_fit(x.shape)
            eta, placed = tilt.placed(x)
            std, target = 1.0 if self.source is None else self.source.kind.std or 1.0, named(placed)
            oracle = oracle._replace(eta=eta * std**2, target=lambda: target)
        return Read(*self.reading.endpoints(oracle, state, now), now, operands)


def check_flow(flow: object) -> None:
    if not isinstance(flow, Flow):
        raise TypeError(f"flow must be a Flow, not {type(flow).__name__}. Use rfkern.Flow(net).")
