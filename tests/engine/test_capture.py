"""The engine's graphs: through the recording stand-in, and on a GPU where there is one."""

import pytest
import torch
from torch._dynamo.utils import counters

import rfkern as rf
from rfkern.runtime.sized import SizedCalls
from tests.capture.conftest import graphs, net, stand_in  # noqa: F401
from tests.engine.helpers import PATIENCE, alone, assert_as_alone
from tests.support import SmallNet

# ruff: noqa: F811

LABEL = {"y": torch.tensor([1])}
METHODS = [rf.NaturalEuler(), rf.Heun(), rf.NaturalSDE(2.0), rf.Multistep()]
REQUESTS = [
    {"seed": n, "steps": 1 + n % 5, "method": METHODS[n % 4], "cond": {"y": torch.tensor([n % 3])}}
    for n in range(24)
]


def captured(graphs, flow, **options):
    options = {"max_batch": 8, "compile": "graph", "example": LABEL} | options
    return rf.Engine(flow, (8,), backend=graphs.backend, **options)


def together(engine, requests):
    """The engine takes them all in one turn, since it needs this lock to take any."""
    with engine._worker.ledger._changed:
        return [engine.submit(**request) for request in requests]


@pytest.mark.parametrize(
    ("interval", "sizes"),
    [(None, 6), ((0, 1), 6), ((0.2, 0.7), 8)],
    ids=["plain", "guided", "interval"],
)
def test_each_size_is_captured_once_and_before_any_request(graphs, net, interval, sizes):
    flow = rf.Flow(net)
    flow = flow if interval is None else flow.guide(2.0, null={"y": 3}, interval=interval)
    with captured(graphs, flow) as engine:
        assert graphs.recorded == sizes
        futures = together(engine, REQUESTS)
    assert graphs.recorded == sizes
    assert engine.stats().padding > 0
    assert_as_alone(flow, (8,), REQUESTS, futures)


def test_a_shape_met_under_traffic_is_captured_without_harm_to_its_rows(graphs):
    def editing(x, t, y):
        return x.mul_(2).add_(t.add_(1)[:, None] + y[:, None]).sin_()

    flow = rf.Flow(editing, device=graphs.device)
    requests = [request | {"shape": (4 + n % 2,)} for n, request in enumerate(REQUESTS)]
    with captured(graphs, flow) as engine:
        futures = together(engine, requests)
    assert graphs.recorded > 6
    assert_as_alone(flow, (8,), requests, futures)


def test_padding_is_finite_and_holds_nothing_of_an_earlier_request(graphs, monkeypatch):
    seen, run = [], SizedCalls.run

    def watching(calls, space, size):
        x, t, cond = space.arguments(size)
        seen.append((x.clone(), t.clone(), cond["y"].clone()))
        return run(calls, space, size)

    flow = rf.Flow(lambda x, t, y: x.add_(y[:, None] / 0), device=graphs.device)
    with captured(graphs, flow) as engine:
        for future in together(engine, [{"cond": {"y": torch.tensor([777])}}] * 8):
            assert isinstance(future.exception(PATIENCE), rf.NonFiniteError)
        monkeypatch.setattr(SizedCalls, "run", watching)
        together(engine, [{"cond": LABEL, "steps": 3}] * 5)
    assert [len(x) for x, _, _ in seen] == [6] * 3
    for x, t, y in seen:
        assert (x[5].tolist(), t[5].item(), y.tolist()) == ([0] * 8, 0.5, [1] * 6)


@pytest.mark.parametrize("change", ["in place", "rebound", "swapped", "attribute"])
def test_a_request_after_a_change_of_weights_gets_the_new_ones(graphs, net, change):
    flow = rf.Flow(net)
    with captured(graphs, flow) as engine:
        before = engine.submit(seed=0, cond=LABEL).result(PATIENCE)
        if change == "in place":
            net.head.weight.data.mul_(2)
        elif change == "rebound":
            net.head.weight.data = net.head.weight.data * 2
        elif change == "swapped":
            net.head = torch.nn.Linear(16, 8).to(graphs.device)
        else:
            net.gain = 2.0
        after = engine.submit(seed=0, cond=LABEL).result(PATIENCE)
    assert not torch.allclose(before, after)
    torch.testing.assert_close(after, alone(flow, (8,), seed=0, cond=LABEL))
    assert graphs.recorded == 6 + (change != "in place")


def test_a_request_that_the_network_rejects_costs_the_others_no_graph(graphs, net):
    with captured(graphs, rf.Flow(net), max_groups=2) as engine:
        for width in (3, 4, 5):
            assert isinstance(engine.submit(shape=(width,)).exception(PATIENCE), RuntimeError)
        assert engine.submit(cond=LABEL).exception(PATIENCE) is None
    assert graphs.recorded == 6


def test_groups_that_give_way_take_their_graphs_with_them(graphs):
    flow = rf.Flow(lambda x, t, y: x.sin() + y[:, None], device=graphs.device)
    requests = [request | {"shape": (1 + n % 4,)} for n, request in enumerate(REQUESTS)]
    with captured(graphs, flow, max_groups=2) as engine:
        assert_as_alone(flow, (8,), requests, together(engine, requests))
        assert len(engine._worker._calls._calls) <= 2


def test_a_network_that_cannot_be_captured_is_refused_at_construction(graphs):
    flow = rf.Flow(lambda x, t, y: x * (t.max().item() * 0 + 1), device=graphs.device)
    with pytest.raises(rf.CaptureError, match="reads a tensor's value on the host"):
        captured(graphs, flow)


def test_a_network_that_needs_a_cond_asks_for_an_example():
    with pytest.raises(TypeError, match="example="):
        rf.Engine(rf.Flow(lambda x, t, y: x), (8,), compile="graph")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_torch_compile_runs_twice_and_never_under_traffic(device):
    flow, before = rf.Flow(SmallNet().to(device)), counters["stats"]["unique_graphs"]
    with rf.Engine(flow, (8,), max_batch=8, compile=True, example=LABEL) as engine:
        assert counters["stats"]["unique_graphs"] == before + 2
        futures = together(engine, REQUESTS)
    assert counters["stats"]["unique_graphs"] == before + 2
    assert_as_alone(flow, (8,), REQUESTS, futures)


@pytest.mark.gpu
def test_a_caller_on_a_stream_of_its_own():
    flow = rf.Flow(SmallNet().cuda())
    with rf.Engine(flow, (8,), compile="graph") as engine, torch.cuda.stream(torch.cuda.Stream()):
        start = torch.zeros(8, device="cuda")
        torch.cuda._sleep(50_000_000)
        result = engine.submit(start=start.add_(1)).result(PATIENCE).cpu()
    torch.testing.assert_close(result, alone(flow, (8,), start=torch.ones(8)).cpu())


@pytest.mark.gpu
def test_a_sample_that_a_stream_still_reads_is_not_given_to_another_request():
    flow = rf.Flow(SmallNet().cuda())
    with rf.Engine(flow, (8,)) as engine, torch.cuda.stream(torch.cuda.Stream()):
        sample = engine.submit(seed=1).result(PATIENCE)
        torch.cuda._sleep(2_000_000_000)
        late = sample.clone()
        del sample
        with torch.cuda.stream(torch.cuda.default_stream()):
            for seed in range(2, 6):
                engine.submit(seed=seed, steps=1).result(PATIENCE)
        late = late.cpu()
    torch.testing.assert_close(late, alone(flow, (8,), seed=1).cpu())
