"""The `seed` argument."""

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

Seed: TypeAlias = int | Sequence[int] | npt.NDArray[Any] | Tensor | None


def parse_seed(seed: Seed, rows: int) -> int | Tensor:
    """A signed 64-bit key, or an int64 tensor of one key or of one for each row."""
    if type(seed) is int:
        return _key(seed)
    if seed is None:
        return int(torch.empty((), dtype=torch.int64, device="cpu").random_())
    if isinstance(seed, Tensor):
        if (
            seed.is_floating_point()
            or seed.is_complex()
            or seed.dtype == torch.bool
            or seed.ndim > 1
        ):
            raise _not_a_seed(seed)
        keys = seed.to(torch.int64).reshape(-1).contiguous()
        if seed.ndim == 0:
            return keys
    elif isinstance(seed, range | list | tuple) or (isinstance(seed, np.ndarray) and seed.ndim):
        keys = _keys(seed)
    else:
        return _key(seed)
    if len(keys) != rows:
        raise ValueError(
            f"seed has {len(keys)} entries for {rows} rows. Pass one for each row, or one integer."
        )
    return keys


def _key(seed: Any) -> int:
    if isinstance(seed, bool) or not (isinstance(seed, int) or hasattr(seed, "__index__")):
        raise _not_a_seed(seed)
    key = seed if isinstance(seed, int) else operator.index(seed)
    if not -(2**63) <= key < 2**64:
        raise ValueError(f"seed must fit in 64 bits, and {key} does not.")
    return key - 2**64 if key >= 2**63 else key


def _keys(seeds: Sequence[int] | npt.NDArray[Any]) -> Tensor:
    if torch.compiler.is_compiling():
        return torch.tensor([_key(seed) for seed in seeds], dtype=torch.int64, device="cpu")
    if isinstance(seeds, range) and max(abs(seeds.start), abs(seeds.stop)) < 2**62:
        return torch.from_numpy(np.arange(len(seeds), dtype=np.int64) * seeds.step + seeds.start)
    array = seeds if isinstance(seeds, np.ndarray) else np.array(seeds, dtype=object)
    if array.ndim != 1:
        raise _not_a_seed(seeds)
    if array.dtype.kind not in "iu":
        array = np.fromiter(map(_key, array), np.int64, len(array))
    return torch.from_numpy(array.astype(np.int64))


def _not_a_seed(seed: object) -> TypeError:
    hint = " For a generator, pass its initial_seed()." if isinstance(seed, torch.Generator) else ""
    return TypeError(
        f"seed must be an integer, one integer a row, or None, not {seed!r:.60}.{hint}"
    )
