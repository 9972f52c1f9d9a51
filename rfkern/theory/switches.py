"""Torch's switches that belong to the whole process, held for as long as any thread needs them."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


class _Shared:
    """The first thread to enter runs `switch` up to its yield, and the last to leave ends it."""

    def __init__(self, switch: Callable[[], Iterator[None]]) -> None:
        self._switch = contextlib.contextmanager(switch)
        self._lock, self._users, self._restore = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._restore.enter_context(self._switch())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._restore.close()


@_Shared
def _math_attention() -> Iterator[None]:
    fast = torch.backends.mha.get_fastpath_enabled()
    with sdpa_kernel(SDPBackend.MATH):
        torch.backends.mha.set_fastpath_enabled(False)
        yield
        torch.backends.mha.set_fastpath_enabled(fast)


@_Shared
def _eager() -> Iterator[None]:
    with torch.compiler.set_stance("force_eager"):
        yield


def plain_attention(wanted: bool) -> contextlib.AbstractContextManager[None]:
    """Fused attention has one backward pass, and no forward mode or second derivative."""
    wanted = wanted and not torch.compiler.is_compiling()
    return _math_attention if wanted else contextlib.nullcontext()


def uncompiled() -> contextlib.AbstractContextManager[None]:
    """Runs compiled code eagerly, without importing Dynamo for callers that have none."""
    return _eager if "torch._dynamo" in sys.modules else contextlib.nullcontext()
