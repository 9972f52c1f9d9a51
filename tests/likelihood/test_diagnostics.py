"""Against N(m, s²I), whose straight flow is Z_t = t·m + σ_t·Z_0 with σ_t² = t²s² + (1 − t)²."""

import math
from functools import partial

import pytest
import torch
from scipy import integrate, stats

import rfkern as rf
from rfkern import diagnostics
from tests.support import DDPM, SmallNet, each_interpolation

D, S, ROWS = 3, 0.5, 4000
MEAN = torch.tensor([1.0, -2.0, 0.5], dtype=torch.float64)
LAW = rf.GaussianMixture([1], MEAN[None], S)
FLOW = LAW.flow(dtype=torch.float64)
DATA = LAW.sample(ROWS, seed=0, dtype=torch.float64)
CHI = stats.chi(D).mean()


def sigma(t):
    return math.hypot(t * S, 1 - t)


def rate(t):
    return (t * S**2 - (1 - t)) / sigma(t)


# Each diagnostic, its integrand, and what is added to the integral.
PROFILES = {
    "straightness": (
        lambda **o: diagnostics.straightness(FLOW, (ROWS, D), **o),
        lambda t: D * (S - 1 - rate(t)) ** 2,
        0,
    ),
    "curvature": (
        lambda **o: diagnostics.mean_curvature(FLOW, (ROWS, D), **o),
        lambda t: CHI * S**2 / sigma(t) ** 3,
        0,
    ),
    "entropy": (
        lambda **o: diagnostics.entropy(FLOW, (ROWS, D), **o),
        lambda t: D * rate(t) / sigma(t),
        D * stats.norm.entropy(),
    ),
    "least loss": (
        lambda **o: diagnostics.least_loss(FLOW, DATA, **o),
        lambda t: D * S**2 / sigma(t) ** 2,
        0,
    ),
    "Wasserstein": (
        lambda **o: diagnostics.wasserstein_bound(FLOW, DATA, **o),
        lambda t: CHI * S**2 / sigma(t) ** 2,
        0,
    ),
}


def assert_within(found, expected, errors=4):
    assert abs(found.value - expected) <= errors * found.stderr + 1e-7
    assert found.stderr < 0.03 * abs(expected)


@pytest.mark.parametrize("name", PROFILES)
def test_a_profile_and_its_integral(name):
    measure, integrand, offset = PROFILES[name]
    found = measure(seed=1)
    assert_within(found, offset + integrate.quad(integrand, 0, 1)[0])
    expected = found.times.new_tensor([integrand(t) for t in found.times.tolist()])
    assert ((found.values - expected).abs() <= 4 * found.stderrs + 1e-7).all()


def test_stderr_is_calibrated():
    truth = integrate.quad(PROFILES["straightness"][1], 0, 1)[0]
    runs = [diagnostics.straightness(FLOW, (200, D), nodes=6, seed=seed) for seed in range(120)]
    assert 0.9 <= sum(abs(run.value - truth) < 2 * run.stderr for run in runs) / len(runs) <= 0.99


@pytest.mark.parametrize("path", [rf.Straight(), rf.Spherical()])
def test_the_least_loss_is_the_perfect_flows_loss(mixture, path):
    flow, data = mixture.flow(path), mixture.sample(40_000, seed=0, dtype=torch.float64)
    found, noise = diagnostics.least_loss(flow, data, nodes=5, probes=1), torch.randn_like(data)
    for t, value in zip(found.times.tolist(), found.values.tolist(), strict=True):
        _, alpha, beta, dalpha, dbeta = path.at(t)
        miss = dalpha * data + dbeta * noise - flow.velocity(alpha * data + beta * noise, t)
        assert value == pytest.approx(miss.square().sum(dim=1).mean().item(), rel=0.03)


def test_the_mixtures_entropy(mixture):
    expected = -mixture.log_prob(mixture.sample(10**6, seed=0, dtype=torch.float64)).mean().item()
    flow = mixture.flow(rf.Spherical(), "data")
    assert_within(diagnostics.entropy(flow, (ROWS, 2), probes=2, seed=0), expected)


@pytest.mark.parametrize(("path", "prediction"), [(rf.Straight(), "velocity"), (rf.Slerp(2), "v")])
def test_the_published_kl_divergence(path, prediction):
    first, second = rf.GaussianMixture([1], [[0]], 1), rf.GaussianMixture([1], [[1]], 0.5)
    data = first.sample(40_000, seed=0)
    found = diagnostics.kl_divergence(first.flow(), second.flow(path, prediction), data, seed=0)
    assert_within(found, 2.806852819)


