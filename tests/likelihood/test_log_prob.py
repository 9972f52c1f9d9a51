import math
import threading
from functools import partial

import pytest
import torch
from torch.distributions import MultivariateNormal, Normal

import rfkern as rf
from tests.support import DETERMINISTIC, PREDICTIONS, SmallNet, each_interpolation, tilted

close = torch.testing.assert_close
RK4 = {"steps": 24, "method": rf.RK4()}


def standard_log_prob(x):
    return Normal(0.0, 1.0).log_prob(x).flatten(1).sum(dim=1)


def test_the_published_value(mixture, target):
    flow, x = mixture.flow(device=target.device), torch.tensor([[0.3, -0.4]], dtype=torch.float64)
    found = rf.log_prob(flow, x, backend=target.backend, steps=32, method=rf.RK4())
    assert found.value.item() == pytest.approx(-2.881075690, abs=2e-6)
    assert found.stderr.item() == 0
    assert found.bits_per_dim.item() == pytest.approx(2.881075690 / 2 / math.log(2), abs=2e-6)


@each_interpolation
@pytest.mark.parametrize("prediction", PREDICTIONS)
def test_every_reading_gives_the_mixtures_density(mixture, x0, interpolation, prediction):
    flow = mixture.flow(interpolation, prediction)
    # A start short of pure noise misses α·E[X1] of the mean, and a stop short of data blurs it.
    cut = interpolation.at(flow.span.start).alpha > 0 or flow.span.last_call < 1
    scale = interpolation.at(1.0).alpha  # Of the data at t = 1.
    found = rf.log_prob(flow, scale * x0, steps=32, method=rf.RK4())
    close(
        found.value + 2 * math.log(scale), mixture.log_prob(x0), rtol=0, atol=0.03 if cut else 2e-4
    )


@pytest.mark.parametrize(
    ("method", "order"), list(zip(DETERMINISTIC, [1, 1, 2, 2, 4, 2], strict=True)), ids=repr
)
@pytest.mark.parametrize("forward", [False, True])
def test_each_method_keeps_its_order(mixture, x0, method, order, forward):
    flow = mixture.flow(rf.Spherical())

    def error(steps):
        if forward:
            x, found = rf.sample_with_log_prob(flow, x0, steps=steps, method=method)
        else:
            x, found = x0, rf.log_prob(flow, x0, steps=steps, method=method)
        return (found.value - mixture.log_prob(x)).square().mean().sqrt()

    assert math.log2(error(24) / error(48)) > order - 0.25


@pytest.mark.parametrize(
    ("path", "method", "name"),
    [
        (rf.Straight(), rf.Midpoint(), "midpoint"),
        (rf.Straight(), rf.NaturalEuler(), "euler"),
        (rf.Straight(), rf.Heun(), "heun2"),
        (rf.Spherical(), rf.Euler(), "euler"),
    ],
)
def test_exact_mode_equals_flow_matchings(path, method, name):
    solver = pytest.importorskip("flow_matching.solver")
    net, x = SmallNet().double(), torch.randn(5, 8, dtype=torch.float64)
    noise, theirs = solver.ODESolver(lambda x, t: net(x, t.expand(len(x)))).compute_likelihood(
        x, standard_log_prob, 1 / 8, name, time_grid=x.new_tensor([1, 0]), exact_divergence=True
    )
    ours = rf.log_prob(rf.Flow(net, path), x, steps=8, method=method, probes="exact")
    close(ours.noise, noise, rtol=0, atol=1e-12)
    close(ours.value, theirs.double(), rtol=0, atol=1e-11)


def test_samples_are_those_of_sample_and_come_with_their_density(mixture):
    flow = mixture.flow(rf.Slerp(2.0), dtype=torch.float64)
    x, found = rf.sample_with_log_prob(flow, (32, 2), seed=4, **RK4)
    close(x, rf.sample(flow, (32, 2), seed=4, **RK4))
    close(found.noise, rf.noise((32, 2), seed=4, dtype=torch.float64))
    close(found.value, mixture.log_prob(x), rtol=0, atol=2e-4)


def test_converted_and_tilted_flows_with_an_eta_for_each_row(mixture, x0):
    aim, etas = torch.tensor([[1.0, 2.0]], dtype=torch.float64), [0.0, 0.7, 2.0, 0.7]
    flow = mixture.flow().convert(rf.Spherical()).tilt(aim, etas)
    expected = [tilted(mixture, aim, eta).log_prob(x0[i : i + 1]) for i, eta in enumerate(etas)]
    close(rf.log_prob(flow, x0[:4], **RK4).value, torch.cat(expected), rtol=0, atol=2e-4)


