"""A network whose time moves in steps has the curvature of the smooth flow that it samples."""

import math
from functools import partial

import pytest
import torch

import rfkern as rf
from rfkern import diagnostics
from tests.likelihood.test_diagnostics import DATA, FLOW, LAW
from tests.support import DDPM


def test_curvature_of_a_network_that_rounds_its_time():
    rounded = rf.Flow(
        lambda x, n: FLOW.net(x, n.long().double() / 1000), time=lambda t: 1000 * t + 0.5
    )
    ours, exact = (diagnostics.curvature(flow, DATA[:8], 0.3) for flow in (rounded, FLOW))
    torch.testing.assert_close(ours, exact, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "tick",
    [
        torch.round,
        torch.Tensor.floor_,
        torch.Tensor.long,
        lambda n: n.to(torch.int32),
        lambda n: n.div(1, rounding_mode="floor"),
        lambda n: torch.full_like(n, int(n[0])),
        lambda n: torch.bucketize(n, torch.arange(1000.0).double()),
        lambda n: torch.searchsorted(torch.arange(1000.0).double(), n),
    ],
)
def test_curvature_counts_a_rounded_time_beside_a_smooth_one(tick):
    flow = rf.Flow(lambda x, t: 0 * x + (t + tick(1000 * t).to(t) / 1000)[:, None])
    found = diagnostics.curvature(flow, DATA[:8], 0.3003)
    torch.testing.assert_close(found, torch.full_like(found, 2.0))


def test_curvature_stays_exact_beside_the_rounding_of_other_things():
    def net(x, t, y):
        level = (0 * x).floor() + y.long()[:, None]
        return level + torch.sin(1000 * t)[:, None]

    found = diagnostics.curvature(rf.Flow(net), DATA[:8], 0.3, cond={"y": torch.ones(8)})
    torch.testing.assert_close(found, torch.full_like(found, 1000 * math.cos(300)))


def test_mean_curvature_of_a_network_that_rounds_only_its_early_times():
    def net(x, t):
        return FLOW.net(x, t.where(t > 0.3, (1e7 * t).round() / 1e7))

    # With 9 nodes, the first is far enough from t = 0 for a central difference.
    profile = partial(diagnostics.mean_curvature, start=DATA[:8], nodes=9)
    ours, exact = (profile(rf.Flow(f)) for f in (net, FLOW.net))
    torch.testing.assert_close(ours.values, exact.values, rtol=1e-3, atol=1e-4)


TICKS = {
    "round": torch.round,
    "keyword": lambda n: torch.floor(input=n),
    "decimals": lambda n: 100 * (n / 100).round(decimals=2),
    "long": torch.Tensor.long,
    "as_tensor": lambda n: torch.as_tensor(n, dtype=torch.long),
    "floordiv": lambda n: (3 * n) // 3,
    "doubled": lambda n: torch.cat([n, n]).ceil()[: len(n)],
}


@pytest.mark.parametrize("estimator", ["jvp", "stein"])
@pytest.mark.parametrize("clock", [20, 100, 333, 1000])
@pytest.mark.parametrize("tick", TICKS)
def test_the_difference_spans_whole_ticks_of_any_clock(tick, clock, estimator):
    flow = rf.Flow(lambda x, t: 0 * x + (t + TICKS[tick](clock * t).to(t) / clock)[:, None])
    for t in (0.0, 0.1, 0.2031, 0.305, 0.4, 0.5, 0.625, 0.9995):  # Some are on a tick's edge.
        found = diagnostics.curvature(flow, DATA[:8], t, estimator=estimator)
        torch.testing.assert_close(found, torch.full_like(found, 2.0), rtol=1e-3, atol=0)


@pytest.mark.parametrize(
    "tick",
    [
        lambda n: n - n % 1,
        lambda n: (n[:, None] - torch.arange(1000)).abs().argmin(dim=1),
        lambda n: torch.full_like(n, round(n[0].item())),
    ],
)
def test_any_other_rounding_counts_if_the_network_has_no_smooth_time(tick):
    flow = rf.Flow(lambda x, t: 0 * x + tick(1000 * t).to(t)[:, None])
    found = diagnostics.curvature(flow, DATA[:8], 0.3003)
    torch.testing.assert_close(found, torch.full_like(found, 1000.0))


