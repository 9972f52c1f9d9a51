"""What can be asked of a user's network, and learnt from it."""

import functools
import itertools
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
            "The two must be equal."
        )
    if not output.is_floating_point():
        raise TypeError(f"{who} must return floating-point values, not {output.dtype}.")


def first_weight(net: object) -> Tensor | None:
    """A floating-point weight of a module, or of the module behind a method or a `partial`."""
    while isinstance(net, functools.partial):
        net = net.func
    module = getattr(net, "__self__", net)
    if not isinstance(module, torch.nn.Module):
        return None
    weights = itertools.chain(module.parameters(), module.buffers())
    return next((weight for weight in weights if weight.dtype in DTYPES), None)
