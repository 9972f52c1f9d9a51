"""The methods that a fit chooses among, as vectors of unconstrained parameters.

A step's weights are two-step Adams–Bashforth's, plus multiples of the state and of the slopes'
divided differences. So when a time moves the weights follow, and the method stays consistent.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...theory.interpolations import Interpolation
from ...theory.methods import Tuned
from .solution import Array

# With a tilt and a source's mean, a launch has planes for five earlier slopes and no more.
SLOPES = 6
_SHORTEST = 1e-4  # Share of the span.


class Tables(NamedTuple):
    """Several methods, along the first dimension of each array."""

    grid: Array  # In s.
    calls: Array  # The s of each network call.
    weights: list[Array]  # For each step: on the state, then on the slopes, the latest first.
    bases: list[Array]  # For each step: what a unit of each of its parameters adds to the weights.


@dataclass(frozen=True)
class Family:
    """The parameters are a logit for each step's size, one for the lead, and then each step's."""

    steps: int
    path: Interpolation
    start: float
    end: float

    @cached_property
    def first(self) -> float:
        return float(self.path.at(self.start).progress)

    @cached_property
    def last(self) -> float:
        return float(self.path.at(self.end).progress)

    def time_at(self, s: float) -> float:
        return float(self.path.time_of(s, 1 - s))

    def of_step(self, step: int) -> slice:
        counts = [1 + min(index + 1, SLOPES) for index in range(step + 1)]
        stop = self.steps + 1 + sum(counts)
        return slice(stop - counts[-1], stop)

    def adams(self, grid: Array) -> Array:
        """The parameters of Adams–Bashforth's method on a grid in s."""
        parameters = np.zeros(self.of_step(self.steps - 1).stop)
        parameters[: self.steps], parameters[self.steps] = np.log(np.diff(grid)), -1.0
        return parameters

    def tables(self, parameters: Array) -> Tables:
        logits = parameters[:, : self.steps]
        sizes = np.exp(logits - logits.max(axis=1, keepdims=True))
        sizes = sizes / sizes.sum(axis=1, keepdims=True) + _SHORTEST
        sizes *= (self.last - self.first) / sizes.sum(axis=1, keepdims=True)
        grid = self.first + np.pad(sizes.cumsum(axis=1), ((0, 0), (1, 0)))
        calls = grid[:, :-1].copy()
        calls[:, 0] += sizes[:, 0] * _lead(parameters[:, self.steps])

        weights, bases = [], []
        for step in range(self.steps):
            nodes = calls[:, step::-1][:, :SLOPES]
            basis = _basis(nodes, grid[:, step], sizes[:, step])
            row = np.einsum("vp,vpw->vw", parameters[:, self.of_step(step)], basis)
            row += basis[:, 1:3].sum(axis=1)
            row[:, 0] += 1
            weights.append(row)
            bases.append(basis)
        return Tables(grid, calls, weights, bases)

    def method(self, parameters: Array) -> Tuned:
        tables = self.tables(parameters[None])
        grid = self.start, *map(self.time_at, tables.grid[0, 1:-1].tolist()), self.end
        weights = tuple(tuple(row[0].tolist()) for row in tables.weights)
        return Tuned(self.path, grid, weights, float(_lead(parameters[self.steps])))


def _lead(logit: Array) -> Array:
    """Short of 1, where the first two calls would share a time."""
    return 0.45 * (1 + np.tanh(logit / 2))


def _basis(nodes: Array, start: Array, size: Array) -> Array:
    """The state, and each term of Newton's form at the middle of the step, times its size."""
    count = nodes.shape[1]
    basis = np.zeros((len(nodes), 1 + count, 1 + count))
    basis[:, 0, 0] = 1
    gaps = nodes[:, :, None] - nodes[:, None, :] + np.eye(count)
    reaches = (start + size / 2)[:, None] - nodes
    for order in range(count):
        differences = 1 / gaps[:, : order + 1, : order + 1].prod(axis=2)
        basis[:, 1 + order, 1 : 2 + order] = differences * reaches[:, :order].prod(1, keepdims=True)
    return basis * size[:, None, None]
