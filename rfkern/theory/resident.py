"""Constants that stay on each device that uses them."""

import torch
from torch import Tensor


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
