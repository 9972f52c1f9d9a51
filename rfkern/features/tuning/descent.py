"""Levenberg–Marquardt on the end point's error, as a surrogate predicts it."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .family import Family
from .solution import Array, precisely
from .surrogate import Surrogate

_NUDGE = 1e-3  # Of a finite difference in float32.
_DAMPINGS = (0, 0.01, 0.1, 1, 10, 100)
_OUTLIERS = 4


class Loss(NamedTuple):
    """The rows' squared errors, summed, but growing only linearly past `bend` (Huber's loss).

    A noise near the boundary between two modes has a huge error. Among many rows these are what
    the RMS error is made of, but a fit to a few rows must not chase the one that it has.
    """

    bend: float

    @classmethod
    def near(cls, errors: Tensor) -> "Loss":
        worst = errors.topk(min(_OUTLIERS + 1, (len(errors) + 1) // 2)).values
        return cls(float(worst[-1]) + 1e-12)

    def __call__(self, errors: Tensor) -> Tensor:
        inside = errors.clamp(max=self.bend)
        return (inside * (2 * errors - inside)).double().sum(dim=0).nan_to_num(math.inf, math.inf)

    def weights(self, errors: Tensor) -> Tensor:
        """On the squared errors, for the same gradient."""
        return self.bend / errors.clamp(min=self.bend)


@precisely()
def descend(
    surrogate: Surrogate, family: Family, origin: Array, caution: float, rounds: int
) -> Array:
    """Parameters that lower log(loss) + caution·‖parameters − origin‖²."""

    def errors_of(parameters: Array) -> Tensor:
        blocks = surrogate.misses(family.tables(parameters))
        return torch.cat([misses.norm(dim=2) for _, misses in blocks])

    here, unit = origin, np.eye(len(origin))
    errors = errors_of(here[None])[:, 0]
    for _ in range(rounds):
        loss = Loss.near(errors)
        total = float(loss(errors)) + 1e-30
        normal, gradient = _linearised(surrogate, family, here, loss.weights(errors))
        normal, gradient = normal / total, gradient / total + caution * (here - origin)
        if not np.isfinite(normal).all():
            break
        moves = (np.linalg.solve(normal + (caution + d) * unit, gradient) for d in _DAMPINGS)
        tried = np.vstack([here, *(here - move for move in moves)])
        found = errors_of(tried)
        scores = loss(found).numpy() / total + caution * np.square(tried - origin).sum(axis=1)
        here, errors = tried[scores.argmin()], found[:, scores.argmin()]
        if scores.min() > 0.99 * scores[0]:
            break
    return here


def _linearised(
    surrogate: Surrogate, family: Family, here: Array, weights: Tensor
) -> tuple[Array, Array]:
    """JᵀJ and Jᵀ·miss, with each row weighted. Every finite difference runs in one batch."""
    nudged = np.vstack([here, here + _NUDGE * np.eye(len(here))])
    gram = np.zeros((len(nudged), len(nudged)))
    for rows, misses in surrogate.misses(family.tables(nudged)):
        misses[:, 1:] -= misses[:, :1]
        columns = (misses * weights[rows, None, None].sqrt()).transpose(0, 1).flatten(1).double()
        gram += (columns @ columns.T).numpy()
    return gram[1:, 1:] / _NUDGE**2, gram[0, 1:] / _NUDGE
