"""The weights with which a method adds up the divergence along its trajectory.

With N_k the divergence of the network's own output in call k, the logarithm of the map's
determinant is d·constant + Σ weight_k·N_k. The method is run on one number, in a field that is at
rest apart from a small rate δ_k in each call: its result's derivative in δ_k is the weight of that
call's divergence. So any method brings its own rule, of its own order.
"""

import itertools
from typing import Any, NamedTuple, NoReturn

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from ..theory.interpolations import Point
from ..theory.methods import MethodFlow
from ..theory.methods.base import check_free_of_grid
from ..theory.readings import Oracle, velocity
from .trace import Brief

# Coefficients of the state, and of the state times N/d.
_STATE, _OUTPUT = np.eye(2)


class Quadrature(NamedTuple):
    constant: float
    weights: npt.NDArray[np.float64]  # One for each network call.


class _AtRest(MethodFlow[Tensor]):
    def __init__(self, brief: Brief) -> None:
        oracle: Oracle[Any] = Oracle(lambda x, t, guided: x[0] * _OUTPUT)
        if brief.eta is not None:
            oracle = oracle._replace(eta=brief.scaled_eta, target=lambda: 0 * _STATE)
        self._linear = MethodFlow(brief.reading, oracle, self.noise)
        super().__init__(brief.reading, oracle, self.noise)
        self._method = brief.method
        self.rates: list[Tensor] = []
        self.meanings: list[Any] = []  # Each rate as a + b·N/d.

    def endpoints(self, z: Tensor, now: Point) -> tuple[Tensor, Tensor]:
        """At rest in straight coordinates."""
        y = z / now.scale
        slope = y * self._rate(now.scale * self._linear.slope(_STATE, now))
        return y + (1 - now.progress) * slope, y - now.progress * slope

    def velocity(self, z: Tensor, now: Point) -> Tensor:
        return z * self._rate(velocity(*self._linear.endpoints(_STATE, now), now))

    def noise(self) -> NoReturn:
        raise ValueError(f"A likelihood needs a deterministic method, not {self._method!r}.")

    def _rate(self, meaning: Any) -> Tensor:
        self.meanings.append(meaning)
        self.rates.append(torch.zeros((), dtype=torch.float64, device="cpu", requires_grad=True))
        return self.rates[-1]


def quadrature(brief: Brief) -> Quadrature:
    check_free_of_grid(brief.method, "a likelihood")
    flow, points = _AtRest(brief), brief.reading.interpolation.points(brief.times)
    with torch.inference_mode(False), torch.enable_grad():
        z = torch.tensor(brief.entry_scale, dtype=torch.float64, device="cpu")
        for now, then in itertools.pairwise(points):
            z = brief.method.step(flow, z, now, then)
        if not flow.rates or not 0 < z < torch.inf:
            raise ValueError(f"{brief.method!r} does not follow the flow, so it has no likelihood.")
        shares = torch.autograd.grad(z.log(), flow.rates, materialize_grads=True)
    terms = torch.stack(shares).numpy()[:, None] * np.array(flow.meanings)
    return Quadrature(float(z.detach().log()) + terms[:, 0].sum(), terms[:, 1])
