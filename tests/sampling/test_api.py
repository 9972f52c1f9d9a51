"""`sample`, `trajectory` and `Sampler`: what they return, and what they leave alone."""

import copy
import gc
import pickle
import threading
import weakref
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import rfkern as rf

SDE = rf.NaturalSDE(2.0)


def decay(x, t):
    return -x


def test_bfloat16_does_not_stall(target):
    steps = 100 if target == ("triton", "cpu") else 1000
    times = []

    def net(x, t):
        assert (x.dtype, t.dtype) == (torch.bfloat16, torch.float32)
        times.append(t[0].item())
        return torch.ones_like(x)

    result = target.sample(target.flow(net), torch.ones(2, 3, dtype=torch.bfloat16), steps=steps)
    assert result.dtype == torch.bfloat16
    assert (result == 2).all()
    assert len(set(times)) == steps


def test_a_float64_network_has_float64_accuracy(target, x0):
    result = target.sample(target.flow(decay), x0, steps=20)
    torch.testing.assert_close(result, x0 * 0.95**20, rtol=1e-14, atol=0)


DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


@pytest.mark.parametrize("network", DTYPES)
@pytest.mark.parametrize("start", DTYPES)
def test_any_mix_of_dtypes(target, network, start):
    def net(x, t):
        assert x.dtype == network
        return torch.ones_like(x, dtype=start)

    flow = target.flow(net, dtype=network)
    result = target.sample(flow, torch.full((2, 5), 0.5, dtype=start), steps=4)
    torch.testing.assert_close(result, torch.full((2, 5), 1.5, dtype=start))
    assert target.sample(flow, (2, 5), steps=1).dtype == network


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (5,), (5, 1), (3, 7), (2, 3, 5, 7), (70_000, 1)])
def test_awkward_shapes(target, shape):
    x = torch.randn(shape)
    flow = target.flow(lambda x, t: t.view(-1, *[1] * (x.ndim - 1)).expand_as(x))
    torch.testing.assert_close(target.sample(flow, x, steps=4), x + 0.375)


LAYOUTS = {
    "transposed": lambda x: x.mT.contiguous().mT,
    "sliced": lambda x: x.repeat_interleave(2, dim=-1)[..., ::2],
    "offset": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "lazily negated": lambda x: torch._neg_view(-x),
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS.keys())
def test_any_layout_gives_the_contiguous_result(target, layout):
    x, options = torch.randn(2, 3, 4, 6), {"steps": 3, "method": SDE, "seed": 0}
    expected = target.sample(target.flow(decay), x, **options)
    result = target.sample(target.flow(lambda x, t: layout(-x)), layout(x), **options)
    torch.testing.assert_close(result, expected)
    assert result.stride() == torch.empty_like(layout(x)).stride()


def test_an_expanded_start(target):
    x = torch.randn(1, 5).expand(4, 5)
    torch.testing.assert_close(target.sample(target.flow(decay), x, steps=2), x / 4)


@pytest.mark.parametrize(
    "steps",
    [
        4,
        np.int32(4),
        torch.tensor(4),
        [0, 0.25, 0.5, 0.75, 1],
        (0.0, 0.25, 0.5, 0.75, 1.0),
        np.linspace(0, 1, 5),
        torch.linspace(0, 1, 5),
    ],
)
def test_steps_in_any_spelling(steps, x0):
    torch.testing.assert_close(rf.sample(rf.Flow(decay), x0, steps=steps), x0 * 0.75**4)


def test_cond_nests_and_shared_entries_are_expanded(target):
    def net(x, t, push, extra, label):
        assert label == "text"
        assert extra["pair"][1].shape == (3, 2)
        return push[:, None] + extra["pair"][0] + extra["pair"][1]

    pair = [torch.ones(3, 2), torch.full((1, 2), 10.0)]
    cond = {"push": torch.arange(3.0), "extra": {"pair": pair}, "label": "text"}
    result = target.sample(target.flow(net), torch.zeros(3, 2), steps=2, cond=cond)
    assert result.tolist() == [[11, 11], [12, 12], [13, 13]]


def test_trajectory_holds_every_state(target, x0):
    times, states = rf.trajectory(target.flow(decay), x0, steps=4, backend=target.backend)
    assert times.tolist() == [0, 0.25, 0.5, 0.75, 1]
    torch.testing.assert_close(states.cpu(), torch.stack([x0 * 0.75**k for k in range(5)]))


def test_a_callback_sees_each_step_and_may_keep_what_it_sees(target):
    flow, seen = target.flow(decay), []
    options = {"steps": 3, "method": SDE, "seed": 1, "backend": target.backend}
    result = rf.sample(flow, (3, 7), callback=lambda *args: seen.append(args), **options)
    times, states = rf.trajectory(flow, (3, 7), **options)
    assert [(step, t) for step, t, _ in seen] == list(enumerate(times[1:].tolist()))
    torch.testing.assert_close(torch.stack([x for _, _, x in seen]), states[1:])
    torch.testing.assert_close(result, rf.sample(flow, (3, 7), **options))


@pytest.mark.parametrize("callback", [lambda step, t, x: x + 1, lambda step, t, x: x.add_(1)])
def test_a_callback_may_change_the_state(target, callback):
    result = target.sample(target.flow(decay), torch.ones(2, 2), steps=2, callback=callback)
    assert (result == (0.5 + 1) * 0.5 + 1).all()


