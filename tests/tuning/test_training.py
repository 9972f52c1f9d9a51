import math

import pytest
import torch
from torch.distributions import Normal

import rfkern as rf
from rfkern import training
from tests.support import DDPM, PREDICTIONS, SmallNet, each_interpolation

GAUSSIAN = rf.GaussianMixture([1], [[0.7]], 0.5)


def quadrature(count=24):
    """Pairs (data, noise) and weights that integrate exactly over GAUSSIAN and standard noise."""
    from numpy.polynomial.hermite_e import hermegauss

    nodes, weights = map(torch.from_numpy, hermegauss(count))
    first, second = torch.cartesian_prod(nodes, nodes).T[..., None]
    return 0.7 + 0.5 * first, second, torch.outer(weights, weights).flatten() / (2 * math.pi)


def assert_least_at(flow, t, source=None, **options):
    """Among networks that add a line in x to the flow's, none has a smaller expected loss."""
    data, noise, mass = quadrature()
    noise = noise if source is None else source.loc + source.scale * noise

    def expected(line):
        def net(x, t):
            return flow.net(x, t) + line[0] + line[1] * x

        moved = rf.Flow(net, flow.interpolation, flow.prediction, source=source)
        return mass @ training.flow_loss(moved, data, noise, t=t, reduction="none", **options)

    line = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.grad(least := expected(line), line)[0].abs().max() < 1e-8
    assert all(expected(line + 0.01 * side) > least for side in (*torch.eye(2), *-torch.eye(2)))


@each_interpolation
@pytest.mark.parametrize("prediction", PREDICTIONS)
def test_the_exact_flow_minimises_the_loss(interpolation, prediction):
    assert_least_at(GAUSSIAN.flow(interpolation, prediction), 0.6)


def test_the_score_minimises_the_loss_from_another_source():
    def score(x, t):
        t = t[:, None]
        return (0.7 * t + 1.5 * (1 - t) - x) / ((0.5 * t) ** 2 + (2 * (1 - t)) ** 2)

    assert_least_at(rf.Flow(score, prediction="score"), 0.6, Normal(1.5, 2.0))


DISTANCES = {
    "bregman": training.bregman(lambda v: v.cosh().sum(dim=1)),
    "tangent": training.tangent(lambda x: torch.cat([x.sin(), x + x**3], dim=1)),
    "difference": training.tangent(lambda x: torch.cat([x**2, x], dim=1), step=0.01),
}


@pytest.mark.parametrize("distance", DISTANCES.values(), ids=DISTANCES.keys())
def test_other_distances_have_the_same_minimiser(distance):
    assert_least_at(GAUSSIAN.flow(), 0.4, distance=distance)


def test_the_distances_have_their_closed_forms():
    target, output, x = torch.rand(3, 5, 4, dtype=torch.float64) + 0.1
    entropy = training.bregman(lambda v: (v * v.log() - v).sum(dim=1))
    divergence = (target * (target / output).log() - target + output).sum(dim=1)
    torch.testing.assert_close(entropy(target, output, x), divergence)
    expected = (x.cos() * (target - output)).square().mean(dim=1)
    for step in (None, 1e-5):
        torch.testing.assert_close(training.tangent(torch.sin, step)(target, output, x), expected)


