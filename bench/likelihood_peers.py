"""The peers' likelihoods. Each draws one Rademacher probe for a whole trajectory."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from .likelihood_cases import standard_log_prob
from .peers import Net, installed

# (network, x, method, steps, exact) to each row's log density.
Peer: TypeAlias = Callable[[Net, Tensor, str, int, bool], Tensor]


def flow_matching(net: Net, x: Tensor, method: str, steps: int, exact: bool) -> Tensor:
    from flow_matching.solver import ODESolver

    solver, ends = ODESolver(lambda x, t: net(x, t.expand(len(x)))), x.new_tensor([1.0, 0.0])
    return solver.compute_likelihood(
        x, standard_log_prob, 1 / steps, method, time_grid=ends, exact_divergence=exact
    )[1]


def torchdiffeq_loop(net: Net, x: Tensor, method: str, steps: int, exact: bool) -> Tensor:
    """The usual augmented equation, with the exact trace from one batched backward pass."""
    from torchdiffeq import odeint

    if exact:
        basis = torch.eye(x[0].numel(), device=x.device).view(-1, 1, *x.shape[1:])
        probes = basis.expand(-1, *x.shape)
    else:
        probes = torch.empty_like(x).random_(2).mul_(2).sub_(1)

    def rates(t: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            z = state[0].detach().requires_grad_()
            v = net(z, t.expand(len(z)))
        products = probes * torch.autograd.grad(v, z, probes, is_grads_batched=exact)[0]
        return v.detach(), (products.sum(dim=0) if exact else products).flatten(1).sum(dim=1)

    start, ends = (x, x.new_zeros(len(x))), x.new_tensor([1.0, 0.0])
    noise, volume = odeint(rates, start, ends, method=method, options={"step_size": 1 / steps})
    return standard_log_prob(noise[-1]) + volume[-1]


def available() -> dict[str, Peer]:
    peers = {"flow_matching": flow_matching, "torchdiffeq": torchdiffeq_loop}
    return {name: peer for name, peer in peers.items() if installed(name)}
