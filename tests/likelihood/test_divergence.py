import math

import numpy as np
import pytest
import torch

import rfkern as rf
from rfkern import ops

each_estimator = pytest.mark.parametrize("estimator", ["vjp", "jvp", "stein"])


def linear(width, dtype=torch.float64):
    matrix = torch.randn(width, width, dtype=dtype)
    return matrix, lambda x: (x.flatten(1) @ matrix.to(x).T).view(x.shape)


@each_estimator
@pytest.mark.parametrize(
    ("path", "expected"), [(rf.Straight(), -0.5324262), (rf.Spherical(), 0.6861456)]
)
def test_the_mixtures_divergence_is_its_closed_form(mixture, path, expected, estimator):
    x, flow = torch.tensor([[0.3, -0.4]], dtype=torch.float64), mixture.flow(path)
    found = rf.divergence(lambda x: flow.velocity(x, 0.35), x, estimator=estimator)
    assert found.value.item() == pytest.approx(expected, abs=1e-7)
    assert found.stderr.item() == 0


@each_estimator
@pytest.mark.parametrize("distribution", ["rademacher", "gaussian"])
def test_each_estimator_averages_the_public_probes(target, estimator, distribution):
    matrix, fn = linear(24)
    x = torch.randn(5, 2, 3, 4, dtype=torch.float64, device=target.device)
    options = {"seed": 3, "distribution": distribution}
    found = rf.divergence(
        fn, x, probes=7, estimator=estimator, chunk=3, backend=target.backend, **options
    )
    probes = ops.probes((7, 5, 24), dtype=torch.float64, **options)
    each = torch.einsum("pri,ij,prj->pr", probes, matrix, probes)
    torch.testing.assert_close(found.value.cpu(), each.mean(dim=0))
    torch.testing.assert_close(found.stderr.cpu(), each.std(dim=0) / math.sqrt(7))


@pytest.mark.parametrize("distribution", ["rademacher", "gaussian"])
def test_the_error_has_hutchinsons_variance_and_stderr_covers_it(distribution):
    matrix, fn = linear(40)
    x = torch.zeros(4000, 40, dtype=torch.float64)
    found = rf.divergence(fn, x, probes=64, distribution=distribution, seed=0)
    symmetric = (matrix + matrix.T) / 2
    diagonal = matrix.diagonal().square().sum() * (distribution == "rademacher")
    errors = found.value - matrix.trace()
    assert errors.square().mean().item() == pytest.approx(
        2 * (symmetric.square().sum() - diagonal).item() / 64, rel=0.07
    )
    assert (errors.abs() < 2 * found.stderr).double().mean() == pytest.approx(0.95, abs=0.015)


@each_estimator
@pytest.mark.parametrize("chunk", [None, 1, 7])
def test_exact_is_the_trace_in_chunks_of_any_size(estimator, chunk):
    matrix, fn = linear(30)
    x = torch.randn(30, 3, dtype=torch.float64).T
    found = rf.divergence(fn, x, probes="exact", estimator=estimator, chunk=chunk)
    torch.testing.assert_close(found.value, matrix.trace().expand(3))


def test_probes_share_one_forward_pass_in_bounded_batches():
    calls, batches = [], []

    def fn(x):
        calls.append(len(x))
        x.register_hook(lambda _: batches.append(1))
        return x.sin()

    rf.divergence(fn, torch.zeros(2, 2**12), probes=20, seed=0)
    assert (calls, len(batches)) == ([2], 3)


def test_one_probe_cannot_measure_its_error():
    found = rf.divergence(lambda x: 3 * x, torch.zeros(2, 50), probes=1)
    assert found.value.tolist() == [150, 150]
    assert found.stderr.isnan().all()


@each_estimator
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_field_may_edit_its_input_under_inference_mode(estimator, dtype):
    with torch.inference_mode():
        x = torch.zeros(3, 1000, dtype=dtype)
        found = rf.divergence(lambda x: x.mul_(2), x, estimator=estimator)
    torch.testing.assert_close(found.value, torch.full((3,), 2000.0), rtol=0.01, atol=0)
    assert not x.any()


@each_estimator
def test_a_field_that_ignores_x_has_none(estimator):
    weight = torch.nn.Parameter(torch.ones(4, 20))
    for fn in (lambda x: 2 * weight, torch.ones_like):
        assert not rf.divergence(fn, torch.randn(4, 20), estimator=estimator).value.any()


@pytest.mark.parametrize("estimator", ["vjp", "jvp"])
def test_a_hidden_gradient_is_refused_and_not_taken_for_zero(estimator):
    with pytest.raises(ValueError, match="estimator='stein'"):
        rf.divergence(lambda x: 2 * x.detach(), torch.randn(4, 3), estimator=estimator)


def test_stein_enters_what_autograd_cannot_even_with_a_reused_buffer():
    x, buffer = torch.randn(4, 3, dtype=torch.float64), np.empty((4, 3))
    found = rf.divergence(
        lambda x: torch.from_numpy(np.sin(x.numpy(), out=buffer)), x, estimator="stein"
    )
    torch.testing.assert_close(found.value, x.cos().sum(dim=1))


