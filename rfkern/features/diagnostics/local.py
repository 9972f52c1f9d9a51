"""What a flow's derivatives say at one state and time."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...theory.cond import Cond, map_leaves
from ...theory.derivatives import differentiating, forward, savable
from ...theory.flow import Flow, check_flow
from ...theory.interpolations import Point
from ...theory.networks import check_state, state_dtype
from ...theory.scalars import checked_time, divide


def curvature(flow: Flow, x: Tensor, t: float, *, cond: Cond | None = None) -> Tensor:
    """∂v/∂t + (∇v)·v, the acceleration of the trajectory through each row, by forward mode."""
    x, t = placed(flow, x), checked_time("t", t)

    def moving(shift: Tensor) -> Tensor:
        return flow.velocity(x + shift * velocity, t + shift, savables(cond))

    with torch.no_grad():
        velocity = flow.velocity(x, t, cond)
    return _slope(moving, x)


def posterior_covariance(
    flow: Flow, x: Tensor, t: float, u: Tensor, *, cond: Cond | None = None
) -> Tensor:
    """Var(X1 | X_t = x)·u = (β²/α)·(∇x1)·u, for `u` of x's shape. One forward-mode pass."""
    x, now = placed(flow, x), affine_point(flow, checked_time("t", t))
    check_state("u", u)
    if u.shape != x.shape:
        raise ValueError(f"u has shape {tuple(u.shape)}, but needs x's, {tuple(x.shape)}.")
    if now.alpha == 0:
        raise ValueError(f"α is 0 at t={t:g}, where x says nothing about the data. Use a later t.")
    along = covaried(flow, u.to(x))
    slope = _slope(lambda shift: flow.predict(x + shift * along, t, savables(cond)).data, x)
    return now.beta**2 / now.alpha * slope


def monotone_step(flow: Flow, t: float) -> float:
    """−β/β̇: up to this size, an Euler step from `t` is a monotone map, whatever the data."""
    check_flow(flow)
    now = affine_point(flow, checked_time("t", t))
    return float(divide(now.beta, max(-float(now.dbeta), 0.0))) if now.beta else 0.0


def placed(flow: Flow, x: Tensor, name: str = "x") -> Tensor:
    """`x` on the flow's device, in the state's precision."""
    check_flow(flow)
    check_state(name, x)
    dtype, device = flow.placement(x)
    return x.detach().to(device, state_dtype(dtype))


def affine_point(flow: Flow, t: float) -> Point:
    if flow.deformation is not None:
        raise ValueError("This holds for X_t = α·X1 + β·X0, and not for a deformed flow.")
    return flow.interpolation.at(t)


def covaried(flow: Flow, u: Tensor) -> Tensor:
    return u if flow.source is None else flow.source.covary(u)


def savables(cond: Cond | None) -> Cond | None:
    return map_leaves(savable, cond)


def _slope(curve: Callable[[Tensor], Tensor], like: Tensor) -> Tensor:
    """The derivative at 0 of a function of one number."""
    with differentiating(recording=False, twice_or_forward=True):
        derive = forward(lambda shift: (value := curve(shift), value), like.new_zeros(1))
        return derive(like.new_ones(1, 1))[1][0]
