"""Random stacks of transforms, methods, grids, shapes, strides and dtypes, on every back end.

The reference runs the method's formula on float64 tensors, with no plan and no kernel.
"""

import itertools
from typing import NamedTuple

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import rfkern as rf
from rfkern.kernels.philox import normal, time_word
from rfkern.plan.record import STEP_STREAM
from rfkern.theory.methods import MethodFlow
from rfkern.theory.networks import DTYPES
from tests.support import DETERMINISTIC, INTERPOLATIONS, STOCHASTIC

SEED = 11
paths = st.sampled_from(list(INTERPOLATIONS.values()))


class Case(NamedTuple):
    shape: list
    dtype: torch.dtype
    order: list  # Of the dimensions in memory.
    gap: int
    path: rf.Interpolation
    prediction: str
    transforms: list
    method: rf.Method
    times: list
    seed_per_row: bool


@st.composite
def cases(draw):
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 5, 8, 19]), min_size=1, max_size=4))
    transform = st.one_of(
        st.tuples(st.just("convert"), paths),
        st.tuples(st.just("tilt"), st.tuples(st.booleans(), st.booleans())),
        st.tuples(st.just("guide"), st.booleans()),
    )
    ticks = st.lists(st.integers(20, 50), min_size=2, max_size=6, unique=True)
    return Case(
        shape,
        draw(st.sampled_from(DTYPES)),
        draw(st.permutations(range(len(shape)))),
        draw(st.integers(1, 2)),
        draw(paths),
        draw(st.sampled_from(["velocity", "reverse_velocity", "data", "noise", "v", "score"])),
        draw(st.lists(transform, max_size=4, unique_by=lambda t: t[0] == "guide" or object())),
        draw(st.sampled_from(DETERMINISTIC + STOCHASTIC)),
        [tick / 64 for tick in sorted(draw(ticks))],
        draw(st.booleans()),
    )


def laid_out(x, case):
    """The same values, in the case's order of dimensions and with gaps between elements."""
    memory = x.permute(case.order).contiguous().repeat_interleave(case.gap, dim=-1)
    return memory[..., :: case.gap].permute(torch.tensor(case.order).argsort().tolist())


def flow_of(case, dtype, device):
    def net(x, t, y):
        bias = (t * y).view(-1, *[1] * (x.ndim - 1))
        return laid_out((0.5 * (x + bias).sin()).to(x.dtype), case)

    flow = rf.Flow(net, case.path, case.prediction, dtype=dtype, device=device)
    generator, rows = torch.Generator().manual_seed(0), case.shape[0]
    each = torch.rand(rows, generator=generator)
    for name, option in case.transforms:
        if name == "convert":
            flow = flow.convert(option)
        elif name == "tilt":
            aim = torch.randn(rows if option[0] else 1, *case.shape[1:], generator=generator)
            flow = flow.tilt(aim, each if option[1] else 0.4)
        else:
            flow = flow.guide(1 + each if option else 2.0, null={"y": 0}, interval=(0.4, 0.7))
    return flow


def by_the_formula(case, x, cond):
    flow, (rows, width) = flow_of(case, torch.float64, "cpu"), (len(x), x[0].numel())
    row = torch.arange(rows)[:, None]
    seeds, offsets = (SEED + row, 0 * row) if case.seed_per_row else (SEED + 0 * row, width * row)

    class Tensors(MethodFlow):
        def endpoints(self, z, now):
            read = flow.predict(z, now.t, cond)
            return read.data, read.noise

        def noise(self):
            counter = time_word(torch.tensor([[now.t]])), torch.tensor([[next(draws)]])
            return normal(seeds, offsets, width, *counter, torch.float64).view(x.shape)

    tensors = Tensors(flow.reading, None, None)
    for now, then in itertools.pairwise(flow.interpolation.points(case.times)):
        draws = itertools.count(STEP_STREAM)
        x = case.method.step(tensors, x, now, then)
    return x


def test_any_run_is_its_formula_in_float64(target):
    slow = target == ("triton", "cpu")

    @settings(
        max_examples=6 if slow else 150,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(cases())
    def check(case):
        generator, rows = torch.Generator().manual_seed(1), case.shape[0]
        start = laid_out(torch.randn(case.shape, generator=generator).to(case.dtype), case)
        cond, before = {"y": torch.rand(rows, generator=generator)}, start.clone()
        seed = range(SEED, SEED + rows) if case.seed_per_row else SEED
        flow = flow_of(case, case.dtype, target.device)
        result = target.sample(
            flow, start, steps=case.times, method=case.method, seed=seed, cond=cond
        )
        expected = by_the_formula(case, start.double(), cond)
        assert result.dtype == case.dtype
        assert torch.equal(start, before)
        # Each call rounds its input and output once. In float64, inverting a path costs more.
        unit = max(torch.finfo(case.dtype).eps, 1e-13) * (4 if case.dtype.itemsize == 2 else 16)
        assert (result - expected).abs().max() <= unit * (1 + expected.abs().max())

    check()
