"""Whatever goes wrong, it touches only whom it must, and no future is left pending."""

import asyncio
import concurrent.futures
import gc
import math
import os
import threading
import types
import weakref

import pytest
import torch

import rfkern as rf
from rfkern.features.engine import ledger
from rfkern.runtime.rows import RowSpace
from tests.engine.helpers import PATIENCE, Gated, alone, wavy
from tests.support import run_python

FLOW = rf.Flow(wavy)


@pytest.fixture
def net():
    return Gated(wavy)


def engine_of(net, **options):
    return rf.Engine(rf.Flow(net), (3,), check=False, **options)


def assert_serves(engine, **request):
    result = engine.submit(seed=11, steps=3, **request).result(PATIENCE)
    torch.testing.assert_close(result, alone(FLOW, (3,), seed=11, steps=3, **request))


@pytest.mark.parametrize(
    ("request_", "error", "words"),
    [
        ({"steps": 0}, ValueError, "steps must be from 1"),
        ({"steps": [0, 0.5, 0.4]}, ValueError, "must increase"),
        ({"method": "euler"}, TypeError, "method must be an instance"),
        ({"seed": 1.5}, TypeError, "seed must be an integer"),
        ({"seed": [1, 2]}, ValueError, "seed has 2 entries"),
        ({"cond": torch.ones(1)}, TypeError, "cond must be a dict"),
        ({"cond": {"y": torch.ones(2, 3)}}, ValueError, "first dimension of 1"),
        ({"cond": {"y": object()}}, TypeError, r"cond\['y'\] is a object"),
        ({"cond": {"y": torch.ones(1, 2).to_sparse()}}, TypeError, "dense tensor"),
        ({"guidance": 2.0}, ValueError, "flow.guide"),
        ({"tilt": (torch.ones(1, 4), 1.0)}, ValueError, "target has shape"),
        ({"tilt": (torch.ones(1, 3), math.nan)}, ValueError, "eta must be finite"),
        ({"start": torch.ones(2, 3)}, ValueError, "one sample of 1 dimensions"),
        ({"start": torch.ones(3), "shape": (4,)}, ValueError, r"one sample of shape \(4,\)"),
        ({"start": torch.ones(3, dtype=torch.int64)}, TypeError, "start must be float32"),
        ({"start": (1, 3)}, TypeError, "A shape is shape="),
        ({"shape": 3}, TypeError, "that of one sample"),
        ({"shape": (0,)}, ValueError, "sizes of 1 or more"),
        ({"shape": (2**32, 2**32)}, ValueError, "too large"),
        ({"timeout": -1}, ValueError, "timeout must be at least 0"),
    ],
)
def test_a_bad_request_fails_at_submit(net, request_, error, words):
    with engine_of(net) as engine, pytest.raises(error, match=words):
        engine.submit(**request_)
    assert not net.calls


def test_a_scale_that_float32_cannot_hold_fails_at_submit():
    engine = rf.Engine(FLOW.guide(2.0, null={"y": 0}), (3,))
    with engine, pytest.raises(ValueError, match="guidance must be from"):
        engine.submit(cond={"y": torch.ones(1)}, guidance=1e300)


