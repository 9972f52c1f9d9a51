"""`tune`: solve some noises accurately, fit a method to them, and judge it on others."""

import dataclasses
import itertools
import math
import sys
from collections.abc import Sequence

import torch

from ...kernels.backends import backend_for
from ...runtime.request import parse_shape
from ...runtime.seeds import parse_seed
from ...runtime.untraced import untraced
from ...theory.cond import Cond
from ...theory.flow import Flow, check_flow
from ...theory.grids import uniform
from ...theory.methods.tuned import Report, Tuned
from ...theory.scalars import checked_number
from ...theory.steps import parse_count
from .budget import Budget, batch_size, spending
from .family import Family
from .fitting import fits
from .problem import Drawer, Problem
from .solution import solve


@untraced
def tune(
    flow: Flow,
    shape: Sequence[int],
    *,
    steps: int,
    cond: Cond | None = None,
    seed: int | None = None,
    budget: int | None = None,
    batch: int | None = None,
    backend: str | None = None,
    progress: bool = True,
) -> Tuned:
    """Fit the times and weights of a method of `steps` network calls to this flow.

    It needs no data and no gradient, and changes no weight of the network.

    Args:
        flow: With the guidance and tilt that it will be sampled with.
        shape: As for `sample`, batch first. The batch counts the rows of `cond`, not the noises.
        steps: Network calls of the result, from 1 to 32.
        cond: Conditions like those that will be sampled. The noises take its rows in turn.
        seed: For the noises. None draws one from torch's generator.
        budget: The most network calls to make, counting one for each row. By default 50,000 a
            step for samples of up to 256 elements, and 300 a step for larger ones.
        batch: The most rows in a network call. By default as many as make 65,536 elements.
        backend: For the runs that judge the result.
        progress: Show a bar, which ends with the report.

    Returns:
        A method that brings its grid. Its `report` has its error on held-out noises beside
        `Multistep`'s. If the fit does no better there, it is `Multistep` on the better grid.
    """
    from tqdm.auto import tqdm

    check_flow(flow)
    flow, size = flow._with(deformation=None), parse_shape("shape", shape)
    if not size.numel():
        raise ValueError(f"shape must have no size of 0, and is {tuple(size)}.")
    elements, key = size[1:].numel(), parse_seed(seed, size[0])
    if not isinstance(key, int):
        raise TypeError("seed must be one integer or None, since tune draws many noises.")
    calls = None if budget is None else int(checked_number("budget", budget))
    plan = spending(flow, elements, steps, calls)
    rows = batch_size(elements) if batch is None else parse_count(batch, "batch")
    drawer = Drawer(flow, size, cond, key, rows)
    backend_for(backend, flow.placement()[1])

    spent = 0
    with tqdm(total=plan.calls, unit="call", desc="tuning", disable=not progress) as bar:

        def spend(count: int) -> None:
            nonlocal spent
            spent += count
            bar.update(count)

        with torch.no_grad():
            problem, held_out = drawer.draw(plan.rows, spend), drawer.draw(plan.held_out, spend)
            method, error, plain = _best(flow, problem, held_out, plan, backend)
        bar.total = spent
        bar.set_postfix_str(f"error {error:.3g}, Multistep's {plain:.3g}")
    return dataclasses.replace(method, report=Report(error, plain, plan.held_out, spent))


def _fit(flow: Flow, problem: Problem, plan: Budget) -> Tuned | None:
    family = Family(plan.steps, flow.interpolation, flow.span.start, flow.span.end)
    found = list(itertools.islice(fits(problem, solve(problem, plan.pieces)[0], family), plan.runs))
    return family.method(found[-1]) if found else None


def _best(
    flow: Flow, problem: Problem, held_out: Problem, plan: Budget, backend: str | None
) -> tuple[Tuned, float, float]:
    """The best method on noises that the fit never saw, its error, and Multistep's."""
    # What can be judged before the fit is, so that a flow that cannot be sampled fails early.
    end = solve(held_out, plan.held_out_pieces)[1]
    methods = [Tuned(flow.interpolation, uniform(plan.steps, *flow.span[:2]), None)]
    errors = [held_out.error(methods[0], end, backend)]
    if (fitted := _fit(flow, problem, plan)) is not None:
        methods += [Tuned(flow.interpolation, fitted.grid, None), fitted]
        errors += [held_out.error(method, end, backend) for method in methods[1:]]
    if min(errors) == math.inf:
        raise FloatingPointError(
            f"Every method of {plan.steps} steps that was tried ended in NaN or infinity. "
            "Use more steps, or run the network in a wider dtype."
        )
    plain = min(*errors[:2], sys.float_info.max)  # JSON has no infinity.
    return methods[errors.index(min(errors))], min(errors), plain
