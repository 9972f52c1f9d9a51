"""A run on the straight path as a list of network calls, for a loop that someone else owns."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..plan import record
from ..plan.planner import Plan
from ..runtime.pool import Pool
from ..runtime.request import Varying, make_request
from ..runtime.schedule import Route, schedule_for
from ..runtime.seeds import Seed
from ..runtime.stepper import Stepper, calls_at_start
from ..runtime.untraced import untraced
from ..theory.flow import Flow
from ..theory.interpolations import Point, Straight
from ..theory.methods import Method, MethodFlow, NaturalEuler
from ..theory.networks import check_dtype, check_state, row_values, state_dtype
from ..theory.scalars import Scalar, Value
from ..theory.tilt import Tilt
from .ops import natural_euler_step

SAME_TIME = 1e-9

# A token's time has been through float32, so a time of the grid this near it is its own.
_ROUNDING = 1e-6


@dataclass(frozen=True, eq=False)
class Course:
    """A method on a grid. The loop calls the network at each of `calls`, on what it was last given.

    The loop makes its first call before anything here can change the input. If the method needs
    another input there, as under a tilt, that call is an extra one, and its output is dropped.
    """

    method: Method
    times: tuple[float, ...]
    prediction: str
    tilt: Tilt | None = None

    def __post_init__(self) -> None:
        if not self.plan.calls:
            raise ValueError(f"{self.method!r} never calls the network, so no loop can drive it.")

    @cached_property
    def plan(self) -> Plan:
        etas = () if self.tilt is None else (float(self.tilt.eta),)
        return schedule_for(self._flow, self._route._replace(etas=etas)).plan

    @cached_property
    def calls(self) -> tuple[float, ...]:
        planned = tuple(self.plan.table[:-1, record.NEXT_TIME].tolist())
        return planned if calls_at_start(self.plan) else (self.times[0], *planned)

    @property
    def calls_a_step(self) -> int:
        return max(1, sum(stage.reached == 0 for stage in self.plan.stages[:-1]))

    @property
    def on_the_grid(self) -> bool:
        """Whether each step is one call, at the time that it starts from."""
        return _alike(self.calls, self.times[:-1])

    def from_call(self, index: int) -> "Course":
        """The rest of the course, for a state at the time of `calls[index]`."""
        if index == 0:
            return self
        if self.tilt is not None:
            raise ValueError(
                "A tilt is exact only for a run from pure noise, and this one starts part of the "
                "way. Use a strength of 1, or remove the tilt."
            )
        if calls_at_start(self.plan):
            steps = [stage.reached for stage in self.plan.stages[:-1]]
            step, method = steps[index], self.method
            if steps[index - 1] == step:
                inside = steps[index:].count(step)
                times = *self.calls[index : index + inside], *self.times[step + 1 :]
                method = _Joining(method, inside)
            else:
                times = self.times[step:]
            rest = Course(method, times, self.prediction)
            if _alike(rest.calls, self.calls[index:]):
                return rest
        raise ValueError(
            f"{self.method!r} cannot start part of the way, since it would then call the network "
            "at other times. Use a strength of 1, or another method."
        )

    @untraced
    def begin(
        self, x: Tensor, dtype: torch.dtype, seed: Seed, backend: str | None, pool: Pool
    ) -> Stepper:
        """A run on states like `x`, whose steps return `dtype`."""
        check_state("sample", x)
        check_dtype("model_output", dtype)
        request = make_request(self._flow, self._route, x, x.shape, backend, Varying(seed))
        return Stepper(request._replace(layout=request.layout._replace(dtype=dtype)), pool)

    @cached_property
    def _flow(self) -> Flow:
        flow = Flow(_called_elsewhere, Straight(), self.prediction)
        return flow if self.tilt is None else flow.tilt(self.tilt.target, self.tilt.eta)

    @cached_property
    def _route(self) -> Route:
        return Route(self.method, self.times, from_noise=False, observed=False, inverted=False)


@dataclass(frozen=True)
class _Joining(Method):
    """Euler steps between the `count` calls left of a step that was entered late, then `method`."""

    method: Method
    count: int

    def step(self, flow: MethodFlow[Value], z: Value, now: Point, then: Point) -> Value:
        taken = flow.memory[self] = flow.memory.get(self, 0) + 1
        return (NaturalEuler() if taken <= self.count else self.method).step(flow, z, now, then)


def _called_elsewhere(x: Tensor, t: Tensor) -> Tensor:
    raise AssertionError("A course's flow is only planned. The loop calls the network.")


def _alike(times: tuple[float, ...], others: tuple[float, ...]) -> bool:
    return len(times) == len(others) and all(
        abs(t - other) < SAME_TIME for t, other in zip(times, others, strict=True)
    )


def noised(data: Tensor, noise: Tensor, t: Scalar) -> Tensor:
    """The straight path's point at `t`, a number or one for each row, rounded only at the end."""
    dtype = torch.promote_types(data.dtype, noise.dtype)
    now = Straight().at(row_values("timestep", t, data) if isinstance(t, Tensor) else t)
    precise = state_dtype(dtype)
    return (now.alpha * data.to(precise) + now.beta * noise.to(precise)).to(dtype)


def step_tokens(
    x: Tensor, velocity: Tensor, t: Tensor, grid: Tensor, backend: str | None
) -> Tensor:
    """An Euler step for each token of `x`, from its own time to the next one in `grid`."""
    t, grid = t.expand(x.shape[:-1]).flatten(), grid.sort().values
    following = grid[torch.searchsorted(grid, t + _ROUNDING, right=True).clamp(max=len(grid) - 1)]
    tokens = x.to(state_dtype(x.dtype)).flatten(0, -2), velocity.flatten(0, -2)
    return natural_euler_step(*tokens, t, following.maximum(t), backend=backend).view(x.shape)
