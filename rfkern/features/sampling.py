"""Sampling in one call."""

from torch import Tensor

from ..runtime.pool import Pool
from ..runtime.request import Start
from ..runtime.seeds import Seed
from ..runtime.untraced import untraced
from ..theory.cond import Cond
from ..theory.flow import Flow
from ..theory.methods import Method
from ..theory.steps import Steps
from .sampler import NATURAL_EULER, Callback, Sampler, Trajectory

# Fresh memory costs more in page faults than a step does, so a little is kept between calls.
_POOL = Pool(most=4, most_bytes=64 * 2**20)


@untraced
def sample(
    flow: Flow,
    start: Start,
    *,
    steps: Steps | None = None,
    method: Method = NATURAL_EULER,
    seed: Seed = None,
    cond: Cond | None = None,
    backend: str | None = None,
    progress: bool = False,
    callback: Callback | None = None,
    grad: bool = False,
) -> Tensor:
    """Carry noise to data along a flow.

    Args:
        flow: What to sample.
        start: A shape, batch first, or the state at the grid's first time. It is not modified.
        steps: A count, spread evenly over the flow's span, or increasing times in [0, 1].
            A method with a grid of its own needs none.
        method: The rule for one step.
        seed: An integer for the batch, or one for each row. None draws one from torch's generator.
        cond: The network's keyword arguments. Each tensor has a first dimension of the batch or 1.
        backend: "cpu", "cuda", "triton" or "torch". By default the fastest for the device.
        progress: Show a bar.
        callback: Called as `callback(step, t, x)` after each step, with its own copy of the state
            at t. To change the state, edit `x` or return another tensor.
        grad: Record the run for autograd, on the "torch" back end.

    Returns:
        A new tensor, with the dtype and layout of `start`, or else the network's dtype.

    Raises:
        NonFiniteError: If a NaN or an infinity appears. It names the row and the step.
    """
    sampler = passing_sampler(flow, steps, method, backend)
    return sampler(start, seed=seed, cond=cond, progress=progress, callback=callback, grad=grad)


@untraced
def trajectory(
    flow: Flow,
    start: Start,
    *,
    steps: Steps | None = None,
    method: Method = NATURAL_EULER,
    seed: Seed = None,
    cond: Cond | None = None,
    backend: str | None = None,
    progress: bool = False,
    grad: bool = False,
) -> Trajectory:
    """As `sample`, but returns `(times, states)`: the state at every time of the grid."""
    sampler = passing_sampler(flow, steps, method, backend)
    return sampler.trajectory(start, seed=seed, cond=cond, progress=progress, grad=grad)


@untraced
def invert(
    flow: Flow,
    x: Tensor,
    *,
    steps: Steps | None = None,
    method: Method = NATURAL_EULER,
    cond: Cond | None = None,
    backend: str | None = None,
    progress: bool = False,
    grad: bool = False,
) -> Tensor:
    """Carry data back to the noise that `sample` would turn into it, by a deterministic method.

    `steps` is as for `sample`: a count, or increasing times, which are then run backwards. `x` is
    the state at the last time, and the result the state at the first.
    """
    sampler = passing_sampler(flow, steps, method, backend)
    return sampler.invert(x, cond=cond, progress=progress, grad=grad)


def passing_sampler(
    flow: Flow, steps: Steps | None, method: Method, backend: str | None
) -> Sampler:
    """A sampler for one call."""
    sampler = Sampler(flow, steps=steps, method=method, backend=backend)
    sampler._runner.pool = _POOL
    return sampler
