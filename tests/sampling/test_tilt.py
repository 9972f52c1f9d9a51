"""Gaussian tilting, against the tilted mixture, which is again a mixture."""

import itertools
import math

import pytest
import scipy.stats
import torch
from torch.distributions import Normal
from torch.testing import assert_close

import rfkern as rf
from rfkern import ops
from tests.support import DDPM, PREDICTIONS, each_interpolation, each_method, tilted

F64 = {"dtype": torch.float64}
AIM = torch.tensor([[1.0, 2.0]], **F64)
ETAS = [1e-3, 0.1, 0.7, 30, 1e3]
EXACT = {"atol": 1e-9, "rtol": 0}


@pytest.mark.parametrize(
    ("interpolation", "velocity"),
    [(rf.Straight(), [1.361125367, 0.842644256]), (rf.Spherical(), [1.783156507, 0.684817399])],
)
def test_golden_values(mixture, interpolation, velocity):
    flow = mixture.flow(interpolation).tilt(AIM, 0.7)
    assert flow.velocity(torch.tensor([[0.3, -0.4]], **F64), 0.35)[0].tolist() == pytest.approx(
        velocity, abs=1e-9
    )


@pytest.mark.parametrize("eta", ETAS)
@pytest.mark.parametrize("path", [rf.Straight(), rf.Spherical()], ids=repr)
def test_the_velocity_is_exact_from_end_to_end_on_every_back_end(mixture, x0, target, path, eta):
    flow, exact = (
        mixture.flow(path, device=target.device).tilt(AIM, eta),
        tilted(mixture, AIM, eta).flow(path),
    )
    options = {"method": rf.Euler(), "backend": target.backend}
    for t in (0, 0.35, 0.9, 1):
        velocity = exact.velocity(x0, t)
        assert_close(flow.velocity(x0, t).cpu(), velocity, **EXACT)
        # One Euler step, backwards from t = 1, shows the velocity as the kernel computes it.
        if t < 1:
            stepped = rf.sample(flow, x0, steps=[t, 1], **options).cpu()
            assert_close((stepped - x0) / (1 - t), velocity, **EXACT)
        else:
            assert_close(x0 - rf.invert(flow, x0, steps=1, **options).cpu(), velocity, **EXACT)


@each_interpolation
@pytest.mark.parametrize("prediction", PREDICTIONS)
def test_every_interpolation_and_prediction(mixture, x0, interpolation, prediction):
    flow = mixture.flow(interpolation, prediction).tilt(AIM, 2.0)
    exact = tilted(mixture, AIM, 2.0).flow(interpolation, prediction)
    for t in (0.3, torch.linspace(0.02, 0.98, 16, **F64)):
        assert_close(flow.velocity(x0, t), exact.velocity(x0, t), **EXACT)
    options = {"steps": 5, "method": rf.Heun()}
    assert_close(rf.sample(flow, x0, **options), rf.sample(exact, x0, **options), **EXACT)


@each_method
def test_every_method_with_a_target_and_an_eta_for_each_row(mixture, target, method):
    aims, etas = torch.randn(5, 2, **F64), [0.5, 0, 40, 0.5, 2]
    flow = mixture.flow(rf.Spherical(), device=target.device, **F64).tilt(aims, etas)
    together = target.sample(flow, (5, 2), steps=3, method=method, seed=range(5))
    for row, eta in enumerate(etas):
        exact = tilted(mixture, aims[row], eta).flow(rf.Spherical(), **F64)
        assert_close(
            together[row, None], rf.sample(exact, (1, 2), steps=3, method=method, seed=row)
        )


@each_method
def test_many_short_rows_with_shuffled_etas_each_get_their_own(method):
    flow, aim = rf.Flow(lambda x, t: x.sin() + t[:, None], **F64), torch.randn(1, 5, **F64)
    etas = torch.tensor([-0.2, 0, 0.5, 3], **F64)[torch.randint(4, (1500,))]
    options = {"start": (1500, 5), "steps": 4, "method": method, "seed": 1}
    together = rf.sample(flow.tilt(aim, etas), **options)
    for eta in etas.unique():
        alike = rf.sample(flow.tilt(aim, eta.item()), **options)
        assert_close(together[etas == eta], alike[etas == eta])


