"""The noise of csrc/common/normal.h, in plain PyTorch."""

import math

import torch
from torch import Tensor

_LOW = 0xFFFFFFFF


def philox(counter: list[Tensor], key: Tensor) -> list[Tensor]:
    """Philox4x32-10. Each 32-bit word is held in an int64, whose products wrap as needed."""
    a, b, c, d = counter
    key_low, key_high = key & _LOW, key >> 32 & _LOW
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b = ((second >> 32) ^ b ^ key_low) & _LOW, second & _LOW
        c, d = ((first >> 32) ^ d ^ key_high) & _LOW, first & _LOW
        key_low, key_high = key_low + 0x9E3779B9, key_high + 0xBB67AE85
    return [a, b, c, d]


def box_muller(radius_word: Tensor, angle_word: Tensor, dtype: torch.dtype) -> list[Tensor]:
    uniform = (radius_word >> 1 | 1).float().to(dtype) * 2.0**-31
    radius = (-2 * uniform.log()).sqrt()
    angle = ((angle_word ^ 2**31) - 2**31).to(dtype) * (2 * math.pi * 2.0**-32)
    return [radius * angle.cos(), radius * angle.sin()]


def normal(
    seeds: Tensor, offsets: Tensor, width: int, when: Tensor, number: Tensor, dtype: torch.dtype
) -> Tensor:
    """Elements offset, ..., offset + width − 1 of each row's noise.

    The tensors are int64 columns. `when` and `number` are the last two words of the counter.
    """
    quads = offsets // 4 + torch.arange((width + 6) // 4, device=offsets.device)
    a, b, c, d = philox([quads & _LOW, quads >> 32, when, number], seeds)
    values = torch.stack(box_muller(a, b, dtype) + box_muller(c, d, dtype), dim=2).flatten(1)
    return values.gather(1, offsets % 4 + torch.arange(width, device=offsets.device))


def signs(
    seeds: Tensor, offsets: Tensor, width: int, when: Tensor, number: Tensor, dtype: torch.dtype
) -> Tensor:
    """As `normal`, but +1 or −1: each is one bit of a call."""
    blocks = offsets // 128 + torch.arange((width + 254) // 128, device=offsets.device)
    words = torch.stack(philox([blocks & _LOW, blocks >> 32, when, number], seeds), dim=2)
    bits = offsets % 128 + torch.arange(width, device=offsets.device)
    return (1 - 2 * (words.flatten(1).gather(1, bits // 32) >> bits % 32 & 1)).to(dtype)


def time_word(time: Tensor) -> Tensor:
    return time.float().view(torch.int32).long() & _LOW