def test_drawn_noise_and_times_give_the_least_loss_of_a_gaussian():
    """It is ∫ σ²c²/(t²σ² + (1 − t)²c²) dt = σc·π/2, from N(·, c²) to N(·, σ²)."""

    def velocity(x, t):
        t = t[:, None]
        gain = (0.25 * t - 4 * (1 - t)) / (0.25 * t**2 + 4 * (1 - t) ** 2)
        return 0.7 - 1.5 + gain * (x - 0.7 * t - 1.5 * (1 - t))

    flow, data = rf.Flow(velocity, source=Normal(1.5, 2.0)), GAUSSIAN.sample(200_000, seed=0)
    assert training.flow_loss(flow, data) == pytest.approx(math.pi / 2, rel=0.02)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ((rf.Straight(), "velocity"), (rf.Spherical(), "velocity")),
        ((rf.Spherical(), "v"), (rf.Straight(), "velocity")),
        ((rf.Straight(), "velocity"), (DDPM, "noise")),
        ((rf.Straight(), "data"), (rf.VariancePreserving(), "score")),
        ((rf.Slerp(2.0), "noise"), (rf.Straight(), "data")),
    ],
)
@pytest.mark.parametrize("weight", [None, training.logit_normal_weight(0.3, 0.8)])
def test_an_equivalent_weight_gives_the_other_loss(ours, theirs, weight):
    """One model, which is not the data's, is written in both ways and meets one pair."""
    t = (torch.arange(50_000, dtype=torch.float64) + 0.5) / 50_000
    data, noise = (t.new_full((len(t), 1), value) for value in (1.3, -0.4))
    flow, other = GAUSSIAN.flow(*ours), GAUSSIAN.flow(*theirs)
    equivalent = training.equivalent_weight(flow, *theirs, weight)
    expected = training.flow_loss(other, data, noise, t=t, weight=weight)
    found = training.flow_loss(flow, data, noise, t=t, weight=equivalent)
    assert found == pytest.approx(float(expected), rel=2e-3)


def test_logit_normal_times_have_their_weight_for_a_density():
    drawn = training.logit_normal_times(100_000, 0.5, 0.8)
    assert (drawn.logit().mean(), drawn.logit().std()) == pytest.approx((0.5, 0.8), abs=0.01)
    t = torch.linspace(0, 1, 10_001)
    below = training.logit_normal_weight(0.5, 0.8)(t).cumsum(0) / 10_000
    torch.testing.assert_close(
        below[(10_000 * drawn.sort().values).long()],
        torch.linspace(0, 1, 100_000),
        atol=0.01,
        rtol=0,
    )


def test_a_generator_repeats_and_spares_torchs_own():
    flow, data, state = GAUSSIAN.flow(), torch.ones(9, 1), torch.get_rng_state()
    first, second = (
        training.flow_loss(flow, data, generator=torch.Generator().manual_seed(1)) for _ in "12"
    )
    assert first == second
    assert torch.equal(torch.get_rng_state(), state)