@pytest.mark.parametrize("width", [2, 7, 64])
def test_equal_etas_for_each_row_are_one_eta(target, width):
    flow, aim = target.flow(lambda x, t: x.sin() + t[:, None]), torch.randn(1, width)
    options = {"steps": 3, "method": rf.Ancestral(), "seed": 1}
    expected = rf.sample(rf.Flow(flow.net).tilt(aim, 0.5), (9, width), **options)
    for eta in (0.5, [0.5] * 9):
        assert_close(target.sample(flow.tilt(aim, eta), (9, width), **options), expected)


@pytest.mark.parametrize("method", [rf.Multistep(), rf.NaturalSDE(2)], ids=repr)
def test_the_samples_have_the_tilted_law(mixture, method):
    samples = rf.sample(
        mixture.flow().tilt(AIM, 0.3), (10_000, 2), steps=200, method=method, seed=0
    )
    exact = tilted(mixture, AIM, 0.3).sample(100_000, seed=0)
    for axis in range(2):
        assert scipy.stats.ks_2samp(samples[:, axis], exact[:, axis]).pvalue > 0.01


def test_it_composes_with_itself_guidance_and_conversion_in_any_order(mixture, x0):
    def net(x, t, y):
        return mixture.flow().net(x, t) + y[:, None] * x.cos()

    transforms = [
        lambda flow: flow.tilt(AIM, 0.5),
        lambda flow: flow.tilt(-x0, torch.linspace(0, 3, 16, **F64)),
        lambda flow: flow.guide(2, null={"y": torch.zeros(1)}),
        lambda flow: flow.convert(rf.Spherical()),
    ]
    eta = torch.linspace(0, 3, 16, **F64)[:, None]
    by_hand = rf.Flow(lambda x, t, y: net(x, t, 2 * y)).convert(rf.Spherical())
    by_hand, cond = (
        by_hand.tilt((0.5 * AIM - eta * x0) / (0.5 + eta), 0.5 + eta),
        {"y": torch.ones(1)},
    )
    for order in itertools.permutations(transforms):
        flow = rf.Flow(net)
        for transform in order:
            flow = transform(flow)
        assert_close(
            rf.sample(flow, x0, steps=3, cond=cond), rf.sample(by_hand, x0, steps=3, cond=cond)
        )


def test_a_converted_and_twice_tilted_flow_is_exact(mixture, x0):
    flow = mixture.flow(DDPM, "noise").tilt(AIM, 0.5).convert(rf.Straight()).tilt(-AIM, 0.2)
    exact = tilted(tilted(mixture, AIM, 0.5), -AIM, 0.2).flow()
    assert_close(flow.velocity(x0, 0.4), exact.velocity(x0, 0.4), **EXACT)


@pytest.mark.parametrize("mean", [0.0, -1.5])
def test_an_isotropic_source(mixture, x0, target, mean):
    def from_source(data):
        standard = rf.GaussianMixture(data.weights, data.means / 2, data.stds / 2).flow()
        source = Normal(torch.tensor(mean, **F64), 2.0)

        def net(x, t):
            return 2 * standard.net((x - (1 - t[:, None]) * mean) / 2, t) - mean

        return rf.Flow(net, source=source, device=target.device)

    flow, exact = from_source(mixture).tilt(AIM, 0.7), from_source(tilted(mixture, AIM, 0.7))
    assert_close(flow.velocity(x0, 0.3), exact.velocity(x0, 0.3), **EXACT)
    options = {"steps": 4, "method": rf.Ancestral(), "seed": 0}
    assert_close(target.sample(flow, x0, **options), target.sample(exact, x0, **options), **EXACT)


@pytest.mark.parametrize("eta", [-0.05, -1, -1000])
@pytest.mark.parametrize("prediction", ["velocity", "noise"])
def test_a_negative_eta_repels_and_stays_bounded(mixture, eta, prediction):
    flow, aim = mixture.flow(prediction=prediction), torch.tensor([[1.5, -0.5]])
    for steps in (2, 10, 99):  # With η = −1, t = 0.5 is the pole of the formula.
        plain, repelled = (
            rf.sample(f, (2000, 2), steps=steps, seed=0) for f in (flow, flow.tilt(aim, eta))
        )
        assert repelled.abs().max() < 25
    assert (repelled - aim).norm(dim=1).mean() > (plain - aim).norm(dim=1).mean()


