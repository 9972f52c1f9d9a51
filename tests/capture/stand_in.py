"""A recording stand-in for a CUDA graph, so that the logic around graphs is tested with no GPU.

As a graph does, it repeats the recorded operators and launches on the same memory with the same
by-value arguments, and runs none of the network's Python. It is not a GPU run.
"""

import contextlib
import threading

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

recording = threading.local()


def pinned(tree):
    """The same memory, even if a tensor's `.data` is replaced later."""
    return tree_map_only(torch.Tensor, torch.Tensor.detach, tree)


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.entries = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in operator.tags, "a host read under capture"
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view:
            self.entries.append((operator, pinned(args), pinned(kwargs or {}), pinned(result)))
        return result

    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, result in self.entries:
                again = operator(*args, **kwargs)
                for kept, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                    if isinstance(kept, torch.Tensor) and not kept._is_zerotensor():
                        kept.copy_(new)


class StandIn:
    device_type = "cpu"

    def __init__(self, device):
        self.tapes = []

    @contextlib.contextmanager
    def session(self):
        with torch.autocast("cpu", enabled=torch.is_autocast_enabled("cpu"), cache_enabled=False):
            yield

    def record(self, work):
        with Tape() as tape:
            recording.tape = tape
            try:
                output = work()
            finally:
                recording.tape = None
        self.tapes.append(tape)
        return lambda: (tape.replay(), output)[1]

    def own(self, buffers):
        pass

    def follow(self):
        pass

    def drain(self):
        pass


def taped(kernel):
    """Wraps a kernel, so that its launches land on the tape too."""

    def launch(*arguments):
        if tape := getattr(recording, "tape", None):
            tape.entries.append((kernel, arguments, {}, None))
        kernel(*arguments)

    return launch


def recorded(bind):
    return lambda operands: taped(bind(operands))