def test_transport_cost_and_its_bound():
    cost = diagnostics.transport_cost(FLOW, (ROWS, D), seed=0)
    assert_within(cost, MEAN.square().sum().item() + D * (S - 1) ** 2)
    assert_within(diagnostics.transport_bound(FLOW, (ROWS, D), seed=0), 2 * S * math.sqrt(D))
    with pytest.raises(ValueError, match="for a straight flow"):
        diagnostics.transport_bound(LAW.flow(rf.Spherical()), (4, D))


def test_the_wasserstein_bound_covers_a_shift():
    assert diagnostics.wasserstein_bound(FLOW, DATA[:200] + 9, seed=0).value > 9 * math.sqrt(D)


@pytest.mark.parametrize("prediction", ["velocity", "noise"])
def test_the_mixtures_posterior_covariance(mixture, x0, prediction):
    t, u, variances = 0.35, torch.randn_like(x0), mixture.stds**2
    spreads = t**2 * variances + (1 - t) ** 2
    offsets = x0[:, None] - t * mixture.means
    logs = mixture.weights.log() - offsets.square().sum(dim=2) / spreads / 2 - spreads.log()
    weights, means = (
        logs.softmax(dim=1),
        mixture.means + (t * variances / spreads)[:, None] * offsets,
    )
    means = means - (weights[:, :, None] * means).sum(dim=1, keepdim=True)
    expected = (weights @ (variances * (1 - t) ** 2 / spreads))[:, None] * u
    expected += torch.einsum("rk,rki,rkj,rj->ri", weights, means, means, u)
    with torch.inference_mode():
        found = diagnostics.posterior_covariance(mixture.flow(prediction=prediction), x0, t, u)
    torch.testing.assert_close(found, expected)


def test_a_wider_source_is_taken_into_account():
    def flow_to(std):
        def net(x, t):
            t = t[:, None]
            return x * (t * std**2 - 4 * (1 - t)) / ((t * std) ** 2 + 4 * (1 - t) ** 2)

        return rf.Flow(net, source=torch.distributions.Normal(0.0, 2.0), dtype=torch.float64)

    flow, data, u = flow_to(1.0), torch.randn(20_000, 1), torch.ones(2, 1, dtype=torch.float64)
    torch.testing.assert_close(diagnostics.posterior_covariance(flow, u, 0.5, u), 0.8 * u)
    assert_within(diagnostics.least_loss(flow, data), math.pi)
    assert_within(diagnostics.entropy(flow, (4, 1)), stats.norm.entropy())
    assert_within(diagnostics.kl_divergence(flow, flow_to(0.5), data, seed=0), 1.5 - math.log(2))
    with pytest.raises(ValueError, match="same source"):
        diagnostics.kl_divergence(flow, rf.Flow(flow.net), data)


def test_curvature_of_a_gaussian():
    x, t = DATA[:8], 0.3
    expected = S**2 / sigma(t) ** 4 * (x - t * MEAN)
    torch.testing.assert_close(diagnostics.curvature(FLOW, x, t), expected)


