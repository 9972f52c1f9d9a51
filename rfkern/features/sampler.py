"""`Sampler`: a flow, a method and a grid, ready to be called many times."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..kernels.backends import backend_for, check_name
from ..runtime.eager import Finish, Outcome, run_eagerly, run_with_grad
from ..runtime.pending import Pending, checked
from ..runtime.pool import Pool
from ..runtime.request import Layout, Observer, Request, Start, parse_start
from ..runtime.schedule import schedule_for
from ..runtime.seeds import Seed, parse_seed
from ..theory.cond import Cond, per_row
from ..theory.flow import Flow
from ..theory.methods import Method, NaturalEuler
from ..theory.methods.base import check_method
from ..theory.networks import state_dtype
from ..theory.steps import Steps, parse_steps

Callback: TypeAlias = Callable[[int, float, Tensor], Tensor | None]

NATURAL_EULER = NaturalEuler()


class Trajectory(NamedTuple):
    """The N + 1 times of a grid, and the state at each: `states[-1]` holds the samples."""

    times: Tensor
    states: Tensor


class Sampler:
    """Keeps its plan and buffers between calls. Threads may share one.

    Args:
        flow: What to sample.
        steps: A count, spread evenly over the flow's span, or increasing times in [0, 1].
        method: The rule for one step.
        backend: "cpu", "cuda", "triton" or "torch". By default the fastest for the device.
    """

    def __init__(
        self,
        flow: Flow,
        *,
        steps: Steps,
        method: Method = NATURAL_EULER,
        backend: str | None = None,
    ) -> None:
        if not isinstance(flow, Flow):
            raise TypeError(
                f"flow must be a Flow, not {type(flow).__name__}. Use rfkern.Flow(net)."
            )
        check_method(method)
        check_name(backend)
        self._flow, self._steps, self._method = flow, parse_steps(steps), method
        self._backend = backend
        self._pool = Pool(most=8)
        self._times = schedule_for(flow, method, self._steps, True, False).plan.times

    @property
    def times(self) -> tuple[float, ...]:
        return self._times

    def __call__(
        self,
        start: Start,
        *,
        seed: Seed = None,
        cond: Cond | None = None,
        steps: Steps | None = None,
        progress: bool = False,
        callback: Callback | None = None,
        grad: bool = False,
    ) -> Tensor:
        """Draw samples. The arguments are those of `rfkern.sample`, and hold for this call."""
        if callback is not None and not callable(callback):
            raise TypeError(f"callback must be a function of (step, t, x), not {callback!r:.60}.")
        request = self._request(start, seed, cond, steps, callback is not None, grad)
        if callback is not None:
            request = request._replace(observer=_calling(callback, request))
        return self._run(request, checked, progress, grad)

    def submit(
        self,
        start: Start,
        *,
        seed: Seed = None,
        cond: Cond | None = None,
        steps: Steps | None = None,
    ) -> Pending:
        """Queue the work and return without waiting for the device. `.result()` has the samples."""
        return self._run(self._request(start, seed, cond, steps, False, False), Pending)

    def trajectory(
        self,
        start: Start,
        *,
        seed: Seed = None,
        cond: Cond | None = None,
        steps: Steps | None = None,
        progress: bool = False,
        grad: bool = False,
    ) -> Trajectory:
        """The state at every time of the grid, in the dtype that the samples would have."""
        request = self._request(start, seed, cond, steps, True, grad)
        times, layout = request.schedule.plan.times, request.layout
        shape, dtype = (len(times), *layout.shape), state_dtype(layout.dtype)
        states = torch.empty(shape, dtype=dtype, device=layout.device)
        observer = Observer(states.__getitem__, lambda _, state: state)
        samples = self._run(request._replace(observer=observer), checked, progress, grad)
        with torch.set_grad_enabled(grad):
            return Trajectory(torch.tensor(times, dtype=torch.float64), states.to(samples.dtype))

    def _request(
        self,
        start: Start,
        seed: Seed,
        cond: Cond | None,
        steps: Steps | None,
        observed: bool,
        grad: bool,
    ) -> Request:
        flow = self._flow
        state, shape = parse_start(start)
        dtype, device = flow.placement(state)
        if grad and self._backend not in (None, "torch"):
            raise ValueError(f"grad=True needs backend='torch' or None, not {self._backend!r}.")
        backend = backend_for("torch" if grad else self._backend, device)
        grid = self._steps if steps is None else parse_steps(steps)
        schedule = schedule_for(flow, self._method, grid, state is None, observed)
        conds = {1: per_row(cond, shape[0], device)}
        key = None if seed is None and not schedule.plan.noisy else parse_seed(seed, shape[0])
        seeds = len(key) if isinstance(key, Tensor) else 1
        layout = Layout(backend, device, dtype, shape, schedule.plan.signature, seeds, 1)
        return Request(layout, schedule, state, key, None, conds)

    def _run(
        self, request: Request, finish: Finish[Outcome], progress: bool = False, grad: bool = False
    ) -> Outcome:
        if progress:
            with _progress_bar(request.schedule.plan.calls) as tick:
                return self._run(request._replace(on_call=tick), finish, grad=grad)
        if grad:
            return run_with_grad(self._flow.net, request, finish)
        return run_eagerly(self._flow.net, request, self._pool, finish)


def _calling(callback: Callback, request: Request) -> Observer:
    layout, times = request.layout, request.schedule.plan.times

    def buffer(_: int) -> Tensor:
        return torch.empty(layout.shape, dtype=state_dtype(layout.dtype), device=layout.device)

    def seen(index: int, state: Tensor) -> Tensor:
        replaced = callback(index - 1, times[index], state) if index else None
        return state if replaced is None else replaced

    return Observer(buffer, seen)


@contextlib.contextmanager
def _progress_bar(calls: int) -> Iterator[Callable[[], object]]:
    from tqdm.auto import tqdm

    with tqdm(total=calls, unit="call", desc="sampling") as bar:
        yield bar.update