def test_it_takes_no_launch_of_its_own(mixture):
    sampler = rf.Sampler(mixture.flow().tilt(AIM, [0.1, 2]), steps=10)
    request = sampler._request((2, 2), rf.runtime.request.Varying())
    assert (len(request.schedule.plan.stages), request.schedule.plan.planes) == (11, 1)


def test_a_nan_is_traced_to_its_row_and_step_when_rows_have_their_own_tables(target):
    def net(x, t, poison):
        return x.where(~(t >= poison)[:, None], math.nan)

    flow = target.flow(net).tilt(AIM, [0, 1e-12, 0])
    with pytest.raises(rf.NonFiniteError, match="row 1 stopped being finite in step 2"):
        target.sample(flow, (3, 2), steps=10, cond={"poison": torch.tensor([0.65, 0.15, 2])})


def test_the_gradient_reaches_the_target(mixture, x0):
    def samples(aim):
        return rf.sample(mixture.flow().tilt(aim, [0.5, 2]), x0[:2], steps=3, grad=True)

    assert torch.autograd.gradcheck(samples, AIM.clone().requires_grad_())


@each_interpolation
@pytest.mark.parametrize("prediction", PREDICTIONS)
@pytest.mark.parametrize(
    "eta", [0.7, -0.1, torch.linspace(-1, 5, 16, **F64)], ids=["one", "negative", "per row"]
)
def test_the_two_halves_give_the_tilted_flow_in_ones_own_loop(
    mixture, x0, interpolation, prediction, eta
):
    flow, x, grid = mixture.flow(interpolation, prediction), x0, [0.125, 0.5, 0.75, 1]
    reading = {"interpolation": interpolation, "prediction": prediction}
    for t, then in itertools.pairwise(grid):
        y, s = ops.tilt_input(x, t, AIM, eta, **reading)
        output = ops.tilt_output(
            x, flow.net(y, torch.as_tensor(s, **F64).expand(16)), t, AIM, eta, **reading
        )
        x = ops.natural_euler_step(x, output, t, then, **reading)
    assert_close(x, rf.sample(flow.tilt(AIM, eta), x0, steps=grid))


def test_the_two_halves_trace_as_one_graph():
    def velocity(x, t, aim):
        y, s = ops.tilt_input(x, t, aim, 0.7)
        return ops.tilt_output(x, y * s[:, None], t, aim, 0.7)

    arguments = torch.randn(3, 2), torch.tensor([0, 0.5, 1]), torch.randn(1, 2)
    expected = rf.Flow(lambda x, t: x * t[:, None]).tilt(arguments[2], 0.7).velocity(*arguments[:2])
    assert_close(torch.compile(velocity, fullgraph=True, backend="aot_eager")(*arguments), expected)


@pytest.mark.parametrize(
    ("tilt", "message"),
    [
        (lambda f: f.tilt(AIM[0], 1), r"target has shape \(2,\), but needs \(1, 2\)"),
        (lambda f: f.tilt(AIM * math.nan, 1), "target must be finite"),
        (lambda f: f.tilt(AIM, [1, 2]), "eta has 2 entries for 2000 rows"),
        (lambda f: f.tilt(AIM, math.inf), "eta must be finite"),
        (lambda f: f.tilt(AIM, torch.arange(2000.0)), "the limit is 1,024"),
        (lambda f: f.tilt(AIM, 1).tilt(-AIM, -1), "add up to 0"),
        (lambda f: f.deform(torch.add, torch.sub).tilt(AIM, 1), "Tilt it first"),
        (lambda f: rf.Flow(print, source=Normal(0, AIM[0])).tilt(AIM, 1), "one variance"),
    ],
)
def test_a_tilt_that_cannot_be_is_refused(tilt, message):
    with pytest.raises(ValueError, match=message):
        rf.sample(tilt(rf.Flow(print)), (2000, 2), steps=2)


def test_a_tilt_too_sharp_for_a_data_prediction_is_refused(mixture):
    flow = mixture.flow(prediction="data").tilt(torch.zeros(1, 2), 3e38)
    with pytest.raises(ValueError, match="eta is too large"):
        rf.sample(flow, (1, 2), steps=2)