@pytest.mark.parametrize("estimator", ["vjp", "jvp", "stein"])
@pytest.mark.parametrize("interval", [(0, 1), (0.3, 0.7)])
def test_a_guided_flow_has_the_density_of_its_velocity(estimator, interval):
    net, x = SmallNet().double(), torch.randn(3, 8, dtype=torch.float64)
    cond, null = {"y": torch.arange(3)}, {"y": torch.tensor([3])}
    guided = rf.Flow(net).guide([1.0, 2.0, 5.0], null=null, interval=interval)
    plain = rf.Flow(lambda x, t: guided.velocity(x, t, cond))
    found = rf.log_prob(guided, x, steps=5, cond=cond, estimator=estimator)
    close(found.value, rf.log_prob(plain, x, steps=5).value)


def test_a_flow_tilted_by_a_reward_keeps_its_mass(mixture):
    flow = mixture.flow().tilt_by(lambda x: -0.2 * (x - 1).square().sum(dim=1))
    line = torch.linspace(-5, 5, 40, dtype=torch.float64)
    found = rf.log_prob(flow, torch.cartesian_prod(line, line), steps=10, method=rf.RK4())
    assert found.value.exp().sum() * (line[1] - line[0]) ** 2 == pytest.approx(1, abs=3e-3)


@pytest.mark.parametrize("dense", [False, True])
def test_a_gaussian_source(dense):
    mean, factor = torch.tensor([1.0, -2.0]), torch.tensor([[2.0, 0], [0.7 * dense, 0.5]])
    law = MultivariateNormal(mean, scale_tril=factor)
    source = law if dense else Normal(mean, factor.diagonal())
    flow = rf.Flow(lambda x, t: torch.ones_like(x), source=source)
    x, found = rf.sample_with_log_prob(flow, (6, 2), steps=2, seed=0)
    close(x, rf.sample(flow, (6, 2), steps=2, seed=0))
    close(found.value, law.log_prob(x - 1))
    close(rf.log_prob(flow, x, steps=2).value, law.log_prob(x - 1))


def coupled(width, rows):
    """v = Ax, some data, and its density."""
    matrix = torch.randn(width, width, dtype=torch.float64) / math.sqrt(width) / 2
    x = torch.randn(rows, width, dtype=torch.float64)
    return rf.Flow(lambda x, t: x @ matrix.T), x, matrix.trace()


def test_stderr_is_calibrated_and_falls_as_probes_are_redrawn():
    flow, x, trace = coupled(24, 3000)
    spreads = []
    for steps in (16, 64):
        found = rf.log_prob(flow, x, steps=steps, seed=0)
        errors = found.value - (standard_log_prob(found.noise) - trace)
        assert (errors.abs() < 2 * found.stderr).double().mean() == pytest.approx(0.945, abs=0.02)
        spreads.append(errors.square().mean().sqrt())
    assert spreads[0] / spreads[1] == pytest.approx(2, rel=0.06)


def test_a_rows_estimate_depends_on_its_own_seed_alone(target):
    net = SmallNet().to(target.device)
    x, options = torch.randn(3, 8), {"steps": 3, "probes": 2}
    batch = rf.log_prob(rf.Flow(net), x, seed=[5, 6, 7], backend=target.backend, **options)
    alone = rf.log_prob(rf.Flow(net.cpu()), x[1:2], seed=6, **options)
    close(batch.value[1:2].cpu(), alone.value)
    close(batch.stderr[1:2].cpu(), alone.stderr)


def test_a_call_with_no_weight_in_the_sum_is_not_differentiated():
    seen = []
    flow = rf.Flow(lambda x, t: (seen.append(x.requires_grad), -x)[1])
    rf.log_prob(flow, torch.zeros(1, 2), steps=3)
    assert seen == [False, True] * 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_image_shaped_input_under_inference_mode(dtype):
    flow = rf.Flow(lambda x, t, rate: rate[:, None, None, None] * x, dtype=dtype)
    with torch.inference_mode():
        x = torch.randn(2, 3, 8, 8).to(memory_format=torch.channels_last)
        found = rf.log_prob(flow, x, cond={"rate": torch.tensor([0.5], dtype=dtype)}, **RK4)
    expected = standard_log_prob(x * math.exp(-0.5)) - 0.5 * 192
    close(found.value, expected, rtol=1e-6 if dtype == torch.float32 else 5e-4, atol=0)


