"""Keeps the cores for one team of OpenMP workers.

GNU's OpenMP, which torch uses on Linux, keeps a team for each thread that has ever run a parallel
operator. Once all teams together outnumber the cores, even idle ones, workers sleep between
operators. Waking them took 45 µs each time, and made a small transformer 5 times slower.
"""

import contextlib
import ctypes
import os
import sys
import threading
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import torch

_PAUSE_SOFT = 1
_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC.
_LONGEST_KEPT = 60.0  # Seconds.


@cache
def _gnu_openmp() -> ctypes.PyDLL | None:
    """Torch's own copy. LLVM's and Intel's, with their kmp names, would pause every team."""
    if sys.platform != "linux":
        return None
    found = ctypes.PyDLL(torch._C.__file__)
    usable = hasattr(found, "omp_pause_resource") and not hasattr(found, "kmp_get_blocktime")
    return found if usable else None


@contextlib.contextmanager
def no_team() -> Iterator[None]:
    """This thread's operators start no workers. `torch.set_num_threads` would affect others too."""
    threads, openmp = torch.get_num_threads(), _gnu_openmp()
    if threads == 1 or openmp is None:
        yield
        return
    openmp.omp_set_num_threads(1)
    try:
        yield
    finally:
        openmp.omp_set_num_threads(threads)


def end_team() -> None:
    """End this thread's workers, until it next needs them. It hangs if a fork left them behind."""
    if (openmp := _gnu_openmp()) is not None:
        openmp.omp_pause_resource(_PAUSE_SOFT, openmp.omp_get_initial_device())


class Callers:
    """The threads that hand work to `worker`. The one that creates this makes way at once."""

    def __init__(self, worker: threading.Thread) -> None:
        self._spared, self._local = {worker.native_id}, threading.local()
        # A fork may have come before this package's import, so only the kernel can tell. The
        # worker shows whether it does: a new thread has the same mark as a forked process.
        if not (_marked(worker.native_id) and _marked(os.getpid()) is False):
            self._spared.add(os.getpid())
        self._end_team()

    def making_way(self) -> contextlib.AbstractContextManager[None]:
        """`no_team`, which ends this thread's team first, at calls 1, 2, 4, 8… and once a minute.

        A team that keeps coming back is in use, and MKL leaks 70 bytes for each new worker.
        """
        own, now = self._local, time.monotonic()
        own.calls = getattr(own, "calls", 0) + 1
        if own.calls.bit_count() == 1 or now >= own.due:
            own.due = now + _LONGEST_KEPT
            self._end_team()
        return no_team()

    def _end_team(self) -> None:
        if threading.get_native_id() not in self._spared:
            end_team()


def _marked(thread: int | None) -> bool | None:
    try:
        after_name = Path(f"/proc/self/task/{thread}/stat").read_bytes().rpartition(b")")[2]
    except OSError:
        return None
    return bool(int(after_name.split()[6]) & _FORKED_WITHOUT_EXEC)
