"""The search. Each run of a method on the network both tests it and teaches the surrogate."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from .descent import Loss, descend
from .family import SLOPES, Family
from .problem import Problem
from .solution import Array, Solution
from .surrogate import Pair, Surrogate, Visit

_PAIRS = 12  # The latest are kept.
_FEW_ROWS = 64
_FIRST_CAUTION, _LEAST_CAUTION, _MOST_CAUTION = 0.03, 1e-5, 1e3


class Run(NamedTuple):
    """A method, tried on the network."""

    parameters: Array
    visits: list[Visit]
    errors: Tensor  # The distance of each row's end from the solution's.


def fits(problem: Problem, solution: Solution, family: Family) -> Iterator[Array]:
    """The best parameters so far, after each run. It ends when nothing more can be gained."""
    surrogate = Surrogate.of(solution, problem.seen(problem.start))
    best = _run(problem, surrogate, family, _first_guess(surrogate, family), refit=True)
    if not best.errors.isfinite().all():
        return
    yield best.parameters

    # With many rows the network is a small one, and a run costs less than a second round.
    caution, rounds = _FIRST_CAUTION, 3 if len(problem.start) <= _FEW_ROWS else 1
    pairs: list[Pair] = []
    while caution < _MOST_CAUTION:
        near = surrogate.through(best.visits, pairs)
        proposed = descend(near, family, best.parameters, caution, rounds)
        del near  # The largest thing here, which would otherwise live on beside the next one.
        if np.array_equal(proposed, best.parameters):
            return
        tried, loss = _run(problem, surrogate, family, proposed), Loss.near(best.errors)
        if tried.errors.isfinite().all():
            pairs = [(best.visits, tried.visits), *pairs[: _PAIRS - 1]]
        if loss(tried.errors) < loss(best.errors):
            best, caution = tried, max(caution / 3, _LEAST_CAUTION)
        else:
            caution *= 2.5
        yield best.parameters


def _first_guess(surrogate: Surrogate, family: Family) -> Array:
    """What the solutions alone suggest, starting from a coarser copy of their grid."""
    nodes = np.append(surrogate.solution.progress, family.last)
    grid = np.interp(np.linspace(0, 1, family.steps + 1), np.linspace(0, 1, len(nodes)), nodes)
    few = dataclasses.replace(surrogate, start=surrogate.start[:_FEW_ROWS])
    return descend(few, family, family.adams(grid), caution=0.01, rounds=10)


def _run(
    problem: Problem, surrogate: Surrogate, family: Family, parameters: Array, refit: bool = False
) -> Run:
    """With `refit`, each step's weights are first fitted to the solution by least squares."""
    parameters, tables = parameters.copy(), family.tables(parameters[None])
    solution, y, visits = surrogate.solution, problem.start, []
    slopes: list[Tensor] = []
    for step, s in enumerate(tables.calls[0].tolist()):
        now = family.path.at(family.time_at(s))
        # The first call gets the starting state as it is, and so with another α + β.
        given = y * (problem.first.scale / now.scale) if step == 0 else y
        slopes = [problem.slope(given, now), *slopes[: SLOPES - 1]]
        visits.append(surrogate.visit(s, problem.seen(y), problem.seen(slopes[0])))
        weights, basis = tables.weights[step][0], tables.bases[step][0]
        if refit:
            last = step == family.steps - 1
            aim = solution.end if last else solution.at(tables.grid[0, step + 1])[0]
            values = np.stack([problem.seen(v).flatten().double().numpy() for v in (y, *slopes)])
            change = _least_squares(basis @ values, aim.flatten().numpy() - weights @ values)
            parameters[family.of_step(step)] += change
            weights = weights + change @ basis
        kept, *rest = weights.tolist()
        y = kept * y
        for weight, slope in zip(rest, slopes, strict=True):
            y.add_(slope, alpha=weight)
    return Run(parameters, visits, (problem.seen(y) - solution.end).norm(dim=1))


def _least_squares(columns: Array, aim: Array) -> Array:
    """Damped, since the slopes of a nearly straight path are nearly parallel."""
    gram = columns @ columns.T
    damping = 1e-3 * aim @ aim + 1e-14 * gram.trace() + 1e-30
    return np.linalg.solve(gram + damping * np.eye(len(gram)), columns @ aim)
