"""A field's derivative along probes: by reverse mode, by forward mode, or by differences."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from .differentiating import ContiguousGroupNorm, carries_derivative, check_constant

# From x to the value to differentiate, and an output to hand on.
Field: TypeAlias = Callable[[Tensor], tuple[Tensor, Tensor]]

# From a stack of probes ξ to the field's output, and a stack of (∇v)ξ or of (∇v)ᵀξ.
Derive: TypeAlias = Callable[[Tensor], tuple[Tensor, Tensor]]


class Reverse:
    """One forward pass, and a backward pass for each stack. With grad on, it is recorded too.

    A custom backward pass may not take a stack, and a compiled one may run only once. Each then
    gets the next slower way.
    """

    def __init__(self, field: Field, x: Tensor) -> None:
        self._field, self._recording = field, torch.is_grad_enabled()
        self._x = (x.clone() if self._recording else x.detach()).requires_grad_()
        self._value, self._output = self._forward()
        self._ways = [Reverse._stacked, Reverse._in_turn]  # Bound, they would make a cycle.

    def __call__(self, probes: Tensor) -> tuple[Tensor, Tensor]:
        derivatives = self._pulled(probes) if self._value.requires_grad else None
        if derivatives is None:
            return _constant(self._field, self._x, self._value, self._output, probes)
        return self._output, derivatives

    def _pulled(self, probes: Tensor) -> Tensor | None:
        while self._ways:
            try:
                return self._ways[0](self, probes)
            except RuntimeError:
                del self._ways[0]
        return self._afresh(probes)

    def _forward(self) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            return self._field(self._x)

    def _backward(self, value: Tensor, probes: Tensor, keep: bool, stacked: bool) -> Tensor | None:
        options = {"allow_unused": True, "is_grads_batched": stacked}
        recording = self._recording
        return torch.autograd.grad(value, self._x, probes, keep or recording, recording, **options)[
            0
        ]

    def _stacked(self, probes: Tensor) -> Tensor | None:
        if len(probes) == 1:
            return self._in_turn(probes)
        return self._backward(self._value, probes, keep=True, stacked=True)

    def _in_turn(self, probes: Tensor) -> Tensor | None:
        return _stack([self._backward(self._value, probe, True, False) for probe in probes])

    def _afresh(self, probes: Tensor) -> Tensor | None:
        return _stack([self._backward(self._forward()[0], probe, False, False) for probe in probes])


def _stack(each: list[Tensor | None]) -> Tensor | None:
    found = [derivative for derivative in each if derivative is not None]
    return None if not found else found[0][None] if len(found) == 1 else torch.stack(found)


def traceable_reverse(field: Field, x: Tensor) -> Derive:
    """`Reverse` as torch.compile can follow it. It cannot tell that a field hides its gradient."""
    _, pull, output = torch.func.vjp(field, x, has_aux=True)  # type: ignore[misc]
    return lambda probes: (output, torch.func.vmap(pull)(probes)[0])


def forward(field: Field, x: Tensor) -> Derive:
    """One forward pass for each stack, which keeps no activations."""

    def derive(probes: Tensor) -> tuple[Tensor, Tensor]:
        reached = [True]

        def watched(x: Tensor) -> tuple[Tensor, Tensor]:
            with ContiguousGroupNorm():
                value, output = field(x)
            reached[0] = carries_derivative(value, forward_only=True)
            return value, output

        def pushed(probe: Tensor) -> tuple[Tensor, ...]:
            return torch.func.jvp(watched, (x,), (probe,), has_aux=True)

        each = torch.func.vmap(pushed, out_dims=(None, 0, None), randomness="same")  # type: ignore[arg-type]
        try:
            value, derivatives, output = each(probes)
        except RuntimeError:  # Some operators, such as a change of memory format, take no stack.
            values, each_derivative, outputs = zip(*map(pushed, probes), strict=True)
            value, derivatives, output = values[0], torch.stack(each_derivative), outputs[0]
        return (output, derivatives) if reached[0] else _constant(field, x, value, output, probes)

    return derive


def differences(field: Field, x: Tensor, sigma: float | Tensor) -> Derive:
    """(v(x + σξ) − v(x − σξ))/2σ, at two calls a probe. The output is the field's at x + σξ."""

    def derive(probes: Tensor) -> tuple[Tensor, Tensor]:
        derivatives = []
        for step in sigma * probes:
            behind = field(x - step)[0].to(x.dtype, copy=True)
            ahead, output = field(x + step)
            derivatives.append((ahead - behind) / (2 * sigma))
        return output, torch.stack(derivatives)

    return derive


def best_sigma(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """For each row, a step at which a central difference loses as much to rounding as to curvature.

    It is a power of 2 that x's precision can resolve, so that x ± σ is not rounded.
    """
    kind = x.device.type
    cast = torch.is_autocast_enabled(kind) and x.dtype != torch.float64
    eps = torch.finfo(torch.get_autocast_dtype(kind) if cast else dtype or x.dtype).eps
    size = x.detach().abs().reshape(len(x), -1).amax(dim=1).clamp(min=1).float()
    step = torch.maximum((eps * size) ** (1 / 3) / 2, 2 * eps * size)
    return step.log2().ceil().exp2().to(x.dtype).view(-1, *[1] * (x.ndim - 1))


def _constant(
    field: Field, x: Tensor, value: Tensor, output: Tensor, probes: Tensor
) -> tuple[Tensor, Tensor]:
    output = output.clone()
    check_constant(lambda x: field(x)[0], x, value)
    return output, value.new_zeros(len(probes), *value.shape)