def test_progress_counts_network_calls(capsys):
    rf.sample(rf.Flow(decay), (2, 2), steps=7, progress=True)
    assert "7/7" in capsys.readouterr().err


def test_grad_reaches_the_start_and_the_weights():
    rate = torch.tensor(0.8, dtype=torch.float64, requires_grad=True)
    x = torch.ones(3, 2, dtype=torch.float64, requires_grad=True)
    flow = rf.Flow(lambda x, t: rate * x)
    assert not rf.sample(flow, x, steps=5).requires_grad
    rf.sample(flow, x, steps=5, grad=True).sum().backward()
    assert rate.grad.item() == pytest.approx(6 * 1.16**4)
    torch.testing.assert_close(x.grad, torch.full_like(x, 1.16**5))


def test_grad_through_a_stochastic_trajectory_matches_finite_differences(mixture, x0):
    def states(x):
        return rf.trajectory(mixture.flow(), x, steps=3, method=SDE, seed=0, grad=True).states

    assert torch.autograd.gradcheck(states, x0[:2].requires_grad_())


def test_a_second_call_leaves_the_first_result_intact(target):
    sampler = rf.Sampler(target.flow(decay), steps=2, backend=target.backend)
    first = sampler(torch.ones(2, 3))
    sampler(torch.zeros(2, 3))
    assert (first == 0.25).all()


def test_threads_share_a_sampler():
    meet = threading.Barrier(2)

    def net(x, t):
        meet.wait(timeout=10)
        return -x

    sampler = rf.Sampler(rf.Flow(net), steps=5, method=SDE)
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda seed: sampler((4, 9), seed=seed), range(6)))
    for seed, result in enumerate(results):
        assert torch.equal(
            result, rf.sample(rf.Flow(decay), (4, 9), steps=5, method=SDE, seed=seed)
        )


def test_inference_mode_and_autocast_do_not_outlast_their_call(target):
    weight, x = torch.randn(4, 4, device=target.device), torch.randn(3, 4, device=target.device)
    sampler = rf.Sampler(target.flow(lambda x, t: x @ weight), steps=1, backend=target.backend)
    with torch.inference_mode(), torch.autocast(target.device, torch.bfloat16):
        torch.testing.assert_close(sampler(x), x + x @ weight)
    torch.testing.assert_close(sampler(x), x + x @ weight)


def test_no_global_setting_changes(target):
    def settings():
        modes = torch.is_grad_enabled(), torch.get_default_dtype(), torch.get_num_threads()
        return *modes, torch.get_float32_matmul_precision(), torch.get_rng_state().tolist()

    before = settings()
    target.sample(target.flow(decay), (2, 2), steps=2, method=SDE, seed=0)
    target.sample(target.flow(decay), torch.ones(2, 2), steps=2)
    assert settings() == before


def test_the_loop_runs_no_torch_operator_however_many_steps():
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators.append(operator)
            return operator(*args, **(kwargs or {}))

    counts = []
    for steps in (2, 200):
        sampler, operators = rf.Sampler(rf.Flow(lambda x, t: x), steps=steps, method=SDE), []
        with Recorder():
            sampler((8, 8), seed=0)
        counts.append(sum(operator is not torch.ops.aten.detach.default for operator in operators))
    assert counts[0] == counts[1]


def test_buffers_are_bounded_over_many_shapes():
    sampler = rf.Sampler(rf.Flow(decay), steps=2)
    for rows in [*range(1, 101)] * 2:
        assert (sampler(torch.ones(rows, 2)) == 0.25).all()
    assert len(sampler._runner.pool) == 8


def test_caches_do_not_keep_a_model_alive():
    class Model(torch.nn.Module):
        def forward(self, x, t):
            return x

        def timestep(self, t):
            return 1000 * t

    model = Model()
    rf.sample(
        rf.Flow(model, time=model.timestep), (2, 2), steps=3, method=rf.NaturalSDE(model.timestep)
    )
    reference = weakref.ref(model)
    gc.disable()
    try:
        del model
        assert reference() is None
    finally:
        gc.enable()


def test_containers_in_cond_keep_their_type_and_if_unchanged_their_identity():
    def net(x, t, cache, shared):
        cache["type"] = type(shared)
        return x

    cache = {}
    rf.sample(
        rf.Flow(net), (2, 2), steps=1, cond={"cache": cache, "shared": OrderedDict(a=torch.ones(1))}
    )
    assert cache == {"type": OrderedDict}


def test_a_sampler_can_be_copied_and_pickled(mixture):
    sampler = rf.Sampler(mixture.flow(), steps=3, method=SDE)
    expected = sampler((4, 2), seed=0)
    for same in (copy.deepcopy(sampler), pickle.loads(pickle.dumps(sampler))):
        assert torch.equal(same((4, 2), seed=0), expected)


def test_sampling_inside_the_callers_compiled_code():
    flow = rf.Flow(decay)
    sampler = rf.Sampler(flow, steps=2)
    both = torch.compile(lambda x: sampler(x + 1) + rf.sample(flow, x, steps=2), backend="eager")
    assert (both(torch.ones(2, 2)) == 0.75).all()
