"""Tilting by any differentiable reward, approximately."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .combination import Combination
from .cond import Cond, map_leaves
from .differentiating import savable
from .networks import Network, wrapping
from .prediction import Read
from .readings import Direct
from .scalars import clamp
from .source import Source
from .switches import plain_attention
from .watching import is_transformed, is_watched

# From a batch of data to one log reward for each row.
LogReward: TypeAlias = Callable[[Tensor], Tensor]

# A perfect network's Jacobian vanishes with α, but a real one's error does not. Dividing by a
# smaller α than this share of β throws samples far off in the first step.
_LEAST_RATIO = 0.2


def check_reward(log_reward: object) -> None:
    if not callable(log_reward):
        raise TypeError(f"log_reward must be a function, not {type(log_reward).__name__}.")


def log_rewards(log_reward: LogReward, x: Tensor) -> Tensor:
    values = log_reward(x)
    if isinstance(values, list | tuple | np.ndarray):
        values = torch.from_numpy(np.array(values, dtype=np.float64))
    if not isinstance(values, Tensor) or values.shape not in ((len(x),), (len(x), 1)):
        found = (
            f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
        )
        raise ValueError(f"log_reward must return {len(x)} values, one a row, not {found}.")
    return values.flatten()


def differentiable(net: Network) -> Network:
    """Refuses an output with no graph, whose Jacobian would silently count as 0."""

    def checked(x: Tensor, t: Tensor, **cond: Any) -> Tensor:
        output = net(x, t, **cond)
        if isinstance(output, Tensor) and not output.requires_grad:
            raise ValueError(
                "tilt_by differentiates the network, but its output has no gradient. "
                "Take it out of torch.no_grad(), or pass jacobian=False."
            )
        return output

    return wrapping(net, checked)


def _gradient(total: Tensor, x: Tensor, recording: bool) -> Tensor:
    if total.requires_grad:
        (gradient,) = torch.autograd.grad(total, x, create_graph=recording, allow_unused=True)
        if gradient is not None:
            return gradient
    raise ValueError("log_reward has no gradient in x. Use rfkern.steer, which needs none.")


def _shared(t: Tensor) -> Tensor:
    """One time, if all rows have it. Torch is slow to broadcast a column over short rows."""
    if not t.is_cpu or t.requires_grad or is_watched() or is_transformed() or len(t) < 2:
        return t
    least, most = t.aminmax()
    return t[:1] if least == most else t


def rewarded(
    read_at: Callable[[Tensor, Tensor, Cond], Read],
    reading: Direct,
    source: Source | None,
    log_reward: LogReward,
    jacobian: bool,
) -> Network:
    """A network for `reading`, whose score has ∇ log r(x1(x)) added to that of `read_at`."""

    def net(x: Tensor, t: Tensor, **cond: Any) -> Tensor:
        recording = torch.is_grad_enabled()
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(jacobian or recording),
            plain_attention(recording and x.requires_grad),
        ):
            x = x.to(t.dtype, copy=True).requires_grad_(jacobian or x.requires_grad)
            read = read_at(x, savable(_shared(t)), map_leaves(savable, cond))
            data, now = read.data_alone(), read.now
            with torch.set_grad_enabled(recording):  # Now, since the reward may call the network.
                untilted = reading.output(read.data, read.noise, now).of(read.operands)
            with torch.enable_grad():
                total = log_rewards(log_reward, data.requires_grad_()).sum()
                gradient = _gradient(total, x if jacobian else data, recording)
        gradient = gradient if source is None else source.covary(gradient)
        if jacobian:
            divisor = now.alpha + clamp(_LEAST_RATIO * now.beta - now.alpha, low=0.0)
        else:  # Data of unit variance has the Jacobian α/(α² + β²), which stands in.
            divisor = now.alpha**2 + now.beta**2
        output, push = Combination.basis(2)
        change = reading.output(now.beta * push, -now.alpha * push, now)
        return (output + (now.beta / divisor) * change).of([untilted, gradient])

    return net
