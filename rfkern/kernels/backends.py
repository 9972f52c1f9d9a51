"""Which back ends a device has, and which is its default."""

import functools
import importlib.util
import os
import warnings

import torch

from .contract import Backend
from .extension import extension
from .native import NativeBackend
from .reference import TorchBackend

NAMES = ("cpu", "cuda", "triton", "torch")


def instruction_set() -> str:
    """The CPU kernel in use: the fastest that the processor has, unless RFKERN_CPU names one."""
    available = extension.cpu_kernels()
    name = os.environ.get("RFKERN_CPU") or next(iter(available))
    if name not in available:
        raise ValueError(f"RFKERN_CPU is {name!r}, but this processor has {', '.join(available)}.")
    return name


def obstacle(name: str, device: torch.device) -> str | None:
    """Why the back end `name` cannot run on `device`, or None if it can."""
    if name == "cpu" and device.type != "cpu":
        return "it takes CPU tensors"
    if name == "cuda":
        if device.type != "cuda" or torch.version.hip:
            return "it takes tensors on an NVIDIA GPU"
        return extension.cuda_problem(device.index)
    if name == "triton":
        if importlib.util.find_spec("triton") is None:
            return "Triton is not installed"
        interpreted = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
        if device.type != "cuda" and not interpreted:
            return "it takes GPU tensors, or CPU tensors if Python starts with TRITON_INTERPRET=1"
    return None


def check_name(name: object) -> None:
    if name is not None and name not in NAMES:
        raise ValueError(f"backend must be one of {', '.join(map(repr, NAMES))}, not {name!r}.")


@functools.cache
def backend_for(name: str | None, device: torch.device) -> Backend:
    """The back end `name`, or the device's default. Asking for a missing one is an error."""
    check_name(name)
    if name is None:
        return backend_for(_default(device), device)
    if reason := obstacle(name, device):
        raise ValueError(f"backend={name!r} cannot run on {device}: {reason}.")
    if name == "cpu":
        return NativeBackend(name, extension.cpu_kernels()[instruction_set()])
    if name == "cuda":
        return NativeBackend(name, extension.cuda_kernel)
    if name == "triton":
        from .triton import TritonBackend  # Importing Triton is slow.

        return TritonBackend()
    return TorchBackend()


def _default(device: torch.device) -> str:
    name = next(name for name in NAMES if obstacle(name, device) is None)
    if name != "cuda" and device.type == "cuda" and extension.cuda_kernel:
        warnings.warn(
            f"rfkern's CUDA kernels cannot run on {device} ({obstacle('cuda', device)}), "
            f"so the default back end is {name!r}.",
            stacklevel=2,
        )
    return name
