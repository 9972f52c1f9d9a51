"""Runs requests by replaying graphs, which it captures when needed and keeps within a bound."""

import contextlib
import threading
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from ..theory.networks import Network
from .captured import Captured, flatten, unrolls
from .pending import Pending
from .recorder import Recorder
from .request import Request
from .weights import Watch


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
        self._begin()

    def __len__(self) -> int:
        return len(self._kept)

    def submit(self, request: Request) -> Pending:
        if self._user == threading.get_ident():
            raise RuntimeError("A captured sampler cannot be called from its own callback.")
        with self._lock, torch.no_grad():
            self._user = threading.get_ident()
            try:
                return self._submit(request)
            finally:
                self._user = 0

    def close(self) -> None:
        with self._lock:
            self._retire()

    def _submit(self, request: Request) -> Pending:
        tensors, structure = flatten(request)
        kind = request.layout.device.type
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        key = request.layout, structure, autocast, unrolls(request)
        captured = self._kept.get(key)
        # The slower check runs while the device works, if the run can be repeated unnoticed.
        # Replaying an outdated graph is safe, because the watch holds the memory that it reads.
        check_later = captured is not None and captured.unrolled and not request.hosts
        if self._watch.moved() or (not check_later and self._watch.rearranged()):
            self._retire()
            captured = None
        self._recorder.follow()
        pending = self._run(captured or self._capture(key, request), request, tensors)
        if check_later and self._watch.rearranged():
            self._retire()
            pending = self._run(self._capture(key, request), request, tensors)
        return pending

    def _run(self, captured: Captured, request: Request, tensors: list[Tensor]) -> Pending:
        try:
            return Pending(captured.run(request, tensors), captured.space, request)
        except BaseException:
            captured.clear_failure()
            raise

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
