import pytest
import torch

from bench.serve_policies import DYNAMIC, ENGINE, ONE, Model, Policy, Trace
from bench.serve_soak import Soak


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_short_soak_loses_nothing_and_keeps_nothing(device):
    soak = Soak(torch.device(device))
    first, last = soak.run(4000, checkpoints=2)
    assert soak.outcomes.total() == 4000
    assert "WRONG" not in soak.outcomes
    assert {"cancelled", "NonFiniteError", "refused at submit", "LookupError"} <= {*soak.outcomes}
    assert soak.outcomes["right"] > 3000
    # The caches of plans are still filling, and the groups that are open differ.
    assert last["futures"] - first["futures"] < 20
    assert last["tensors"] - first["tensors"] < 500


@pytest.mark.parametrize("name", [ONE, DYNAMIC, ENGINE])
def test_the_benchmarks_model_of_one_row_obeys_pollaczek_khinchine(name):
    steps, rate = [4, 8, 20, 50], 0.02
    model = Model([0.0, 1.0], steps, bound=100.0)
    latencies = model.latencies(Policy(name), Trace.draw(20_000, len(steps)), rate)
    mean, square = sum(steps) / 4, sum(n * n for n in steps) / 4
    expected = mean + rate * square / (2 * (1 - rate * mean))
    assert sum(latencies) / len(latencies) == pytest.approx(expected, rel=0.03)
