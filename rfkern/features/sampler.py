"""`Sampler`: a flow, a method and a grid, ready to be called many times."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..kernels.backends import check_name
from ..plan.trace import Action
from ..runtime.failure import NonFiniteError
from ..runtime.pending import Pending
from ..runtime.pool import Pool
from ..runtime.probing import Count, Probing
from ..runtime.request import Request, Start, Varying, make_request, parse_shape, parse_start
from ..runtime.runner import Compile, Runner
from ..runtime.schedule import Route, schedule_for
from ..runtime.seeds import Seed, parse_seed
from ..runtime.untraced import untraced
from ..theory.cond import Cond
from ..theory.flow import Flow, check_flow
from ..theory.methods import Method, NaturalEuler
from ..theory.methods.base import check_method, steps_for
from ..theory.networks import check_state, state_dtype
from ..theory.per_row import PerRow
from ..theory.steps import Steps
from .density import LogProb, log_density, starting_state

Callback: TypeAlias = Callable[[int, float, Tensor], Tensor | None]

NATURAL_EULER = NaturalEuler()


class Trajectory(NamedTuple):
    """The N + 1 times of a grid, and the state at each: `states[-1]` holds the samples."""

    times: Tensor
    states: Tensor


class Sampler:
    """Keeps its plan, buffers and graphs between calls. Threads may share one.

    Args:
        flow: What to sample.
        steps: A count, spread evenly over the flow's span, or increasing times in [0, 1].
            A method with a grid of its own needs none.
        method: The rule for one step.
        backend: "cpu", "cuda", "triton" or "torch". By default the fastest for the device.
        compile: True puts the network under torch.compile and, on a GPU, captures the loop as a
            CUDA graph. "graph" only captures, so on a CPU it changes nothing.
        max_graphs: How many shapes keep their graphs. One more drops them all.
    """

    @untraced
    def __init__(
        self,
        flow: Flow,
        *,
        steps: Steps | None = None,
        method: Method = NATURAL_EULER,
        backend: str | None = None,
        compile: Compile = False,
        max_graphs: int = 32,
    ) -> None:
        check_flow(flow)
        check_method(method)
        check_name(backend)
        if not (isinstance(compile, bool) or compile == "graph"):
            raise ValueError(f"compile must be True, False or 'graph', not {compile!r}.")
        if operator.index(max_graphs) < 1:
            raise ValueError(f"max_graphs must be 1 or more, not {max_graphs}.")
        self._flow = flow
        self._steps, self._method, self._backend = steps_for(method, steps), method, backend
        self._compile, self._max_graphs = compile, max_graphs
        self._times = schedule_for(self._flow, Route(method, self._steps, True, False, False)).times

    @property
    def times(self) -> tuple[float, ...]:
        return self._times

    @untraced
    def __call__(
        self,
        start: Start,
        *,
        seed: Seed = None,
        cond: Cond | None = None,
        steps: Steps | None = None,
        guidance: PerRow | None = None,
        tilt: tuple[Tensor, PerRow] | None = None,
        progress: bool = False,
        callback: Callback | None = None,
        grad: bool = False,
    ) -> Tensor:
        """Draw samples, as `rfkern.sample` does.

        For this call, `steps` replaces the grid, `guidance` a guided flow's scale, and
        `tilt=(target, eta)` the flow's tilt.
        """
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be a function of (step, t, x), not {callback!r:.60}.")
        request = self._request(
            start, Varying(seed, cond, guidance, tilt), steps, callback is not None, grad
        )
        if callback is not None:
            request.hosts[Action.OBSERVE] = _calling(callback, request.schedule.times)
        return self._sample(request, progress, grad)

    @untraced
    def submit(
        self,
        start: Start,
        *,
        seed: Seed = None,
        cond: Cond | None = None,
        steps: Steps | None = None,
        guidance: PerRow | None = None,
        tilt: tuple[Tensor, PerRow] | None = None,
    ) -> Pending:
        """Queue the work and return without waiting for the device. `.result()` has the samples."""
        return self._runner.submit(self._request(start, Varying(seed, cond, guidance, tilt), steps))

    @untraced
    def trajectory(
        self,
        start: Start,
        *,
        seed: Seed = None,
        cond: Cond | None = None,
        steps: Steps | None = None,
        guidance: PerRow | None = None,
        tilt: tuple[Tensor, PerRow] | None = None,
        progress: bool = False,
        grad: bool = False,
    ) -> Trajectory:
        """The state at every time of the grid, in the dtype that the samples would have."""
        request = self._request(start, Varying(seed, cond, guidance, tilt), steps, True, grad)
        times, layout = request.schedule.times, request.layout
        shape, dtype = (len(times), *layout.shape), state_dtype(layout.dtype)
        states = torch.empty(shape, dtype=dtype, device=layout.device)
        request.hosts[Action.OBSERVE] = lambda _, state: state
        samples = self._sample(request._replace(states=states), progress, grad)
        with torch.set_grad_enabled(grad):
            return Trajectory(
                torch.tensor(times, dtype=torch.float64, device="cpu"), states.to(samples.dtype)
            )

    @untraced
    def invert(
        self,
        x: Tensor,
        *,
        cond: Cond | None = None,
        steps: Steps | None = None,
        guidance: PerRow | None = None,
        tilt: tuple[Tensor, PerRow] | None = None,
        progress: bool = False,
        grad: bool = False,
    ) -> Tensor:
        """Carry data back to noise, as `rfkern.invert` does."""
        check_state("x", x)
        request = self._request(
            x, Varying(None, cond, guidance, tilt), steps, grad=grad, inverted=True
        )
        return self._sample(request, progress, grad)

    @untraced
    def log_prob(
        self,
        x: Tensor,
        *,
        probes: Count = None,
        estimator: str = "vjp",
        distribution: str = "rademacher",
        chunk: int | None = None,
        seed: Seed = None,
        cond: Cond | None = None,
        steps: Steps | None = None,
        guidance: PerRow | None = None,
        tilt: tuple[Tensor, PerRow] | None = None,
        progress: bool = False,
        grad: bool = False,
    ) -> LogProb:
        """Each row's log density, as `rfkern.log_prob` finds it."""
        check_state("x", x)
        probing = Probing.of(x.shape[1:].numel(), probes, estimator, distribution, chunk)
        given = Varying(seed, cond, guidance, tilt, probing)
        return self._measure(x, given, steps, progress, grad, inverted=True)[1]

    @untraced
    def sample_with_log_prob(
        self,
        start: Start,
        *,
        probes: Count = None,
        estimator: str = "vjp",
        distribution: str = "rademacher",
        chunk: int | None = None,
        seed: Seed = None,
        cond: Cond | None = None,
        steps: Steps | None = None,
        guidance: PerRow | None = None,
        tilt: tuple[Tensor, PerRow] | None = None,
        progress: bool = False,
        grad: bool = False,
    ) -> tuple[Tensor, LogProb]:
        """Samples and their log densities, as `rfkern.sample_with_log_prob` finds them."""
        state, shape = parse_start(start)
        probing = Probing.of(shape[1:].numel(), probes, estimator, distribution, chunk)
        dtype = self._flow.placement()[0] if state is None else state.dtype
        if state is None:
            grid = self._steps if steps is None else steps_for(self._method, steps)
            first = self._flow.span.start if isinstance(grid, int) else grid[0]
            seed = parse_seed(seed, shape[0])
            state = starting_state(self._flow, shape, first, seed)
        given = Varying(seed, cond, guidance, tilt, probing)
        samples, density = self._measure(state, given, steps, progress, grad, inverted=False)
        with torch.set_grad_enabled(grad):
            return samples.to(dtype), density

    def warmup(
        self, shapes: Iterable[Sequence[int]], *, callback: Callback | None = None, **examples: Any
    ) -> None:
        """Compile and capture for each shape, so that no request waits for it.

        `examples` are arguments of a call, such as `cond`, of the kinds that requests will pass.
        Each may be a function of the shape, such as `seed=lambda shape: range(shape[0])`.
        A `callback` prepares for callbacks and for `trajectory`.
        """
        sizes = {parse_shape("each of shapes", shape) for shape in shapes}
        if self._compile and len(sizes) > self._max_graphs:
            raise ValueError(f"{len(sizes)} shapes need max_graphs={len(sizes)} or more.")
        # Largest first: the smaller graphs then fit in its memory.
        for size in sorted(sizes, key=torch.Size.numel, reverse=True):
            given = {name: v(size) if callable(v) else v for name, v in examples.items()}
            given.setdefault("seed", 0)
            with contextlib.suppress(NonFiniteError):  # The examples need not be meaningful.
                self(size, callback=callback, **given)

    def reset(self) -> None:
        """Drop the compiled network, graphs and buffers, after a change that cannot be seen."""
        if (runner := vars(self).pop("_runner", None)) is not None:
            runner.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes its own buffers and graphs."""
        return {name: value for name, value in vars(self).items() if name != "_runner"}

    @cached_property
    def _runner(self) -> Runner:
        return Runner(self._flow.net, self._compile, self._max_graphs, Pool(most=8))

    def _request(
        self,
        start: Start,
        given: Varying,
        steps: Steps | None = None,
        observed: bool = False,
        grad: bool = False,
        inverted: bool = False,
        weighed: bool = False,
    ) -> Request:
        if grad and self._backend not in (None, "torch"):
            raise ValueError(f"grad=True needs backend='torch' or None, not {self._backend!r}.")
        state, shape = parse_start(start)
        grid = self._steps if steps is None else steps_for(self._method, steps)
        route = Route(self._method, grid, state is None, observed, inverted, weighed)
        route = route if given.probing is None else route._replace(probed=True)
        backend = "torch" if grad else self._backend
        make = torch.enable_grad()(make_request) if grad else make_request
        return make(self._flow, route, state, shape, backend, given)

    def _measure(
        self,
        x: Tensor,
        given: Varying,
        steps: Steps | None,
        progress: bool,
        grad: bool,
        inverted: bool,
    ) -> tuple[Tensor, LogProb]:
        self._flow.noise_at(0.0)  # Refuses a deformed flow before any work.
        dtype, device = self._flow.placement(x)
        with torch.set_grad_enabled(grad):
            request = self._request(x, given, steps, grad=grad, inverted=inverted)
            x = x.to(device, state_dtype(dtype), copy=not inverted)
            request = request._replace(start=x, sums=x.new_empty(2, len(x)))
            end = self._sample(request, progress, grad)
            return end, log_density(self._flow, request, end if inverted else x, inverted)

    def _sample(self, request: Request, progress: bool, grad: bool) -> Tensor:
        if not progress:
            return self._runner.sample(request, grad)
        with _progress_bar(request.schedule.plan.calls) as tick:
            return self._runner.sample(request._replace(on_call=tick), grad)


def _calling(callback: Callback, times: tuple[float, ...]) -> Callable[[int, Tensor], Tensor]:
    def seen(reached: int, state: Tensor) -> Tensor:
        replaced = callback(reached - 1, times[reached], state) if reached else None
        return state if replaced is None else replaced

    return seen


@contextlib.contextmanager
def _progress_bar(calls: int) -> Iterator[Callable[[], object]]:
    from tqdm.auto import tqdm

    with tqdm(total=calls, unit="call", desc="sampling") as bar:
        yield bar.update
