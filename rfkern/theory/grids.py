"""Grids of times, for `steps`. Each has `steps` + 1 times, increasing from noise to data."""

import math
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from .conversion import matching_time
from .interpolations import Interpolation, Straight
from .readings import check_interpolation
from .scalars import checked_number
from .steps import parse_count, parse_steps

_STRAIGHT = Straight()


def uniform(steps: int, start: float = 0.0, end: float = 1.0) -> tuple[float, ...]:
    """Evenly spaced times."""
    start, end = checked_number("start", start, 0, 1), checked_number("end", end, 0, 1)
    return _checked(np.linspace(start, end, parse_count(steps) + 1))


def shifted(steps: int, shift: float = 3.0) -> tuple[float, ...]:
    """A uniform grid with β/α multiplied by `shift`, which spends more steps near the noise.

    This is the grid of a straight flow such as SD3, whose shift is 3.
    """
    shift, t = checked_number("shift", shift, 1e-6), np.array(uniform(steps))
    return _checked(t / (t + shift * (1 - t)))


def flux(steps: int, tokens: int) -> tuple[float, ...]:
    """FLUX's shifted grid, whose log shift runs from 0.5 at 256 image tokens to 1.15 at 4,096."""
    return shifted(steps, math.exp(0.5 + 0.65 * (checked_number("tokens", tokens, 1) - 256) / 3840))


def karras(
    steps: int,
    interpolation: Interpolation = _STRAIGHT,
    *,
    sigma_min: float = 0.002,
    sigma_max: float = 80.0,
    rho: float = 7.0,
) -> tuple[float, ...]:
    """`steps` levels of σ = β/α evenly spaced in σ^(1/ρ) (Karras et al., 2022), and then t = 1."""
    rho = checked_number("rho", rho, 1e-3)
    high, low = _levels(interpolation, sigma_min, sigma_max)
    sigmas = np.linspace(high ** (1 / rho), low ** (1 / rho), parse_count(steps)) ** rho
    return _times_of(sigmas, interpolation)


def log_uniform(
    steps: int,
    interpolation: Interpolation = _STRAIGHT,
    *,
    sigma_min: float = 0.01,
    sigma_max: float = 80.0,
) -> tuple[float, ...]:
    """`steps` levels of σ = β/α evenly spaced in log σ, and then t = 1."""
    sigmas = np.geomspace(*_levels(interpolation, sigma_min, sigma_max), parse_count(steps))
    return _times_of(sigmas, interpolation)


def matching(times: Sequence[float], on: Interpolation, to: Interpolation) -> tuple[float, ...]:
    """The times at which the interpolation `to` has the ratios α/β that `on` has at `times`.

    Natural methods give the same samples on both. A ratio that `to` lacks becomes its nearest end.
    """
    check_interpolation(on)
    check_interpolation(to)
    given = parse_steps(times)
    points = on.points(uniform(given) if isinstance(given, int) else given)
    matched = [1.0 if now.beta == 0 else float(matching_time(now, to)) for now in points]
    if len(set(matched)) < len(matched):
        raise ValueError(f"Several of these times have a ratio α/β that {to!r} does not reach.")
    return tuple(matched)


def _levels(interpolation: Interpolation, low: float, high: float) -> tuple[float, float]:
    """The highest and lowest σ, within those that the interpolation has."""
    check_interpolation(interpolation)
    low, high = checked_number("sigma_min", low, 1e-12), checked_number("sigma_max", high)
    first, last = interpolation.points([0.0, 1.0])
    if first.alpha * high > first.beta:
        high = float(first.beta / first.alpha)
    if not last.beta / last.alpha < low < high:
        raise ValueError(
            f"sigma_min must be between {last.beta / last.alpha:g} and {high:g}, not {low:g}."
        )
    return high, low


def _times_of(sigmas: npt.NDArray[np.floating], interpolation: Interpolation) -> tuple[float, ...]:
    return _checked(np.array([*(interpolation.time_of(1.0, s) for s in sigmas.tolist()), 1.0]))


def _checked(times: npt.NDArray[np.floating]) -> tuple[float, ...]:
    parse_steps(times)
    return tuple(times.tolist())
