"""What a method is, and what it may ask of the flow."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic

from ..interpolations import Point
from ..readings import Oracle, Reading, velocity
from ..scalars import Value
from ..steps import Steps, parse_steps


class MethodFlow(Generic[Value]):
    """The flow as a method sees it.

    Its values are symbols that can be added, and multiplied by numbers. `memory` is a dict that
    lasts for one trajectory, for whatever a step leaves to later ones.
    """

    def __init__(
        self,
        reading: Reading,
        oracle: Oracle[Value],
        draw: Callable[[], Value],
        show: Callable[[Value], object] | None = None,
    ) -> None:
        self.interpolation = reading.interpolation
        self.memory: dict[Any, Any] = {}
        self._reading, self._oracle, self._draw, self._show = reading, oracle, draw, show

    def endpoints(self, z: Value, now: Point) -> tuple[Value, Value]:
        """One network call: the conditional means (data, noise) at the state `z`."""
        if isinstance(now.t, float):
            self._reading.check_call(now.t)
        mean = self._oracle.source_mean
        x = z if mean is None else z + now.beta * mean()
        data, noise = self._reading.endpoints(self._oracle, x, now)
        noise = noise if mean is None else noise - mean()
        if self._show is not None:
            self._show(data)
        return data, noise

    def velocity(self, z: Value, now: Point) -> Value:
        """One network call: dz/dt at the state `z`."""
        return velocity(*self.endpoints(z, now), now)

    def slope(self, z: Value, now: Point) -> Value:
        """One network call: data − noise, the velocity in straight coordinates."""
        data, noise = self.endpoints(z, now)
        return data - noise

    def between(self, now: Point, then: Point, fraction: float) -> Point:
        """The point `fraction` of the way from `now` to `then`, in straight coordinates."""
        progress = now.progress + fraction * (then.progress - now.progress)
        return self.interpolation.at(self.interpolation.time_of(progress, 1 - progress))

    def noise(self) -> Value:
        """Fresh standard noise. One draw is allowed between two network calls."""
        return self._draw()

    def can_call(self, point: Point) -> bool:
        """False at an end where the network says nothing, such as t = 1 for a data prediction."""
        return self._reading.can_call(float(point.t))


class Method(ABC):
    """A rule for one step. Subclass it as a frozen dataclass: plans are cached by its value."""

    grid: tuple[float, ...] | None = None
    """The times that the method brings, if it works on one grid only."""

    @abstractmethod
    def step(self, flow: MethodFlow[Value], z: Value, now: Point, then: Point) -> Value:
        """The state at `then`, given the state `z` at `now`."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write JSON for `rfkern.load_method`. A failure leaves an earlier file as it was."""
        from .stored import save_method  # It imports every method, and so this module.

        save_method(self, path)


def steps_for(method: Method, steps: Steps | None) -> int | tuple[float, ...]:
    """`steps`, parsed, or the method's own grid, with which `steps` must then agree."""
    if method.grid is None:
        if steps is None:
            raise TypeError(f"{method!r} has no grid of its own. Pass steps, such as steps=20.")
        return parse_steps(steps)
    grid = parse_steps(method.grid, f"{type(method).__name__}.grid")
    count, given = len(method.grid) - 1, grid if steps is None else parse_steps(steps)
    if isinstance(given, int):
        agrees, asked = given == count, f"{given} steps"
    else:  # The grid's own times, even after a trip through float32.
        agrees = len(given) == count + 1 and math.dist(given, method.grid) < 1e-6
        asked = "other times"
    if not agrees:
        raise ValueError(
            f"{method!r} brings its own grid of {count} steps, and cannot take {asked}. "
            "Leave steps out, tune a method for those steps, or use rfkern.Multistep()."
        )
    return grid


def check_free_of_grid(method: Method, purpose: str) -> None:
    check_method(method)
    if method.grid is not None:
        raise ValueError(
            f"{method!r} is fitted to the end points of one grid, and cannot give {purpose}. "
            "Use rfkern.Multistep() or rfkern.RK4()."
        )


def check_method(method: object, name: str = "method") -> None:
    if not isinstance(method, Method):
        raise TypeError(
            f"{name} must be an instance such as rfkern.NaturalEuler(), not {method!r}."
        )
    try:
        hash(method)
    except TypeError:
        raise TypeError(
            f"{type(method).__name__} must be hashable, since plans are cached by its value. "
            "Declare it with @dataclass(frozen=True), and use tuples in place of lists."
        ) from None
