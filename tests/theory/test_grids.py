import numpy as np
import pytest

import rfkern as rf
from tests.support import DDPM, each_interpolation


def sigmas(times, path):
    return np.array([now.beta / now.alpha for now in path.points(times[:-1])])


def test_uniform():
    assert rf.grids.uniform(4, start=0.2) == pytest.approx((0.2, 0.4, 0.6, 0.8, 1))


@pytest.mark.parametrize(
    ("grid", "config", "mu"),
    [
        (rf.grids.shifted(7), {"shift": 3.0}, None),
        (rf.grids.flux(7, 256), {"use_dynamic_shifting": True}, 0.5),
        (rf.grids.flux(7, 4096), {"use_dynamic_shifting": True}, 1.15),
    ],
)
def test_shifted_grids_are_those_of_diffusers(grid, config, mu):
    scheduler = pytest.importorskip("diffusers").FlowMatchEulerDiscreteScheduler(**config)
    scheduler.set_timesteps(sigmas=np.linspace(1, 1 / 7, 7), mu=mu)
    assert grid == pytest.approx((1 - scheduler.sigmas).tolist(), abs=1e-6)


@each_interpolation
def test_karras_and_log_uniform_space_their_noise_levels_evenly(interpolation):
    karras, logs = rf.grids.karras(6, interpolation), rf.grids.log_uniform(6, interpolation)
    assert sigmas(karras, interpolation) ** (1 / 7) == pytest.approx(
        np.linspace(80 ** (1 / 7), 0.002 ** (1 / 7), 6)
    )
    assert sigmas(logs, interpolation) == pytest.approx(np.geomspace(80, 0.01, 6))
    assert karras[-1] == logs[-1] == 1


def test_the_highest_level_is_at_most_the_interpolations_own():
    assert rf.grids.karras(5, DDPM, sigma_max=1000)[0] == pytest.approx(0, abs=1e-12)


@each_interpolation
def test_a_matching_grid_has_the_same_ratios(interpolation):
    times = (0.1, 0.5, 0.75, 1.0)
    matched = rf.grids.matching(times, rf.Straight(), interpolation)
    assert sigmas(matched, interpolation) == pytest.approx([9, 1, 1 / 3])
    assert rf.grids.matching(matched, interpolation, rf.Straight()) == pytest.approx(times)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rf.grids.uniform(0), "steps must be from 1"),
        (lambda: rf.grids.uniform(2, 0.8, 0.2), "must increase"),
        (lambda: rf.grids.shifted(4, -1), "shift must be"),
        (lambda: rf.grids.karras(4, sigma_min=100), "sigma_min must be between"),
        (lambda: rf.grids.matching((0, 0.001, 1), rf.Straight(), DDPM), "does not reach"),
    ],
)
def test_bad_grids_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
