"""Calls of one network on the first rows of a `RowSpace`: plain, compiled, or captured."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from ..theory.cond import map_leaves
from ..theory.networks import Network
from .compiled import CompiledNetwork, always_compiling
from .recorder import RECORDERS, Recorder
from .rehearsal import Rehearsal
from .rows import RowSpace
from .runner import Compile
from .weights import Watch

Call: TypeAlias = Callable[[], Tensor]


class SizedCalls:
    """One thread uses it. Its graphs share their memory, so an output lasts until the next call."""

    def __init__(self, net: Network, compile: Compile, device: torch.device) -> None:
        self._plain, self._net = net, CompiledNetwork(net) if compile is True else net
        self._compiling = always_compiling if compile is True else contextlib.nullcontext
        new = RECORDERS.get(device.type) if compile else None
        self._new_recorder = None if new is None else partial(new, device)
        # Whether a new size costs a compilation or a capture.
        self.specialised = compile is True or new is not None
        self._calls: dict[RowSpace, dict[int, Call]] = {}
        self._recorder: Recorder | None = None
        self._watch = Watch(net)

    def run(self, space: RowSpace, size: int) -> Tensor:
        call = self._calls.get(space, {}).get(size) or self.prepare(space, size)
        if self._recorder is not None:
            return call()
        with self._compiling():
            return call()

    def prepare(self, space: RowSpace, size: int) -> Call:
        """Compile and capture for this size, unless that is done. The input is left as it was."""
        if size not in self._calls.get(space, ()):
            call = _bind(self._net, space, size)
            if self.specialised:
                with space.blanked(size), self._compiling():
                    if self._new_recorder is None:
                        call()
                    else:
                        self._recorder = self._recorder or self._new_recorder()
                        call = self._capture(self._recorder, call, space, size)
            self._calls.setdefault(space, {})[size] = call
        return self._calls[space][size]

    def _capture(self, recorder: Recorder, call: Call, space: RowSpace, size: int) -> Call:
        plain, rehearsal = _bind(self._plain, space, size), Rehearsal(space.device)
        with recorder.session():
            plain()  # What a network sets up in its first call is no obstacle.
            rehearsal.run(plain)
            self._watch.extend(rehearsal.modules, rehearsal.tensors.values())
            call()
            try:
                replay = recorder.record(call)
            except BaseException:
                self.drop_all()
                raise
            self._watch.settle()
        if space not in self._calls:
            recorder.own(space.buffers)
        return replay

    def follow_weights(self) -> None:
        """Drop the graphs if the network no longer is what they replay."""
        if self._recorder is not None and (self._watch.moved() or self._watch.change()):
            self.drop_all()

    def has_graphs(self, space: RowSpace) -> bool:
        return self._recorder is not None and space in self._calls

    def drop(self, space: RowSpace) -> None:
        """No graph can be dropped without the others."""
        if self.has_graphs(space):
            self.drop_all()
        self._calls.pop(space, None)

    def drop_all(self) -> None:
        if self._recorder is not None:
            self._recorder.drain()
        self._calls, self._recorder, self._watch = {}, None, Watch(self._plain)


def _bind(net: Network, space: RowSpace, size: int) -> Call:
    x, t, cond = space.arguments(size)
    shape, as_source = x.shape, space.as_source

    def call() -> Tensor:
        # New aliases: a network's `unsqueeze_` must last for one call, and one that caches by
        # the identity of a tensor in cond must not take a new request's for the last one's.
        own = map_leaves(_alias, cond) if cond else cond
        return as_source(net(x.detach(), t.detach(), **own), shape)

    return call


def _alias(leaf: object, _: str) -> object:
    return leaf.detach() if isinstance(leaf, Tensor) else leaf
