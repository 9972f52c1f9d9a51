"""Sums of tensors with their arithmetic put off, so that a formula costs a pass for each term."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .scalars import Scalar


class Combination:
    """Σ weight·operand. Operands go by number, and a weight is a number or one for each row."""

    def __init__(self, weights: dict[int, Scalar]) -> None:
        self.weights = weights

    @classmethod
    def basis(cls, count: int) -> list["Combination"]:
        return [cls({number: 1.0}) for number in range(count)]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        """A tensor times a combination. torch.compile would not think to try `__rmul__`."""
        if function not in (Tensor.mul, Tensor.__mul__, torch.mul):
            return NotImplemented
        factor, combination = args
        return combination.__rmul__(factor)

    def __add__(self, other: "Combination") -> "Combination":
        weights = dict(self.weights)
        for number, weight in other.weights.items():
            weights[number] = weights[number] + weight if number in weights else weight
        return Combination(weights)

    def __sub__(self, other: "Combination") -> "Combination":
        return self + -other

    def __neg__(self) -> "Combination":
        return Combination({number: -weight for number, weight in self.weights.items()})

    def __rmul__(self, factor: Any) -> "Combination":
        return Combination({n: _product(factor, weight) for n, weight in self.weights.items()})

    def __truediv__(self, divisor: Any) -> "Combination":
        return Combination({number: weight / divisor for number, weight in self.weights.items()})

    def listed(self, count: int) -> list[Scalar]:
        return [self.weights.get(number, 0.0) for number in range(count)]

    def of(self, operands: Sequence[Tensor]) -> Tensor:
        """The sum, as a new tensor shaped like the first operand."""
        terms = [(w, operands[n]) for n, w in self.weights.items() if not _is(w, 0)]
        (weight, first), *rest = terms or [(0.0, operands[0])]
        total = first if first is operands[0] else first.expand_as(operands[0])
        if not _is(weight, 1):
            total = weight * total
        elif not rest:
            total = total.clone()  # Unlike a product, it costs the backward pass nothing.
        for weight, operand in rest:
            if isinstance(weight, Tensor):
                total = torch.addcmul(total, weight, operand)
            else:
                total = total.add(operand, alpha=weight)
        return total


def _is(weight: Scalar, number: float) -> bool:
    return not isinstance(weight, Tensor) and weight == number


def _product(first: Scalar, second: Scalar) -> Scalar:
    return second if _is(first, 1) else first if _is(second, 1) else first * second
