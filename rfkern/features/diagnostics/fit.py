"""Diagnostics at points X_t = α·X1 + β·X0 between data and noise."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.probing import Count
from ...runtime.seeds import Seed, parse_seed
from ...theory.cond import Cond
from ...theory.flow import Flow, check_flow
from ...theory.grids import uniform
from ...theory.interpolations import Point
from ...theory.methods import Method
from ...theory.methods.base import check_free_of_grid
from ...theory.readings import Span, velocity
from ..ops import noise
from ..sampling import sample
from .local import affine_point, covaried, data_at, difference, placed, savables, trace
from .paths import NODES, RK4_METHOD
from .profile import Nodes, Profile, inner, node_seed, squared


class _Pairs(NamedTuple):
    flow: Flow
    data: Tensor
    noise: Tensor
    seed: int | Tensor

    @classmethod
    def of(cls, flow: Flow, data: Tensor, seed: Seed) -> "_Pairs":
        data = placed(flow, data, "data")
        key = parse_seed(seed, len(data))
        drawn = noise(data.shape, seed=key, dtype=data.dtype, device=data.device)
        if (source := flow.source) is not None:
            drawn = source.colour(drawn) + source.mean_for(data.shape, data)
        return cls(flow, data, drawn, key)

    def at(self, t: float) -> tuple[Point, Tensor]:
        now = affine_point(self.flow, t)
        return now, (now.alpha * self.data).add_(self.noise, alpha=float(now.beta))


def least_loss(
    flow: Flow,
    data: Tensor,
    *,
    nodes: int = NODES,
    probes: Count = None,
    estimator: str = "vjp",
    seed: Seed = None,
    cond: Cond | None = None,
) -> Profile:
    """∫ (βλ/α)·(E[∇·v] − d·β̇/β) dt: the velocity loss that is left when the flow is perfect.

    That is λ²/α times the divergence of x1, which is how it is taken. λ is α̇β − αβ̇.
    """
    pairs = _Pairs.of(flow, data, seed)

    def floor(node: int, t: float) -> Tensor:
        now, x = pairs.at(t)

        def data(u: Tensor) -> Tensor:
            shifted = u if flow.source is None else x + covaried(flow, u - x)
            return data_at(flow, shifted, t, savables(cond))

        spread = trace(flow, data, x, probes, estimator, node_seed(pairs.seed, node))
        return _speed(now) ** 2 / now.alpha * spread

    return Nodes.on(flow.span, nodes).integrate("least loss", floor)


def kl_divergence(
    flow: Flow,
    other: Flow,
    data: Tensor,
    *,
    nodes: int = NODES,
    seed: Seed = None,
    cond: Cond | None = None,
) -> Profile:
    """∫ α/(βλ)·E‖v − v′‖² dt: KL(flow's law ‖ other's law), from `data` of the first.

    The two may differ in interpolation and prediction, and must share their source and `cond`.
    """
    pairs = _Pairs.of(flow, data, seed)
    check_flow(other)
    if other.source is not flow.source and not torch.allclose(
        pairs.noise, _Pairs.of(other, data, pairs.seed).noise.to(pairs.noise)
    ):
        raise ValueError("The two flows must have the same source.")
    affine_point(other, 0.0)
    if other.interpolation != flow.interpolation:
        other = other.convert(flow.interpolation)

    def rate(_: int, t: float) -> Tensor:
        now, x = pairs.at(t)
        gap = data_at(flow, x, t, cond) - data_at(other, x, t, cond).to(x)
        weighted = gap if flow.source is None else flow.source.precision(gap)
        return now.alpha * _speed(now) / now.beta**3 * inner(gap, weighted)

    start, end = max(flow.span.start, other.span.start), min(flow.span.end, other.span.end)
    return Nodes.on(Span(start, end, end), nodes).integrate("KL divergence", rate)


def wasserstein_bound(
    flow: Flow,
    data: Tensor,
    *,
    nodes: int = 12,
    steps: int = 8,
    method: Method = RK4_METHOD,
    seed: Seed = None,
    cond: Cond | None = None,
) -> Profile:
    """∫ E‖(∂Z_1/∂Z_t)(X_t)·(Ẋ_t − v_t(X_t))‖ dt, which bounds W1(the flow's law, the data's).

    The derivative is a central difference of two runs from each node, each of `steps` steps.
    """
    check_free_of_grid(method, "a run from part of the way")
    pairs, end = _Pairs.of(flow, data, seed), flow.span.end

    def carried(_: int, t: float) -> Tensor:
        finish = partial(sample, flow, steps=uniform(steps, t, end), method=method, cond=cond)
        now, x = pairs.at(t)
        miss = velocity(pairs.data, pairs.noise, now) - flow.velocity(x, t, cond)
        return squared(difference(flow, finish, x, miss)).sqrt()

    return Nodes.on(flow.span, nodes).integrate("Wasserstein bound", carried)


def _speed(now: Point) -> float:
    """λ."""
    return float(now.dalpha * now.beta - now.alpha * now.dbeta)
