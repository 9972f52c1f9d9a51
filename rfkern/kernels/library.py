"""The kernels as operators of `torch.library`, for torch.compile and autograd.

Both steps compute `a·x + b·output + c·noise` into a new tensor. `rfkern::step` takes its numbers by
value, and `rfkern::step_rows` reads short records from the device. Users call `rfkern.ops`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..plan import record
from ..theory.networks import state_dtype
from ..theory.scalars import Scalar
from .backends import backend_for
from .contract import Operands, Probes, fits, rows_and_width

_library = torch.library.Library("rfkern", "DEF")
_library.define(
    "step(Tensor x, Tensor output, float a, float b, float c, float t, "
    "SymInt seed, Tensor? seeds, str? backend) -> Tensor"
)
_library.define(
    "step_rows(Tensor x, Tensor output, Tensor records, Tensor? seeds, str? backend) -> Tensor"
)
_library.define(
    "noise(SymInt[] shape, SymInt seed, Tensor? seeds, ScalarType dtype, Device device, "
    "str? backend) -> Tensor"
)
_PROBES = "SymInt seed, Tensor? seeds, SymInt draw, Tensor? draws, bool gaussian, str? backend"
_library.define(f"probes(SymInt[] shape, ScalarType dtype, Device device, {_PROBES}) -> Tensor")
_library.define(f"probe_dot(Tensor values, {_PROBES}) -> Tensor")

_START_NOISE = (record.NOISE, 0.0, record.START_STREAM, 0.0, 0.0, 0.0, 1.0, 0.0)


def step(
    x: Tensor,
    output: Tensor,
    a: float,
    b: float,
    c: float,
    t: float,
    seed: int,
    seeds: Tensor | None,
    backend: str | None,
) -> Tensor:
    """`seeds`, if given, replaces `seed`. The noise is that of a step from time `t`."""
    x, output = _plain(x, output)
    result = torch.empty_like(x)
    head = (_uses(c != 0), t, record.STEP_STREAM, 0.0, b, a, c, 0.0)
    key = seed if seeds is None else seeds
    backend_for(backend, x.device).immediate(head, key, output, x, result)
    return result


def records_of(a: Scalar, b: Scalar, c: Scalar, t: Scalar, noisy: bool) -> Tensor:
    """What `step_rows` reads: one record for the batch, or one for each row. Some are tensors."""
    mix = {record.ON_SOURCE: b, record.ON_TARGET: a} | ({record.ON_NOISE: c} if noisy else {})
    words = {record.OUTPUTS + word: weight for word, weight in mix.items()}
    words[record.USES] = _uses(noisy)
    words |= {record.NOISE_TIME: t, record.DRAW: record.STEP_STREAM} if noisy else {}
    columns = [value for value in words.values() if isinstance(value, Tensor)]
    rows = len(torch.broadcast_tensors(*columns)[0])
    records = columns[0].new_zeros(rows, record.SHORT_WORDS)
    for word, value in words.items():  # Stacking along the last dimension takes thrice as long.
        records[:, word].copy_(value) if isinstance(value, Tensor) else records[:, word].fill_(
            value
        )
    return records


def step_rows(
    x: Tensor, output: Tensor, records: Tensor, seeds: Tensor | None, backend: str | None
) -> Tensor:
    x, output = _plain(x, output)
    result, (rows, width) = torch.empty_like(x), rows_and_width(x.shape)
    target, per_row = x.view(rows, width), len(records) > 1
    if result.numel():
        table = records.contiguous()
        operands = Operands(rows, width, table, seeds=seeds, target=target, record_per_row=per_row)
        backend_for(backend, x.device).bind(operands)(0, _uses(seeds is not None), output, result)
    return result


def noise(
    shape: Sequence[int],
    seed: int,
    seeds: Tensor | None,
    dtype: torch.dtype,
    device: torch.device,
    backend: str | None,
) -> Tensor:
    result = torch.empty(shape, dtype=dtype, device=device)
    key = seed if seeds is None else seeds
    backend_for(backend, result.device).immediate(_START_NOISE, key, None, None, result)
    return result


def probes(shape: Sequence[int], dtype: torch.dtype, device: torch.device, *which: Any) -> Tensor:
    result = torch.empty(shape, dtype=dtype, device=device)
    return backend_for(which[-1], result.device).make_probes(_probes(*which[:-1]), result)


def probe_dot(values: Tensor, *which: Any) -> Tensor:
    backend = backend_for(which[-1], values.device)
    return backend.reduce_probes(_probes(*which[:-1]), values, _zero_sums(values))


def _probes(
    seed: int, seeds: Tensor | None, draw: int, draws: Tensor | None, gaussian: bool
) -> Probes:
    return Probes(seed if seeds is None else seeds, draw if draws is None else draws, gaussian)


def _uses(noisy: bool) -> int:
    return record.SOURCE | record.TARGET | (record.NOISE if noisy else 0)


def check_alike(x: Tensor, output: Tensor) -> None:
    if x.shape != output.shape or x.device != output.device:
        raise ValueError(
            f"x is {tuple(x.shape)} on {x.device}, but output is {tuple(output.shape)} on "
            f"{output.device}. The two must be alike."
        )


def _plain(x: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
    check_alike(x, output)
    if output.dtype != x.dtype and not fits(output.dtype, state_dtype(x.dtype)):
        output = output.to(state_dtype(x.dtype))
    if x.is_neg() or output.is_neg():
        x, output = x.resolve_neg(), output.resolve_neg()
    return x.contiguous(), output.contiguous()


def _like_x(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def _empty_noise(
    shape: Sequence[int], seed: int, seeds: object, dtype: Any, device: Any, _: object
) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


def _empty_probes(shape: Sequence[int], dtype: Any, device: Any, *_: object) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


def _zero_sums(values: Tensor, *_: object) -> Tensor:
    return values.new_zeros(values.shape[:2], dtype=state_dtype(values.dtype))


def _keep_probes(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    values, *ctx.which = inputs
    ctx.like = values.shape, values.dtype, values.device


def _dot_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    made = torch.ops.rfkern.probes(*ctx.like, *ctx.which)
    grad = grad.view(*grad.shape, *[1] * (made.ndim - 2))
    return (grad * made).to(made.dtype), *[None] * len(ctx.which)


def _keep_weights(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.dtype = inputs[1].dtype
    if not isinstance(inputs[2], Tensor):
        ctx.weights = inputs[2:4]
    else:
        ctx.weights = None
        ctx.save_for_backward(inputs[2])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if ctx.weights is None:
        (records,) = ctx.saved_tensors
        words = records.T.reshape(record.SHORT_WORDS, len(records), *[1] * (grad.ndim - 1))
        a, b = words[record.OUTPUTS + record.ON_TARGET], words[record.OUTPUTS + record.ON_SOURCE]
    else:
        a, b = ctx.weights
    others = [None] * (len(ctx.needs_input_grad) - 2)
    return (a * grad).to(grad.dtype), (b * grad).to(ctx.dtype), *others


def _register(kernel: Any, fake: Any, backward: Any = None, keep: Any = None) -> None:
    name = f"rfkern::{kernel.__name__}"
    _library.impl(kernel.__name__, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(name, fake, lib=_library)
    if backward is not None:
        torch.library.register_autograd(name, backward, setup_context=keep, lib=_library)


_register(step, _like_x, _backward, _keep_weights)
_register(step_rows, _like_x, _backward, _keep_weights)
_register(noise, _empty_noise)
_register(probes, _empty_probes)
_register(probe_dot, _zero_sums, _dot_backward, _keep_probes)
