"""Single steps as plain functions on tensors. They run the sampler's formulas and its kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels import library
from ..kernels.library import Weights
from ..runtime.request import parse_shape
from ..runtime.seeds import Seed, parse_seed
from ..theory.combination import Combination
from ..theory.devices import moved
from ..theory.interpolations import Interpolation, Straight
from ..theory.methods import Method, MethodFlow, NaturalEuler, NaturalSDE
from ..theory.methods.stochastic import Rate
from ..theory.networks import check_dtype, check_state
from ..theory.readings import Direct, Oracle
from ..theory.scalars import Scalar, checked_number, checked_time
from ..theory.watching import is_watched
from .combining import Keys, combine
from .row_weights import (
    Records,
    as_number,
    column,
    is_on_hand,
    time_or_column,
    weights_at,
    weights_for_rows,
)

_STRAIGHT = Straight()


def natural_euler_step(
    x: Tensor,
    output: Tensor,
    t: Scalar,
    t_next: Scalar,
    *,
    interpolation: Interpolation = _STRAIGHT,
    prediction: str = "velocity",
    backend: str | None = None,
) -> Tensor:
    """The state at `t_next`, from the state `x` at `t` and the network's `output` there.

    Each time is a number, or a tensor of one value or of one for each row. The result is a new
    tensor of x's dtype, computed in at least float32. It is channels-last if both inputs are.
    """
    return _step(x, output, t, t_next, interpolation, prediction, None, 0, backend)


def sde_step(
    x: Tensor,
    output: Tensor,
    t: Scalar,
    t_next: Scalar,
    *,
    seed: Seed,
    rate: Rate = 1.0,
    interpolation: Interpolation = _STRAIGHT,
    prediction: str = "velocity",
    backend: str | None = None,
) -> Tensor:
    """A step of `NaturalSDE(rate)`, with the arguments of `natural_euler_step`.

    The noise depends on `seed` and `t`, so one seed serves a whole trajectory, and gives the noise
    that `rfkern.sample` draws. A seed that is a tensor on x's device may change under a graph.
    The result is always contiguous.
    """
    return _step(x, output, t, t_next, interpolation, prediction, rate, seed, backend)


def noise(
    shape: Sequence[int],
    *,
    seed: Seed = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str | int | None = None,
    backend: str | None = None,
) -> Tensor:
    """The standard normal noise that `rfkern.sample` starts from under `seed`."""
    if dtype is not None:
        check_dtype("dtype", dtype)
    size, like = parse_shape("shape", shape), torch.empty(0, dtype=dtype, device=device)
    operator: Any = torch.ops.rfkern.noise if is_watched() else library.noise
    return operator(size, *seeds_for(seed, size[0], like), like.dtype, like.device, backend)


def _step(
    x: Tensor,
    output: Tensor,
    t: Scalar,
    t_next: Scalar,
    interpolation: Interpolation,
    prediction: str,
    rate: Rate | None,
    seed: Seed,
    backend: str | None,
) -> Tensor:
    check_state("x", x)
    check_state("output", output)
    keys = None if rate is None else seeds_for(seed, x.shape[0], x)
    rule, rates = (_natural, ()) if rate is None else (_stochastic, (rate,))
    weights: Weights | Records
    if is_on_hand(t) and is_on_hand(t_next):
        weights = weights_at(
            rule, interpolation, prediction, as_number(t), as_number(t_next), *rates
        )
    else:
        values = [time_or_column("t", t, x), time_or_column("t_next", t_next, x)]
        if callable(rate):
            values.append(column("rate", rate(column("t", values[0], x)), x))
        elif rate is not None:
            values.append(checked_number("rate", rate))
        weights = weights_for_rows(rule, interpolation, prediction, values, x, backend)
    return combine(x, output, weights, keys, x.dtype, backend)


def _natural(reading: Direct, t: Scalar, t_next: Scalar) -> Weights:
    if not isinstance(t, Tensor):
        t, t_next = checked_time("t", t), checked_time("t_next", t_next)
    a, b, _ = _coefficients(NaturalEuler(), reading, t, t_next)
    return Weights(a, b)


def _stochastic(reading: Direct, t: Scalar, t_next: Scalar, rate: Any) -> Weights:
    if isinstance(rate, Tensor) and isinstance(t, Tensor):
        method = NaturalSDE(lambda _: rate)  # It is each row's rate at its own time already.
    else:
        t = checked_time("t", t)
        t_next, method = checked_time("t_next", t_next, t), NaturalSDE(rate)
    a, b, c = _coefficients(method, reading, t, t_next)
    return Weights(a, b, c, t)


def _coefficients(method: Method, reading: Direct, t: Scalar, t_next: Scalar) -> list[Scalar]:
    """On x, the output and the noise."""
    (x, output, draw), path = Combination.basis(3), reading.interpolation
    flow = MethodFlow(reading, Oracle(lambda x, t, guided: output), lambda: draw)
    return method.step(flow, x, path.at(t), path.at(t_next)).listed(3)


def seeds_for(seed: Seed, rows: int, like: Tensor) -> Keys:
    capturing = (
        like.is_cuda
        and not torch.compiler.is_compiling()
        and not isinstance(seed, int)
        and torch.cuda.is_current_stream_capturing()
    )
    if seed is None and (capturing or torch.compiler.is_compiling()):
        return 0, torch.randint(2**62, (1,), device=like.device)  # Drawn anew at each replay.
    key = parse_seed(seed, rows)
    if not isinstance(key, Tensor):
        return key, None
    if capturing and key.device != like.device:
        raise ValueError("Under a CUDA graph, seed must be an integer or a tensor on the device.")
    return 0, moved(key, like.device)