@each_interpolation
def test_curvature_in_float32(mixture, x0, interpolation):
    single, double = (
        diagnostics.curvature(mixture.flow(interpolation), x, 0.6005) for x in (x0.float(), x0)
    )
    torch.testing.assert_close(single.double(), double, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("segments", [100, 333, 1000, 4000])
@pytest.mark.parametrize("prediction", ["noise", "data"])
def test_a_table_has_the_curvature_of_the_curve_that_it_samples(segments, prediction):
    curve = rf.VariancePreserving()
    times = 1 - torch.arange(1, segments + 1).double() / segments
    table, t = rf.Tabulated(curve.at(times).alpha ** 2), (segments // 2 + 0.5) / segments
    net = LAW.flow(curve, prediction).net
    ours, exact = (
        diagnostics.curvature(rf.Flow(net, path, prediction), DATA[:8], t)
        for path in (table, curve)
    )
    assert (ours - exact).norm() < 0.01 * exact.norm()


def test_curvature_follows_the_networks_own_clock_and_cond():
    net, x, cond = SmallNet().double(), torch.randn(2, 8).double(), {"y": torch.arange(2)}
    flow = rf.Flow(lambda x, t, y: net(x, t / 500, y), time=DDPM.timestep).convert(rf.Spherical())
    t, step = 0.5, 1e-4  # The network's time is a whole number there.
    v = flow.velocity(x, t, cond)
    ahead, behind = (flow.velocity(x + h * v, t + h, cond) for h in (step, -step))
    expected = (ahead - behind).detach() / (2 * step)
    found = diagnostics.curvature(flow, x, t, cond=cond)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("path", [rf.Straight(), rf.Spherical()])
def test_the_monotone_step_is_the_last_that_keeps_points_in_order(path):
    flow = rf.GaussianMixture([1, 1], [[-1], [1]], 0).flow(path)
    x, step = torch.linspace(-9, 9, 99).double()[:, None], diagnostics.monotone_step(flow, 0.6)
    least = [(x + f * step * flow.velocity(x, 0.6)).diff(dim=0).min() for f in (0.99, 1.01)]
    assert least[0] > 0 > least[1]


def test_plots_show_the_numbers(tmp_path):
    pytest.importorskip("matplotlib").use("agg")
    profile = diagnostics.straightness(FLOW, (50, D), nodes=5)
    axes = diagnostics.plot(profile, labels=["cost in $ and $^"])
    assert axes.lines[0].get_ydata().tolist() == profile.values.tolist()
    axes.figure.savefig(tmp_path / "profile.png")
    for shape in [(7,), (7, 1), (7, 3, 2)]:
        trajectory = rf.trajectory(rf.Flow(lambda x, t: x), shape, steps=3)
        lines = diagnostics.plot_trajectories(trajectory).lines
        assert len(lines) == 7
        first = trajectory.states[:, 0].reshape(4, -1)
        assert lines[0].get_ydata().tolist() == first[:, :2][:, -1].tolist()


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="2 rows or more"):
        diagnostics.straightness(FLOW, (1, D))
    with pytest.raises(ValueError, match="nodes must be"):
        diagnostics.least_loss(FLOW, DATA, nodes=0)
    with pytest.raises(TypeError, match="data must be a tensor"):
        diagnostics.least_loss(FLOW, (8, D))
    with pytest.raises(ValueError, match="deformed flow"):
        diagnostics.least_loss(FLOW.deform(lambda x, t: x, lambda x, t: x), DATA)
    with pytest.raises(ValueError, match="says nothing about the data"):
        diagnostics.posterior_covariance(FLOW, DATA, 0, DATA)


def test_a_hidden_gradient_is_refused_and_differences_serve_it():
    hidden, x = rf.Flow(lambda x, t: FLOW.net(x, t).detach()), DATA[:64]
    for measure in [
        partial(diagnostics.least_loss, data=x, nodes=3, seed=0),
        partial(diagnostics.entropy, start=x, nodes=3),
        partial(diagnostics.mean_curvature, start=x, nodes=3),
        partial(diagnostics.posterior_covariance, x=x, t=0.4, u=x),
        lambda flow, **o: rf.divergence(partial(flow.velocity, t=0.4), x, **o),
        lambda flow, **o: rf.log_prob(
            flow.tilt_by(lambda x: x[:, 0], jacobian=False), x, steps=2, **o
        ),
    ]:
        with pytest.raises(ValueError, match="autograd cannot follow"):
            measure(hidden)
        ours, exact = measure(hidden, estimator="stein"), measure(FLOW)
        torch.testing.assert_close(
            *(getattr(v, "value", v) for v in (ours, exact)), rtol=1e-4, atol=0
        )


@pytest.mark.parametrize("t", [0.2, 0.199, 0.201, 0.8])
def test_a_difference_in_time_stays_on_its_side_of_an_interval_of_guidance(t):
    flow = rf.Flow(SmallNet().double()).guide(3.0, null={"y": 0}, interval=(0.2, 0.8))
    x, cond = torch.randn(2, 8).double(), {"y": torch.tensor([1, 2])}
    pair = (diagnostics.curvature(flow, x, t, estimator=e, cond=cond) for e in ("stein", "jvp"))
    torch.testing.assert_close(*pair, rtol=0, atol=0.01)


def test_a_tuned_method_is_refused_by_name():
    method = rf.Tuned(rf.Straight(), [0, 1], [[1, 1]])
    for measure in (
        rf.log_prob,
        rf.sample_with_log_prob,
        diagnostics.straightness,
        diagnostics.wasserstein_bound,
    ):
        with pytest.raises(ValueError, match="fitted to the end points"):
            measure(FLOW, DATA, method=method)
