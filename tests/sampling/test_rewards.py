"""`tilt_by` and `steer`, on rewards whose tilted law is known."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import rfkern as rf
from rfkern.features.swarm import _ranked, _systematic
from tests.support import SmallNet, each_interpolation, log_mean_reward, tilted

F64 = {"dtype": torch.float64}
AIM, ETA = torch.tensor([[-1.0, 2.0]], **F64), 0.7


def log_reward(x):
    return -ETA * (x - AIM.to(x)).square().sum(dim=1) / 2


@each_interpolation
@pytest.mark.parametrize(("jacobian", "std"), [(True, 0.5), (False, 1.0)])
def test_tilt_by_is_exact_for_a_linear_reward_on_a_gaussian(x0, interpolation, jacobian, std):
    def flow(mean):
        return rf.GaussianMixture([1], [mean], std).flow(interpolation, "noise")

    rewarded = flow([0.0, 0.0]).tilt_by(lambda x: x @ AIM[0], jacobian=jacobian)
    grid = rf.grids.matching([0.2, 0.4, 1], rf.Straight(), interpolation)
    exact, options = flow((std**2 * AIM[0]).tolist()), {"steps": grid, "method": rf.Heun()}
    assert_close(rewarded.velocity(x0, grid[1]), exact.velocity(x0, grid[1]))
    with torch.inference_mode():
        assert_close(rf.sample(rewarded, x0, **options), rf.sample(exact, x0, **options))


def test_tilt_by_follows_a_source_and_a_deformation(x0):
    def flow(mean):
        """To N(mean, I), as a quarter of it doubled by the source and again by the map."""
        standard = rf.GaussianMixture([1], mean / 4, 0.25).flow()
        source = torch.distributions.Normal(torch.zeros(2), 2.0)
        doubled = rf.Flow(lambda x, t: 2 * standard.net(x / 2, t), source=source)
        return doubled.deform(lambda x, t: (1 + t) * x, lambda x, t: x / (1 + t))

    rewarded, options = flow(0 * AIM).tilt_by(lambda x: x @ AIM[0]), {"steps": [0.2, 0.5, 1]}
    assert_close(rf.sample(rewarded, x0, **options), rf.sample(flow(AIM), x0, **options))


@pytest.mark.parametrize("jacobian", [True, False])
def test_tilt_by_raises_the_reward_and_leaves_the_weights_alone(jacobian):
    net, cond = SmallNet(), {"y": torch.tensor([1])}
    flow = rf.Flow(net).guide(2, null={"y": torch.tensor([0])})

    def size(strength):
        rewarded = flow.tilt_by(lambda x: -strength * x.square().sum(dim=1), jacobian=jacobian)
        return rf.sample(rewarded, (64, 8), steps=10, seed=0, cond=cond).norm()

    assert size(1) < size(0.3) < size(0)
    assert all(weight.grad is None for weight in net.parameters())


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda x: x.sum(), "4 values, one a row"),
        (lambda x: (x[:, 0] > 0).float(), "Use rfkern.steer"),
    ],
)
def test_tilt_by_refuses_a_reward_that_it_cannot_use(mixture, reward, message):
    with pytest.raises(ValueError, match=message):
        rf.sample(mixture.flow().tilt_by(reward), (4, 2), steps=2)


def errors(mixture, particles, steps, method):
    """The RMS errors, over 8 problems, of the tilted mean and of the log normaliser."""
    options = {"particles": particles, "steps": steps, "method": method, "seed": 0}
    steered = rf.steer(mixture.flow(**F64), (8, 2), log_reward, **options)
    exact = tilted(mixture, AIM, ETA)
    means = (steered.weights[:, :, None] * steered.samples).sum(dim=1)
    misses = (
        means - exact.weights @ exact.means,
        steered.log_mean_reward - log_mean_reward(mixture, AIM, ETA),
    )
    return [miss.square().mean().sqrt() for miss in misses]


@pytest.mark.parametrize("method", [rf.Ancestral(), rf.Langevin(rf.Multistep(), 0.005)], ids=type)
def test_steer_converges_to_the_tilted_law_and_its_normaliser(mixture, method):
    coarse, fine = errors(mixture, 40, 8, method), errors(mixture, 4000, 120, method)
    for before, after in zip(coarse, fine, strict=True):
        assert after < min(0.05, before / 3)


def test_with_no_resampling_it_is_importance_sampling(mixture, target):
    flow, options = (
        mixture.flow(device=target.device, **F64),
        {"steps": 4, "method": rf.Ancestral(), "seed": 3},
    )
    steered = rf.steer(
        flow, (2, 2), log_reward, particles=5, threshold=0, backend=target.backend, **options
    )
    plain = target.sample(flow, (10, 2), **options)
    values = log_reward(plain).view(2, 5)
    assert_close(steered.samples.cpu(), plain.view(2, 5, 2))
    assert_close(steered.weights.cpu(), values.softmax(dim=1))
    assert_close(steered.log_mean_reward.cpu(), values.logsumexp(dim=1) - math.log(5))
    assert_close(
        steered.effective_sizes[:, -1].cpu(), 1 / values.softmax(dim=1).square().sum(dim=1)
    )
    assert steered.effective_sizes.shape == (2, 5)


def test_problems_in_one_batch_are_each_what_they_are_alone(mixture, target):
    inner = mixture.flow()
    flow = target.flow(lambda x, t, y: inner.net(x, t) + y, **F64)
    options = {"particles": 30, "steps": 6, "threshold": 1, "backend": target.backend}
    shifts = torch.randn(3, 2, **F64)
    together = rf.steer(flow, (3, 2), log_reward, seed=[4, 5, 6], cond={"y": shifts}, **options)
    alone = rf.steer(flow, (1, 2), log_reward, seed=[5], cond={"y": shifts[1:2]}, **options)
    assert_close([part[1:2] for part in together], list(alone))


def test_a_hard_constraint_gives_the_probability_of_meeting_it():
    flow = rf.GaussianMixture([1], [[0.0]], 1.0).flow()
    steered = rf.steer(
        flow, (1, 1), lambda x: (x[:, 0] > 1).float().log(), particles=20_000, steps=200, seed=0
    )
    assert steered.log_mean_reward.exp().item() == pytest.approx(0.1587, abs=0.012)
    assert (steered.samples[steered.weights > 0] > 1).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"particles": 0}, "particles must be from 1"),
        ({"method": rf.Heun()}, "needs a stochastic method"),
        ({"log_reward": lambda x: x}, "one a row"),
        ({"log_reward": lambda x: x[:, 0] * math.nan}, "returned NaN"),
        ({"log_reward": lambda x: x[:, 0] - math.inf}, "rules out every particle of problem 0"),
    ],
)
def test_steer_says_what_is_wrong(mixture, arguments, message):
    with pytest.raises(ValueError, match=message):
        rf.steer(
            mixture.flow(),
            (2, 2),
            **{"log_reward": log_reward, "particles": 4, "steps": 3} | arguments,
        )


def test_tilt_by_refuses_a_network_or_a_reward_that_is_cut_off_from_autograd(mixture):
    with pytest.raises(ValueError, match="jacobian=False"):
        rf.sample(rf.Flow(torch.no_grad()(mixture.flow().net)).tilt_by(log_reward), (4, 2), steps=2)
    score = torch.nn.Linear(2, 1)
    with pytest.raises(ValueError, match="no gradient in x"):
        rf.sample(mixture.flow().tilt_by(lambda x: score(x.detach())), (4, 2), steps=2)


def test_steer_survives_a_sharp_reward(mixture):
    steered = rf.steer(
        mixture.flow(), (4, 2), lambda x: 100 * log_reward(x), particles=4000, seed=0
    )
    assert (steered.log_mean_reward - log_mean_reward(mixture, AIM, 100 * ETA)).abs().max() < 1


@pytest.mark.parametrize("penalty", [-10.0, -100.0, -1e30])
def test_a_finite_penalty_in_numpy_acts_as_a_constraint(penalty):
    def reward(x):
        return np.where(x[:, 0].numpy() > 1, 0, penalty)

    flow = rf.GaussianMixture([1], [[0.0]], 1.0).flow()
    steered = rf.steer(flow, (1, 1), reward, particles=20_000, steps=200, seed=0)
    assert steered.log_mean_reward.exp().item() == pytest.approx(0.1587, abs=0.012)


def test_a_flows_own_values_may_be_one_for_each_problem(mixture):
    def steered(rows):
        source = torch.distributions.Normal(torch.tensor([[0.5, 1], [-1, 0]])[rows], 1.5)
        flow = rf.Flow(lambda x, t, y: y[:, None] - x, source=source)
        flow = flow.guide(torch.tensor([2.0, 3])[rows], null={"y": torch.tensor([0.0, -1])[rows]})
        flow = flow.tilt(torch.eye(2)[rows], torch.tensor([0.5, 2])[rows])
        cond, seeds = {"y": torch.ones(1)}, [7, 8][rows]
        return rf.steer(
            flow, (len(seeds), 2), log_reward, particles=9, steps=4, seed=seeds, cond=cond
        )

    assert_close(steered(slice(2)).samples[1:], steered(slice(1, 2)).samples)


@pytest.mark.parametrize("jacobian", [True, False])
def test_tilt_by_gives_a_row_the_same_velocity_beside_equal_times_or_others(mixture, x0, jacobian):
    flow, times = mixture.flow().tilt_by(log_reward, jacobian=jacobian), torch.rand(16, **F64)
    mixed = flow.velocity(x0, times)
    for row in (0, 7, 15):
        assert_close(flow.velocity(x0, times[row].repeat(16))[row], mixed[row])


def test_a_reward_may_call_a_network_that_reuses_its_output(mixture, x0):
    plain, buffer = mixture.flow(), torch.empty_like(x0)

    def reusing(x, t):
        return buffer.copy_(plain.net(x.detach(), t))

    def reward(x):
        reusing(x, torch.ones(len(x), **F64))
        return log_reward(x)

    ours = rf.Flow(reusing).tilt_by(reward, jacobian=False)
    assert_close(
        ours.velocity(x0, 0.4), plain.tilt_by(log_reward, jacobian=False).velocity(x0, 0.4)
    )


@pytest.mark.parametrize("count", [1, 2, 7, 1000])
def test_resampling_gives_each_spoke_the_particle_that_it_falls_on(count):
    weights = (8 * torch.randn(50, count, **F64)).softmax(dim=1)
    weights[:, 1::3] = 0
    weights, uniforms = weights / weights.sum(dim=1, keepdim=True), torch.rand(50, 1, **F64)
    spokes = (torch.arange(count) + uniforms) / count
    assert torch.equal(
        _systematic(weights, uniforms), torch.searchsorted(weights.cumsum(1), spokes)
    )


@pytest.mark.parametrize("count", [1, 5, 8, 5000])
@pytest.mark.parametrize("offset", [0, 1e12])
def test_particles_are_ranked_whatever_the_size_and_sign_of_their_rewards(count, offset):
    values = torch.randn(3, count).double() * 10.0 ** torch.randint(-30, 30, (3, count))
    values[0, ::2], values[1, ::3] = 0.0, torch.finfo(torch.float64).min
    values[2] = offset + torch.randn(count, **F64)
    order, ranked = _ranked(values)
    assert torch.equal(order.sort().values, torch.arange(count).expand(3, -1))
    assert torch.equal(ranked, values.sort().values)
    assert torch.equal(ranked, values.gather(1, order))


def test_a_constant_in_the_log_reward_changes_nothing(mixture):
    def steered(constant):
        options = {"particles": 5000, "steps": 10, "seed": 0}
        return rf.steer(mixture.flow(**F64), (1, 2), lambda x: log_reward(x) + constant, **options)

    plain, shifted = steered(0), steered(-1e9)
    assert_close(shifted.effective_sizes, plain.effective_sizes, rtol=1e-3, atol=0)
    assert_close(shifted.log_mean_reward + 1e9, plain.log_mean_reward, rtol=0, atol=1e-3)
