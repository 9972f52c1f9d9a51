"""Chooses how a request runs: from Python, compiled, or captured."""

import contextlib
import threading
from functools import partial
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from ..theory.networks import Network
from . import recorder
from .compiled import CompiledNetwork, always_compiling
from .eager import Finish, Outcome, run_eagerly, run_with_grad
from .graphs import Graphs
from .pending import Pending, checked
from .pool import Pool
from .request import Request

Compile: TypeAlias = bool | Literal["graph"]


class Runner:
    def __init__(self, net: Network, compile: Compile, most_graphs: int, pool: Pool) -> None:
        self._plain, self._compile, self._most_graphs, self.pool = net, compile, most_graphs, pool
        self._net = CompiledNetwork(net) if compile is True else net
        self._compiling = always_compiling if compile is True else contextlib.nullcontext
        self.graphs: dict[torch.device, Graphs] = {}
        self._lock = threading.Lock()
        self._first_thread, self._shared = threading.get_ident(), False

    def sample(self, request: Request, grad: bool) -> Tensor:
        if grad:
            return run_with_grad(self._plain, request, checked)
        graphs = self._graphs_for(request)
        if graphs is None:
            return self._eagerly(request, checked)
        # To wait in turn is quicker, but would hold up any other thread.
        self._shared |= threading.get_ident() != self._first_thread
        return (
            graphs.run(request, Pending).result() if self._shared else graphs.run(request, checked)
        )

    def submit(self, request: Request) -> Pending:
        graphs = self._graphs_for(request)
        self._shared |= threading.get_ident() != self._first_thread
        return self._eagerly(request, Pending) if graphs is None else graphs.run(request, Pending)

    def close(self) -> None:
        for graphs in list(self.graphs.values()):
            graphs.close()

    def _eagerly(self, request: Request, finish: Finish[Outcome]) -> Outcome:
        with self._compiling():
            return run_eagerly(self._net, request, self.pool, finish)

    def _graphs_for(self, request: Request) -> Graphs | None:
        layout = request.layout
        if not (self._compile and layout.shape.numel() and request.schedule.plan.calls):
            return None
        if layout.backend.capturable and layout.device in self.graphs:
            return self.graphs[layout.device]
        new = recorder.RECORDERS.get(layout.device.type)
        if new is None:
            return None
        if not layout.backend.capturable:
            raise ValueError(
                f"backend={layout.backend.name!r} reads its table on the host, so it cannot be "
                "captured. Pass compile=False, or another back end."
            )
        with self._lock:
            if layout.device not in self.graphs:
                new_here = partial(new, layout.device)
                made = Graphs(self._plain, self._net, new_here, self._most_graphs, self._compiling)
                self.graphs[layout.device] = made
            return self.graphs[layout.device]