ASIDES = {
    "a check of t": lambda x, t: t.max().item(),
    "a period": lambda x, t: (60 * t) % 6,
    "a state of one element": lambda x, t: x[:, :1].floor(),
    "a codebook": lambda x, t: x.argmin(dim=1),
    "vmap": lambda x, t: torch.vmap(lambda row: (row[0] * t[0] / 2).to(x.dtype))(x),
    "a sparse matrix": lambda x, t: torch.eye(2).to_sparse().to(x.dtype),
    "a complex filter": lambda x, t: t / (1 + 1j * t),
    "keywords": lambda x, t: torch.div(input=t, rounding_mode=None, other=2.0),
    "no elements": lambda x, t: t[:0] / 2,
}


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("aside", ASIDES)
def test_curvature_stays_exact_beside_what_is_no_clock(aside, rows):
    def net(x, t):
        ASIDES[aside](x, t)
        return 0 * x + torch.sin(1000 * t)[:, None]

    found = diagnostics.curvature(rf.Flow(net), DATA[:rows], 0.3)
    torch.testing.assert_close(found, torch.full_like(found, 1000 * math.cos(300)))


@pytest.mark.parametrize("fraction", [lambda n: n - n.long(), torch.frac, lambda n: n % 1])
def test_interpolating_in_a_table_does_not_widen_the_difference(fraction):
    table = torch.arange(21.0).double() ** 2

    def net(x, t):
        below = (20 * t).long()
        return 0 * x + table[below].lerp(table[below + 1], fraction(20 * t))[:, None]

    found = diagnostics.curvature(rf.Flow(net), DATA[:8], 0.305)
    torch.testing.assert_close(found, torch.full_like(found, 20.0 * (7**2 - 6**2)))


def test_a_map_of_time_may_do_the_rounding():
    flow = rf.Flow(lambda x, n: 0 * x + n[:, None], time=lambda t: (50 * t).round())
    found = diagnostics.curvature(flow, DATA[:8], 0.305)
    torch.testing.assert_close(found, torch.full_like(found, 50.0))


def test_a_compiled_network_shows_its_clock_and_stays_compiled():
    graphs = []
    net = torch.compile(
        lambda x, t: 0 * x + (t + (100 * t).long() / 100)[:, None],
        backend=lambda graph, _: graphs.append(graph) or graph,
    )
    found = diagnostics.curvature(rf.Flow(net), DATA[:8], 0.305)
    torch.testing.assert_close(found, torch.full_like(found, 2.0), rtol=1e-5, atol=0)
    assert not graphs
    net(DATA[:8], torch.ones(8))
    assert len(graphs) == 1


def test_a_switch_between_experts_is_not_taken_for_a_clock():
    flow = rf.Flow(lambda x, t: 0 * x + (t**2 + 100 * (2 * t).long())[:, None])
    found = diagnostics.curvature(flow, DATA[:8], 0.47)
    torch.testing.assert_close(found, torch.full_like(found, 0.94))


@pytest.mark.parametrize("t", [0.1, 0.2, 0.5, 0.9, 0.95])
def test_a_truncating_ddpm_converted_to_a_straight_path_bends_as_the_straight_flow(t):
    """Truncation makes its clock late, by less than a tick. That must be the whole error."""
    exact = LAW.flow(DDPM, "noise", dtype=torch.float64).net

    def error(clock):
        def net(x, n):
            return exact(x, 1 - (clock(n) + 1) / DDPM.segments)

        flow = rf.Flow(net, DDPM, "noise", time=DDPM.timestep).convert(rf.Straight())
        ours, straight = (diagnostics.curvature(each, DATA[:8], t) for each in (flow, FLOW))
        return (ours - straight).norm() / straight.norm()

    assert error(torch.floor) < error(lambda n: n - 1) < 0.1
