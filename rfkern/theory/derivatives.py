"""A field's derivative along probes: by reverse mode, by forward mode, or by differences."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

# From x to the value to differentiate, and an output to hand on.
Field: TypeAlias = Callable[[Tensor], tuple[Tensor, Tensor]]

# From a stack of probes ξ to the field's output, and a stack of (∇v)ξ or of (∇v)ᵀξ.
Derive: TypeAlias = Callable[[Tensor], tuple[Tensor, Tensor]]


def reverse(field: Field, x: Tensor) -> Derive:
    """One forward pass, and a backward pass for each stack. With grad on, it is recorded too."""
    recording, batched = torch.is_grad_enabled(), True
    with torch.enable_grad():
        x = x.clone() if recording else x.detach()
        value, output = field(x.requires_grad_())
    output = output if recording else output.detach()

    def pulled(probes: Tensor, stacked: bool) -> Tensor | None:
        if not value.requires_grad:
            return None
        return torch.autograd.grad(
            value, x, probes, True, recording, allow_unused=True, is_grads_batched=stacked
        )[0]

    def derive(probes: Tensor) -> tuple[Tensor, Tensor]:
        nonlocal batched
        if batched and len(probes) > 1:
            try:
                if (derivatives := pulled(probes, True)) is not None:
                    return output, derivatives
            except RuntimeError:  # A backward pass of the user's own may not take a batch.
                batched = False
        each = [d for probe in probes if (d := pulled(probe, False)) is not None]
        if not each:
            return _constant(field, x, value, output, probes)
        return output, each[0][None] if len(each) == 1 else torch.stack(each)

    return derive


def traceable_reverse(field: Field, x: Tensor) -> Derive:
    """`reverse` as torch.compile can follow it. It cannot tell that a field hides its gradient."""
    _, pull, output = torch.func.vjp(field, x, has_aux=True)  # type: ignore[misc]
    return lambda probes: (output, torch.func.vmap(pull)(probes)[0])


def forward(field: Field, x: Tensor) -> Derive:
    """One forward pass for each stack, which keeps no activations."""

    def derive(probes: Tensor) -> tuple[Tensor, Tensor]:
        reached = [True]

        def watched(x: Tensor) -> tuple[Tensor, Tensor]:
            value, output = field(x)
            if not torch.compiler.is_compiling():
                reached[0] = forward_ad.unpack_dual(value).tangent is not None
            return value, output

        def pushed(probe: Tensor) -> tuple[Tensor, ...]:
            return torch.func.jvp(watched, (x,), (probe,), has_aux=True)

        each = torch.func.vmap(pushed, out_dims=(None, 0, None), randomness="same")  # type: ignore[arg-type]
        value, derivatives, output = each(probes)
        return (output, derivatives) if reached[0] else _constant(field, x, value, output, probes)

    return derive


def differences(field: Field, x: Tensor, sigma: float) -> Derive:
    """(v(x + σξ) − v(x − σξ))/2σ, at two calls a probe. The output is the field's at x + σξ."""

    def derive(probes: Tensor) -> tuple[Tensor, Tensor]:
        derivatives = []
        for probe in probes:
            behind = field(x.add(probe, alpha=-sigma))[0].to(x.dtype, copy=True)
            ahead, output = field(x.add(probe, alpha=sigma))
            derivatives.append((ahead - behind) / (2 * sigma))
        return output, torch.stack(derivatives)

    return derive


def best_sigma(dtype: torch.dtype) -> float:
    """The step at which a central difference loses as much to rounding as to curvature."""
    return torch.finfo(dtype).eps ** (1 / 3)


def _constant(
    field: Field, x: Tensor, value: Tensor, output: Tensor, probes: Tensor
) -> tuple[Tensor, Tensor]:
    """Autograd found no path from x. That is a derivative of 0 only if the field ignores x."""
    value, output = value.clone(), output.clone()
    with torch.no_grad():
        moved = field(x + 0.5 * probes[0])[0]
    if not torch.allclose(moved, value, equal_nan=True):
        raise ValueError(
            "The network's output changes with x, but autograd cannot follow it. Take it out of "
            "torch.no_grad() and do not detach it, or pass estimator='stein'."
        )
    return output, value.new_zeros(len(probes), *value.shape)


@contextlib.contextmanager
def differentiating(recording: bool, twice_or_forward: bool) -> Iterator[None]:
    """Where derivatives can be taken, whatever mode the caller is in."""
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(recording),
        torch.autograd.set_multithreading_enabled(False),
        _PLAIN_ATTENTION if twice_or_forward else contextlib.nullcontext(),
    ):
        yield


def savable(leaf: Any, path: str = "") -> Any:
    """Autograd cannot save a tensor that was made under inference mode."""
    compiling = torch.compiler.is_compiling()
    return leaf.clone() if isinstance(leaf, Tensor) and (compiling or leaf.is_inference()) else leaf


class _PlainAttention:
    """Fused attention has one backward pass, and no forward mode or second derivative.

    The switches belong to the process, so the last thread to leave restores them.
    """

    def __init__(self) -> None:
        self._lock, self._users, self._restore = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                mha = torch.backends.mha
                self._restore.enter_context(sdpa_kernel(SDPBackend.MATH))
                self._restore.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
                mha.set_fastpath_enabled(False)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._restore.close()


_PLAIN_ATTENTION = _PlainAttention()