def test_a_backward_pass_that_cannot_be_batched_runs_probe_by_probe():
    class Tripled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 3 * x)
        backward = staticmethod(lambda ctx, grad: torch.from_numpy(3 * grad.numpy()))

    assert rf.divergence(Tripled.apply, torch.zeros(1, 5)).value.item() == 15


@each_estimator
@pytest.mark.parametrize("probes", ["exact", 3])
def test_the_gradient_is_there_when_asked_for(estimator, probes):
    weight = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
    x = torch.randn(4, 5, dtype=torch.float64, requires_grad=True)
    options = {"probes": probes, "estimator": estimator}
    assert not rf.divergence(lambda x: weight * x**2, x, **options).value.requires_grad
    rf.divergence(lambda x: weight * x**2, x, grad=True, **options).value.sum().backward()
    torch.testing.assert_close(weight.grad, 2 * x.sum())
    torch.testing.assert_close(x.grad, torch.full_like(x, 1.4))


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (3,), (3, 1)])
def test_degenerate_shapes(shape):
    found = rf.divergence(lambda x: 2 * x, torch.zeros(shape))
    assert found.value.tolist() == [2 * math.prod(shape[1:])] * shape[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"probes": 0}, "probes must be from 1"),
        ({"probes": "all"}, "a count or 'exact'"),
        ({"probes": 2.5}, "probes must be an integer"),
        ({"estimator": "hutch"}, "estimator must be"),
        ({"distribution": "normal"}, "distribution must be"),
        ({"sigma": 0.1}, "sigma is the step"),
        ({"chunk": 0}, "chunk must be"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rf.divergence(torch.sin, torch.zeros(2, 3), **options)


def test_an_output_of_another_shape_is_refused():
    with pytest.raises(ValueError, match=r"fn returned shape \(4,\)"):
        rf.divergence(lambda x: x[:, 0], torch.zeros(4, 1))


def test_probes_follow_the_rules_for_seeds_and_are_a_stream_of_their_own():
    gaussian = {"distribution": "gaussian"}
    assert torch.equal(
        ops.probes((2, 3, 9), seed=[4, 5, 6])[:, 1], ops.probes((2, 1, 9), seed=5)[:, 0]
    )
    draws = [
        rf.noise((1, 40_000), seed=1),
        *ops.probes((2, 1, 40_000), seed=1, **gaussian),
        ops.probes((1, 1, 40_000), seed=1, draw=torch.tensor(1), **gaussian)[0],
    ]
    assert (torch.cat(draws).cov() - torch.eye(4)).abs().max() < 0.03


@pytest.mark.parametrize("compiled", [False, True])
def test_the_ops_agree_have_a_gradient_and_trace_whole(compiled):
    def both(values, draw):
        made = ops.probes(values.shape, seed=2, draw=draw)
        return made, ops.probe_dot(values, seed=2, draw=draw)

    both = torch.compile(both, fullgraph=True, backend="aot_eager") if compiled else both
    values = torch.randn(2, 5000, 3).transpose(1, 2).requires_grad_()
    for draw in (0, 4, torch.tensor(6)):
        made, sums = both(values, draw)
        assert torch.equal(made, ops.probes(values.shape, seed=2, draw=int(draw)))
        torch.testing.assert_close(sums, (made * values).sum(dim=2), rtol=0, atol=2e-4)
        assert torch.equal(torch.autograd.grad(sums.sum(), values)[0], made)


@pytest.mark.parametrize(
    ("size", "dtype"), [(10.0, torch.bfloat16), (100.0, torch.bfloat16), (3e4, torch.float32)]
)
def test_steins_step_is_not_lost_beside_a_large_x(size, dtype):
    x = torch.full((2, 8), size, dtype=dtype)
    assert rf.divergence(lambda x: 2 * x, x, estimator="stein").value.tolist() == [16, 16]


def test_steins_step_suits_autocast():
    layer, x = torch.nn.Linear(6, 6), torch.randn(50, 6)
    with torch.autocast("cpu", torch.bfloat16):
        found = rf.divergence(layer, x, estimator="stein").value
    assert (found - layer.weight.trace()).abs().max() < 0.06


def test_forward_mode_through_a_transposed_group_norm():
    def fn(x):
        return torch.nn.functional.group_norm(x.transpose(1, 2), 2).transpose(1, 2).tanh()

    x = torch.randn(2, 3, 4, dtype=torch.float64)
    torch.testing.assert_close(*(rf.divergence(fn, x, estimator=e).value for e in ("jvp", "vjp")))


def test_a_network_that_the_user_compiled_and_trained():
    net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.LayerNorm(8), torch.nn.Linear(8, 4))
    compiled, x = torch.compile(net, backend="aot_eager"), torch.randn(3, 4)
    compiled(x.clone().requires_grad_().clone()).sum().backward()
    torch.testing.assert_close(rf.divergence(compiled, x).value, rf.divergence(net, x).value)


def test_forward_mode_through_a_change_of_memory_format():
    def fn(x):
        return x.contiguous(memory_format=torch.channels_last).sin()

    x = torch.randn(2, 2, 2, 3)
    torch.testing.assert_close(
        rf.divergence(fn, x, estimator="jvp").value, x.cos().sum(dim=(1, 2, 3))
    )
