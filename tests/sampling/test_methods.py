"""Methods against closed forms and theorems."""

import itertools
import math

import pytest
import torch

import rfkern as rf
from tests.support import INTERPOLATIONS, PREDICTIONS, each_interpolation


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


NATURAL = [rf.NaturalEuler(), rf.NaturalSDE(3.0), rf.Ancestral()]


@pytest.mark.parametrize("method", NATURAL, ids=repr)
@pytest.mark.parametrize("name", ["straight", "spherical", "vp", "tabulated"])
def test_a_constant_prediction_of_the_data_is_reached(method, name):
    flow = rf.Flow(lambda x, t: torch.full_like(x, 3), INTERPOLATIONS[name], "data")
    for steps in range(1, 15):
        result = rf.sample(flow, (2, 3), steps=steps, method=method, seed=0)
        torch.testing.assert_close(result, torch.full((2, 3), 3.0))


STD = 0.4


def kept_by_sde(now, then):
    return 1 - min(1, (then.t - now.t) * (1 + 4 * now.t))


def kept_by_ancestral(now, then):
    ratio = now.alpha * then.beta / (then.alpha * now.beta)
    return math.sqrt(1 - 0.8**2 * (1 - ratio**2))


def exact_variance(interpolation, steps, kept):
    """For data N(0, STD²), x1 and x0 are multiples of z, so a step maps variance to variance."""
    variance = 1.0
    for now, then in itertools.pairwise(
        interpolation.points([k / steps for k in range(steps + 1)])
    ):
        spread, share = (now.alpha * STD) ** 2 + now.beta**2, kept(now, then)
        gain = (then.alpha * now.alpha * STD**2 + then.beta * share * now.beta) / spread
        variance = gain**2 * variance + then.beta**2 * (1 - share**2)
    return variance


@pytest.mark.parametrize("name", ["straight", "spherical", "vp"])
@pytest.mark.parametrize(
    ("method", "kept"),
    [(rf.NaturalSDE(lambda t: 1 + 4 * t), kept_by_sde), (rf.Ancestral(0.8), kept_by_ancestral)],
)
def test_variance_follows_the_exact_recursion_and_tends_to_the_targets(name, method, kept):
    interpolation, count = INTERPOLATIONS[name], 200_000
    flow = rf.GaussianMixture([1], [[0.0]], STD).flow(interpolation)
    variance = rf.sample(flow, (count, 1), steps=6, method=method, seed=0).var().item()
    assert variance == pytest.approx(
        exact_variance(interpolation, 6, kept), rel=4 * (2 / count) ** 0.5
    )
    assert exact_variance(interpolation, 5000, kept) == pytest.approx(STD**2, rel=0.01)
