import dataclasses
import itertools

import pytest
import torch

import rfkern as rf
from tests.support import DDPM, each_interpolation

GRID = (0.0, 0.2, 0.5, 0.7, 1.0)
WEIGHTS = ((0.9, 0.25), (1.1, 0.4, -0.1), (1.0, 0.3, -0.2, 0.1), (0.95, 0.5, -0.3, 0.15, -0.05))
TUNED = rf.Tuned(rf.Straight(), GRID, WEIGHTS, lead=0.25)
MIXTURE = rf.GaussianMixture([0.3, 0.7], [[-2, 1], [1.5, -0.5]], [0.5, 0.8])
FLOW = MIXTURE.flow(dtype=torch.float64)
NOISE = rf.noise((16, 2), seed=0, dtype=torch.float64)


def test_a_step_is_its_formula(target):
    y, slopes = NOISE, []
    for t, (kept, *weights) in zip((0.05, *GRID[1:-1]), WEIGHTS, strict=True):
        slopes.insert(0, FLOW.velocity(y, t))
        y = kept * y + sum(b * slope for b, slope in zip(weights, slopes, strict=True))
    flow = MIXTURE.flow(dtype=torch.float32, device=target.device)
    torch.testing.assert_close(target.sample(flow, NOISE.float(), method=TUNED), y.float())


@each_interpolation
def test_eulers_weights_give_natural_euler(interpolation):
    flow = MIXTURE.flow(interpolation, "v", dtype=torch.float64)
    pairs = itertools.pairwise(interpolation.points(GRID))
    method = rf.Tuned(interpolation, GRID, [(1, b.progress - a.progress) for a, b in pairs])
    expected = rf.sample(flow, NOISE, steps=GRID)
    torch.testing.assert_close(rf.sample(flow, NOISE, method=method), expected)


def test_no_weights_stand_for_multistep():
    expected = rf.sample(FLOW, NOISE, steps=GRID, method=rf.Multistep())
    assert torch.equal(rf.sample(FLOW, NOISE, method=rf.Tuned(rf.Straight(), GRID, None)), expected)


def test_the_longest_rows_fit_the_kernel():
    weights = [(1.0, *[0.01] * min(step, 8)) for step in range(1, 13)]
    method = rf.Tuned(rf.Straight(), rf.grids.uniform(12), weights)
    states = rf.trajectory(FLOW, NOISE, method=method).states
    torch.testing.assert_close(states[-1], rf.sample(FLOW, NOISE, method=method))


@pytest.mark.parametrize("steps", [None, 4, GRID, torch.tensor(GRID)])
def test_steps_may_repeat_the_grid(steps):
    sampler = rf.Sampler(FLOW, steps=steps, method=TUNED)
    assert sampler.times == GRID
    assert torch.equal(sampler(NOISE, steps=steps), rf.sample(FLOW, NOISE, method=TUNED))


@pytest.mark.parametrize("steps", [5, GRID[1:], rf.grids.uniform(4)])
def test_other_steps_are_refused(steps):
    with pytest.raises(ValueError, match=r"own grid of 4 steps.*Leave steps out"):
        rf.sample(FLOW, NOISE, steps=steps, method=TUNED)
    with pytest.raises(ValueError, match="own grid of 4 steps"):
        rf.Sampler(FLOW, method=TUNED)(NOISE, steps=steps)


def test_a_method_with_no_grid_needs_steps():
    with pytest.raises(TypeError, match="Pass steps"):
        rf.sample(FLOW, NOISE)


def test_it_neither_inverts_nor_starts_part_of_the_way():
    with pytest.raises(ValueError, match=r"one whole run.*Multistep"):
        rf.invert(FLOW, NOISE, method=TUNED)
    with pytest.raises(ValueError, match=r"cannot go from t=0\.5 to t=0\.7"):
        rf.sample(FLOW, NOISE, steps=GRID[2:], method=rf.Langevin(TUNED))


def test_another_interpolation_is_refused():
    with pytest.raises(ValueError, match=r"tuned on the interpolation Straight\(\).*Spherical"):
        rf.Sampler(FLOW.convert(rf.Spherical()), method=TUNED)
    method = dataclasses.replace(TUNED, interpolation=DDPM)
    other = rf.Tabulated(torch.cumprod(1 - torch.linspace(1e-4, 0.012, 1000), 0))
    with pytest.raises(ValueError, match="on another Tabulated"):
        rf.Sampler(MIXTURE.flow(other, "noise"), method=method)
    rounded = rf.Tabulated(torch.cumprod(1 - torch.linspace(1e-4, 0.02, 1000), 0))
    assert rf.Sampler(MIXTURE.flow(rounded, "noise"), method=method).times == GRID


def test_a_deformed_flow_follows_the_grid_in_its_inner_time():
    deformed = FLOW.deform(lambda x, t: x * (1 + t), lambda x, t: x / (1 + t), time=torch.square)
    expected = 2 * rf.sample(FLOW, NOISE, method=TUNED)
    torch.testing.assert_close(rf.sample(deformed, NOISE, method=TUNED), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grid": (0, 0.5, 0.4, 0.7, 1)}, "grid must increase"),
        ({"weights": WEIGHTS[1:]}, "a row for each of the grid's 4 steps"),
        ({"weights": WEIGHTS[::-1]}, r"weights\[0\] must hold 2 numbers, not 5"),
        ({"weights": ((1, float("nan")), *WEIGHTS[1:])}, r"weights\[0\]\[1\] must be finite"),
        ({"lead": 1.5}, "lead must be from 0 to 1"),
    ],
)
def test_bad_fields_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(TUNED, **change)
