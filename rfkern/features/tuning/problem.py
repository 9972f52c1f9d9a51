"""The starting noises of a fit, and the network's slopes on them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.failure import NonFiniteError
from ...theory.cond import Cond
from ...theory.flow import Flow
from ...theory.interpolations import Point
from ...theory.methods import Method
from ...theory.networks import state_dtype
from ..ops import noise
from ..rows import check_fit, picked
from ..sampling import sample

# The fit needs only inner products, which this many elements of a sample give to about 2%.
MOST_ELEMENTS = 4096
# Keeps the noises of a fit apart from those that `sample` draws for the same seed.
_STREAM = 0x6A09E667F3BCC909


class Batch(NamedTuple):
    """The rows of one network call."""

    flow: Flow
    cond: Cond
    mean: Tensor | float  # Of the source.


@dataclass(frozen=True, eq=False)
class Problem:
    """Noises, each with its condition. States are in straight coordinates, y = z/(α + β)."""

    first: Point
    start: Tensor
    batches: list[Batch]
    size: int  # Of a batch.
    watched: Tensor | slice  # The elements that the fit looks at.
    spend: Callable[[int], object]

    def slope(self, y: Tensor, now: Point) -> Tensor:
        """One network call for each row: dy/ds."""
        slopes = []
        for (flow, cond, mean), rows in zip(self.batches, y.split(self.size), strict=True):
            said = flow.predict(now.scale * rows + now.beta * mean, now.t, cond)
            slopes.append(said.data - (said.noise - mean))
            self.spend(len(rows))
        return torch.cat(slopes)

    def seen(self, y: Tensor) -> Tensor:
        """What the fit keeps of a state or a slope: (rows, elements), in float32 on the host."""
        return y.reshape(len(y), -1)[:, self.watched].to("cpu", torch.float32)

    def error(self, method: Method, end: Tensor, backend: str | None) -> float:
        """The RMS distance from the states `end` of what `sample` makes with a method of a grid."""
        assert method.grid is not None
        last, total = self.batches[0].flow.interpolation.at(method.grid[-1]), 0.0
        parts = zip(self.batches, self.start.split(self.size), end.split(self.size), strict=True)
        for (flow, cond, mean), y, exact in parts:
            self.spend(len(y) * (len(method.grid) - 1))
            x = self.first.scale * y + self.first.beta * mean
            try:
                x = sample(flow, x, method=method, cond=cond, backend=backend)
            except NonFiniteError:
                return math.inf
            total += float((x - last.scale * exact - last.beta * mean).double().square().sum())
        return math.sqrt(total / end.numel())


class Drawer:
    """Makes problems of fresh noises, which take the given rows' conditions in turn."""

    def __init__(
        self, flow: Flow, shape: torch.Size, cond: Cond | None, key: int, size: int
    ) -> None:
        self._flow, self._shape, self._cond, self._size = flow, shape, cond, size
        dtype, self._device = flow.placement()
        self._dtype, self._key, self._drawn = state_dtype(dtype), key ^ _STREAM, 0
        check_fit(flow, shape, cond)
        # Shuffled, so that a few noises do not all get the first of some sorted labels.
        generator = torch.Generator().manual_seed(self._key % 2**63)
        self._order = torch.randperm(shape[0], generator=generator, device="cpu")
        elements = torch.randperm(shape[1:].numel(), generator=generator, device="cpu")
        self._watched = elements[:MOST_ELEMENTS] if len(elements) > MOST_ELEMENTS else slice(None)

    def draw(self, rows: int, spend: Callable[[int], object]) -> Problem:
        numbers = torch.arange(self._drawn, self._drawn + rows, device="cpu")
        # The first row's number tells one problem's noises from another's.
        key, self._drawn = (self._key + _STREAM * self._drawn) % 2**64, self._drawn + rows
        shape = rows, *self._shape[1:]
        xi = noise(shape, seed=key, dtype=self._dtype, device=self._device)
        batches, starts = [], []
        chosen = self._order[numbers % len(self._order)]
        for which, part in zip(chosen.split(self._size), xi.split(self._size), strict=True):
            flow, cond = picked(self._flow, self._shape, self._cond, which)
            source = flow.source
            mean = 0.0 if source is None else source.mean_for(part.shape, part)
            batches.append(Batch(flow, cond, mean))
            starts.append(part if source is None else source.colour(part))
        first = self._flow.interpolation.at(self._flow.span.start)
        start = math.hypot(first.alpha, first.beta) / first.scale * torch.cat(starts)
        return Problem(first, start, batches, self._size, self._watched, spend)
