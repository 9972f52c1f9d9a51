"""The conditions under which a user's network is differentiated, and the check that it can be."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from .switches import plain_attention

_DIFFERENTIATING = ContextVar("differentiating", default=False)
_TRUSTED = ContextVar("trusted", default=False)


@contextlib.contextmanager
def differentiating(recording: bool, estimator: str) -> Iterator[None]:
    """Where derivatives can be taken, whatever mode the caller is in."""
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(recording),
        torch.autograd.set_multithreading_enabled(False),
        plain_attention(recording or estimator == "jvp"),
        _holding(_DIFFERENTIATING, estimator != "stein"),
    ):
        try:
            yield
        except RuntimeError as error:
            if estimator != "stein":
                error.add_note("If autograd cannot enter the network, pass estimator='stein'.")
            raise


def trusting() -> contextlib.AbstractContextManager[None]:
    """Skips `check_constant`, which reads the device, for a network that has just passed it."""
    return _holding(_TRUSTED, True)


@contextlib.contextmanager
def _holding(variable: ContextVar[bool], value: bool) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def carries_derivative(tensor: Tensor, forward_only: bool = False) -> bool:
    recorded = tensor.requires_grad and torch.is_grad_enabled() and not forward_only
    return recorded or forward_ad.unpack_dual(tensor).tangent is not None


def followed(call: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`call(x)`, inside a larger formula whose other terms would hide that it has no derivative."""
    if torch.compiler.is_compiling() or not (_DIFFERENTIATING.get() and carries_derivative(x)):
        return call(x)
    output = call(x.clone())
    if not carries_derivative(output):
        output = output.clone()
        check_constant(call, x, output)
    return output


def check_constant(call: Callable[[Tensor], Tensor], x: Tensor, value: Tensor) -> None:
    """Autograd found no path from x. That is a derivative of 0 only if `call` ignores x."""
    if _TRUSTED.get():
        return
    with torch.no_grad():
        value, x = value.clone(), x.detach()
        uneven = torch.linspace(0.25, 0.75, x.numel(), device=x.device).view(x.shape)
        if not torch.allclose(call(x + uneven.to(x.dtype)), value, equal_nan=True):
            raise ValueError(
                "The network's output changes with x, but autograd cannot follow it. Take it out "
                "of torch.no_grad() and do not detach it, or pass estimator='stein'."
            )


def released(output: Tensor) -> Tensor:
    """`output` with no graph. A buffer that a network reuses would keep that of every call."""
    buffer = output if output._base is None else output._base
    if buffer.grad_fn is not None and buffer._version:
        buffer.detach_()
    return output.detach()


def savable(leaf: Any, path: str = "") -> Any:
    """Autograd cannot save a tensor that was made under inference mode."""
    compiling = torch.compiler.is_compiling()
    return leaf.clone() if isinstance(leaf, Tensor) and (compiling or leaf.is_inference()) else leaf


class ContiguousGroupNorm(TorchFunctionMode):
    """Torch's forward-mode rule for it fails on a transposed input, as in a UNet's attention."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.group_norm and args:
            args = args[0].contiguous(), *args[1:]
        return func(*args, **(kwargs or {}))
