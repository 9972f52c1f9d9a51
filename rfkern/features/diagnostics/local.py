"""What a flow's derivatives say at one state and time."""

from collections.abc import Callable

import torch
from torch import Tensor

from ...runtime.probing import EXACT_UP_TO, Count
from ...theory.cond import Cond, map_leaves
from ...theory.derivatives import best_sigma, differences, forward
from ...theory.differentiating import differentiating, savable
from ...theory.flow import Flow, check_flow
from ...theory.interpolations import Point
from ...theory.networks import check_state, state_dtype
from ...theory.scalars import checked_time, divide
from ..divergence import divergence
from .profile import squared


def posterior_covariance(
    flow: Flow, x: Tensor, t: float, u: Tensor, *, estimator: str = "jvp", cond: Cond | None = None
) -> Tensor:
    """Var(X1 | X_t = x)·u = (β²/α)·(∇x1)·u, for `u` of x's shape."""
    x, now, cond = placed(flow, x), affine_point(flow, checked_time("t", t)), savables(cond)
    check_state("u", u)
    if u.shape != x.shape:
        raise ValueError(f"u has shape {tuple(u.shape)}, but needs x's, {tuple(x.shape)}.")
    if now.alpha == 0:
        raise ValueError(f"α is 0 at t={t:g}, where x says nothing about the data. Use a later t.")

    def data(x: Tensor) -> Tensor:
        return data_at(flow, x, t, cond)

    along = covaried(flow, u.detach().to(x))
    if is_forward(estimator):
        return now.beta**2 / now.alpha * slope(lambda shift: data(x + shift * along), x)
    return now.beta**2 / now.alpha * difference(flow, data, x, along)


def data_at(flow: Flow, x: Tensor, t: float, cond: Cond | None) -> Tensor:
    """`flow.predict(...).data`, without the passes that the noise takes."""
    assert flow.deformation is None
    return flow._read_at(x, t, cond).data_alone()


def difference(flow: Flow, function: Callable[[Tensor], Tensor], x: Tensor, u: Tensor) -> Tensor:
    """(∇function)·u by a central difference, whose step suits the flow's precision."""
    size = (squared(u) / x[0].numel()).sqrt().clamp(min=1e-30).view(-1, *[1] * (x.ndim - 1))
    derive = differences(lambda x: (function(x), x), x, best_sigma(x, flow.placement(x)[0]))
    with torch.no_grad():
        return size * derive((u / size)[None])[1][0]


def trace(
    flow: Flow,
    function: Callable[[Tensor], Tensor],
    x: Tensor,
    probes: Count,
    estimator: str,
    seed: int | Tensor,
) -> Tensor:
    """∇·function. The mean over rows measures the error, so one probe is enough."""
    probes = 1 if probes is None and x[0].numel() > EXACT_UP_TO else probes
    sigma = float(best_sigma(x, flow.placement(x)[0]).max()) if estimator == "stein" else None
    return divergence(function, x, probes=probes, estimator=estimator, sigma=sigma, seed=seed).value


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


def is_forward(estimator: str) -> bool:
    if estimator not in ("jvp", "stein"):
        raise ValueError(f"estimator must be 'jvp' or 'stein', not {estimator!r}.")
    return estimator == "jvp"


def slope(curve: Callable[[Tensor], Tensor], like: Tensor) -> Tensor:
    """The derivative at 0 of a function of one number."""
    with differentiating(recording=False, estimator="jvp"):
        derive = forward(lambda shift: (value := curve(shift), value), like.new_zeros(1))
        return derive(like.new_ones(1, 1))[1][0]