@pytest.mark.parametrize(
    "options",
    [{"max_batch": 0}, {"max_queue": 1.5}, {"compile": "yes"}, {"decode": 3}, {"steps": 0}],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        rf.Engine(FLOW, (3,), **options)


def test_a_nan_fails_its_own_request_and_never_reaches_the_next_in_its_row(target):
    def poisoned(x, t, y):
        return wavy(x, t).where((y == 0) | (t[:, None] < 0.5), math.nan)

    net, method = Gated(poisoned), rf.Multistep()
    flow, clean = target.flow(net), {"steps": 4, "method": method, "cond": {"y": torch.zeros(1, 1)}}
    with (
        rf.Engine(flow, (3,), max_batch=2, check=False, backend=target.backend) as engine,
        net.held(engine, seed=0, **clean | {"steps": 9}) as beside,
    ):
        bad = engine.submit(**clean | {"cond": {"y": torch.ones(1, 1)}, "method": rf.Heun()})
        after = engine.submit(seed=1, **clean)
    with pytest.raises(rf.NonFiniteError, match=r"in step 1, from t=0.25 to t=0.5"):
        bad.result()
    torch.testing.assert_close(beside.result(), alone(flow, (3,), seed=0, **clean | {"steps": 9}))
    torch.testing.assert_close(after.result(), alone(flow, (3,), seed=1, **clean))


def test_a_result_that_outgrows_float16_fails():
    flow = rf.Flow(lambda x, t: torch.full_like(x, 60_000), dtype=torch.float16)
    with rf.Engine(flow, (3,)) as engine:
        large = engine.submit(start=torch.full((3,), 60_000, dtype=torch.float16), steps=1)
        small = engine.submit(start=torch.zeros(3, dtype=torch.float16), steps=1)
    with pytest.raises(rf.NonFiniteError, match="outgrew float16"):
        large.result()
    assert small.result().tolist() == [60_000] * 3


@pytest.mark.parametrize(
    ("raised", "delivered"),
    [(KeyError, KeyError)]
    + [
        (odd, RuntimeError)
        for odd in (SystemExit, StopIteration, concurrent.futures.CancelledError)
    ],
)
def test_an_exception_fails_the_requests_of_that_call_alone(raised, delivered):
    def fragile(x, t, y=None):
        if y is not None and (y < 0).any():
            raise raised
        return wavy(x, t, y)

    net, good = Gated(fragile), {"y": torch.ones(1)}
    with engine_of(net, max_batch=2) as engine:
        with net.held(engine, cond=good) as beside:
            bad, waiting = engine.submit(cond={"y": -torch.ones(1)}), engine.submit(cond=good)
            other_group = engine.submit()
        assert [type(f.exception(PATIENCE)) for f in (beside, bad)] == [delivered] * 2
        assert [f.exception(PATIENCE) for f in (waiting, other_group)] == [None] * 2
        assert_serves(engine, cond=good)
        assert engine.healthy


@pytest.mark.parametrize("part", ["result", "apart", "gather"])
def test_running_out_of_memory_between_calls_is_no_fault(part, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    with engine_of(wavy) as engine:
        assert_serves(engine)
        with monkeypatch.context() as patch:
            patch.setattr(RowSpace, part, exhausted)
            assert isinstance(engine.submit().exception(PATIENCE), torch.OutOfMemoryError)
        assert_serves(engine)


def test_an_output_of_the_wrong_shape_names_both_shapes():
    with engine_of(lambda x, t: x[:, 0]) as engine:
        assert "returned shape (1,) for an input of shape (1, 3)" in str(
            engine.submit().exception()
        )


def test_a_deformation_that_raises_fails_one_request():
    def inverse(x, t):
        if (x > 100).any():
            raise OverflowError
        return x

    with rf.Engine(FLOW.deform(lambda x, t: x, inverse), (3,)) as engine:
        assert isinstance(engine.submit(start=torch.full((3,), 200.0)).exception(), OverflowError)
        assert_serves(engine, start=torch.ones(3))


@pytest.mark.parametrize(
    ("decode", "error"),
    [
        (lambda x: x.tolist(), TypeError),
        (lambda x: x[0], ValueError),
        (lambda x: x / 0, rf.NonFiniteError),
        (lambda x: 1 / 0, ZeroDivisionError),
    ],
)
def test_a_decoder_that_fails_leaves_the_engine_running(decode, error):
    with engine_of(wavy, decode=decode) as engine:
        assert isinstance(engine.submit(steps=1).exception(PATIENCE), error)
        assert engine.ready


def test_a_device_fault_fails_every_request_and_marks_the_engine():
    def faulty(x, t):
        raise torch.AcceleratorError("an illegal memory access was encountered")

    net = Gated(faulty)
    with engine_of(net, max_batch=1) as engine:
        with net.held(engine) as running:
            futures = [running, engine.submit(), engine.submit(shape=(5,))]
        for future in futures:
            with pytest.raises(rf.EngineError, match="illegal memory access"):
                future.result(PATIENCE)
        assert not engine.healthy
        assert not engine.ready
        with pytest.raises(rf.EngineError, match="needs a restart"):
            engine.submit()


@pytest.mark.gpu
def test_a_real_fault_of_the_gpu():
    program = """if True:
        import os, torch, rfkern as rf
        table = torch.ones(4, 3, device="cuda")
        engine = rf.Engine(rf.Flow(lambda x, t, y: table[y], device="cuda"), (3,), check=False)
        error = engine.submit(cond={"y": torch.tensor([99])}).exception(60)
        print(type(error).__name__, engine.healthy, flush=True)
        os._exit(0)
    """
    assert "EngineError False" in run_python("-c", program).stdout


def test_a_full_queue_refuses_until_a_request_leaves_it(net):
    with engine_of(net, max_batch=1, max_queue=2) as engine, net.held(engine):
        first, _ = engine.submit(), engine.submit()
        with pytest.raises(rf.QueueFullError, match="2 requests waiting"):
            engine.submit()
        assert first.cancel()
        engine.submit()
    assert engine.stats()[-5:] == (3, 0, 1, 0, 1)


def test_cancelling_frees_a_row_in_mid_run(net):
    with engine_of(net, max_batch=1) as engine, net.held(engine, steps=1000) as running:
        waiting = engine.submit(seed=3, steps=2)
        net.step()
        assert running.cancel()
        assert concurrent.futures.wait([running], timeout=0).done
    assert len(net.calls) == 2 + 2
    torch.testing.assert_close(waiting.result(), alone(FLOW, (3,), seed=3, steps=2))


def test_cancelling_a_task_cancels_its_request(net):
    async def impatient(engine):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(engine.sample(), 0.01)

    with engine_of(net) as engine, net.held(engine):
        asyncio.run(impatient(engine))
        assert (engine.stats().cancelled, engine.stats().waiting) == (1, 0)


def test_deadlines_pass_for_running_and_waiting_requests(net, monkeypatch):
    now = ledger.time.monotonic()
    monkeypatch.setattr(ledger, "time", types.SimpleNamespace(monotonic=lambda: now))
    with engine_of(net, max_batch=1) as engine, net.held(engine, timeout=1000) as running:
        waiting, patient = engine.submit(timeout=1000), engine.submit(steps=2, timeout=5000)
        net.step()
        now += 2000
    assert [type(future.exception()) for future in (running, waiting)] == [rf.DeadlineError] * 2
    assert patient.exception() is None
    assert (len(net.calls), engine.stats().expired) == (2 + 2, 2)


def test_closing_drains_and_then_refuses():
    with engine_of(wavy, max_batch=2) as engine:
        futures = [engine.submit() for _ in range(9)]
    assert all(future.done() and future.exception() is None for future in futures)
    assert (engine.healthy, engine.ready, engine.stats().bytes) == (True, False, 0)
    with pytest.raises(rf.EngineError, match="closed"):
        engine.submit()
    engine.close()


def test_closing_with_a_timeout_fails_what_is_left(net):
    engine = engine_of(net, max_batch=1)
    closer = threading.Thread(target=engine.close, args=[0])
    with net.held(engine) as running:
        waiting = engine.submit()
        closer.start()
        for future in (running, waiting):
            assert isinstance(future.exception(PATIENCE), rf.EngineError)
    closer.join()
    assert len(net.calls) == 1


@pytest.mark.parametrize("timeout", [math.inf, 1e300, "5", -1])
def test_an_endless_or_mistyped_timeout_of_close_costs_no_request(timeout):
    with engine_of(wavy) as engine:
        future = engine.submit(steps=200)
        if isinstance(timeout, float):
            engine.close(timeout)
        else:
            with pytest.raises((TypeError, ValueError), match="timeout must be"):
                engine.close(timeout)
    assert future.exception(0) is None


@pytest.mark.parametrize("raised", [SystemExit, asyncio.CancelledError])
def test_a_callback_that_raises_harms_no_other_request(net, raised, caplog):
    def callback(_):
        raise raised

    with engine_of(net) as engine:
        with net.held(engine, steps=1) as first:
            first.add_done_callback(callback)
        assert_serves(engine)
    assert raised.__name__ in caplog.text


def test_a_forked_child_is_refused_and_not_left_waiting(monkeypatch):
    with engine_of(wavy) as engine:
        with monkeypatch.context() as patch:
            patch.setattr(os, "getpid", lambda: -1)
            assert (engine.ready, engine.healthy) == (False, False)
            with pytest.raises(rf.EngineError, match="one in each process"):
                engine.submit()
            engine.close()
        assert_serves(engine)


def test_a_callback_may_submit_and_close(net):
    later = []
    with engine_of(net) as engine, net.held(engine) as first:
        first.add_done_callback(lambda _: (later.append(engine.submit()), engine.close()))
        net.step(20)
    assert later[0].exception(0) is None


def test_an_engine_that_is_dropped_finishes_its_requests_and_frees_its_network():
    net = Gated(wavy)
    engine = engine_of(net)
    future, thread, held = engine.submit(), engine._worker._thread, weakref.ref(net)
    del engine, net
    thread.join(PATIENCE)
    gc.collect()
    assert future.exception(0) is None
    assert held() is None


def test_a_program_that_never_closes_its_engine_still_ends():
    program = """if True:
        import rfkern as rf
        engine = rf.Engine(rf.Flow(lambda x, t: -x), (3,), max_batch=1)
        futures = [engine.submit(steps=1000) for _ in range(500)]
        futures[-1].add_done_callback(lambda done: print(done.exception()))
    """
    assert "closed before this request was done" in run_python("-c", program).stdout


@pytest.mark.parametrize(
    "net",
    [
        lambda x, t: x * t[0],
        lambda x, t: x * t[-1],
        lambda x, t: torch.nn.functional.batch_norm(x, None, None, training=True),
    ],
    ids=["first time", "last time", "batch norm"],
)
def test_a_network_that_mixes_its_rows_is_refused(net):
    with rf.Engine(rf.Flow(net), (3,)) as engine:
        for _ in range(2):
            with pytest.raises(ValueError, match="one row depends on another"):
                engine.submit().result(PATIENCE)
    with pytest.raises(ValueError, match="one row depends on another"):
        rf.Engine(rf.Flow(net), (3,), example={})


def test_a_random_network_and_a_batch_of_one_pass_that_check():
    with rf.Engine(rf.Flow(lambda x, t: x + torch.randn_like(x)), (3,)) as engine:
        assert engine.submit().exception(PATIENCE) is None
    with rf.Engine(rf.Flow(lambda x, t: x * t[0]), (3,), max_batch=1) as engine:
        assert engine.submit().exception(PATIENCE) is None
