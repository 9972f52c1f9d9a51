"""Methods against closed forms and theorems."""

import math

import numpy as np
import pytest
import torch

import rfkern as rf
from tests.support import INTERPOLATIONS, PREDICTIONS, STOCHASTIC, each_interpolation, each_method


@each_interpolation
def test_natural_euler_ends_at_the_same_point_on_any_interpolation(mixture, x0, interpolation):
    points = interpolation.points([0.0, 0.15, 0.4, 0.7, 0.95, 1.0])
    scales = [now.alpha + now.beta for now in points]
    matching = [now.alpha / scale for now, scale in zip(points, scales, strict=True)]
    curved = rf.sample(mixture.flow(interpolation), scales[0] * x0, steps=[now.t for now in points])
    straight = rf.sample(mixture.flow(rf.Straight()), x0, steps=matching)
    torch.testing.assert_close(curved / scales[-1], straight, atol=1e-12, rtol=0)


@each_interpolation
@pytest.mark.parametrize("prediction", PREDICTIONS)
def test_every_prediction_gives_the_same_samples(mixture, x0, interpolation, prediction):
    options = {"steps": [0.05, 0.3, 0.6, 1], "method": rf.NaturalSDE(1.5), "seed": 0}
    expected = rf.sample(mixture.flow(interpolation), x0, **options)
    torch.testing.assert_close(
        rf.sample(mixture.flow(interpolation, prediction), x0, **options), expected
    )


def test_euler_follows_the_tangent(mixture, x0):
    flow, z = mixture.flow(rf.Spherical()), x0
    for step in range(5):
        z = z + flow.velocity(z, step / 5) / 5
    torch.testing.assert_close(rf.sample(flow, x0, steps=5, method=rf.Euler()), z)


@pytest.mark.parametrize("prediction", ["noise", "score"])
def test_a_noise_predictor_on_a_straight_path_is_accurate_by_default(prediction):
    gaussian = rf.GaussianMixture([1], [[0.0]], 0.5)
    samples = rf.sample(gaussian.flow(prediction=prediction), (64, 1), steps=2000, seed=0)
    torch.testing.assert_close(samples, 0.5 * rf.noise((64, 1), seed=0), atol=2e-3, rtol=0)


NATURAL = [
    rf.NaturalEuler(),
    rf.NaturalSDE(3.0),
    rf.Ancestral(),
    rf.Renoise(),
    rf.Overshoot(),
    rf.Langevin(),
    rf.Heun(),
    rf.Midpoint(),
    rf.RK4(),
    rf.Multistep(),
]


@pytest.mark.parametrize("method", NATURAL, ids=repr)
@pytest.mark.parametrize("name", ["straight", "spherical", "vp", "tabulated"])
def test_a_constant_prediction_of_the_data_is_reached(method, name):
    flow = rf.Flow(lambda x, t: torch.full_like(x, 3), INTERPOLATIONS[name], "data")
    for steps in range(1, 15):
        result = rf.sample(flow, (2, 3), steps=steps, method=method, seed=0)
        torch.testing.assert_close(result, torch.full((2, 3), 3.0))


@each_method
@each_interpolation
@pytest.mark.parametrize("prediction", PREDICTIONS)
def test_every_method_is_finite_and_near_the_truth_from_end_to_end(
    method, interpolation, prediction
):
    flow = rf.GaussianMixture([1], [[2.0]], 0.3).flow(interpolation, prediction)
    samples = (
        rf.sample(flow, (500, 1), steps=40, method=method, seed=0) / interpolation.at(1.0).alpha
    )
    assert samples.mean().item() == pytest.approx(2, abs=0.06)
    assert 0.1 < samples.std() < 0.4


ORDERS = {
    rf.NaturalEuler(): 1,
    rf.Euler(): 1,
    rf.Heun(): 2,
    rf.Midpoint(): 2,
    rf.RK4(): 4,
    rf.Multistep(): 2,
}


@pytest.mark.parametrize(("method", "order"), ORDERS.items(), ids=repr)
@pytest.mark.parametrize("name", ["straight", "spherical", "affine"])
@pytest.mark.parametrize("prediction", ["velocity", "data"])
def test_fitted_order(mixture, x0, method, order, name, prediction):
    path, counts = INTERPOLATIONS[name], [32, 64, 128]
    field = mixture.flow(path)
    ends = torch.tensor([0.0, 1.0], dtype=torch.float64)
    odeint = pytest.importorskip("torchdiffeq").odeint
    exact = odeint(
        lambda t, x: field.velocity(x, t),
        x0,
        ends,
        rtol=1e-13,
        atol=1e-13,
        method="dopri8",
        options={"step_t": ends},
    )[-1]
    flow = mixture.flow(path, prediction)
    errors = [(rf.sample(flow, x0, steps=n, method=method) - exact).norm() for n in counts]
    fitted = -np.polyfit(np.log(counts), np.log(errors), 1)[0]
    assert fitted > order - 0.15
    assert isinstance(method, rf.Multistep) or fitted < order + 0.3


@pytest.mark.parametrize(
    "method", [rf.Heun(), rf.Midpoint(), rf.RK4(), rf.Multistep(), rf.Ancestral(0)], ids=repr
)
@pytest.mark.parametrize("name", ["straight", "spherical", "vp"])
@pytest.mark.parametrize("prediction", PREDICTIONS)
def test_invert_finds_the_noise_of_a_gaussian(method, name, prediction):
    path = INTERPOLATIONS[name]
    flow = rf.GaussianMixture([1], [[1.0]], 0.5).flow(path, prediction)
    noise, first = torch.linspace(-2, 2, 9, dtype=torch.float64)[:, None], path.at(flow.span.start)
    exact = first.alpha + math.hypot(0.5 * first.alpha, first.beta) * noise
    steps = 2000 if method == rf.Ancestral(0) else 200
    inverted = rf.invert(flow, 1 + 0.5 * noise, steps=steps, method=method)
    torch.testing.assert_close(inverted, exact, atol=5e-3, rtol=0)


def test_sampling_undoes_inversion(mixture, target):
    x, flow = mixture.sample(8, seed=0, dtype=torch.float64), mixture.flow(device=target.device)
    options = {"steps": rf.grids.shifted(20, 1.5), "method": rf.RK4()}
    noise = rf.invert(flow, x, backend=target.backend, **options)
    torch.testing.assert_close(target.sample(flow, noise, **options), x, atol=1e-3, rtol=0)


@pytest.mark.parametrize("method", STOCHASTIC, ids=repr)
@pytest.mark.parametrize("steps", [1, 5])
def test_invert_refuses_a_stochastic_method(mixture, x0, method, steps):
    with pytest.raises(ValueError, match="invert needs a deterministic method"):
        rf.invert(
            mixture.flow(), x0, steps=[0.2, 0.4, 0.5, 0.6, 0.8, 1][: steps + 1], method=method
        )


def test_invert_refuses_what_does_not_exist_at_the_data(mixture, x0):
    with pytest.raises(ValueError, match="velocity of this interpolation is infinite"):
        rf.invert(mixture.flow(rf.VariancePreserving(), "noise"), x0, steps=4, method=rf.Euler())
    with pytest.raises(ValueError, match=r"End at t=0.990099\d* or earlier"):
        rf.invert(mixture.flow(prediction="data"), x0, steps=[0, 0.5, 1])
