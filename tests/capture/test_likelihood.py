import pytest
import torch

import rfkern as rf
from rfkern.runtime.captured import MOST_UNROLLED_CALLS
from tests.support import SmallNet


def assert_same(ours, theirs):
    torch.testing.assert_close(ours.value, theirs.value, rtol=1e-5, atol=1e-4)
    torch.testing.assert_close(ours.stderr, theirs.stderr, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("steps", [3, MOST_UNROLLED_CALLS // 2 + 1])
@pytest.mark.parametrize("probes", ["exact", 2])
def test_a_replay_follows_the_seed_grid_scale_and_weights(graphs, net, steps, probes):
    flow = rf.Flow(net).guide(2.0, null={"y": torch.tensor([3])}, interval=(0.3, 1))
    captured, eager = graphs.pair(flow, steps=steps, method=rf.Midpoint())
    shared = {"cond": {"y": torch.arange(3)}, "probes": probes}
    grid = rf.grids.uniform(steps, 1e-4)
    for options in ({"seed": 1}, {"seed": 2, "guidance": 4.0}, {"seed": 1, "steps": grid}):
        x = torch.randn(3, 8, device=graphs.device)
        assert_same(*(s.log_prob(x, **shared, **options) for s in (captured, eager)))
        net.head.weight.data.mul_(0.9)
    assert graphs.recorded == (1 if steps == 3 else 4)


@pytest.mark.parametrize("estimator", ["vjp", "jvp", "stein"])
def test_samples_and_their_density_are_captured(graphs, net, estimator):
    pair = graphs.pair(rf.Flow(net.double()), method=rf.Multistep())
    for seed in (1, 2):
        options = {"seed": seed, "probes": 3, "estimator": estimator}
        (x, ours), (y, theirs) = (s.sample_with_log_prob((2, 8), **options) for s in pair)
        torch.testing.assert_close(x, y)
        assert_same(ours, theirs)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_several_probes_through_a_compiled_network(device):
    flow, x = rf.Flow(SmallNet().to(device)), torch.randn(3, 8)
    pair = [rf.Sampler(flow, steps=3, method=rf.Heun(), compile=c) for c in (True, False)]
    for seed in (1, 2):
        assert_same(*(sampler.log_prob(x, probes=3, seed=seed) for sampler in pair))


def test_compiling_does_not_take_a_hidden_gradient_for_zero():
    sampler = rf.Sampler(rf.Flow(lambda x, t: -x.detach()), steps=2, compile=True)
    for _ in range(2):
        with pytest.raises(ValueError, match="autograd cannot follow"):
            sampler.log_prob(torch.randn(2, 3))


def test_a_field_that_ignores_x_is_captured(graphs):
    flow = rf.Flow(lambda x, t: torch.ones_like(x), device=graphs.device)
    x = torch.randn(2, 3)
    assert_same(*(sampler.log_prob(x) for sampler in graphs.pair(flow, method=rf.Midpoint())))
