"""On the CPU, idle OpenMP workers of other threads must not keep the engine's from spinning."""

import itertools
import os
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import rfkern as rf
from rfkern.runtime import teams
from tests.engine.helpers import PATIENCE, Gated, alone, wavy
from tests.support import run_python

pytestmark = pytest.mark.skipif(teams._gnu_openmp() is None, reason="needs GNU's OpenMP")

FLOW, WIDE = rf.Flow(wavy), (2**17,)


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def had_team():
    """Whether a parallel operator finds its workers ready. Afterwards this thread has them."""
    before = set(os.listdir("/proc/self/task"))
    torch.ones(WIDE)
    return set(os.listdir("/proc/self/task")) <= before


def in_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result(PATIENCE)


def test_making_an_engine_ends_the_team_that_loaded_the_model():
    def load_and_make():
        before = had_team(), had_team()
        rf.Engine(FLOW, (3,)).close()
        return *before, had_team()

    assert in_new_thread(load_and_make) == (False, True, False)


def test_a_team_that_keeps_coming_back_is_ended_more_rarely_down_to_once_a_minute(monkeypatch):
    seconds = itertools.count(0, 3)
    monkeypatch.setattr(teams, "time", types.SimpleNamespace(monotonic=lambda: next(seconds)))

    def ended_at():
        had_team()
        return [n for n in range(1, 90) if (engine.submit(steps=1).result(), not had_team())[1]]

    with rf.Engine(FLOW, (3,)) as engine:
        assert in_new_thread(ended_at) == [1, 2, 4, 8, 16, 32, 52, 64, 84]


def test_copying_a_large_request_starts_no_team_and_the_network_keeps_its_threads():
    request, seen = {"start": torch.randn(WIDE), "cond": {"y": torch.zeros(1, *WIDE)}}, set()

    def net(x, t, y):
        seen.add(torch.get_num_threads())
        return wavy(x, t, y)

    def send():
        samples = [engine.submit(**request).result() for _ in range(3)]
        with pytest.raises(TypeError):
            engine.submit(seed="none", **request)
        return samples[-1], torch.get_num_threads(), had_team()

    with rf.Engine(rf.Flow(net), WIDE) as engine:
        sample, *caller = in_new_thread(send)
    assert (seen, caller) == ({2}, [2, False])
    torch.testing.assert_close(sample, alone(FLOW, WIDE, **request))


def test_a_callback_that_submits_leaves_the_engine_its_team():
    net, found, done = Gated(wavy), [], threading.Event()

    def callback(_):
        had_team()
        engine.submit()
        found.append(had_team())
        done.set()

    with rf.Engine(rf.Flow(net), (3,), check=False) as engine:
        with net.held(engine, steps=1) as first:
            first.add_done_callback(callback)
        assert done.wait(PATIENCE)
    assert found == [True]


@pytest.mark.parametrize("format", ["json", "safetensors", "png"])
def test_encoding_an_answer_starts_no_team(format):
    answers = pytest.importorskip("rfkern.edges.serving.answers", exc_type=ImportError)
    samples = [torch.zeros(3, 128, 128, dtype=torch.bfloat16)] * 2
    outcome = in_new_thread(lambda: (answers.answer(samples, 0, format).status_code, had_team()))
    assert outcome == (200, False)


@pytest.mark.parametrize(
    ("first", "worker", "ended"),
    [(False, True, True), (True, True, False), (False, False, False), (None, None, False)],
    ids=["started by exec", "forked", "a kernel with no marks", "no /proc"],
)
def test_the_first_thread_makes_way_only_if_it_cannot_be_forked(monkeypatch, first, worker, ended):
    monkeypatch.setattr(teams, "_marked", lambda thread: first if thread == os.getpid() else worker)
    monkeypatch.setattr(teams, "end_team", lambda: calls.append(threading.get_native_id()))
    calls = []
    rf.Engine(FLOW, (3,)).close()
    assert calls == [os.getpid()] * ended


FORKED = """
import os, signal, torch
torch.set_num_threads(2)
start = torch.ones(2**17)
if not os.fork():
    signal.alarm(60)
    import rfkern as rf
    with rf.Engine(rf.Flow(lambda x, t: x), start.shape, steps=2) as engine:
        print(engine.submit(start=start).result()[-1].item(), flush=True)
    os._exit(0)
os.wait()
"""


def test_an_engine_serves_in_a_child_whose_workers_stayed_with_its_parent():
    assert float(run_python("-c", FORKED).stdout) == 1.5**2
