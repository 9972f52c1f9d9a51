"""Diagnostics of a flow's own trajectories. They need no data."""

import dataclasses
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.probing import Count
from ...runtime.request import Start, parse_start
from ...runtime.seeds import Seed, parse_seed
from ...theory.cond import Cond
from ...theory.flow import Flow, check_flow
from ...theory.interpolations import Straight
from ...theory.methods import RK4, Method
from ...theory.methods.base import check_free_of_grid
from ..divergence import Estimate
from ..sampling import trajectory
from .bending import curvature
from .local import placed, savables, trace
from .profile import Nodes, Profile, mean_of, node_seed, squared

RK4_METHOD = RK4()
NODES = 24


class _Paths(NamedTuple):
    nodes: Nodes
    first: Tensor
    states: Tensor  # At the nodes.
    last: Tensor

    @classmethod
    def of(
        cls, flow: Flow, start: Start, count: int, method: Method, seed: Seed, cond: Cond | None
    ) -> "_Paths":
        check_flow(flow)
        check_free_of_grid(method, "a whole trajectory")
        span = flow.span
        nodes = Nodes.on(span, count)
        start = placed(flow, start, "start") if isinstance(start, Tensor) else start
        grid = [span.start, *nodes.times, span.end]
        states = trajectory(flow, start, steps=grid, method=method, seed=seed, cond=cond).states
        states = placed(flow, states)
        return cls(nodes, states[0], states[1:-1], states[-1])


def straightness(
    flow: Flow,
    start: Start,
    *,
    nodes: int = NODES,
    method: Method = RK4_METHOD,
    seed: Seed = None,
    cond: Cond | None = None,
) -> Profile:
    """∫ E‖Z_1 − Z_0 − v_t(Z_t)‖² dt, which is 0 only if one Euler step is exact."""
    paths = _Paths.of(flow, start, nodes, method, seed, cond)
    chord = (paths.last - paths.first) / (flow.span.end - flow.span.start)
    return paths.nodes.integrate(
        "straightness", lambda k, t: squared(chord - flow.velocity(paths.states[k], t, cond))
    )


def mean_curvature(
    flow: Flow,
    start: Start,
    *,
    nodes: int = NODES,
    method: Method = RK4_METHOD,
    estimator: str = "jvp",
    seed: Seed = None,
    cond: Cond | None = None,
) -> Profile:
    """∫ E‖∂v/∂t + (∇v)·v‖ dt. Its integrand shows where Euler's steps should be short."""
    paths = _Paths.of(flow, start, nodes, method, seed, cond)
    return paths.nodes.integrate(
        "curvature",
        lambda k, t: squared(
            curvature(flow, paths.states[k], t, estimator=estimator, cond=cond)
        ).sqrt(),
    )


def entropy(
    flow: Flow,
    start: Start,
    *,
    nodes: int = NODES,
    method: Method = RK4_METHOD,
    probes: Count = None,
    estimator: str = "vjp",
    seed: Seed = None,
    cond: Cond | None = None,
) -> Profile:
    """H(ρ_0) + ∫ E[∇·v] dt: the entropy of the flow's samples, in nats."""
    check_flow(flow)
    prior, key = flow.noise_at(flow.span.start), parse_seed(seed, parse_start(start)[1][0])
    paths = _Paths.of(flow, start, nodes, method, key, cond)

    def rate(node: int, t: float) -> Tensor:
        velocity = partial(flow.velocity, t=t, cond=savables(cond))
        return trace(flow, velocity, paths.states[node], probes, estimator, node_seed(key, node))

    gained = paths.nodes.integrate("entropy", rate)
    initial = torch.as_tensor(prior.entropy(paths.first), dtype=paths.first.dtype).mean().item()
    return dataclasses.replace(gained, value=gained.value + initial)


def transport_cost(
    flow: Flow,
    start: Start,
    *,
    nodes: int = NODES,
    method: Method = RK4_METHOD,
    seed: Seed = None,
    cond: Cond | None = None,
) -> Estimate:
    """E‖Z_1 − Z_0‖², which is at least the squared Wasserstein distance W2²."""
    paths = _Paths.of(flow, start, nodes, method, seed, cond)
    return mean_of(squared(paths.last - paths.first))


def transport_bound(
    flow: Flow,
    start: Start,
    *,
    nodes: int = NODES,
    method: Method = RK4_METHOD,
    seed: Seed = None,
    cond: Cond | None = None,
) -> Estimate:
    """2·√E‖Z_1 − Z_0 − v_0(Z_0)‖², which bounds √E‖Z_1 − Z_0‖² − W2 on a straight flow."""
    check_flow(flow)
    if flow.interpolation != Straight() or flow.deformation is not None:
        raise ValueError("The bound is for a straight flow. Use flow.convert(rfkern.Straight()).")
    paths = _Paths.of(flow, start, nodes, method, seed, cond)
    with torch.no_grad():
        velocity = flow.velocity(paths.first, flow.span.start, cond)
    miss = mean_of(squared(paths.last - paths.first - velocity))
    root = miss.value.sqrt()
    return Estimate(2 * root, miss.stderr / root.clamp(min=1e-300))
