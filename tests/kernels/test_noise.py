import ctypes
import math
import struct

import pytest
import scipy.stats
import torch

import rfkern as rf
from rfkern.kernels.philox import philox
from rfkern.plan import record

# The known-answer vectors of Random123: counter, key, output.
PUBLISHED = [
    ([0, 0, 0, 0], [0, 0], [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([2**32 - 1] * 4, [2**32 - 1] * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        [0xA4093822, 0x299F31D0],
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


@pytest.mark.parametrize(("counter", "key", "output"), PUBLISHED)
def test_philox_matches_its_published_vectors(emulated_grid, counter, key, output):
    (seed,) = struct.unpack("<q", struct.pack("<II", *key))
    assert torch.stack(philox(list(torch.tensor(counter)), torch.tensor(seed))).tolist() == output

    words = (ctypes.c_uint32 * 4)(*counter)
    emulated_grid.philox(words, (ctypes.c_uint32 * 2)(*key))
    assert list(words) == output


def test_seed_0_starts_with_box_muller_of_the_published_vector(kernel):
    backend, device = kernel
    expected = []
    for radius_word, angle_word in (PUBLISHED[0][2][:2], PUBLISHED[0][2][2:]):
        (rounded,) = struct.unpack("f", struct.pack("f", radius_word >> 1 | 1))
        radius, angle = math.sqrt(-2 * math.log(rounded / 2**31)), 2 * math.pi * angle_word / 2**32
        expected += [radius * math.cos(angle), radius * math.sin(angle)]
    made = torch.empty(1, 4, dtype=torch.float64, device=device)
    backend.immediate([record.NOISE, 0, 0, 0, 0, 0, 1, 0], 0, None, None, made)
    assert made[0].tolist() == pytest.approx(expected, abs=1e-14)


def test_noise_is_standard_normal_and_uncorrelated():
    values = rf.noise((1, 2**21), seed=3, dtype=torch.float64)[0]
    error = len(values) ** -0.5
    assert scipy.stats.kstest(values.numpy(), "norm").pvalue > 0.01
    assert abs(values.var() - 1) < 4 * math.sqrt(2) * error
    assert abs((values**4).mean() - 3) < 4 * math.sqrt(96) * error
    for lag in (1, 2, 3, 4, 64):
        assert abs((values[lag:] * values[:-lag]).mean()) < 4 * error
    assert abs((values * rf.noise((1, 2**21), seed=4)[0]).mean()) < 4 * error


@pytest.mark.parametrize("seed", [7, range(100)])
def test_noise_is_identical_for_any_thread_count(seed):
    threads = torch.get_num_threads()
    try:
        made = []
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            made.append(rf.noise((100, 1001), seed=seed))
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(made[0], made[1])
    assert torch.equal(made[0], made[2])


def test_single_precision_noise_is_the_double_precision_noise_rounded(target):
    single = target.noise((1, 2**18), seed=5)
    double = rf.noise((1, 2**18), seed=5, dtype=torch.float64)
    assert (single - double).abs().max() < 2e-6
