"""Who is in which call."""

import pytest
import torch

import rfkern as rf
from rfkern.features.engine.batch import batch_sizes
from rfkern.kernels.backends import backend_for
from tests.engine.helpers import PATIENCE, Gated, alone, assert_as_alone, wavy


@pytest.fixture
def net():
    return Gated(wavy)


def engine_of(net, **options):
    return rf.Engine(rf.Flow(net), (3,), check=False, **options)


def test_a_request_joins_at_the_next_call_and_leaves_when_it_is_done(net):
    with engine_of(net) as engine, net.held(engine, steps=8) as long:
        net.step(2)
        short = engine.submit(steps=2)
        net.step(3)
        assert short.done()
        assert not long.done()
    assert net.sizes == [1, 1, 1, 2, 2, 1, 1, 1]
    assert net.calls[3][1].tolist() == [3 / 8, 0]


def test_a_row_is_given_away_in_the_turn_that_frees_it_and_in_order(net):
    ended = []
    with engine_of(net, max_batch=2) as engine, net.held(engine, steps=7):
        for number in range(3):
            engine.submit(steps=2).add_done_callback(lambda _, n=number: ended.append(n))
    assert net.sizes == [1, 2, 2, 2, 2, 2, 2]
    assert ended == [0, 1, 2]
    assert engine.stats()._asdict().items() >= {"calls": 7, "rows": 13, "completed": 4}.items()


def test_the_null_branch_is_computed_only_within_the_interval(net):
    flow = rf.Flow(net).guide(2.0, null={"y": 0}, interval=(0.2, 0.6))
    request = {"steps": 4, "cond": {"y": torch.ones(1)}}
    with rf.Engine(flow, (3,), check=False) as engine, net.held(engine, **request):
        engine.submit(**request)
    assert net.sizes == [1, 2 + 1, 2 + 2, 1 + 2, 1]


def test_different_requests_share_one_launch_and_a_steady_batch_uploads_nothing(net, monkeypatch):
    backend, launches = backend_for("cpu", torch.device("cpu")), []
    bind = backend.bind

    def counting(operands):
        step = bind(operands)
        return lambda stage, *rest: (launches.append((operands.rows, stage)), step(stage, *rest))

    monkeypatch.setattr(backend, "bind", counting)
    with engine_of(net) as engine, net.held(engine, steps=9):
        engine.submit(steps=7, method=rf.NaturalSDE(), tilt=(torch.ones(1, 3), 2.0))
        engine.submit(steps=4, method=rf.Heun(), start=torch.ones(3))
        net.step()
        launches.clear()
        net.step(4)
        assert launches == [(3, 0), (3, 1), (3, 2), (3, 3)]


def test_shapes_form_groups_that_take_turns(net):
    requests = [
        {"seed": 1, "steps": 3, "shape": (2, 2)},
        {"seed": 2, "steps": 3, "cond": {"y": torch.ones(1, 4)}},
        {"seed": 3, "steps": 3, "cond": {"y": torch.ones(1, 5)}},
        {"seed": 4, "steps": 3, "cond": {"y": torch.zeros(1, 4)}},
    ]
    with engine_of(net) as engine, net.held(engine, steps=5):
        futures = [engine.submit(**request) for request in requests]
    seen = [(*x.shape, cond["y"].shape[1] if cond else 0) for x, _, cond in net.calls]
    assert seen[2:] == [(1, 3, 0), (1, 2, 2, 0), (2, 3, 4), (1, 3, 5)] * 3
    assert_as_alone(rf.Flow(wavy), (3,), requests, futures)


def test_what_is_not_a_tensor_in_cond_is_never_shared_by_mistake():
    def net(x, t, extra):
        return torch.full_like(x, float(len(repr(extra))))

    extras = [1, 1.0, True, "1", None, [], (), {}, [1], {"a": 1}, {"bb": 1}]
    requests = [{"seed": 0, "steps": 2, "cond": {"extra": extra}} for extra in extras]
    with rf.Engine(rf.Flow(net), (3,), max_groups=3) as engine:
        futures = [engine.submit(**request) for request in requests]
    assert_as_alone(rf.Flow(net), (3,), requests, futures)


def test_a_hundred_shapes_stay_within_the_bounds():
    held = []

    def net(x, t):
        held.append(engine.stats())
        return wavy(x, t)

    requests = [{"seed": n, "steps": 2, "shape": (1 + n % 100,)} for n in range(200)]
    with engine_of(net, max_batch=8, max_groups=4, max_bytes=20_000) as engine:
        futures = [engine.submit(**request) for request in requests]
    assert max(stats.groups for stats in held) == 4
    assert 15_000 < max(stats.bytes for stats in held) <= 20_000
    assert_as_alone(rf.Flow(wavy), (3,), requests, futures)


def test_the_bytes_that_are_counted_are_those_allocated(net):
    flow = rf.Flow(net, dtype=torch.bfloat16).guide(2.0, null={"y": 0})
    with rf.Engine(flow, (4096,), example={"y": torch.ones(1, 2048)}) as engine:
        (group,) = engine._worker._groups.by_kind.values()
        allocated = sum(buffer.nbytes for buffer in group.space.buffers)
        assert engine.stats().bytes == pytest.approx(allocated, rel=0.001)


def test_a_shape_that_waits_for_room_is_not_starved(net):
    ended = []
    with engine_of(net, max_batch=2, max_groups=1) as engine, net.held(engine, steps=3):
        for shape in [(3,), (5,), (3,), (3,), (5,), (3,)]:
            future = engine.submit(steps=3, shape=shape)
            future.add_done_callback(lambda done: ended.append(len(done.result())))
    assert ended == [3, 5, 5, 3, 3, 3]


def test_a_shape_too_large_for_the_bound_has_a_smaller_batch_or_is_refused(net):
    with engine_of(net, max_bytes=3 * 44 * 100) as engine:  # 44 bytes an element.
        with net.held(engine, steps=4, shape=(100,)):
            futures = [engine.submit(seed=n, steps=2, shape=(100,)) for n in range(5)]
            with pytest.raises(ValueError, match="max_bytes is 13,200"):
                engine.submit(shape=(200,))
        expected = alone(rf.Flow(wavy), (100,), seed=4, steps=2)
        torch.testing.assert_close(futures[4].result(PATIENCE), expected)
    assert max(net.sizes) == 3


@pytest.mark.parametrize("capacity", [1, 5, 32, 100])
def test_padding_is_under_a_third_of_a_call(capacity):
    sizes = batch_sizes(capacity, 2, always_guided=False, few=True)
    assert sizes[-1] == 2 * capacity
    assert len(sizes) <= 2 * sizes[-1].bit_length()
    for used in range(1, 2 * capacity + 1):
        assert used > 2 / 3 * min(size for size in sizes if size >= used)
