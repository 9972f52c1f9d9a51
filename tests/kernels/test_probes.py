"""The probe kernel on every back end."""

import random

import pytest
import torch

from rfkern.kernels.backends import backend_for
from rfkern.kernels.contract import Probes
from rfkern.kernels.philox import philox
from rfkern.kernels.probe_conformance import ProbeCase, probe_mismatch, short_probe_pass
from rfkern.theory.networks import DTYPES


def random_case(seed):
    draw = random.Random(seed)
    return ProbeCase(
        draw.choice([1, 2, 5]),
        draw.choice([1, 2, 3, 37]),
        draw.choice([1, 2, 3, 4, 5, 15, 16, 33, 64, 127, 130, 511, 512, 515, 4096, 4099, 8200]),
        draw.choice(DTYPES),
        *(draw.random() < 0.35 for _ in range(4)),
    )


CASES = [
    *short_probe_pass(),
    *(ProbeCase(1, 70_001, width, seed_per_row=width == 3) for width in (1, 2, 3)),
    ProbeCase(1, 1, 1_000_003),
    *map(random_case, range(36)),
]


@pytest.mark.parametrize("case", CASES, ids=range(len(CASES)))
def test_probe_launch_matches_the_definition_in_float64(kernel, case):
    assert probe_mismatch(*kernel, case) < 1, case


def test_signs_are_the_documented_bits_of_philox(kernel):
    backend, device = kernel
    made = backend.make_probes(Probes(seed=7, draw=9), torch.empty(2, 3, 100, device=device))
    for probe, element in [(0, 0), (0, 31), (0, 127), (1, 128), (1, 299)]:
        counter = [torch.tensor(word) for word in (element // 128, 0, 9, 2**31 + probe)]
        word = int(philox(counter, torch.tensor(7))[element // 32 % 4])
        assert made[probe].flatten()[element] == (-1 if word >> element % 32 & 1 else 1)


@pytest.mark.parametrize("shape", [(3, 1, 1_000_000), (2, 100_000, 2), (2, 300, 700)])
def test_sums_are_identical_for_any_thread_count(shape):
    backend, values = backend_for("cpu", torch.device("cpu")), torch.randn(shape)
    before, totals = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            totals.append(backend.reduce_probes(Probes(1), values, torch.zeros(shape[:2])))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(totals[0], totals[1])
    assert torch.equal(totals[0], totals[2])
