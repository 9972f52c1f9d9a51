"""The traps of capture that only a real GPU has."""

import gc
import threading

import pytest
import torch
from torch.testing import assert_close

import rfkern as rf
from tests.support import SmallNet, run_python

pytestmark = pytest.mark.gpu
OPTIONS = {"steps": 4, "method": rf.NaturalSDE(2.0)}


@pytest.fixture
def flow():
    return rf.Flow(SmallNet().cuda())


def test_dropping_one_samplers_graphs_leaves_the_others_whole():
    # A long inner dimension makes cuBLAS use its workspace. 40 samplers wrap round torch's streams.
    weight = torch.randn(2**15, 64, device="cuda", dtype=torch.bfloat16) / 200
    flow = rf.Flow(lambda x, t: (x @ weight).repeat(1, 512), dtype=weight.dtype, device="cuda")
    samplers = [rf.Sampler(flow, steps=2, compile="graph") for _ in range(40)]
    expected = [sampler((64, 2**15), seed=0) for sampler in samplers][-1]
    del samplers[:-1]
    gc.collect()
    torch.cuda.empty_cache()
    assert torch.equal(samplers[0]((64, 2**15), seed=0), expected)


def test_calls_from_different_streams_are_ordered(flow):
    captured, eager = rf.Sampler(flow, compile="graph", **OPTIONS), rf.Sampler(flow, **OPTIONS)
    captured((3, 8))
    pending = []
    for seed in range(6):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000 * (6 - seed))
            pending.append(captured.submit((3, 8), seed=seed))
    for seed, handle in enumerate(pending):
        assert_close(handle.result(), eager((3, 8), seed=seed))


def test_another_thread_may_use_the_gpu_during_a_capture(flow):
    stop, sums = threading.Event(), []

    def busy():
        while not stop.is_set():
            sums.append(torch.ones(1000 + len(sums) % 50, device="cuda")[:1000].sum().item())

    thread = threading.Thread(target=busy)
    thread.start()
    try:
        captured = rf.Sampler(flow, compile="graph", **OPTIONS)
        results = [captured((rows, 8), seed=0) for rows in range(1, 6)]
        assert thread.is_alive()
    finally:
        stop.set()
        thread.join()
    assert set(sums) == {1000}
    assert_close(results[-1], rf.sample(flow, (5, 8), seed=0, **OPTIONS))


def test_the_collector_is_paused_during_a_capture_and_only_then():
    seen = []

    def net(x, t):
        seen.append((torch.cuda.is_current_stream_capturing(), gc.isenabled()))
        return -x

    stream = torch.cuda.current_stream()
    rf.Sampler(rf.Flow(net, device="cuda"), steps=2, compile="graph")((2, 2))
    assert set(seen) == {(False, True), (True, False)}
    assert gc.isenabled()
    assert torch.cuda.current_stream() == stream


def test_a_network_that_differentiates_inside_is_captured(flow):
    def net(x, t):
        with torch.enable_grad():
            return torch.autograd.grad(flow.net(x.requires_grad_(), t).sum(), x)[0]

    inner = rf.Flow(net, device="cuda")
    captured = rf.Sampler(inner, compile="graph", **OPTIONS)
    for seed in (1, 2):
        assert_close(captured((3, 8), seed=seed), rf.sample(inner, (3, 8), seed=seed, **OPTIONS))


@pytest.mark.parametrize("jacobian", [True, False])
def test_tilting_by_a_reward_is_captured(flow, jacobian):
    rewarded = flow.tilt(torch.ones(1, 8), 0.2).tilt_by(lambda x: x[:, 0].sin(), jacobian=jacobian)
    captured = rf.Sampler(rewarded, compile="graph", **OPTIONS)
    for seed in (1, 2):
        assert_close(captured((3, 8), seed=seed), rf.sample(rewarded, (3, 8), seed=seed, **OPTIONS))


@pytest.mark.parametrize(
    "net",
    [
        lambda x, t: x * torch.tensor([2.0], device="cuda"),
        lambda x, t: x + torch.arange(8.0).to(x),
        lambda x, t: x.cpu().cuda(),
    ],
)
def test_a_copy_between_host_and_device_is_refused(net):
    with pytest.raises(rf.CaptureError, match="copies between host and device"):
        rf.Sampler(rf.Flow(net, device="cuda"), steps=2, compile="graph")((2, 8))


def test_the_torch_back_end_is_not_captured(flow):
    with pytest.raises(ValueError, match="cannot be captured"):
        rf.Sampler(flow, steps=2, backend="torch", compile="graph")((2, 8))


FAILED_CAPTURE = """
import torch, rfkern as rf

def waiting(x, t):
    torch.cuda.current_stream().synchronize()
    return -x

try:
    rf.Sampler(rf.Flow(waiting, device="cuda"), steps=2, compile="graph")((2, 8))
except rf.CaptureError as error:
    print(error)
assert torch.cuda.current_stream() == torch.cuda.default_stream()
x = torch.randn(2, 8, device="cuda")
torch.cuda.empty_cache()
halved = rf.Sampler(rf.Flow(lambda x, t: -x), steps=2, compile="graph")(x)
torch.testing.assert_close(halved, x / 4)
"""


def test_a_capture_that_fails_all_the_same_leaves_the_process_usable():
    assert "Remove what waits for the device" in run_python("-c", FAILED_CAPTURE).stdout


def test_a_network_that_the_user_compiled_stays_compiled():
    compiled = []
    net = torch.compile(SmallNet().cuda(), backend=lambda graph, _: compiled.append(1) or graph)
    result = rf.Sampler(rf.Flow(net), compile="graph", **OPTIONS)((3, 8), seed=0)
    assert_close(result, rf.sample(rf.Flow(net._orig_mod), (3, 8), seed=0, **OPTIONS))
    assert compiled == [1]
