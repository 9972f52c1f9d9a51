"""Integrals over time of a mean over samples."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...theory.networks import row_sums
from ...theory.readings import Span
from ...theory.steps import parse_count
from ..divergence import Estimate

_MOST_NODES = 1024


@dataclass(frozen=True, eq=False)
class Profile(Estimate):
    """An integral over t with its standard error, and its integrand at the `times` that it used."""

    name: str
    times: Tensor
    values: Tensor
    stderrs: Tensor

    def __repr__(self) -> str:
        return f"{self.name}: {float(self.value):.6g} ± {float(self.stderr):.2g}"


class Nodes(NamedTuple):
    """Gauss–Legendre's rule. It never asks about an end, where a network may say nothing."""

    times: list[float]
    weights: Tensor

    @classmethod
    def on(cls, span: Span, count: int) -> "Nodes":
        if parse_count(count, "nodes") > _MOST_NODES:
            raise ValueError(f"nodes must be from 1 to {_MOST_NODES:,}, not {count}.")
        places, weights = np.polynomial.legendre.leggauss(count)
        half = (span.end - span.start) / 2
        return cls((span.start + half * (places + 1)).tolist(), torch.from_numpy(half * weights))

    def integrate(self, name: str, integrand: Callable[[int, float], Tensor]) -> Profile:
        """`integrand(node, t)` has a value for each row, and rows are independent."""
        with torch.no_grad():
            rows = torch.stack([integrand(*node).cpu() for node in enumerate(self.times)]).double()
        # The sum takes a tenth of the time of looking at each. It may also just have overflowed.
        if not rows.sum().isfinite():
            for node, row in (~rows.isfinite()).nonzero()[:1].tolist():
                raise FloatingPointError(
                    f"The {name} is not finite in row {row} at t={self.times[node]:g}."
                )
        total, each = mean_of(self.weights @ rows), mean_of(rows)
        times = rows.new_tensor(self.times)
        return Profile(total.value, total.stderr, name, times, each.value, each.stderr)


def node_seed(seed: int | Tensor, node: int) -> int | Tensor:
    """A seed for one node's probes, clear of the small ones that other rows may have."""
    return seed ^ (node << 48)


def mean_of(values: Tensor) -> Estimate:
    """Over the last dimension, in float64 on the host."""
    values, count = values.detach().cpu().double(), values.shape[-1]
    if count < 2:
        raise ValueError(f"A mean and its standard error need 2 rows or more, not {count}.")
    mean = values.mean(dim=-1)  # `std` takes five times as long as this.
    spread = (values - mean[..., None]).square_().sum(dim=-1)
    return Estimate(mean, (spread / (count * (count - 1))).sqrt())


def inner(a: Tensor, b: Tensor) -> Tensor:
    return row_sums(a * b)


def squared(x: Tensor) -> Tensor:
    return inner(x, x)
