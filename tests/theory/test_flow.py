import functools

import pytest
import torch

import rfkern as rf
from rfkern.theory.networks import row_sums
from tests.support import PREDICTIONS, each_interpolation

X = torch.tensor([[0.3, -0.4]], dtype=torch.float64)


@pytest.mark.parametrize("prediction", PREDICTIONS)
@pytest.mark.parametrize(
    ("interpolation", "velocity", "divergence"),
    [
        (rf.Straight(), [1.269710146, -0.117198848], -0.5324262),
        (rf.Spherical(), [1.601451147, -0.385800065], 0.6861456),
    ],
)
def test_golden_values(mixture, prediction, interpolation, velocity, divergence):
    flow = mixture.flow(interpolation, prediction)
    assert flow.velocity(X, 0.35)[0].tolist() == pytest.approx(velocity, abs=1e-9)
    jacobian = torch.autograd.functional.jacobian(lambda x: flow.velocity(x, 0.35), X)
    assert jacobian.view(2, 2).trace().item() == pytest.approx(divergence, abs=1e-7)


def test_golden_density(mixture):
    assert mixture.log_prob(X).item() == pytest.approx(-2.881075690, abs=1e-9)


@each_interpolation
@pytest.mark.parametrize("prediction", PREDICTIONS)
def test_each_output_is_read_back_as_the_pair_that_made_it(interpolation, prediction):
    data, noise = torch.randn(2, 5, 3, dtype=torch.float64)
    _, alpha, beta, dalpha, dbeta = interpolation.at(0.4)
    velocity = dalpha * data + dbeta * noise
    output = {
        "velocity": velocity,
        "reverse_velocity": -velocity,
        "data": data,
        "noise": noise,
        "v": alpha * noise - beta * data,
        "score": -noise / beta,
    }[prediction]
    read = rf.Flow(lambda x, t: output, interpolation, prediction).predict(
        alpha * data + beta * noise, 0.4
    )
    torch.testing.assert_close(
        (read.data, read.noise, read.velocity, read.score), (data, noise, velocity, -noise / beta)
    )


@each_interpolation
def test_the_mixtures_score_is_the_gradient_of_its_marginal(mixture, interpolation, x0):
    _, alpha, beta, _, _ = interpolation.at(0.6)
    stds = ((alpha * mixture.stds) ** 2 + beta**2).sqrt()
    marginal = rf.GaussianMixture(mixture.weights, alpha * mixture.means, stds)
    gradient = torch.func.grad(lambda x: marginal.log_prob(x).sum())(x0)
    torch.testing.assert_close(mixture.flow(interpolation).predict(x0, 0.6).score, gradient)


def test_the_mixtures_samples_have_its_moments(mixture):
    samples = mixture.sample(200_000, seed=0, dtype=torch.float64)
    mean = mixture.weights @ mixture.means
    square = mixture.weights @ (mixture.means**2 + mixture.stds[:, None] ** 2)
    torch.testing.assert_close(samples.mean(0), mean, atol=0.015, rtol=0)
    torch.testing.assert_close((samples**2).mean(0), square, atol=0.03, rtol=0)


def test_a_mixture_with_no_spread_flows_onto_its_points():
    images = torch.randn(5, 1, 2, 2)
    samples = rf.sample(
        rf.GaussianMixture([1] * 5, images, 0).flow(), (50, 1, 2, 2), steps=50, seed=0
    )
    assert (samples[:, None] - images).flatten(2).norm(dim=2).amin(dim=1).max() < 1e-4


@each_interpolation
def test_a_time_for_each_row(mixture, interpolation, x0):
    flow, times = mixture.flow(interpolation, "noise"), torch.linspace(0.1, 0.9, len(x0)).double()
    alone = [flow.velocity(x[None], t.item()) for x, t in zip(x0, times, strict=True)]
    torch.testing.assert_close(flow.velocity(x0, times), torch.cat(alone))


def test_the_network_gets_its_own_time_and_dtype_and_a_full_cond():
    seen = []

    def net(x, t, y):
        seen.append((x.dtype, t.dtype, t.tolist(), y.tolist()))
        return x.mul_(2)

    x = torch.ones(2, 3)
    flow = rf.Flow(net, time=lambda t: 1000 * (1 - t), dtype=torch.bfloat16)
    velocity = flow.velocity(x, 0.001, {"y": torch.tensor([4])})
    assert seen == [(torch.bfloat16, torch.float32, [999, 999], [4, 4])]
    torch.testing.assert_close(velocity, 2 * x)


def test_dtype_comes_from_the_weights_behind_a_method_or_a_partial():
    module = torch.nn.Linear(2, 2).double()
    for net in (module, module.forward, functools.partial(module.forward)):
        assert rf.Flow(net).placement(torch.ones(1))[0] == torch.float64


@pytest.mark.parametrize(
    ("interpolation", "prediction", "t", "message"),
    [
        (rf.Straight(), "noise", 0, "says nothing at t=0"),
        (rf.Straight(), "data", 1, "says nothing at t=1"),
        (rf.VariancePreserving(), "noise", 1, "velocity of this interpolation is infinite"),
        (rf.Straight(), "velocity", 500, "t must be from 0 to 1"),
        (rf.Straight(), "velocity", torch.zeros(3), "t has shape"),
    ],
)
def test_a_velocity_that_does_not_exist_is_refused(interpolation, prediction, t, message):
    with pytest.raises(ValueError, match=message):
        rf.Flow(lambda x, t: x, interpolation, prediction).velocity(X, t)


def test_bad_flows_are_refused_and_a_flow_cannot_change():
    with pytest.raises(ValueError, match="prediction must be one of"):
        rf.Flow(print, prediction="epsilon")
    with pytest.raises(TypeError, match=r"instance such as rfkern.Straight\(\)"):
        rf.Flow(print, rf.Straight)
    with pytest.raises(AttributeError, match="immutable"):
        rf.Flow(print).net = max


def test_a_velocity_compiles_whole_for_any_number_of_times():
    flow, x = rf.Flow(lambda x, t: t[:, None] * x, rf.Spherical(), "v"), torch.randn(3, 2)
    compiled = torch.compile(lambda x, t: flow.velocity(x, t), fullgraph=True, backend="aot_eager")
    for t in [k / 12 for k in range(12)]:
        torch.testing.assert_close(compiled(x, t), -torch.pi / 2 * t * x)


@pytest.mark.parametrize(
    "shape", [(0, 3), (5, 0), (7,), (2000, 1), (2000, 3), (2000, 2, 2), (9, 3)]
)
def test_row_sums_of_short_rows_and_of_others(shape):
    x = torch.randint(-9, 9, shape).double().requires_grad_()
    sums = row_sums(x)
    assert sums.tolist() == [float(row.sum()) for row in x.detach()]
    assert torch.equal(torch.autograd.grad(sums.sum(), x)[0], torch.ones_like(x))
