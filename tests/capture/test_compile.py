"""`compile=True`: how often the network is compiled, and that it never runs uncompiled."""

import pytest
import torch
from torch.testing import assert_close

import rfkern as rf
from tests.support import SmallNet

each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


@pytest.fixture
def compilations(monkeypatch):
    """Dynamo as it is, over a back end that counts: [graphs compiled, calls of them]."""
    counts, compile = [0, 0], torch.compile

    def backend(graph, inputs):
        counts[0] += 1

        def run(*arguments):
            counts[1] += 1
            return graph(*arguments)

        return run

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda function: compile(function, backend=backend))
    return counts


def test_new_grids_seeds_and_batch_sizes_compile_at_most_twice(compilations):
    flow = rf.Flow(SmallNet())
    sampler, calls = rf.Sampler(flow, steps=3, compile=True), 0
    requests = [(4, rf.grids.shifted(2 + k % 5, 1 + k)) for k in range(20)]
    for seed, (rows, grid) in enumerate(requests + [(rows, (0, 0.5, 1)) for rows in range(1, 13)]):
        cond = {"y": torch.arange(rows) % 4}
        expected = rf.sample(flow, (rows, 8), steps=grid, seed=seed, cond=cond)
        assert_close(sampler((rows, 8), steps=grid, seed=seed, cond=cond), expected)
        calls += len(grid) - 1
    assert compilations == [2, calls]


def test_many_samplers_and_variants_all_run_compiled(compilations):
    limit = torch._dynamo.config.recompile_limit
    for power in range(10):
        sampler = rf.Sampler(rf.Flow(lambda x, t, k, n=power: x**n * len(k)), steps=1, compile=True)
        sampler(torch.ones(2, 2), cond={"k": "a"})
    for length in range(2, 12):
        assert (sampler(torch.ones(2, 2), cond={"k": "a" * length}) == 1 + length).all()
    assert compilations == [20, 20]
    assert torch._dynamo.config.recompile_limit == limit


@each_device
def test_inductor_gives_the_eager_result_and_follows_the_weights(device):
    net = SmallNet().to(device)
    flow = rf.Flow(net).guide(2.0, null={"y": torch.tensor([0])})
    options = {"steps": 4, "method": rf.NaturalSDE()}
    sampler, arguments = (
        rf.Sampler(flow, compile=True, **options),
        {"cond": {"y": torch.tensor([1])}},
    )

    def check(rows):
        expected = rf.sample(flow, (rows, 8), seed=rows, **options, **arguments)
        assert_close(sampler((rows, 8), seed=rows, **arguments), expected)

    check(3)
    check(5)
    with torch.no_grad():
        net.head.weight.mul_(2)
    check(3)
    net.hidden.bias = torch.nn.Parameter(net.hidden.bias + 1)
    check(3)
    net.head = torch.nn.Sequential(net.head, torch.nn.Tanh())
    check(3)


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match="compile must be True, False or 'graph'"):
        rf.Sampler(rf.Flow(print), steps=2, compile="reduce-overhead")
    with pytest.raises(ValueError, match="max_graphs"):
        rf.Sampler(rf.Flow(print), steps=2, max_graphs=0)