def test_a_field_that_ignores_x():
    x = torch.randn(3, 40)
    found = rf.log_prob(rf.Flow(lambda x, t: t[:, None].expand_as(x)), x, steps=4)
    close(found.value, standard_log_prob(x - 0.5))


def settings():
    return torch.backends.cuda.flash_sdp_enabled(), torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("estimator", ["vjp", "jvp"])
@pytest.mark.parametrize("grad", [False, True])
def test_through_attention_it_is_the_maps_own_determinant(estimator, grad):
    layer = (
        torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True, norm_first=True).double().eval()
    )
    flow, x = rf.Flow(lambda x, t: layer(x) / 2), torch.randn(1, 3, 4, dtype=torch.float64)
    before, options = settings(), {"steps": 6, "method": rf.RK4()}
    found = rf.log_prob(flow, x, estimator=estimator, grad=grad, **options)
    if grad:
        found.value.sum().backward()
    assert settings() == before
    jacobian = torch.autograd.functional.jacobian(partial(rf.invert, flow, grad=True, **options), x)
    expected = standard_log_prob(found.noise) + jacobian.view(12, 12).logdet()
    close(found.value, expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("probes", ["exact", 2])
def test_the_gradient_in_the_weights_and_in_x(probes):
    rate = torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
    x = torch.randn(4, 5, dtype=torch.float64, requires_grad=True)
    found = rf.log_prob(rf.Flow(lambda x, t: rate * x), x, probes=probes, grad=True, **RK4)
    expected = standard_log_prob(x * (-rate).exp()) - 5 * rate
    close(*(torch.autograd.grad(v.sum(), (rate, x)) for v in (found.value, expected)))


def test_the_weights_get_no_gradient_unless_asked():
    net = SmallNet()
    assert not rf.log_prob(rf.Flow(net), torch.randn(2, 8), steps=2).value.requires_grad
    assert all(weight.grad is None for weight in net.parameters())


def test_memory_does_not_grow_with_the_steps():
    def peak(steps):
        flow, x = rf.Flow(lambda x, t: x.sin()), torch.zeros(8, 4096)
        with torch.profiler.profile(profile_memory=True) as profile:
            rf.log_prob(flow, x, steps=steps)
        changes = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
        changes.sort(key=lambda event: event.start_ns())
        return torch.tensor([event.nbytes() for event in changes]).cumsum(0).max()

    assert peak(40) < peak(4) + 8 * 4096


def test_threads_share_a_sampler():
    flow, x, _ = coupled(20, 4)
    sampler, results = rf.Sampler(flow, steps=20), {}

    def work(seed):
        results[seed] = sampler.log_prob(x, seed=seed, estimator="vjp").value

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(4)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert all(
        torch.equal(results[seed], sampler.log_prob(x, seed=seed).value) for seed in range(4)
    )


def test_an_empty_batch():
    found = rf.log_prob(rf.Flow(lambda x, t: x), torch.zeros(0, 3), steps=2)
    assert found.value.shape == found.stderr.shape == (0,)


def test_what_has_no_likelihood_is_refused(mixture, x0):
    flow = mixture.flow()
    for function in (rf.log_prob, rf.sample_with_log_prob):
        with pytest.raises(ValueError, match="needs a deterministic method"):
            function(flow, x0, steps=4, method=rf.Ancestral())
        with pytest.raises(ValueError, match="determinant of its map"):
            function(flow.deform(lambda x, t: 2 * x, lambda x, t: x / 2), x0, steps=4)
        with pytest.raises(ValueError, match="autograd cannot follow"):
            function(rf.Flow(torch.no_grad()(lambda x, t: -x)), x0, steps=4)


def test_a_derivative_that_is_not_finite_names_its_row():
    with pytest.raises(rf.NonFiniteError, match="log density of row 1"):
        rf.log_prob(rf.Flow(lambda x, t: x.abs().sqrt()), torch.tensor([[9.0], [0.0]]), steps=2)


def test_a_reused_output_buffer_keeps_no_graph():
    buffer, x = torch.empty(3, 2), torch.randn(3, 2)
    found = rf.log_prob(rf.Flow(lambda x, t: buffer.copy_(x.sin())), x, steps=4)
    close(found.value, rf.log_prob(rf.Flow(lambda x, t: x.sin()), x, steps=4).value)
    assert buffer.grad_fn is None


def test_a_reward_through_attention():
    def net(x, t):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x)

    flow, x = rf.Flow(net).tilt_by(lambda x: x.sum(dim=(1, 2, 3))), torch.randn(2, 1, 3, 4).double()
    close(*(rf.log_prob(flow, x, steps=2, estimator=e).value for e in ("vjp", "stein")))
