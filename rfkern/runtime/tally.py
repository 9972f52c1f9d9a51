"""Adds up a network's divergence along a run, on the device, as each call is made."""

from functools import partial

import torch
from torch import Tensor

from ..plan.trace import Action
from ..theory import derivatives
from ..theory.cond import Cond, map_leaves
from ..theory.derivatives import Derive, Field
from ..theory.devices import upload
from ..theory.differentiating import differentiating, savable
from ..theory.guidance import guided_output
from ..theory.networks import Network, check_output, state_dtype
from .compiled import CompiledNetwork
from .probing import Probing
from .request import Layout, Request


class Tally:
    """`sums` holds each row's weighted sum of divergences, and that sum's variance.

    Which call is next is counted on the device, so that one captured call serves them all.
    """

    def __init__(
        self, layout: Layout, probing: Probing, calls: list[Action], seeds: Tensor, scales: Tensor
    ) -> None:
        zeros, rows = partial(torch.zeros, device=layout.device), layout.shape[0]
        self.actions = dict.fromkeys(calls)
        self._backend, self._probing, self._seeds = layout.backend, probing, seeds
        self._scales = scales.view(-1, *[1] * (len(layout.shape) - 1))
        self._weights = zeros(layout.tables, len(calls), dtype=state_dtype(layout.dtype))
        self._tables = zeros(rows if layout.tables > 1 else 0, dtype=torch.int64)
        self._position = zeros(1, dtype=torch.int64)
        self.sums = self._weights.new_zeros(2, rows)
        self.buffers = [self._weights, self._tables, self._position, self.sums]

    def load(self, request: Request) -> None:
        weights = request.schedule.weights
        assert weights is not None
        upload(weights, self._weights[: len(weights)])
        if request.tables is not None:
            upload(request.tables, self._tables)
        self._position.zero_()
        self.sums.zero_()

    def call(self, net: Network, x: Tensor, t: Tensor, cond: Cond) -> Tensor:
        """The network's output at the workspace's input, which may hold both branches."""
        probing, recording, rows = self._probing, torch.is_grad_enabled(), self.sums.shape[1]
        scales = self._scales if len(x) > rows else None
        with differentiating(recording, probing.estimator):
            x, cond = x[:rows].clone() if recording else x[:rows], map_leaves(savable, cond)
            if isinstance(net, CompiledNetwork) and probing.estimator == "jvp":
                net = net.plain  # Dynamo fails on forward mode through a LayerNorm.
            if isinstance(net, CompiledNetwork) and probing.estimator == "vjp":
                derive = _compiled(net, x, t, cond, scales)
            else:
                derive = probing.derive(_field(net, t, cond, scales), x)
            output, traces = probing.traces(derive, x, self._backend, self._seeds, self._position)
            if probing.estimator == "stein":
                output = _field(net, t, cond, scales)(x)[1]
            self._add(traces)
        return output

    def _add(self, traces: Tensor) -> None:
        weights = self._weights.index_select(1, self._position)[:, 0]
        if len(self._tables):
            weights = weights[self._tables]
        if self._probing.count is None:
            self.sums[0].addcmul_(weights, traces[0])
        else:
            mean, variance = self._probing.summary(traces)
            self.sums[0].addcmul_(weights, mean)
            self.sums[1].addcmul_(weights * weights, variance)
        # A capture makes extra calls, which must stay inside the table.
        self._position.add_(1).remainder_(self._weights.shape[1])


def _field(net: Network, t: Tensor, cond: Cond, scales: Tensor | None) -> Field:
    def field(x: Tensor) -> tuple[Tensor, Tensor]:
        own = x.clone() if scales is None else torch.cat([x, x])
        shape, output = own.shape, net(own, t.clone(), **cond)
        check_output(output, shape)
        return output if scales is None else guided_output(output, scales), output

    return field


def _derived(
    net: Network, x: Tensor, t: Tensor, cond: Cond, scales: Tensor | None, probes: Tensor
) -> tuple[Tensor, Tensor]:
    return derivatives.traceable_reverse(_field(net, t, cond, scales), x)(probes)


def _compiled(
    net: CompiledNetwork, x: Tensor, t: Tensor, cond: Cond, scales: Tensor | None
) -> Derive:
    """A compiled network has one backward pass, so the whole derivative is compiled instead."""
    if _derived not in net.functions:  # Only an eager pass notices a gradient that is hidden.
        derivatives.Reverse(_field(net.plain, t, cond, scales), x)(torch.ones_like(x)[None])
    return partial(net.compiled(_derived), net.plain, x, t, cond, scales)
