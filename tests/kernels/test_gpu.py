"""What only a real GPU can show."""

import pytest
import torch

import rfkern as rf
from rfkern.kernels.philox import normal
from rfkern.theory.devices import upload
from tests.support import FUSED_ON_GPU

pytestmark = pytest.mark.gpu
each_backend = pytest.mark.parametrize("backend", FUSED_ON_GPU)
OPTIONS = {"steps": 5, "method": rf.NaturalSDE(2.0), "seed": 0}


def decay(x, t):
    return -x


@each_backend
def test_another_stream(backend):
    expected = rf.sample(rf.Flow(decay), (64, 4096), **OPTIONS)

    def slow(x, t):
        torch.cuda._sleep(2_000_000)
        return -x

    with torch.cuda.stream(torch.cuda.Stream()):
        result = rf.sample(rf.Flow(slow, device="cuda"), (64, 4096), backend=backend, **OPTIONS)
        torch.testing.assert_close(result.cpu(), expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="one GPU")
@each_backend
def test_another_gpu_than_the_current_one(backend):
    result = rf.sample(rf.Flow(decay, device="cuda:1"), (8, 33), backend=backend, **OPTIONS)
    assert (result.device.index, torch.cuda.current_device()) == (1, 0)
    torch.testing.assert_close(result.cpu(), rf.sample(rf.Flow(decay), (8, 33), **OPTIONS))


@each_backend
@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.xdist_group("large")
def test_more_than_2_to_the_31_elements(backend, per_row):
    if torch.cuda.mem_get_info()[1] < 40 * 2**30:
        pytest.skip("needs 40 GiB")
    rows, width = 2**16 + 3, 2**15
    flow = rf.Flow(lambda x, t: x, dtype=torch.bfloat16, device="cuda")
    seed = range(rows) if per_row else 5
    last = rf.sample(flow, (rows, width), steps=2, seed=seed, backend=backend)[-1].float().cpu()
    torch.cuda.empty_cache()
    key, offset = (rows - 1, 0) if per_row else (5, (rows - 1) * width)
    zero = torch.zeros(1, 1, dtype=torch.int64)
    start = normal(
        torch.tensor([[key]]), torch.tensor([[offset]]), width, zero, zero, torch.float32
    )
    torch.testing.assert_close(last, 2.25 * start[0], rtol=0.01, atol=1e-5)


@each_backend
def test_submit_never_waits_for_the_device(backend):
    sampler = rf.Sampler(rf.Flow(decay, device="cuda"), steps=3, backend=backend)
    expected = sampler((4, 8), seed=range(4))
    torch.cuda._sleep(1_000_000_000)
    torch.cuda.set_sync_debug_mode("error")
    try:
        pending = sampler.submit((4, 8), seed=range(4))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not pending.done()
    assert torch.equal(pending.result(), expected)


@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("count", [8, 8192, 8193])
def test_an_upload_takes_the_values_of_the_moment_and_does_not_wait(count, pinned):
    values = torch.ones(count, dtype=torch.int64, pin_memory=pinned)
    buffer = upload(values, torch.empty_like(values, device="cuda"))
    torch.cuda.synchronize()
    torch.cuda._sleep(2**30)
    busy = torch.cuda.current_stream().record_event()
    upload(values.fill_(2), buffer)
    assert not busy.query()
    values.fill_(3)
    assert buffer.unique().tolist() == [2]


@pytest.mark.parametrize(("rows", "uploads"), [(1, 200), (4096, 1)])
def test_neither_many_uploads_nor_a_broadcast_one_waits(rows, uploads):
    values, buffer = torch.zeros(1, 56), torch.empty(rows, 56, device="cuda")
    upload(values, buffer)
    torch.cuda.synchronize()
    torch.cuda._sleep(2**30)
    busy = torch.cuda.current_stream().record_event()
    for _ in range(uploads):
        upload(values.add_(1), buffer)
    assert not busy.query()
    assert buffer.unique().tolist() == [uploads]


def test_a_small_upload_can_be_captured():
    buffer, graph = torch.zeros(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        upload(torch.arange(8.0), buffer)
    graph.replay()
    assert buffer.tolist() == list(range(8))
