"""For data N(0, STD²), x1 and x0 are multiples of z, so each step maps a variance to a variance."""

import itertools
import math

import pytest
import scipy.stats
import torch

import rfkern as rf
from tests.support import INTERPOLATIONS

STD = 0.4


def gains(now):
    spread = (now.alpha * STD) ** 2 + now.beta**2
    return now.alpha * STD**2 / spread, now.beta / spread


def refreshed(variance, now, then, kept):
    data, noise = gains(now)
    return (then.alpha * data + then.beta * kept * noise) ** 2 * variance + then.beta**2 * (
        1 - kept**2
    )


def natural_sde(path, variance, now, then):
    return refreshed(variance, now, then, 1 - min(1, (then.t - now.t) * (1 + 4 * now.t)))


def ancestral(path, variance, now, then):
    ratio = now.alpha * then.beta / (then.alpha * now.beta)
    return refreshed(variance, now, then, math.sqrt(1 - 0.8**2 * (1 - ratio**2)))


def renoise(path, variance, now, then):
    return refreshed(variance, now, then, 0)


def overshoot(path, variance, now, then):
    beyond = path.at(min(1, then.t + 0.7 * (then.t - now.t)))
    k = then.alpha / beyond.alpha
    return k**2 * refreshed(variance, now, beyond, 1) + then.beta**2 - (k * beyond.beta) ** 2


def langevin(path, variance, now, then):
    variance = refreshed(variance, now, then, 1)
    for _ in range(2):
        variance = refreshed(variance, then, then, 1 - 0.01 * (1 + then.t))
    return variance


def sde(stable):
    def step(path, variance, now, then):
        (data, noise), size = gains(now), then.t - now.t
        removed = 1.5 * size * min(1, then.beta / (now.beta - then.beta))
        removed = min(removed, now.beta) if stable else removed
        added = now.beta**2 - (now.beta - removed) ** 2 if stable else 2 * now.beta * removed
        gain = 1 + size * (now.dalpha * data + now.dbeta * noise) - removed * noise
        return gain**2 * variance + added

    return step


RECURSIONS = {
    rf.NaturalSDE(lambda t: 1 + 4 * t): natural_sde,
    rf.Ancestral(0.8): ancestral,
    rf.Renoise(): renoise,
    rf.Overshoot(0.7): overshoot,
    rf.Langevin(renewal=lambda t: 0.01 * (1 + t), repeats=2): langevin,
    rf.SDE(1.5): sde(stable=True),
    rf.SDE(lambda t: 1.5, stable=False): sde(stable=False),
}
NAMES = ["natural", "ancestral", "renoise", "overshoot", "langevin", "stable", "maruyama"]
each_recursion = pytest.mark.parametrize("method", RECURSIONS, ids=NAMES)
each_path = pytest.mark.parametrize("name", ["straight", "spherical", "vp"])


def exact_variance(path, steps, method):
    variance = 1.0
    for now, then in itertools.pairwise(path.points([k / steps for k in range(steps + 1)])):
        variance = RECURSIONS[method](path, variance, now, then)
    return variance


@each_path
@each_recursion
def test_variance_follows_the_exact_recursion(name, method):
    path, count = INTERPOLATIONS[name], 200_000
    flow = rf.GaussianMixture([1], [[0.0]], STD).flow(path)
    variance = rf.sample(flow, (count, 1), steps=6, method=method, seed=0).var().item()
    assert variance == pytest.approx(exact_variance(path, 6, method), rel=4 * (2 / count) ** 0.5)


@each_path
@each_recursion
def test_the_recursion_tends_to_the_targets_variance_except_for_renoise(name, method):
    ratio = exact_variance(INTERPOLATIONS[name], 5000, method) / STD**2
    assert ratio < 0.6 if method == rf.Renoise() else ratio == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("method", [m for m in RECURSIONS if m != rf.Renoise()], ids=type)
def test_samples_converge_to_the_mixtures_law(mixture, method):
    def cdf(x):
        parts = scipy.stats.norm.cdf(x[:, None], mixture.means[:, 0].numpy(), mixture.stds.numpy())
        return parts @ mixture.weights.numpy()

    def distance(steps):
        samples = rf.sample(mixture.flow(), (10_000, 2), steps=steps, method=method, seed=0)
        return scipy.stats.kstest(samples[:, 0].numpy(), cdf).statistic

    assert distance(300) < 1.63 / 100 < distance(4)  # The 1% critical value for 10,000 samples.


def test_the_last_step_of_sde_leaves_no_noise():
    flow = rf.GaussianMixture([1], [[0.0]], 0.05).flow()
    assert rf.sample(flow, (10_000, 1), steps=4, method=rf.SDE(2.0), seed=0).std() < 0.05


def test_langevin_corrects_a_wrong_start():
    flow, start = rf.GaussianMixture([1], [[0.0]], STD).flow(), torch.full((5000, 1), 3.0)
    corrected = rf.sample(flow, start, steps=20, method=rf.Langevin(rf.Heun(), 0.05, 10), seed=0)
    assert corrected.mean().abs() < 0.03
    assert rf.sample(flow, start, steps=20).mean() > 1
