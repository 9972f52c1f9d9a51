"""What is particular to `Multistep`: its formula, its cost and its accuracy against UniPC."""

import itertools

import pytest
import torch

import rfkern as rf
from bench import accuracy_peers
from rfkern.plan import record
from rfkern.plan.planner import plan
from rfkern.plan.trace import Brief
from tests.support import each_interpolation

# Its steps grow and shrink, so that each limit in the rule both binds and does not.
UNEVEN = (0.02, 0.05, 0.2, 0.3, 0.41, 0.6, 0.65, 0.85, 1.0)


def by_hand(flow, z, times):
    """The rule as the manual states it."""
    points = flow.interpolation.points(times)
    s = [point.alpha / (point.alpha + point.beta) for point in points]
    y = z / (points[0].alpha + points[0].beta)
    guess = before = g = gamma = None
    for n, now in enumerate(points[:-1]):
        seen = flow.predict((now.alpha + now.beta) * y, now.t)
        w, h = seen.data - seen.noise, s[n + 1] - s[n]
        if n == 0:
            guess, gamma = w, 1 / 2
        else:
            gain = 0.15**2 * s[n] / (0.15**2 * s[n] ** 2 + (1 - s[n]) ** 2)  # ∂x1/∂y.
            m = (w - guess) / (1 + gamma * g * (1 - gain) / (1 - s[n]))
            y, w, r = y + gamma * g * m, guess + m, h / g
            guess = w + min(1, r / 2 if s[n + 1] == 1 else r) * (w - before)
            gamma = min(1 / 2, 5 / 12 * max(1, r))
        y, before, g = y + h * (w + guess) / 2, w, h
    return (points[-1].alpha + points[-1].beta) * y


@each_interpolation
def test_the_fused_run_is_the_formula(mixture, x0, interpolation):
    flow = mixture.flow(interpolation, "v")
    fused = rf.sample(flow, x0, steps=UNEVEN, method=rf.Multistep())
    torch.testing.assert_close(fused, by_hand(flow, x0, UNEVEN))


def test_inversion_is_the_formula_on_falling_times(mixture, x0):
    fused = rf.invert(mixture.flow(), x0, steps=UNEVEN, method=rf.Multistep())
    torch.testing.assert_close(fused, by_hand(mixture.flow(), x0, UNEVEN[::-1]))


def test_times_too_close_to_differ_in_straight_coordinates_are_harmless(mixture, x0):
    flow = mixture.flow(rf.VariancePreserving(), "noise")
    result = rf.sample(flow, x0, steps=(0, 1e-300, 0.5, 1), method=rf.Multistep())
    torch.testing.assert_close(result, rf.sample(flow, x0, steps=2, method=rf.Multistep()))


@each_interpolation
def test_a_step_makes_one_call_reads_three_planes_and_writes_two(mixture, interpolation):
    made = plan(Brief(mixture.flow(interpolation, "v").reading, rf.Multistep(), UNEVEN))
    assert made.calls == len(UNEVEN) - 1
    assert made.stages[-1].needs == record.uses(record.SOURCE | record.TIME, 3, 2)


@pytest.mark.parametrize("calls", [5, 8, 12, 20])
def test_it_is_more_accurate_than_unipc_on_the_mixture(mixture, calls):
    pytest.importorskip("diffusers")
    flow, times = mixture.flow(), rf.grids.uniform(calls)
    noise = rf.noise((500, 2), seed=7).double()
    exact = rf.sample(flow, noise, steps=50, method=rf.RK4())
    ours = (rf.sample(flow, noise, steps=times, method=rf.Multistep()) - exact).norm()
    for order, from_data in itertools.product((2, 3), (True, False)):
        options = {"solver_order": order, "predict_x0": from_data}
        theirs = accuracy_peers.sample("UniPC", options, flow, noise, times, None)
        assert ours < (theirs - exact).norm()
