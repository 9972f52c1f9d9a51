"""The engine's thread: each group in turn is scheduled, run and retired."""

import atexit
import contextlib
import logging
import os
import threading
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from ...runtime.failure import NonFiniteError
from ...runtime.rows import Mark, check_slot
from ...runtime.runner import Compile
from ...runtime.sized import SizedCalls
from ...runtime.teams import Callers
from ...theory.flow import Flow
from .group import Ended, Group, Task, Work
from .groups import Groups
from .independence import check_rows_apart
from .ledger import Ledger, Stats

Decode: TypeAlias = Callable[[Tensor], Tensor]

CLOSED = "The engine is closed."

# The host queues one call ahead, since more would delay those that join. With no room to join, it
# queues this many: requests end in bursts, and the device would stand idle through each.
_LEAD_WHEN_FULL = 3


@dataclass(frozen=True)
class Options:
    device: torch.device
    compile: Compile
    decode: Decode | None
    check: bool
    max_batch: int
    max_queue: int
    max_groups: int
    max_bytes: int


class Worker:
    def __init__(self, flow: Flow, options: Options) -> None:
        self._flow, self._options, self._device = flow, options, options.device
        self.ledger: Ledger[Work] = Ledger(options.max_queue)
        self._calls = SizedCalls(flow.net, options.compile, options.device)
        self._groups = Groups(flow, self._calls, self.ledger, options.max_groups, options.max_bytes)
        self._unchecked = options.check and options.max_batch > 1
        self._queued: deque[tuple[Mark, list[Ended]]] = deque()  # Turns that the device may be in.
        self._stream = None
        if self._device.type == "cuda":
            self._stream = torch.cuda.default_stream(self._device)
        # `decode` would wait for every call that is queued.
        may_lead = self._calls.specialised and options.decode is None
        self._lead, self._longest_lead = 1, _LEAD_WHEN_FULL if may_lead else 1
        self._call_count = self._row_count = self._padding = 0
        self.faulted, self._process = False, os.getpid()
        # A daemon, since Python joins other threads before it runs the exit functions.
        self._thread = threading.Thread(target=self._main, name="rfkern engine", daemon=True)
        atexit.register(self._close_at_exit)
        self._thread.start()
        on_cpu = self._device.type == "cpu"
        self.making_way = Callers(self._thread).making_way if on_cpu else contextlib.nullcontext

    def stats(self) -> Stats:
        groups, totals = self._groups, (self._call_count, self._row_count, self._padding)
        counts = self.ledger.counts()
        load = counts.pop("waiting"), counts.pop("running"), len(groups.by_kind), groups.nbytes
        return Stats(*load, *totals, **counts)

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    @property
    def forked(self) -> bool:
        """Whether this is a child process, which has no such thread."""
        return os.getpid() != self._process

    def close(self, timeout: float | None) -> None:
        if self.forked:  # The ledger's lock may have been held at the fork.
            return
        self.ledger.refuse(CLOSED)
        if self.is_current:  # In a future's callback. The thread ends when it has drained.
            return
        try:
            self._thread.join(timeout)
        finally:
            self.ledger.abandon("The engine was closed before this request was done.")
        self._thread.join()

    def _close_at_exit(self) -> None:
        self.close(0)

    def _main(self) -> None:
        try:
            with torch.no_grad(), torch.cuda.device(-1 if self._stream is None else self._device):
                while self.ledger.wait():
                    self._round()
                self._calls.drop_all()
        except BaseException as fault:
            self.faulted = True
            logging.getLogger("rfkern").exception("The engine has stopped.")
            with contextlib.suppress(Exception):
                self._calls.drop_all()
            cause = traceback.format_exception_only(fault)[0].splitlines()[0]
            self.ledger.abandon(f"The engine has stopped, and needs a restart: {cause}", fault)
        finally:
            self._groups.clear()
            self._queued.clear()
            atexit.unregister(self._close_at_exit)

    def _round(self) -> None:
        for job in self._groups.needed():
            self._open(job)
        busy, full = False, True
        for group in self._groups.by_kind.values():
            self._turn(group)
            if group.batch.rows:
                busy, full = True, full and not group.batch.room
        self._sweep()
        self._lead = self._longest_lead if full and self.ledger.waiting else 1
        self._retire(keep=self._lead if busy else 0)

    def _open(self, job: Task) -> None:
        try:
            if self._unchecked:
                self._unchecked = not check_rows_apart(self._flow, job.work.request)
            self._groups.open(job)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            self._fail([(job, error)])

    def _turn(self, group: Group) -> None:
        batch = group.batch
        output = group.call()
        if output is not None:
            self._call_count, self._row_count = self._call_count + 1, self._row_count + batch.used
            self._padding += batch.size - batch.used
            if len(self._queued) >= self._lead:
                self._queued[-self._lead][0].wait()
        self._sweep()
        try:
            group.release(output)
            if jobs := self._groups.admissions(group):
                group.admit(jobs)
            if output is not None or jobs:
                group.advance(output)
        except torch.OutOfMemoryError as error:  # It passes, as callers let go of their samples.
            group.fail_all(error)
        if group.ended or (batch.rows and self._stream is not None):
            self._queued.append((Mark(self._stream), group.ended))
            group.ended = []
        del output
        if group.failed:
            failed, group.failed = group.failed, []
            self._fail(failed)
        self._retire(keep=self._lead)

    def _sweep(self) -> None:
        for job in self.ledger.sweep():
            if job.kind in self._groups.by_kind:
                self._groups.by_kind[job.kind].drop(job)

    def _retire(self, keep: int) -> None:
        """Deliver what the device has finished, and wait for all but the last `keep` turns."""
        while self._queued and (len(self._queued) > keep or self._queued[0][0].reached()):
            mark, ended = self._queued.popleft()
            mark.wait()
            good = [end for end in ended if self._is_finite(end)]
            if good and self._options.decode is not None:
                self._decode(self._options.decode, good)
            else:
                for end in good:
                    self._deliver(end.job, end.sample)

    def _deliver(self, job: Task, sample: Tensor) -> None:
        if job.work.stream is not None and sample.is_cuda:
            # Or its memory could take another's sample while the caller's stream still reads it.
            sample.record_stream(job.work.stream)
        self.ledger.complete(job, sample)

    def _is_finite(self, end: Ended) -> bool:
        try:
            check_slot(end.flags.item(end.slot), end.slot, end.first, end.job.work.request)
        except NonFiniteError as error:
            self.ledger.fail(end.job, error.with_traceback(None))
            return False
        return True

    def _decode(self, decode: Decode, ended: Sequence[Ended]) -> None:
        try:
            decoded = decode(torch.stack([end.sample for end in ended]))
            _check_decoded(decoded, len(ended))
            samples = [row.clone() for row in decoded]  # A view would carry the others' memory.
            finite = decoded.isfinite().reshape(len(ended), -1).all(dim=1).tolist()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            self._fail([(end.job, error) for end in ended])
            return
        for end, sample, good in zip(ended, samples, finite, strict=True):
            if good:
                self._deliver(end.job, sample)
            else:
                self.ledger.fail(end.job, NonFiniteError("decode returned NaN or infinity."))

    def _fail(self, failed: Sequence[tuple[Task, BaseException]]) -> None:
        """Give each its error. A fault of the device is raised instead, and stops the engine."""
        for _, error in failed:
            if isinstance(error, torch.AcceleratorError):
                raise error
        if self._stream is not None:
            self._stream.synchronize()  # A fault lasts, so this raises.
        for job, error in failed:
            self.ledger.fail(job, _deliverable(error))


def _check_decoded(decoded: object, rows: int) -> None:
    if not isinstance(decoded, Tensor):
        hint = " Return its `.sample`." if hasattr(decoded, "sample") else ""
        raise TypeError(f"decode must return a tensor, not {type(decoded).__name__}.{hint}")
    if decoded.shape[:1] != (rows,):
        raise ValueError(
            f"decode returned shape {tuple(decoded.shape)} for {rows} samples. "
            "It must keep the batch first."
        )


def _deliverable(error: BaseException) -> BaseException:
    """SystemExit would end the caller, and asyncio has its own uses for the other two."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration | CancelledError):
        return error
    wrapped = RuntimeError(f"The model raised {type(error).__name__}.")
    wrapped.__cause__ = error
    return wrapped
