"""A stand-in for the network near the accurate solutions, on which a run costs no call.

At a distance e from the solution, the slope is the solution's plus k·e + r. k is what Gaussian data
would give. The remainder r is known where earlier runs went, and is taken as linear between them.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .family import SLOPES, Tables
from .solution import Array, Solution, precisely

_BLOCK = 2**17  # Elements worked on at once, so that a run's slopes stay in the cache.


class Visit(NamedTuple):
    """What one network call of a run showed. The tensors are (rows, elements)."""

    s: float
    distance: Tensor  # e
    remainder: Tensor  # r


# Two runs, whose difference shows how the network responds to its input.
Pair: TypeAlias = tuple[list[Visit], list[Visit]]


class _Linear(NamedTuple):
    """For each row, r = offset + e·inward·outward."""

    offset: Tensor
    inward: Tensor
    outward: Tensor


@dataclass(frozen=True, eq=False)
class Surrogate:
    solution: Solution
    start: Tensor
    spread: float  # Of the Gaussian.
    remainders: Sequence[_Linear] = ()  # For each step. With none, r is 0.

    @classmethod
    def of(cls, solution: Solution, start: Tensor) -> "Surrogate":
        return cls(solution, start, max(float(solution.end.std()), 1e-3))

    def visit(self, s: float, y: Tensor, slope: Tensor) -> Visit:
        exact, exact_slope = self.solution.at(s)
        distance = y - exact
        return Visit(s, distance, slope - exact_slope - float(self._gain(np.array(s))) * distance)

    @precisely()
    def through(self, best: list[Visit], pairs: Sequence[Pair]) -> "Surrogate":
        """Exact on the run `best`, and with the responses that the pairs showed."""
        remainders = [
            _regressed(visit, [(one[step], other[step]) for one, other in pairs])
            for step, visit in enumerate(best)
        ]
        return dataclasses.replace(self, remainders=remainders)

    def misses(self, tables: Tables) -> Iterator[tuple[slice, Tensor]]:
        """Blocks of rows, and the errors at their ends, as (rows, methods, elements)."""
        solution, (count, elements) = self.solution, self.start.shape
        readers = [solution.reader(s) for s in tables.calls.T]
        gains, weights = _columns(self._gain(tables.calls)), list(map(_columns, tables.weights))
        size = max(1, _BLOCK // (len(tables.calls) * elements))
        for first in range(0, count, size):
            rows = slice(first, min(first + size, count))
            y = self.start[rows, None]
            slopes: list[Tensor] = []
            for step, (nodes, reader) in enumerate(readers):
                distance = y - reader @ solution.states[rows, nodes]
                slope = (reader @ solution.slopes[rows, nodes]).addcmul_(gains[step], distance)
                if self.remainders:
                    offset, inward, outward = (part[rows] for part in self.remainders[step])
                    slope.add_(offset).baddbmm_(distance @ inward, outward)
                slopes = [slope, *slopes[: SLOPES - 1]]
                y = weights[step][0] * y
                for weight, earlier in zip(weights[step][1:], slopes, strict=True):
                    y.addcmul_(weight, earlier)
            yield rows, y - solution.end[rows, None]

    def _gain(self, s: Array) -> Array:
        """k = ∂w/∂y."""
        return (self.spread**2 * s - (1 - s)) / ((1 - s) ** 2 + (self.spread * s) ** 2)


def _columns(values: Array) -> Tensor:
    return torch.from_numpy(values.T[:, :, None]).float()


def _regressed(best: Visit, pairs: list[tuple[Visit, Visit]]) -> _Linear:
    """Each row's Jacobian of r, by ridge regression on the differences within pairs."""
    zero = torch.zeros_like(best.distance)
    pairs = [(best, Visit(best.s, zero, zero)), *pairs]  # The solution itself is a visit too.
    moves = torch.stack([b.distance - a.distance for a, b in pairs], dim=1).double()
    responses = torch.stack([b.remainder - a.remainder for a, b in pairs], dim=1).double()
    doubts = torch.stack([_doubt(best, *pair) for pair in pairs], dim=1).double()
    duals = torch.linalg.inv(moves @ moves.mT + doubts.diag_embed()) @ moves
    # The Jacobian of an exact flow is symmetric, so a response is also known in reverse. On the
    # digits, using that brings the same error in two thirds of the runs.
    beyond = responses - responses @ duals.mT @ moves
    inward = torch.cat([duals, beyond], dim=1).float().mT
    outward = torch.cat([responses, duals], dim=1).float()
    offset = best.remainder[:, None] - best.distance[:, None] @ inward @ outward
    return _Linear(offset, inward, outward)


def _doubt(best: Visit, one: Visit, other: Visit) -> Tensor:
    """The variance of what a pair says: it grows with the distance from `best`, and in time.

    The fit's result moves little when any of these factors changes tenfold.
    """
    away = ((one.distance + other.distance) / 2 - best.distance).square().mean(dim=1)
    share = 1e-4 + away / (1.01 - best.s) ** 2 + 0.05 * (_clock(one.s) - _clock(best.s)) ** 2
    drift = 0.1 * (_clock(other.s) - _clock(one.s)) ** 2
    move = other.distance - one.distance
    return (share[:, None] * move.square() + drift * best.distance.square() + 1e-12).sum(dim=1)


def _clock(s: float) -> float:
    """A time in which the Jacobian changes at about an even rate."""
    return float(np.log((s + 0.1) / (1.005 - s)))
