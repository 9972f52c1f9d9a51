"""Where a scheduler's runs get their seeds."""

from collections.abc import Sequence
from typing import TypeAlias

import torch

from ...runtime.seeds import Seed, parse_seed

Generators: TypeAlias = torch.Generator | Sequence[torch.Generator] | None

# 2⁶⁴ over the golden ratio, so that the runs of nearby seeds never meet.
_STRIDE = 0x9E3779B97F4A7C15


class Seeds:
    """`seed` for the first run, and another for each later one.

    One call of a pipeline may hold many runs: one for each segment of a long video, or one on a
    copy of the scheduler for each frame or for the sound. So copies draw from the same sequence.
    """

    def __init__(self, seed: Seed) -> None:
        sized = isinstance(seed, Sequence) or getattr(seed, "ndim", 0) > 0
        first = parse_seed(seed, len(seed) if sized else 1)  # type: ignore[arg-type]
        self._first = first if sized or isinstance(first, int) else first[0]
        self._runs = 0

    def draw(self) -> Seed:
        offset = (self._runs * _STRIDE + 2**63) % 2**64 - 2**63
        self._runs += 1
        seed = self._first + offset
        return seed % 2**64 if isinstance(seed, int) else seed

    def __deepcopy__(self, memo: object) -> "Seeds":
        return self


def seed_from(generator: Generators) -> Seed:
    """One draw of each generator, left on its device."""
    if generator is None:
        return None
    each = [generator] if isinstance(generator, torch.Generator) else generator
    draws = [torch.randint(2**63 - 1, (), generator=one, device=one.device) for one in each]
    return draws[0] if len(draws) == 1 else torch.stack(draws)
