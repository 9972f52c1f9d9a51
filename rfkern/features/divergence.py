"""The divergence of any function of a batch."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ..kernels.backends import backend_for
from ..runtime.probing import Count, Probing
from ..runtime.seeds import Seed, parse_seed
from ..runtime.untraced import untraced
from ..theory.devices import moved
from ..theory.differentiating import differentiating, savable
from ..theory.networks import check_output, check_state, state_dtype

# With fewer, two standard errors would cover well under 95% of errors.
_PROBES = 16


@dataclass(frozen=True, eq=False)
class Estimate:
    """A value and its standard error, which is 0 if it is exact and NaN from a single draw."""

    value: Tensor
    stderr: Tensor


@untraced
def divergence(
    fn: Callable[[Tensor], Tensor],
    x: Tensor,
    *,
    probes: Count = None,
    estimator: str = "vjp",
    distribution: str = "rademacher",
    seed: Seed = None,
    chunk: int | None = None,
    sigma: float | None = None,
    backend: str | None = None,
    grad: bool = False,
) -> Estimate:
    """∇·fn at each row of `x`, as the mean of ξᵀ(∇fn)ξ over random probes ξ.

    Args:
        fn: From a batch to a tensor of its shape. No row may depend on another.
        x: The batch, with any shape of row.
        probes: A count, or "exact", which takes one for each element of a row. By default it is
            exact up to 16 elements, and 16 beyond.
        estimator: "vjp" is reverse mode. "jvp" is forward mode, which keeps no activations.
            "stein" needs no gradient: it takes (fn(x + σξ) − fn(x − σξ))/2σ.
        distribution: Of the probes: "rademacher", which has the least variance, or "gaussian".
        seed: An integer for the batch, or one for each row. None draws one from torch's generator.
        chunk: How many probes run as one batch. By default as many as keep it small.
        sigma: The step of "stein". By default near the cube root of x's rounding error.
        backend: Makes and reduces the probes. By default the fastest for the device.
        grad: Record it for autograd, as a training loss needs.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function of x, not {type(fn).__name__}.")
    check_state("x", x)
    probing = Probing.of(
        x.shape[1:].numel(), probes, estimator, distribution, chunk, sigma, _PROBES
    )
    kernels = backend_for(backend, x.device)
    key = parse_seed(0 if seed is None and probing.count is None else seed, len(x))
    if not x.numel():
        return Estimate(*x.new_zeros((2, len(x)), dtype=state_dtype(x.dtype)))

    def field(x: Tensor) -> tuple[Tensor, Tensor]:
        value = fn(x.clone())
        check_output(value, x.shape, "fn")
        return value, value

    with differentiating(grad, estimator):
        x, key = savable(x).contiguous(), moved(key, x.device) if isinstance(key, Tensor) else key
        _, traces = probing.traces(probing.derive(field, x), x, kernels, key, 0)
        mean, variance = probing.summary(traces)
    return Estimate(mean, variance if probing.count is None else variance.sqrt())
