"""Likelihoods in one call."""

from torch import Tensor

from ..runtime.probing import Count
from ..runtime.request import Start
from ..runtime.seeds import Seed
from ..runtime.untraced import untraced
from ..theory.cond import Cond
from ..theory.flow import Flow
from ..theory.methods import Method, Midpoint
from ..theory.steps import Steps
from .density import LogProb
from .sampling import passing_sampler

_MIDPOINT = Midpoint()


@untraced
def log_prob(
    flow: Flow,
    x: Tensor,
    *,
    steps: Steps | None = None,
    method: Method = _MIDPOINT,
    probes: Count = None,
    estimator: str = "vjp",
    distribution: str = "rademacher",
    chunk: int | None = None,
    seed: Seed = None,
    cond: Cond | None = None,
    backend: str | None = None,
    progress: bool = False,
    grad: bool = False,
) -> LogProb:
    """log ρ_1(x) = log ρ_0(z_0) − ∫ ∇·v dt, along the trajectory from `x` back to its noise z_0.

    `steps` and `method` are as for `invert`. `probes`, `estimator`, `distribution` and `chunk` are
    as for `divergence`, and each network call gets new probes. `grad` records the run for autograd.
    """
    return passing_sampler(flow, steps, method, backend).log_prob(
        x, probes=probes, estimator=estimator, distribution=distribution, chunk=chunk,
        seed=seed, cond=cond, progress=progress, grad=grad,
    )  # fmt: skip


@untraced
def sample_with_log_prob(
    flow: Flow,
    start: Start,
    *,
    steps: Steps | None = None,
    method: Method = _MIDPOINT,
    probes: Count = None,
    estimator: str = "vjp",
    distribution: str = "rademacher",
    chunk: int | None = None,
    seed: Seed = None,
    cond: Cond | None = None,
    backend: str | None = None,
    progress: bool = False,
    grad: bool = False,
) -> tuple[Tensor, LogProb]:
    """What `sample` draws with this method and seed, and its log density, from one pass."""
    return passing_sampler(flow, steps, method, backend).sample_with_log_prob(
        start, probes=probes, estimator=estimator, distribution=distribution, chunk=chunk,
        seed=seed, cond=cond, progress=progress, grad=grad,
    )  # fmt: skip
