"""CUDA graphs themselves: the one file that captures and replays."""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

import torch
from torch import Tensor

from ..kernels.native import current_stream
from .rehearsal import CaptureError

# Torch allows one capture at a time in a process.
_CAPTURE_LOCK = threading.RLock()


class Recorder(Protocol):
    """Graphs that share their memory, and so are used in turn and dropped together."""

    device_type: str

    def session(self) -> contextlib.AbstractContextManager[None]:
        """The conditions for warming up and recording."""

    def record(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """A function that repeats the device's part of `work`, and returns the same tensor."""

    def own(self, buffers: Iterable[Tensor]) -> None:
        """Note tensors that the graphs use, from whichever stream replays them."""

    def follow(self) -> None:
        """Order what is queued next after what was queued last, on any stream."""

    def drain(self) -> None:
        """Wait until nothing that was queued is running."""


class CudaRecorder:
    device_type = "cuda"

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._capture_stream = torch.cuda.Stream(device)
        self._last = torch.cuda.current_stream(device)
        self._index, self._last_handle = device.index, self._last.cuda_stream
        self._buffers: list[Tensor] = []

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        with _CAPTURE_LOCK, torch.cuda.device(self._device):
            if not self._buffers:
                torch.cuda.empty_cache()  # Nothing else returns the pools of dropped graphs.
            self._capture_stream.wait_stream(self._last)
            caching = torch.is_autocast_cache_enabled()
            torch.set_autocast_cache_enabled(False)  # A graph must cast the weights itself.
            try:
                with torch.cuda.stream(self._capture_stream):
                    yield
            finally:
                torch.set_autocast_cache_enabled(caching)
                self._capture_stream.synchronize()

    def record(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        graph = torch.cuda.CUDAGraph()
        self._capture_stream.synchronize()
        with _collection_paused(), _own_cublas_workspace():
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                try:
                    output = work()
                finally:
                    graph.capture_end()
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                self._recover()
                cause = str(error.__context__ or error).strip().splitlines()[0].rstrip(".")
                remedy = (
                    "Remove what waits for the device, and any graphs of its own "
                    "(torch.compile's modes 'reduce-overhead' and 'max-autotune')"
                )
                raise CaptureError.because(cause, remedy) from error

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    def own(self, buffers: Iterable[Tensor]) -> None:
        self._buffers += buffers

    def follow(self) -> None:
        if current_stream(self._index) != self._last_handle:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_stream(self._last)
            for buffer in self._buffers:
                buffer.record_stream(stream)
            self._last, self._last_handle = stream, stream.cuda_stream

    def drain(self) -> None:
        self._last.synchronize()

    def _recover(self) -> None:
        """A failed capture leaves the allocator and the generator believing that it goes on."""
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(self._device.index, self._pool)
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        torch.zeros(1, device=self._device)
        graph.capture_end()


RECORDERS: dict[str, Callable[[torch.device], Recorder]] = {"cuda": CudaRecorder}


@contextlib.contextmanager
def _collection_paused() -> Iterator[None]:
    """The collector could destroy an old graph, which CUDA forbids during a capture."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@contextlib.contextmanager
def _own_cublas_workspace() -> Iterator[None]:
    """Make cuBLAS take its workspace from the graph's pool, as torch.compile's graphs do.

    Otherwise it is shared by stream, and is freed when any graph of that stream is dropped.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()
