import math

import pytest
import torch

import rfkern as rf
from tests.support import DDPM, INTERPOLATIONS, each_interpolation

TIMES = [0.0, 0.0132, 0.3504, 0.9007]


@pytest.mark.parametrize(
    ("name", "alpha", "beta"),
    [
        ("straight", 0.35, 0.65),
        ("spherical", math.sin(0.35 * math.pi / 2), math.cos(0.35 * math.pi / 2)),
        ("slerp", math.sin(0.7) / math.sin(2), math.sin(1.3) / math.sin(2)),
        ("vp", (a := math.exp(-19.9 * 0.65**2 / 4 - 0.1 * 0.65 / 2)), math.sqrt(1 - a**2)),
        ("affine", 0.35 + 0.35**2, 0.65 * math.exp(-0.35)),
    ],
)
def test_values(name, alpha, beta):
    assert INTERPOLATIONS[name].at(0.35)[1:3] == pytest.approx((alpha, beta), abs=1e-15)


def test_a_table_is_met_at_its_own_times():
    table = torch.cumprod(1 - torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64), 0)
    for n in (0, 1, 499, 999):
        t = 1 - (n + 1) / 1000
        assert DDPM.at(t).alpha ** 2 == pytest.approx(table[n].item(), rel=1e-12)
        assert DDPM.timestep(t) == pytest.approx(n, abs=1e-9)
    assert DDPM.timestep(1.0) == 0
    assert torch.equal(DDPM.timestep(torch.arange(1000) / 1000).long(), torch.arange(999, -1, -1))


def test_a_table_may_end_at_no_signal():
    path = rf.Tabulated([0.9, 0.5, 0.0])
    assert path.at(0.0)[1:3] == pytest.approx((0, 1), abs=1e-15)
    assert rf.Flow(print, path, "v").span.start == 0
    assert rf.Flow(print, path, "noise").span.start > 0


@each_interpolation
def test_the_noise_is_exactly_gone_at_the_end(interpolation):
    assert interpolation.at(1.0).beta == 0


@each_interpolation
@pytest.mark.parametrize("t", TIMES[1:])
def test_derivatives_match_finite_differences(interpolation, t):
    before, now, after = interpolation.points([t - 1e-6, t, t + 1e-6])
    assert now.dalpha == pytest.approx((after.alpha - before.alpha) / 2e-6, abs=1e-8)
    assert now.dbeta == pytest.approx((after.beta - before.beta) / 2e-6, abs=1e-8)


@each_interpolation
def test_a_tensor_of_times_gives_what_each_time_gives(interpolation):
    together = interpolation.at(torch.tensor(TIMES, dtype=torch.float64))
    for column, values in zip(
        together, zip(*interpolation.points(TIMES), strict=True), strict=True
    ):
        assert torch.as_tensor(column).expand(len(TIMES)).tolist() == pytest.approx(
            values, abs=1e-14
        )


@each_interpolation
def test_time_of_inverts_the_ratio(interpolation):
    times = [*TIMES, 1.0]
    for now in interpolation.points(times):
        assert interpolation.time_of(3 * now.alpha, 3 * now.beta) == pytest.approx(now.t, abs=1e-12)
    now = interpolation.at(torch.tensor(times, dtype=torch.float64))
    assert interpolation.time_of(now.alpha, now.beta).tolist() == pytest.approx(times, abs=1e-12)
    assert interpolation.time_of(0.0, 1.0) == 0


def test_affine_takes_a_constant_and_works_under_inference_mode():
    with torch.inference_mode():
        exploding = rf.Affine(lambda t: 1, lambda t: 80 * (1 - t))
        assert exploding.at(0.5) == (0.5, 1, 40, 0, -80)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rf.Slerp(math.pi), "omega"),
        (lambda: rf.VariancePreserving(a=-1), "a must be"),
        (lambda: rf.Tabulated([0.1, 0.5]), "alphas_cumprod must fall"),
        (lambda: rf.Tabulated([]), "alphas_cumprod"),
        (lambda: rf.Affine(lambda t: 1 - t, lambda t: t), "must increase"),
        (lambda: rf.Affine(lambda t: t - 1, lambda t: t), "not negative"),
    ],
)
def test_bad_parameters_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
