import numpy as np
import pytest
import torch

import rfkern as rf

OPTIONS = {"steps": 3, "method": rf.NaturalSDE(2.0)}


def decay(x, t):
    return -x


@pytest.mark.parametrize("width", [1, 7, 600])
def test_a_row_does_not_depend_on_the_batch(target, width):
    flow = target.flow(decay)
    alone = target.sample(flow, (1, width), seed=11, **OPTIONS)
    assert torch.equal(target.sample(flow, (4, width), seed=[5, 6, 11, 7], **OPTIONS)[2:3], alone)
    whole = target.sample(flow, (5, width), seed=11, **OPTIONS)
    assert torch.equal(whole[:1], alone)
    assert torch.equal(whole[:3], target.sample(flow, (3, width), seed=11, **OPTIONS))


@pytest.mark.parametrize("seed", [3, range(5)])
def test_back_ends_agree(target, seed):
    expected = rf.sample(rf.Flow(decay), (5, 37), seed=seed, backend="torch", **OPTIONS)
    torch.testing.assert_close(
        target.sample(target.flow(decay), (5, 37), seed=seed, **OPTIONS), expected
    )


@pytest.mark.parametrize("seed", [3, range(5)])
def test_noise_is_what_a_shape_starts_from(target, seed):
    flow, start = target.flow(decay), target.noise((5, 7), seed=seed)
    from_shape = target.sample(flow, (5, 7), seed=seed, **OPTIONS)
    assert torch.equal(target.sample(flow, start, seed=seed, **OPTIONS), from_shape)


def test_seeds_in_any_spelling():
    for same in (np.int64(5), np.uint8(5), torch.tensor(5), np.array(5)):
        assert torch.equal(rf.noise((3, 2), seed=same), rf.noise((3, 2), seed=5))
    for same in (range(4, 7), (4, 5, 6), np.arange(4, 7), torch.arange(4, 7, dtype=torch.int32)):
        assert torch.equal(rf.noise((3, 2), seed=same), rf.noise((3, 2), seed=[4, 5, 6]))
    assert torch.equal(rf.noise((2, 2), seed=[2**64 - 1, 1])[:1], rf.noise((1, 2), seed=-1))
    assert not torch.equal(rf.noise((1, 2), seed=2**32), rf.noise((1, 2), seed=0))


def test_no_seed_follows_torchs_generator():
    torch.manual_seed(0)
    first, second = (rf.sample(rf.Flow(decay), (2, 2), **OPTIONS) for _ in range(2))
    torch.manual_seed(0)
    assert torch.equal(rf.sample(rf.Flow(decay), (2, 2), **OPTIONS), first)
    assert not torch.equal(first, second)


def test_the_start_and_each_step_draw_uncorrelated_noise():
    # All of the noise is renewed, and the data is 0, so each state is β times a draw.
    flow = rf.Flow(lambda x, t: 0 * x, prediction="data")
    states = rf.trajectory(flow, (1, 250_000), steps=4, method=rf.NaturalSDE(100), seed=0).states
    assert (torch.corrcoef(states[:-1, 0]) - torch.eye(4)).abs().max() < 4 / 500


def test_a_run_split_in_two_equals_the_whole(target, mixture):
    flow, options = mixture.flow(device=target.device), {"method": rf.Ancestral(), "seed": 9}
    half = target.sample(flow, (6, 2), steps=[0, 0.2, 0.5], **options)
    whole = target.sample(flow, (6, 2), steps=[0, 0.2, 0.5, 0.7, 1], **options)
    torch.testing.assert_close(target.sample(flow, half, steps=[0.5, 0.7, 1], **options), whole)


def test_the_mapping_from_seed_to_noise_never_changes():
    start = [[0.3804, -0.2963, -0.2492], [-1.0038, 0.6269, -0.6340]]
    torch.testing.assert_close(rf.noise((2, 3), seed=1), torch.tensor(start), atol=5e-5, rtol=0)
    flow = rf.Flow(lambda x, t: 0 * x, prediction="data")
    step = 2 * rf.sample(flow, (1, 3), steps=[0.25, 0.5], method=rf.NaturalSDE(100), seed=1)
    torch.testing.assert_close(step, torch.tensor([[-1.0044, -2.899, -0.4979]]), atol=5e-5, rtol=0)