def test_the_network_is_called_as_in_sampling():
    seen = []

    def net(x, t, y):
        seen.append((x.dtype, t.dtype, t.tolist(), y.tolist()))
        return x

    flow = rf.Flow(net, time=lambda t: 1000 * (1 - t), dtype=torch.bfloat16)
    cond = {"y": torch.tensor([4])}
    loss = training.flow_loss(flow, torch.ones(2, 3), t=0.25, cond=cond)
    rf.sample(flow, (2, 3), steps=[0.25, 1], cond=cond)
    assert seen[0] == seen[1] == (torch.bfloat16, torch.float32, [750, 750], [4, 4])
    assert loss.dtype == torch.float32


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"t": torch.tensor([10.0, 999.0])}, "t must be from 0"),
        ({"t": torch.rand(3)}, "one for each of the 2 rows"),
        ({"noise": torch.ones(1, 1)}, r"noise has shape \(1, 1\)"),
        ({"weight": lambda t: t[:, None]}, r"weight must give a value for each of 2 rows"),
        ({"distance": training.bregman(torch.exp)}, "distance must give a value for each"),
        ({"reduction": "sum"}, "reduction must be"),
        ({"flow": GAUSSIAN.flow().convert(rf.Spherical())}, "equivalent_weight"),
        ({"flow": GAUSSIAN.flow().tilt(torch.ones(1, 1), 1.0)}, "before any guide, tilt"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        training.flow_loss(**{"flow": GAUSSIAN.flow(), "data": torch.ones(2, 1)} | options)


def test_a_gaussians_pairs_lie_on_its_monotone_map(target):
    flow = GAUSSIAN.flow(device=target.device)
    data, noise = training.reflow_pairs(flow, (50, 1), steps=64, seed=3, backend=target.backend)
    torch.testing.assert_close(noise.cpu(), target.noise((50, 1), seed=3))
    torch.testing.assert_close(data, 0.7 + 0.5 * noise, atol=1e-3, rtol=0)


def test_pairs_made_in_batches_are_the_samples_of_that_seed():
    flow = rf.Flow(SmallNet(), rf.VariancePreserving(), "v", source=Normal(torch.randn(7, 8), 2.0))
    flow = flow.guide(torch.linspace(1, 2, 7), null={"y": torch.tensor([3])})
    options = {"steps": 5, "method": rf.Heun(), "seed": 1, "cond": {"y": torch.arange(7) % 3}}
    pairs = training.reflow_pairs(flow, (7, 8), batch=3, **options)
    torch.testing.assert_close(pairs.data, rf.sample(flow, (7, 8), **options))
    torch.testing.assert_close(pairs.noise, flow.source.mean.value + 2 * rf.noise((7, 8), seed=1))


def test_a_stochastic_method_makes_no_pairs():
    with pytest.raises(ValueError, match="needs a deterministic method"):
        training.reflow_pairs(GAUSSIAN.flow(), (5, 1), method=rf.Ancestral())


@each_interpolation
@pytest.mark.parametrize("prediction", PREDICTIONS)
def test_the_ends_give_a_finite_loss_or_an_error(interpolation, prediction):
    """torch.rand returns 0 now and then, and one NaN ruins a network."""
    flow, data = rf.Flow(SmallNet(), interpolation, prediction), torch.ones(2, 8)
    t = torch.tensor([0.0, 1.0])
    assert training.equivalent_weight(flow, interpolation, prediction)(t) == pytest.approx(1, 1e-3)
    for other in ((rf.Straight(), "velocity"), (rf.VariancePreserving(), "noise")):
        assert training.equivalent_weight(flow, *other)(t).isfinite().all()
    if "velocity" in prediction and math.isinf(interpolation.at(1.0).dbeta):
        with pytest.raises(ValueError, match="t must be below 1"):
            training.flow_loss(flow, data, t=t)
    else:
        assert training.flow_loss(flow, data, t=t).isfinite()


def test_autocast_does_not_reach_the_distance():
    matrix, data, noise = torch.randn(3, 8, 8)
    for distance in (
        training.bregman(lambda v: ((v + 30) @ matrix).square().mean(dim=1)),
        training.tangent(lambda x: (x @ matrix).tanh(), step=1e-3),
    ):
        arguments, options = (rf.Flow(lambda x, t: -x), data, noise), {"distance": distance}
        with torch.autocast("cpu"):
            inside = training.flow_loss(*arguments, t=0.4, **options)
        assert torch.equal(inside, training.flow_loss(*arguments, t=0.4, **options))


def test_a_weight_may_be_a_value_for_each_row():
    arguments, weight = (GAUSSIAN.flow(), *torch.randn(2, 3, 1)), torch.tensor([0.0, 1.0, 5.0])
    rows = training.flow_loss(*arguments, t=0.4, reduction="none")
    torch.testing.assert_close(
        training.flow_loss(*arguments, t=0.4, weight=weight), weight @ rows / 3
    )


def test_everything_follows_the_network_to_its_device():
    flow = rf.Flow(SmallNet().to("meta"), DDPM, "score", source=Normal(torch.ones(8), 2.0))
    options = {"cond": {"y": torch.tensor([1])}, "generator": torch.Generator()}
    for weight in (torch.ones(2), training.equivalent_weight(flow, DDPM)):
        for t in (None, torch.rand(2)):
            assert training.flow_loss(flow, torch.ones(2, 8), t=t, weight=weight, **options).is_meta


def test_the_loss_compiles_whole():
    flow = rf.Flow(SmallNet(), DDPM, time=DDPM.timestep)
    data, noise, t = *torch.randn(2, 4, 8), torch.rand(4)
    compiled = torch.compile(training.flow_loss, backend="eager", fullgraph=True)
    torch.testing.assert_close(
        compiled(flow, data, noise, t=t), training.flow_loss(flow, data, noise, t=t)
    )


def test_fourier_features_give_the_squared_loss_by_parsevals_theorem():
    target, output, x = torch.randn(3, 5, 8, dtype=torch.float64)
    distance = training.tangent(lambda x: torch.fft.fft(x, norm="ortho"))
    torch.testing.assert_close(distance(target, output, x), (target - output).square().mean(dim=1))
