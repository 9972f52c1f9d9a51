"""Keeps torch.compile out of the runtime, when a caller's compiled code calls a sampler."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_FAKE = torch._C._TorchDispatchModeKey.FAKE


def untraced(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`torch.compiler.disable`, without importing Dynamo for callers that never use it."""

    @functools.wraps(function)
    def entry(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)
        if torch._C._get_tracing_state() or torch._C._get_dispatch_mode(_FAKE):
            raise TypeError("A sampler needs real memory, and cannot be traced. Use rfkern.ops.")
        return function(*args, **kwargs)

    return entry
