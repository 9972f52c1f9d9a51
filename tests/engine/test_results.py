"""A request gives what it would give alone, whatever else is in the batch."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch
from torch.distributions import MultivariateNormal, Normal

import rfkern as rf
from tests.engine.helpers import PATIENCE, Gated, alone, assert_as_alone, staggered, wavy
from tests.support import DETERMINISTIC, PREDICTIONS, STOCHASTIC

METHODS = DETERMINISTIC + STOCHASTIC
NULL = {"y": torch.zeros(1, 2)}


def mixed(count, shape, guided=False, tilted=False, dtype=torch.float64):
    """Requests that differ in everything."""
    chance, requests = random.Random(0), []
    for number in range(count):
        request = {
            "seed": chance.getrandbits(64),
            "method": METHODS[number % len(METHODS)],
            "steps": chance.choice([1, 2, 3, 5, (0.1, 0.4, 0.5, 0.9)]),
            "cond": {"y": torch.randn(1, 2)},
        }
        if number % 3 == 1:
            request["start"] = torch.randn(shape, dtype=dtype)
        if guided and number % 4:
            request["guidance"] = chance.uniform(0, 3)
        if tilted and number % 2:
            request["tilt"] = torch.randn(1, *shape), chance.choice([0, -0.1, 0.5, 3.0])
        requests.append(request)
    return requests


def run_mixed(make_flow, requests, shape, net=wavy, tolerance=None, **options):
    gated = Gated(net)
    flow = make_flow(gated)
    with rf.Engine(flow, shape, max_batch=5, check=False, **options) as engine:
        futures = staggered(engine, gated, requests)
    assert max(gated.sizes) > 2
    assert_as_alone(flow, shape, requests, futures, **(tolerance or {}))


@pytest.mark.parametrize("shape", [(7,), (2, 4)])
def test_requests_that_differ_in_everything_share_calls(target, shape):
    def make_flow(net):
        flow = target.flow(net, dtype=torch.float32)
        return flow.guide(2.0, null=NULL, interval=(0.2, 0.7))

    requests = mixed(4 if target == ("triton", "cpu") else 14, shape, True, True, torch.float32)
    tolerance = {"atol": 1e-4, "rtol": 1e-4}  # float32, through up to 20 calls of sin(2x).
    run_mixed(make_flow, requests, shape, tolerance=tolerance, backend=target.backend)


def _flow(net, **options):
    return rf.Flow(net, dtype=torch.float64, **options)


MEAN = torch.tensor([1.0, -2.0, 0.5], dtype=torch.float64)
FACTOR = torch.tensor([[1.0, 0, 0], [0.5, 2, 0], [-1, 0.3, 0.7]], dtype=torch.float64)
TRANSFORMS = {
    "plain": (_flow, False, True),
    "guided": (lambda net: _flow(net).guide(3.0, null=NULL), True, True),
    "guided twice": (
        lambda net: _flow(net).guide(2.0, null=NULL).guide(1.5, null=NULL, interval=(0, 0.5)),
        True,
        False,
    ),
    "converted": (lambda net: _flow(net).convert(rf.Spherical()), False, True),
    "own time": (lambda net: _flow(net, time=lambda t: 3 * (1 - t)), False, True),
    "tilted": (lambda net: _flow(net).tilt(MEAN[None], 0.7), False, True),
    "rewarded": (lambda net: _flow(net).tilt_by(lambda x: -x.square().sum(1) / 9), False, False),
    "source with a mean": (lambda net: _flow(net, source=Normal(MEAN, 1.5)), False, True),
    "dense source": (
        lambda net: _flow(net, source=MultivariateNormal(MEAN, scale_tril=FACTOR)).guide(
            2.0, null=NULL, interval=(0.3, 1)
        ),
        True,
        False,
    ),
    "deformed": (
        lambda net: _flow(net).deform(
            lambda x, t: x.flip(1) * (1 + t), lambda x, t: x.flip(1) / (1 + t), time=torch.square
        ),
        False,
        False,
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_every_transform_with_every_method(name):
    make_flow, guided, tilted = TRANSFORMS[name]
    run_mixed(make_flow, mixed(25, (3,), guided, tilted), (3,))


@pytest.mark.parametrize("prediction", PREDICTIONS)
def test_every_prediction(prediction):
    run_mixed(lambda net: _flow(net, prediction=prediction), mixed(12, (3,)), (3,))


class Reusing:
    def __init__(self):
        self.buffer = torch.empty(4096, dtype=torch.float64)

    def __call__(self, x, t, y):
        return self.buffer[: x.numel()].view(x.shape).copy_(wavy(x, t, y))


class Caching:
    seen = None

    def __call__(self, x, t, y):
        if y is not self.seen:
            self.seen, self.encoded = y, 2 * y
        return wavy(x, t, self.encoded)


AWKWARD = {
    "caches by the identity of its cond": Caching(),
    "returns its input": lambda x, t, y: x,
    "edits its input": lambda x, t, y: x.copy_(wavy(x, t.add_(1), y)),
    "returns its cond": lambda x, t, y: y,
    "returns a transposed tensor": lambda x, t, y: wavy(x, t, y).T.contiguous().T,
    "reuses its output": Reusing(),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_a_network_that_shares_memory_with_its_arguments(name):
    requests = mixed(14, (2,), guided=True)
    for request in requests:
        request["cond"] = {"y": request["cond"]["y"].double()}
    make_flow = lambda net: _flow(net).guide(2.0, null=NULL, interval=(0.3, 0.8))  # noqa: E731
    run_mixed(make_flow, requests, (2,), net=AWKWARD[name])


def test_groups_that_take_turns_may_share_an_output_buffer():
    requests = [request | {"shape": (2 + n % 2,)} for n, request in enumerate(mixed(9, (2,)))]
    requests = [{key: v for key, v in request.items() if key != "start"} for request in requests]
    flow = _flow(Reusing())
    with rf.Engine(flow, (2,)) as engine:
        futures = [engine.submit(**request) for request in requests]
    assert_as_alone(flow, (2,), requests, futures)


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_sample_of_one_number(shape):
    run_mixed(_flow, mixed(8, shape), shape, net=lambda x, t, y: t.view(x.shape))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_half_precision_network_keeps_a_float32_state(target, dtype):
    flow = target.flow(lambda x, t: torch.ones_like(x), dtype=dtype)
    steps, start = 5 if target == ("triton", "cpu") else 300, torch.full((4,), 1.0001)
    with rf.Engine(flow, (4,), backend=target.backend) as engine:
        given, drawn = engine.submit(start=start, steps=steps), engine.submit(seed=1, steps=2)
    torch.testing.assert_close(given.result().cpu(), start + 1, atol=3e-5, rtol=0)
    torch.testing.assert_close(drawn.result(), alone(flow, (4,), seed=1, steps=2))


def test_samples_have_the_law_of_the_data(mixture):
    with rf.Engine(mixture.flow(), (2,), max_batch=256, method=rf.Multistep()) as engine:
        futures = [engine.submit(seed=seed) for seed in range(1000)]
    samples = torch.stack([future.result() for future in futures]).double()
    # Four standard errors: the widest coordinate has a deviation of 1.76.
    assert (samples.mean(0) - mixture.weights @ mixture.means).abs().max() < 4 * 1.76 / 1000**0.5


def test_a_tuned_method_brings_its_grid():
    @dataclass(frozen=True)
    class OwnGrid(rf.NaturalEuler):
        grid = (0.0, 0.7, 1.0)

    flow, expected = _flow(wavy), alone(_flow(wavy), (3,), seed=1, steps=OwnGrid.grid)
    with rf.Engine(flow, (3,), method=OwnGrid()) as tuned, rf.Engine(flow, (3,), steps=7) as plain:
        torch.testing.assert_close(tuned.submit(seed=1).result(), expected)
        torch.testing.assert_close(plain.submit(seed=1, method=OwnGrid()).result(), expected)
        with pytest.raises(ValueError, match="brings its own grid"):
            tuned.submit(steps=5)


def test_a_method_that_keeps_many_planes():
    @dataclass(frozen=True)
    class Delayed(rf.Method):
        def step(self, flow, z, now, then):
            past = flow.memory.setdefault("past", [])
            past.append(flow.velocity(z, now))
            return z + (then.t - now.t) * past[max(0, len(past) - 12)]

    requests = [{"seed": 1, "steps": 30, "method": Delayed()}, {"seed": 2}]
    with rf.Engine(_flow(wavy), (3,)) as engine:
        futures = [engine.submit(**request) for request in requests]
    assert_as_alone(_flow(wavy), (3,), requests, futures)


def test_many_tables_come_and_go_beside_a_long_request():
    requests = [{"seed": 0, "steps": 3000}]
    requests += [{"seed": n, "steps": (0, 1 / n, 1) if n % 9 else n} for n in range(2, 200)]
    with rf.Engine(_flow(wavy), (3,), max_batch=4) as engine:
        futures = [engine.submit(**request) for request in requests]
    assert_as_alone(_flow(wavy), (3,), requests, futures)


def test_tensors_are_copied_at_submit_and_results_own_their_memory():
    net = Gated(wavy)
    start, y, aim = torch.randn(1, 3).double(), torch.randn(1, 2), torch.randn(1, 3)
    request = {"start": start, "cond": {"y": y}, "tilt": (aim, 1.0)}
    expected = alone(_flow(net), (3,), **request)
    with rf.Engine(_flow(net), (3,), check=False) as engine, net.held(engine):
        with torch.inference_mode():
            future = engine.submit(**request)
        for tensor in (start, y, aim):
            tensor.zero_()
    torch.testing.assert_close(future.result(), expected)
    assert future.result().untyped_storage().nbytes() == expected.nbytes
    assert not future.result().is_inference()


@pytest.mark.parametrize("beside", [{}, {"y": torch.ones(1)}], ids=["alone", "beside a tensor"])
def test_a_caller_may_refill_the_containers_of_its_cond(beside):
    net = Gated(lambda x, t, gains, y=None: gains[0] * wavy(x, t, y))
    cond, futures = {"gains": [0.0], **beside}, []
    with rf.Engine(rf.Flow(net), (3,), check=False) as engine, net.held(engine, cond=cond):
        for gain in (1.0, 2.0, 3.0):
            cond["gains"][0] = gain
            futures.append(engine.submit(seed=1, cond=cond))
    requests = [{"seed": 1, "cond": {"gains": [gain], **beside}} for gain in (1.0, 2.0, 3.0)]
    assert_as_alone(rf.Flow(net), (3,), requests, futures)


def test_no_seed_follows_torch_manual_seed():
    with rf.Engine(_flow(wavy), (3,)) as engine:
        torch.manual_seed(5)
        first, second = engine.submit(), engine.submit()
    torch.manual_seed(5)
    torch.testing.assert_close(first.result(), alone(_flow(wavy), (3,)))
    assert not torch.equal(first.result(), second.result())


def test_threads_and_tasks_share_an_engine():
    flow, requests = _flow(wavy), mixed(24, (3,))

    async def gathered(engine):
        return await asyncio.gather(*(engine.sample(**request) for request in requests))

    with rf.Engine(flow, (3,), max_batch=4) as engine, ThreadPoolExecutor(6) as pool:
        futures = [pool.submit(lambda r: engine.submit(**r).result(PATIENCE), r) for r in requests]
        awaited = asyncio.run(gathered(engine))
    assert_as_alone(flow, (3,), requests, futures)
    torch.testing.assert_close(awaited, [future.result() for future in futures])


def test_decode_runs_once_on_the_rows_that_end_together():
    net, batches = Gated(wavy), []

    def decode(latents):
        batches.append(len(latents))
        return latents.repeat(1, 2) + 1

    with (
        rf.Engine(_flow(net), (3,), decode=decode, check=False) as engine,
        net.held(engine, seed=9, steps=9),
    ):
        futures = [engine.submit(seed=seed, steps=3) for seed in range(4)]
    assert batches == [4, 1]
    for seed, future in enumerate(futures):
        expected = alone(_flow(wavy), (3,), seed=seed, steps=3).repeat(2) + 1
        torch.testing.assert_close(future.result(), expected)
        assert future.result().untyped_storage().nbytes() == expected.nbytes


def test_a_tuned_default_does_not_lend_its_grid_to_another_method(mixture):
    flow, tuned = mixture.flow(), rf.Tuned(rf.Straight(), [0, 0.9, 1], [[1, 0.9], [1, 0.1]])
    with rf.Engine(flow, (2,), method=tuned) as engine:
        result = engine.submit(seed=1, method=rf.Heun()).result()
    torch.testing.assert_close(
        result, rf.sample(flow, (1, 2), steps=2, method=rf.Heun(), seed=1)[0]
    )
