"""Runs requests by replaying graphs, which it captures when needed and keeps within a bound."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from ..theory.networks import Network
from .captured import Captured, flatten, unrolls
from .eager import Finish, Outcome
from .recorder import Recorder
from .request import Request
from .weights import Watch

_RECAPTURES_BEFORE_WARNING = 3


class Graphs:
    """The graphs of one network on one device. Threads take turns to queue their work."""

    def __init__(
        self,
        plain: Network,
        net: Network,
        new_recorder: Callable[[], Recorder],
        most: int,
        compiling: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        self._plain, self._net, self._compiling = plain, net, compiling
        self._new_recorder, self._most = new_recorder, most
        self._lock, self._user = threading.Lock(), 0
        self._recaptures = 0
        self._begin()

    def __len__(self) -> int:
        return len(self._kept)

    def run(self, request: Request, finish: Finish[Outcome]) -> Outcome:
        thread = threading.get_ident()
        if self._user == thread:
            raise RuntimeError("A captured sampler cannot be called from its own callback.")
        with self._lock, torch.set_grad_enabled(False):
            self._user = thread
            try:
                captured, result = self._run(request)
                return finish(result, captured.space, request)
            finally:
                self._user = 0

    def close(self) -> None:
        if self._user != threading.get_ident():  # From a callback, the run ends first.
            with self._lock:
                self._retire()

    def _run(self, request: Request) -> tuple[Captured, Tensor]:
        tensors, structure = flatten(request)
        kind = self._recorder.device_type
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        key = request.layout, structure, autocast, unrolls(request)
        captured = self._kept.get(key)
        # The slower check runs while the device works, if the run can be repeated unnoticed.
        # Replaying an outdated graph is safe, because the watch holds the memory that it reads.
        check_later = captured is not None and captured.unrolled and not request.hosts
        change = "a weight's memory" if self._watch.moved() else None
        if captured is not None and check_later and not change:
            self._recorder.follow()
            result = captured.run(request, tensors)
        change = change or self._watch.change()
        self._count(change)
        if change:
            self._retire()
        elif captured is not None and check_later:
            return captured, result
        self._recorder.follow()
        captured = self._kept.get(key) or self._capture(key, request)
        return captured, captured.run(request, tensors)

    def _count(self, change: str | None) -> None:
        self._recaptures = self._recaptures + 1 if change else 0
        if self._recaptures == _RECAPTURES_BEFORE_WARNING:
            warnings.warn(
                f"The network is captured anew at every call, which is slow, because {change} "
                "keeps changing. Update weights in place, and keep counters outside the module.",
                stacklevel=6,
            )

    def _capture(self, key: Hashable, request: Request) -> Captured:
        if len(self._kept) >= self._most:
            self._retire()
        try:
            with torch.inference_mode(False), torch.no_grad(), self._compiling():
                captured = Captured(request)
                with self._recorder.session():
                    captured.capture(request, self._plain, self._net, self._recorder, self._watch)
        except BaseException:
            self._retire()
            raise
        captured.clear_failure()
        self._recorder.own([*captured.space.buffers, *captured.cond_buffers])
        self._kept[key] = captured
        return captured

    def _retire(self) -> None:
        """Graphs share their memory, so none can be dropped without the others."""
        self._recorder.drain()
        self._begin()

    def _begin(self) -> None:
        self._kept: dict[Hashable, Captured] = {}
        self._recorder, self._watch = self._new_recorder(), Watch(self._plain)
