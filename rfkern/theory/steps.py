"""The `steps` argument: a count or a grid of times, checked against a flow's span."""

import itertools
import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
from torch import Tensor

from .readings import Reading

Steps: TypeAlias = int | Sequence[float] | npt.NDArray[Any] | Tensor

MOST_STEPS = 1_000_000

# The span's start is printed to three digits, and a grid may begin at what was printed.
_PRINTED = 0.99


def parse_steps(steps: Steps) -> int | tuple[float, ...]:
    """A positive count, or strictly increasing times in [0, 1]."""
    if isinstance(steps, Tensor | np.ndarray):
        steps = steps.tolist()
    if isinstance(steps, numbers.Integral) and not isinstance(steps, bool):
        if not 1 <= int(steps) <= MOST_STEPS:
            raise ValueError(f"steps must be from 1 to {MOST_STEPS:,}, not {steps}.")
        return int(steps)
    try:
        times = tuple(map(float, None if isinstance(steps, str) else steps))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise TypeError(
            f"steps must be an integer or a sequence of times, not {steps!r:.60}."
        ) from None
    if not 2 <= len(times) <= MOST_STEPS + 1:
        raise ValueError(f"steps needs from 2 to {MOST_STEPS + 1:,} times, not {len(times)}.")
    for t in times:
        if not 0 <= t <= 1:
            raise ValueError(f"steps holds t={t:g}, but times run from 0 (noise) to 1 (data).")
    for t, following in itertools.pairwise(times):
        if following <= t:
            raise ValueError(
                f"steps must increase strictly from noise to data, but t={t:g} is followed by "
                f"t={following:g}. If these are noise levels σ, pass 1 − σ."
            )
    return times


def sampling_times(steps: int | tuple[float, ...], reading: Reading) -> tuple[float, ...]:
    """The grid from noise to data: a count is spread evenly over the span."""
    start, end, _ = reading.span
    if isinstance(steps, int):
        return tuple(np.linspace(start, end, steps + 1).tolist())
    if steps[0] < _PRINTED * start:
        raise ValueError(
            f"steps starts at t={steps[0]:g}, where a {reading.prediction} prediction says nothing "
            f"about the data. Start at t={start:.3g} or later, or pass a step count."
        )
    if steps[-1] > end:
        raise ValueError(
            f"steps ends at t={steps[-1]:g}, past the times that the network was trained on. "
            f"End at t={end!r} or earlier, or pass a step count."
        )
    return steps
