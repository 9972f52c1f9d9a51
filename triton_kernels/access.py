"""Loads and stores, as both kernels make them."""

import triton
import triton.language as tl


@triton.jit
def quads(start: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    """Four offsets from each start. Rounding an aligned start shows the compiler that it is."""
    if ALIGNED:
        start = (start >> 2) * 4
    return start + tl.arange(0, 4)[None, :]


@triton.jit
def narrow(values: tl.tensor, dtype: tl.constexpr, INTERPRETED: tl.constexpr) -> tl.tensor:
    if INTERPRETED and dtype == tl.bfloat16:  # The interpreter would truncate.
        bits = values.to(tl.uint32, bitcast=True).to(tl.int64)
        rounded = tl.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        result = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = values.to(dtype)
    return result
