"""What can be asked of a user's network, and learnt from it."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

Network: TypeAlias = Callable[..., Tensor]

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def state_dtype(dtype: torch.dtype) -> torch.dtype:
    """The precision of the state and of the times, for a network that runs in `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def check_dtype(name: str, dtype: object) -> None:
    if dtype not in DTYPES:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, not {dtype}.")


def check_state(name: str, x: object) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}.")
    check_dtype(name, x.dtype)
    if x.ndim == 0:
        raise ValueError(f"{name} needs a first dimension, for the batch.")


def check_output(output: object, shape: torch.Size, who: str = "The network") -> None:
    if not isinstance(output, Tensor):
        hint = " Return its `.sample`." if hasattr(output, "sample") else ""
        raise TypeError(f"{who} must return a tensor, not {type(output).__name__}.{hint}")
    if output.shape != shape:
        raise ValueError(
            f"{who} returned shape {tuple(output.shape)} for an input of shape {tuple(shape)}. "
            + ("Return None to leave it alone." if who == "callback" else "The two must be equal.")
        )
    if not output.is_floating_point():
        raise TypeError(f"{who} must return floating-point values, not {output.dtype}.")


def row_values(name: str, values: Tensor, x: Tensor) -> Tensor:
    """One value or one for each row, in the state's precision and shaped to broadcast with `x`."""
    if values.numel() != 1 and (values.numel() != len(x) or len(values) != len(x)):
        raise ValueError(
            f"{name} has shape {tuple(values.shape)}, but needs one value, "
            f"or one for each of the {len(x)} rows."
        )
    return values.to(x.device, state_dtype(x.dtype)).reshape(values.numel(), *[1] * (x.ndim - 1))


def row_sums(x: Tensor) -> Tensor:
    rows = x.reshape(len(x), x.shape[1:].numel())
    # On a CPU, torch takes up to eight times as long to sum many short rows as to add columns.
    eager_on_cpu = rows.is_cpu and not torch.compiler.is_compiling()
    if eager_on_cpu and len(rows) > 1024 and 2 <= rows.shape[1] <= 4:
        return functools.reduce(torch.add, rows.unbind(dim=1))
    return rows.sum(dim=1)


def wrapping(net: Network, wrapper: Network) -> Network:
    """Marks `wrapper` as standing for `net`, whose weights then decide its dtype and device."""
    wrapper.wrapped_network = net  # type: ignore[attr-defined]
    return wrapper


def innermost(net: object) -> object:
    """The function or module behind any wrappers, `partial`s and bound methods."""
    while not isinstance(net, torch.nn.Module):
        if isinstance(net, functools.partial):
            net = net.func
        elif hasattr(net, "wrapped_network"):
            net = net.wrapped_network
        else:
            return getattr(net, "__self__", net)
    return net


def first_weight(net: object) -> Tensor | None:
    """A floating-point parameter of the network, or else a buffer, if it has any in sight."""
    module = innermost(net)
    if not isinstance(module, torch.nn.Module):
        return None
    weight = _first_in(module, "_parameters")
    return _first_in(module, "_buffers") if weight is None else weight


def _first_in(module: torch.nn.Module, registry: str) -> Tensor | None:
    # This runs at every call, and `module.parameters()` is slow to start.
    for weight in getattr(module, registry).values():
        if weight is not None and weight.dtype in DTYPES:
            return weight
    for child in module._modules.values():
        if child is not None and (weight := _first_in(child, registry)) is not None:
            return weight
    return None
