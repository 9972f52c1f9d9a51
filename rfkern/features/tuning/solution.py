"""Accurate solutions, kept densely enough to be read at any time."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from ...theory.conversion import Converted, matching_time
from ...theory.flow import Flow
from ...theory.guidance import Guided
from ...theory.interpolations import Point
from ...theory.readings import Reading
from .problem import Problem

Array: TypeAlias = npt.NDArray[np.float64]
# A grid for each stretch of time over which the flow is smooth.
Pieces: TypeAlias = list[list[Point]]

_PAST = 3  # Slopes in the predictor. With 4, guidance of scale 5 is unstable in 48 steps.
_STENCIL = 4
_PAST_A_JUMP = 1e-6
_GAUSS = 0.5 + np.array([-0.5, 0.5]) / np.sqrt(3)  # Exact for a cubic.


@contextlib.contextmanager
def precisely() -> Iterator[None]:
    """An enclosing autocast is meant for the network, and would ruin a finite difference."""
    with torch.autocast("cpu", enabled=False):
        yield


@dataclass(frozen=True, eq=False)
class Solution:
    """`states` and `slopes` are of shape (rows, nodes, elements), at the nodes' `progress`."""

    progress: Array
    firsts: npt.NDArray[np.intp]  # The first node of each piece, and then the count of nodes.
    states: Tensor
    slopes: Tensor
    end: Tensor

    def reader(self, s: Array) -> tuple[slice, Tensor]:
        """Some nodes, and for each of `s` the weights on them of a cubic within its piece."""
        below = np.maximum(np.searchsorted(self.progress, s, side="right") - 1, 0)
        piece = np.searchsorted(self.firsts, below, side="right") - 1
        lowest = np.clip(below - 1, self.firsts[piece], self.firsts[piece + 1] - _STENCIL)
        nodes = lowest[:, None] + np.arange(_STENCIL)
        weights = np.zeros((len(s), np.ptp(nodes) + 1))
        np.put_along_axis(weights, nodes - nodes.min(), _lagrange(self.progress[nodes], s), axis=1)
        return slice(nodes.min(), nodes.max() + 1), torch.from_numpy(weights).float()

    @precisely()
    def at(self, s: float) -> tuple[Tensor, Tensor]:
        nodes, weights = self.reader(np.array([s]))
        return weights[0] @ self.states[:, nodes], weights[0] @ self.slopes[:, nodes]


def fine_grid(flow: Flow, steps: int, judging: bool = False) -> Pieces:
    """About `steps` steps, short in t, in s and in log α/β at once.

    A fit learns its solutions' own error, and more solutions on the same grid would hide that. So
    the grid for `judging` has as many steps, at other times: it crowds more toward the ends.
    """
    start, end, _ = flow.span
    times = np.linspace(start, end, 2001)
    s = np.array([now.progress for now in flow.interpolation.points(times.tolist())])
    # Near the noise, a schedule's network changes as log s does. On CIFAR-10, 48 steps have an
    # error of 0.0013 with these clocks, and of 0.008 with log(s + 0.1).
    counting = _clock(times, s, 0.02, 1.01)
    clock = _clock(times, s, 0.002, 1.001) if judging else counting

    inside = {t for t in _jumps(flow.reading) if start + 1e-4 < t < end - 1e-4}
    pieces = []
    for low, high in itertools.pairwise([start, *sorted(inside), end]):
        ticks = np.interp([low, high], times, clock)
        count = max(_STENCIL, round(steps * np.ptp(np.interp([low, high], times, counting))))
        inner = np.interp(np.linspace(ticks[0], ticks[1], count + 1), clock, times)[1:-1].tolist()
        first = low + min(_PAST_A_JUMP, (inner[0] - low) / 2) * (low in inside)
        pieces.append(flow.interpolation.points([first, *inner, high]))
    return pieces


def _clock(times: Array, s: Array, before: float, beyond: float) -> Array:
    """From 0 to 1. The log in it has its poles at s = −`before` and s = `beyond`."""
    clocks = s, times, np.log((s + before * (s[0] < 1e-3)) / (beyond - s))
    shares = zip((0.2, 0.3, 0.5), clocks, strict=True)
    return np.sum([share * (c - c[0]) / (c[-1] - c[0]) for share, c in shares], axis=0)


def _jumps(reading: Reading) -> list[float]:
    """The times at which guidance starts or stops."""
    if isinstance(reading, Guided):
        return [reading.low, reading.high] if reading.low < reading.high else []
    if isinstance(reading, Converted):
        points = reading.inner.interpolation.points(_jumps(reading.inner))
        return [float(matching_time(now, reading.interpolation)) for now in points]
    return []


def solve(problem: Problem, pieces: Pieces) -> tuple[Solution, Tensor]:
    """Adams' predictor-corrector of fourth order, at one call a step. Also the whole end state."""
    y, states, slopes = problem.start, [], []
    for points in pieces:
        s, before = np.array([now.progress for now in points]), y
        past: list[Tensor] = []
        for index, now in enumerate(points[:-1]):
            past = [*past[-_PAST:], _finite(problem.slope(y, now), now)]
            states.append(problem.seen(y))
            slopes.append(problem.seen(past[-1]))
            nodes = s[index + 1 - len(past) : index + 1]
            if index:
                before = _advanced(before, s[index - 1 : index + 1], nodes, past)
            y = _advanced(before, s[index : index + 2], nodes[-_PAST:], past[-_PAST:])
    progress = np.array([now.progress for points in pieces for now in points[:-1]])
    firsts = np.cumsum([0, *(len(points) - 1 for points in pieces)])
    kept = torch.stack(states, dim=1), torch.stack(slopes, dim=1), problem.seen(y)
    return Solution(progress, firsts, *kept), y


def _finite(slope: Tensor, now: Point) -> Tensor:
    if not slope.isfinite().all():
        raise FloatingPointError(
            f"The network returned NaN or infinity at t={now.t:.4g} on the way from noise to "
            "data, so there is no solution to tune a method to."
        )
    return slope


def _advanced(y: Tensor, ends: Array, nodes: Array, slopes: list[Tensor]) -> Tensor:
    """y plus the integral between `ends` of the polynomial through the slopes."""
    size = ends[1] - ends[0]
    weights = size * _lagrange(nodes[None], ends[0] + size * _GAUSS).mean(axis=0)
    for weight, slope in zip(weights.tolist(), slopes, strict=True):
        y = y.add(slope, alpha=weight)
    return y


def _lagrange(nodes: Array, s: Array) -> Array:
    """For each of `s`, the weights on a row of `nodes` that give their polynomial's value there."""
    same = np.eye(nodes.shape[1], dtype=bool)
    gaps = nodes[:, :, None] - nodes[:, None, :] + same
    return np.where(same, 1.0, (s[:, None, None] - nodes[:, None, :]) / gaps).prod(axis=2)
