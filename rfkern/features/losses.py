"""The flow loss: how far the network's output at X_t is from what the pair (X1, X0) implies."""

import contextlib
import math
from collections.abc import Callable
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from ..theory.combination import Combination
from ..theory.cond import Cond, per_row
from ..theory.devices import moved
from ..theory.flow import Flow, check_flow
from ..theory.networks import check_state, row_sums, row_values, state_dtype
from ..theory.readings import PREDICTIONS, Direct
from ..theory.scalars import checked_number
from .weighting import Weight, draw, uniform_times

# From (target, output, X_t) to a value for each row.
Distance: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]


def squared(target: Tensor, output: Tensor, x: Tensor) -> Tensor:
    """The mean square of each row's error."""
    return _mean_square(target - output)


def bregman(potential: Callable[[Tensor], Tensor]) -> Distance:
    """φ(target) − φ(output) − ∇φ(output)·(target − output), for φ with a value for each row.

    Any strictly convex φ has the squared loss's minimiser.
    """

    def distance(target: Tensor, output: Tensor, x: Tensor) -> Tensor:
        value, change = torch.func.jvp(potential, (output,), (target - output,))[:2]
        return potential(target) - value - change

    return distance


def tangent(features: Callable[[Tensor], Tensor], step: float | None = None) -> Distance:
    """The mean square of J·(target − output), where J is the Jacobian of `features` at X_t.

    Where J has full column rank it has the squared loss's minimiser. A `step` takes a central
    difference of that size in place of J, for features with no forward-mode derivative.
    """
    size = None if step is None else checked_number("step", step, 1e-12)

    def distance(target: Tensor, output: Tensor, x: Tensor) -> Tensor:
        error = target - output
        if size is None:
            return _mean_square(torch.func.jvp(features, (x,), (error,))[1])
        return _mean_square((features(x + size * error) - features(x - size * error)) / (2 * size))

    return distance


def flow_loss(
    flow: Flow,
    data: Tensor,
    noise: Tensor | None = None,
    *,
    t: Tensor | float | None = None,
    cond: Cond | None = None,
    weight: Weight | Tensor | None = None,
    distance: Distance = squared,
    generator: torch.Generator | None = None,
    reduction: Literal["mean", "none"] = "mean",
) -> Tensor:
    """weight(t)·distance(target, net(X_t, t)), with X_t = α·data + β·noise.

    The target is what the flow says that its network predicts, such as α̇·data + β̇·noise. A score
    is compared as β·score with −noise, which stays finite at the data.

    Args:
        flow: A network with its interpolation and prediction, and no transform.
        data: A batch. It is moved to the network's device.
        noise: The other end of each pair, as for reflow. By default drawn from the flow's source.
        t: A time, or one for each row. By default uniform.
        cond: The network's keyword arguments, as for `sample`.
        weight: A function of the times, or a tensor with a value for each row.
        distance: `squared`, `bregman(potential)` or `tangent(features)`. It runs with no autocast.
        generator: For the noise and times that are drawn. By default torch's own.
        reduction: "none" keeps a value for each row.
    """
    _check(flow, data, reduction)
    dtype, device = flow.placement(data)
    data = data.to(device, state_dtype(dtype))
    mean = 0.0 if flow.source is None else flow.source.mean_for(data.shape, data)
    if noise is None:
        noise = draw(torch.randn, data.shape, data.dtype, generator, device)
        noise = noise if flow.source is None else mean + flow.source.colour(noise)
    noise, column = _like(data, noise), _times(flow, t, data, generator)
    now, times = flow.interpolation.at(column), column.reshape(-1).expand(len(data))

    x1, x0 = Combination.basis(2)
    x = (now.alpha * x1 + now.beta * x0).of([data, noise])
    given = per_row(cond, len(data), device)
    output = flow._call(x.to(dtype, copy=True), times, False, given).to(data.dtype)
    if flow.prediction == "score":
        output = now.beta * output - mean

    p, q = PREDICTIONS[flow.prediction](now)
    target = (p * x1 + q * x0).of([data, noise])
    with _without_autocast(device):
        losses = _for_each_row("distance", distance(target, output, x), times)
        if weight is not None:
            weights = weight(times) if callable(weight) else weight
            losses = moved(_for_each_row("weight", weights, times), device) * losses
    return losses.mean() if reduction == "mean" else losses


def _check(flow: Flow, data: Tensor, reduction: str) -> None:
    check_flow(flow)
    check_state("data", data)
    if not data.numel():
        raise ValueError(f"data is empty, with shape {tuple(data.shape)}.")
    if reduction not in ("mean", "none"):
        raise ValueError(f"reduction must be 'mean' or 'none', not {reduction!r}.")
    direct = isinstance(flow.reading, Direct) and flow.reading.limits is None
    if not direct or flow.tilted is not None or flow.deformation is not None:
        raise ValueError(
            "flow_loss trains the network itself, so it takes the flow before any guide, tilt, "
            "convert or deform. For another interpolation's loss, pass its equivalent_weight."
        )


def _like(data: Tensor, noise: Tensor) -> Tensor:
    check_state("noise", noise)
    if noise.shape != data.shape:
        raise ValueError(
            f"noise has shape {tuple(noise.shape)}, and data {tuple(data.shape)}. "
            "The two must be equal."
        )
    return noise.to(data)


def _times(
    flow: Flow, t: Tensor | float | None, data: Tensor, generator: torch.Generator | None
) -> Tensor:
    if t is None:
        drawn = uniform_times(len(data), generator=generator, device=data.device)
        return row_values("t", drawn, data)
    t = torch.as_tensor(t, dtype=data.dtype)
    _require(
        (t >= 0) & (t <= 1),
        "t must be from 0 (noise) to 1 (data). To give the network other times, pass time= to "
        "the Flow.",
    )
    if not all(map(math.isfinite, PREDICTIONS[flow.prediction](flow.interpolation.at(1.0)))):
        _require(t < 1, "t must be below 1, where this interpolation's velocity is infinite.")
    return row_values("t", t, data)


def _require(holds: Tensor, rule: str) -> None:
    # Reading times on a GPU would stall every update, so those are checked there, in passing.
    if not holds.is_cpu or torch.compiler.is_compiling():
        torch._assert_async(holds.all(), rule)
    elif not holds.all():
        raise ValueError(rule)


def _without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Some distances subtract nearly equal values, which in half precision leaves only rounding."""
    if not (torch.compiler.is_compiling() or torch.amp.is_autocast_available(device.type)):
        return contextlib.nullcontext()
    return torch.autocast(device.type, enabled=False)


def _for_each_row(name: str, values: Tensor, times: Tensor) -> Tensor:
    if not isinstance(values, Tensor) or values.shape != times.shape:
        found = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else repr(values)
        raise ValueError(f"{name} must give a value for each of {len(times)} rows, not {found}.")
    return values


def _mean_square(x: Tensor) -> Tensor:
    size = x.abs() if x.is_complex() else x
    return row_sums(size.to(state_dtype(size.dtype)).square()) / x.shape[1:].numel()
