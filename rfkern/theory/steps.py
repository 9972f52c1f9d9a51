"""The `steps` argument: a count or a grid of times, checked against a flow's span."""

import itertools
import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
from torch import Tensor

from .readings import PRINTED, Span
from .scalars import snapped

Steps: TypeAlias = int | Sequence[float] | npt.NDArray[Any] | Tensor

MOST_STEPS = 1_000_000


def parse_count(steps: object, name: str = "steps") -> int:
    if not isinstance(steps, numbers.Integral) or isinstance(steps, bool):
        raise TypeError(f"{name} must be an integer, not {steps!r:.60}.")
    if not 1 <= int(steps) <= MOST_STEPS:
        raise ValueError(f"{name} must be from 1 to {MOST_STEPS:,}, not {steps}.")
    return int(steps)


def parse_steps(steps: Steps, name: str = "steps") -> int | tuple[float, ...]:
    """A positive count, or strictly increasing times in [0, 1]."""
    if isinstance(steps, Tensor | np.ndarray):
        steps = steps.tolist()
    if isinstance(steps, numbers.Integral):
        return parse_count(steps, name)
    try:
        times = tuple(map(float, None if isinstance(steps, str) else steps))  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise TypeError(
            f"{name} must be an integer or a sequence of times, not {steps!r:.60}."
        ) from None
    if not 2 <= len(times) <= MOST_STEPS + 1:
        raise ValueError(f"{name} needs from 2 to {MOST_STEPS + 1:,} times, not {len(times)}.")
    times = snapped(times[0]), *times[1:-1], snapped(times[-1])
    for t in times:
        if not 0 <= t <= 1:
            raise ValueError(f"{name} holds t={t!r}, but times run from 0 (noise) to 1 (data).")
    for t, following in itertools.pairwise(times):
        if following <= t:
            raise ValueError(
                f"{name} must increase strictly from noise to data, but t={t:g} is followed by "
                f"t={following:g}. If these are noise levels σ, pass 1 − σ."
            )
    return times


def grid_on(
    span: Span, prediction: str, steps: int | tuple[float, ...], inverted: bool
) -> tuple[float, ...]:
    """Increasing times within the span. An inversion calls the network at the last of them."""
    start, end, last_call = span
    if isinstance(steps, int):
        return tuple(np.linspace(start, last_call if inverted else end, steps + 1).tolist())
    if steps[0] < PRINTED * start:
        raise ValueError(
            f"steps starts at t={steps[0]:g}, where a {prediction} prediction says nothing "
            f"about the data. Start at t={start:.3g} or later, or pass a step count."
        )
    if steps[-1] > end or (inverted and steps[-1] == end > last_call):
        raise ValueError(
            f"steps ends at t={steps[-1]:g}, where this {prediction} prediction says nothing. "
            f"End at t={last_call if inverted else end!r} or earlier, or pass a step count."
        )
    return steps
