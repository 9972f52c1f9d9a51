"""A course as a pipeline sees it: a timestep and a sigma for each network call."""

import itertools
from typing import Any

import torch
from torch import Tensor

from ...features.course import SAME_TIME, Course
from ...theory.methods import Method
from ...theory.tilt import Tilt
from .stock import EULER, Grid, Stock


class Timetable:
    def __init__(
        self, stock: Stock, grid: Grid, method: Method, tilt: Tilt | None, device: Any = None
    ) -> None:
        self._stock, self._scale = stock, stock.scheduler.config.num_train_timesteps
        times = stock.times(grid.sigmas)
        if method.grid is not None:
            if len(method.grid) != len(times):
                raise ValueError(
                    f"{method!r} brings its own grid, and cannot take {len(times) - 1} steps. "
                    f"Pass num_inference_steps={len(method.grid) - 1}."
                )
            times = method.grid
        self.course = _checked(Course(method, times, stock.prediction, tilt))
        if method.grid is not None or not self.course.on_the_grid:
            grid = self._at_calls(grid if method.grid is None else None)
        self._timesteps, self._sigmas = grid.timesteps.tolist(), grid.sigmas.tolist()
        with torch.inference_mode(False):  # For a version counter.
            self.timesteps = grid.timesteps.to(device, copy=True)
            self.sigmas = grid.sigmas.to(device if stock.name == EULER else None, copy=True)
        self._version: int | None = self.sigmas._version

    def _at_calls(self, grid: Grid | None) -> Grid:
        """A call at a time of `grid` keeps the timestep given there, which may be rounded."""
        course = self.course
        sigmas = [self._stock.flip(t) for t in (*course.calls, course.times[-1])]
        timesteps = [self._scale * sigma for sigma in sigmas[:-1]]
        if grid is not None:
            pairs = zip(course.times, grid.timesteps.tolist(), strict=False)
            given = {round(t / SAME_TIME): timestep for t, timestep in pairs}
            keys = (round(t / SAME_TIME) for t in course.calls)
            timesteps = list(map(given.get, keys, timesteps))
        return Grid(*(torch.tensor(v, dtype=torch.float32) for v in (timesteps, sigmas)))

    def follow(self, sigmas: Tensor) -> bool:
        """Whether the scheduler's `sigmas` were edited, as some pipelines do. If so, replan."""
        try:
            version = sigmas._version
        except RuntimeError:  # It was made under inference mode. Asking first would slow each step.
            version = None
        if sigmas is self.sigmas and version == self._version:
            return False
        if edited := sigmas.tolist() != self._sigmas:
            old = self.course
            if old.method.grid is not None or not old.on_the_grid:
                raise ValueError(
                    f"scheduler.sigmas was edited, but {old.method!r} chooses the times of its "
                    "calls. Pass the sigmas to set_timesteps, or use rfkern.Multistep()."
                )
            times = self._stock.times(sigmas)
            self.course = _checked(Course(old.method, times, old.prediction, old.tilt))
            self._sigmas = sigmas.tolist()
        self.sigmas, self._version = sigmas, version
        return edited

    def index_of(self, timestep: float | Tensor, timesteps: Tensor) -> int:
        """Which call `timestep` is. A pipeline passes a view of `timesteps`, which is not read."""
        if isinstance(timestep, Tensor) and timestep.device == timesteps.device:
            index = (timestep.data_ptr() - timesteps.data_ptr()) // timesteps.element_size()
            if timesteps.is_contiguous() and 0 <= index < len(timesteps):
                return index
        value = float(timestep.flatten()[0] if isinstance(timestep, Tensor) else timestep)
        known = self._timesteps if timesteps is self.timesteps else timesteps.tolist()
        # Of two calls at one time, the later begins a step. The margin is bfloat16's.
        index = min(range(len(known)), key=lambda i: (abs(known[i] - value), i > 0, -i))
        if not abs(known[index] - value) <= abs(value) / 128:
            raise ValueError(f"timestep must be one of scheduler.timesteps, and {value:g} is not.")
        return index

    def state_time(self, index: int) -> float:
        """How far the latents are on the path when call `index` is made on them."""
        course = self.course
        return (course.times[0], *course.calls[1:], course.times[-1])[index]

    def time_of(self, timestep: float) -> float:
        if timestep in self._timesteps:
            return self.state_time(self._timesteps.index(timestep))
        return self._stock.flip(timestep / self._scale)


def _checked(course: Course) -> Course:
    if course.plan.stochastic and any(b < a for a, b in itertools.pairwise(course.times)):
        raise ValueError(
            f"{course.method!r} adds noise, so its sigmas must run from noise to data."
        )
    return course
