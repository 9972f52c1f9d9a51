"""Tensors on their way to a device, and constants that stay there."""

import functools

import torch
from torch import Tensor

# CUDA's programming guide lists a copy of up to this many bytes as asynchronous, even if its memory
# is not pinned. A driver that waited anyway would cost time, and change no value.
_INLINE_BYTES = 2**16


def indexed(device: torch.device) -> torch.device:
    """`device` as a tensor on it would report it."""
    return device if device.index is not None and device.type != "cpu" else _resolved(device)


def _resolved(device: torch.device) -> torch.device:
    if device.type == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return _as_reported(device)


@functools.cache
def _as_reported(device: torch.device) -> torch.device:
    return torch.empty(0, device=device).device


def upload(values: Tensor, buffer: Tensor) -> Tensor:
    """Copy into `buffer` without waiting. Torch keeps pinned memory until the copy is done."""
    if not (buffer.is_cuda and values.is_cpu) or torch.compiler.is_compiling():
        return buffer.copy_(values)
    if values.numel() < buffer.numel():  # Torch would broadcast on the host, into pageable memory.
        return buffer.copy_(upload(values, buffer.new_empty(values.shape)))
    # Memory that is pinned already would be read later, when its owner may have changed it.
    inline = buffer.nbytes <= _INLINE_BYTES and not values.is_pinned()
    if not inline or torch.cuda.is_current_stream_capturing():  # A graph takes no pageable copy.
        pinned = torch.empty(values.shape, dtype=buffer.dtype, device="cpu", pin_memory=True)
        values = pinned.copy_(values)
    elif values.dtype != buffer.dtype:
        values = values.to(buffer.dtype)
    return buffer.copy_(values, non_blocking=True)


def moved(values: Tensor, device: torch.device) -> Tensor:
    """`values.to(device)`, without waiting for it."""
    if values.device == device:
        return values
    return upload(values, torch.empty_like(values, device=device))


class Resident:
    """A constant tensor. An upload in each step would be slow, and could not be captured."""

    def __init__(self, value: Tensor) -> None:
        with torch.inference_mode(False):
            self.value = value.detach().clone()
        self._copies: dict[tuple[torch.dtype, torch.device], Tensor] = {}

    def like(self, other: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return self.value.to(other.device, other.dtype)
        key = other.dtype, other.device
        if key not in self._copies:
            with torch.inference_mode(False):
                self._copies[key] = self.value.to(other.device, other.dtype)
        return self._copies[key]
