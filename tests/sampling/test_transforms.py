"""Conversion, guidance, a Gaussian source and deformation, alone and together."""

import itertools
import math

import pytest
import torch
from torch.distributions import MultivariateNormal, Normal
from torch.testing import assert_close

import rfkern as rf
from rfkern.runtime.schedule import Route, schedule_for
from tests.support import DDPM, PREDICTIONS, each_interpolation, each_method

F64 = {"dtype": torch.float64}
GRID = [0.1, 0.25, 0.5, 0.8, 1.0]


def launches(flow, method, steps):
    return len(schedule_for(flow, Route(method, steps, False, False, False)).plan.stages)


@each_interpolation
@pytest.mark.parametrize(
    "trained_on", [rf.Straight(), rf.Spherical(), rf.VariancePreserving()], ids=repr
)
@pytest.mark.parametrize("prediction", ["velocity", "noise"])
def test_a_converted_flow_is_the_flow_trained_there(
    mixture, x0, interpolation, trained_on, prediction
):
    converted, native = (
        mixture.flow(trained_on, prediction).convert(interpolation),
        mixture.flow(interpolation),
    )
    for t in (0.3, torch.linspace(0.1, 0.9, len(x0), **F64)):
        assert_close(converted.velocity(x0, t), native.velocity(x0, t))
    assert_close(rf.sample(converted, x0, steps=GRID), rf.sample(native, x0, steps=GRID))


@each_interpolation
@pytest.mark.parametrize(
    "method", [rf.NaturalEuler(), rf.Heun(), rf.RK4(), rf.Multistep()], ids=repr
)
def test_converted_flows_share_their_end_points(mixture, x0, interpolation, method):
    flow, grid = mixture.flow(), rf.grids.matching(GRID, rf.Straight(), interpolation)
    first, last = interpolation.points([grid[0], 1.0])
    converted = rf.sample(flow.convert(interpolation), first.scale * x0, steps=grid, method=method)
    assert_close(converted / last.scale, rf.sample(flow, x0, steps=GRID, method=method))


def test_a_converted_flow_spans_only_what_the_network_knows(mixture):
    flow = mixture.flow(DDPM, "noise").convert(rf.Straight())
    assert flow.span.start == pytest.approx(DDPM.at(0.0).progress)
    assert flow.convert(DDPM).span == (0, 1, 1)
    with pytest.raises(ValueError, match=r"Start at t=0\.00631"):
        rf.sample(flow, (2, 2), steps=[0, 1])
    with pytest.raises(ValueError, match=r"says nothing at t=0\.001"):
        flow.velocity(torch.ones(1, 2), 0.001)

    blurred = mixture.flow(rf.Affine(lambda t: t, lambda t: 1 - 0.75 * t)).convert(rf.Straight())
    assert rf.Sampler(blurred, steps=2).times == pytest.approx((0, 0.4, 0.8))


def conditional(x, t, y, extra=None):
    return (y[:, None] * x).sin() + t[:, None] + (0 if extra is None else extra["shift"])


def by_hand(scale, low=0.0, high=1.0):
    def net(x, t, y, **rest):
        with_y, without = conditional(x, t, y, **rest), conditional(x, t, 0 * y, **rest)
        guided = without + torch.as_tensor(scale).to(x).view(-1, 1) * (with_y - without)
        return guided.where(((low <= t) & (t <= high))[:, None], with_y)

    return net


NULL = {"y": torch.zeros(1)}


@each_method
@pytest.mark.parametrize("scale", [3.0, torch.linspace(0, 4, 5)], ids=["one", "per row"])
def test_guidance_is_the_formula(target, x0, method, scale):
    cond = {"y": torch.arange(5.0), "extra": {"shift": torch.ones(1, 2)}}
    options = {"steps": 3, "method": method, "seed": 0, "cond": cond}
    guided = target.flow(conditional).guide(scale, null=NULL, interval=(0.2, 0.7))
    expected = rf.sample(rf.Flow(by_hand(scale, 0.2, 0.7)), x0[:5], **options)
    assert_close(target.sample(guided, x0[:5], **options), expected)


def test_both_branches_share_a_call_and_outside_the_interval_there_is_one():
    batches = []
    flow = rf.Flow(lambda x, t, y: batches.append((len(x), len(t), y.tolist())) or x)
    guided = flow.guide(2, null=NULL, interval=(0.3, 0.6))
    rf.sample(guided, (2, 3), steps=10, cond={"y": torch.tensor([1.0, 2.0])})
    plain, both = (2, 2, [1, 2]), (4, 4, [1, 2, 0, 0])
    assert batches == [plain] * 3 + [both] * 4 + [plain] * 3


@pytest.mark.parametrize("t", [0.1, 0.5, torch.linspace(0, 1, 16, **F64)])
def test_a_guided_velocity(x0, t):
    cond, scale = {"y": torch.ones(1)}, torch.linspace(1, 3, 16)
    guided = rf.Flow(conditional).guide(scale, null=NULL, interval=(0.3, 0.7))
    assert_close(
        guided.velocity(x0, t, cond), rf.Flow(by_hand(scale, 0.3, 0.7)).velocity(x0, t, cond)
    )


def test_guidance_around_guidance(x0):
    cond = {"y": torch.ones(1), "extra": {"shift": torch.ones(1, 2)}}
    no_shift = {"extra": {"shift": torch.zeros(1, 2)}}
    twice = rf.Flow(conditional).guide(3, null=NULL).guide(2, null=no_shift)
    expected = rf.sample(rf.Flow(by_hand(3)).guide(2, null=no_shift), x0, steps=3, cond=cond)
    assert_close(rf.sample(twice, x0, steps=3, cond=cond), expected)


@pytest.mark.parametrize(
    ("guide", "cond", "message"),
    [
        ({}, {}, "null has the key 'y', which cond lacks"),
        (
            {},
            {"y": torch.ones(2, 5)},
            r"null\['y'\] is of shape \(2,\) and cond\['y'\] is of shape",
        ),
        ({"null": {"y": None}}, {"y": torch.ones(2)}, r"null\['y'\] is None"),
        ({"scale": [1, 2, 3]}, {"y": torch.ones(2)}, "scale has 3 entries for 2 rows"),
        ({"scale": math.nan}, {}, "scale must be finite"),
        ({"interval": (0.7, 0.2)}, {}, "interval's end must be from 0.7"),
    ],
)
def test_bad_guidance_is_refused(guide, cond, message):
    with pytest.raises(ValueError, match=message):
        rf.sample(
            rf.Flow(print).guide(**{"scale": 2, "null": NULL} | guide), (2, 2), steps=2, cond=cond
        )


MEAN = torch.tensor([1.0, -2.0], **F64)
FACTORS = {
    "isotropic": 1.5 * torch.eye(2, **F64),
    "diagonal": torch.tensor([[0.5, 0], [0, 2]], **F64),
    "full": torch.tensor([[1.5, 0], [-0.8, 0.6]], **F64),
}


def with_source(mixture, name, prediction="velocity", device=None):
    """The flow from N(MEAN, LLᵀ) to L·mixture: the mixture's flow under x = L·y + β·MEAN."""
    factor, path, inner = FACTORS[name], rf.Spherical(), mixture.flow(rf.Spherical(), "v")

    def net(x, t):
        (now, lower, mean) = path.at(t[:, None]), factor.to(x), MEAN.to(x)
        read = inner.predict((x - now.beta * mean) @ lower.inverse().T, t)
        data, noise = read.data @ lower.T, read.noise @ lower.T + mean
        velocity = now.dalpha * data + now.dbeta * noise
        outputs = {
            "velocity": velocity,
            "reverse_velocity": -velocity,
            "data": data,
            "noise": noise,
        }
        outputs |= {"v": now.alpha * noise - now.beta * data, "score": read.score @ lower.inverse()}
        return outputs[prediction]

    source = (
        MultivariateNormal(MEAN, scale_tril=factor)
        if name == "full"
        else Normal(MEAN, factor.diag())
    )
    return rf.Flow(net, path, prediction, source=source, device=device, **F64)


@each_method
@pytest.mark.parametrize("name", FACTORS)
def test_a_source_is_the_standard_flow_under_a_linear_map(mixture, target, name, method):
    options = {"steps": 3, "method": method, "seed": 0}
    standard = rf.sample(mixture.flow(rf.Spherical(), **F64), (6, 2), **options)
    flow = with_source(mixture, name, device=target.device)
    assert_close(target.sample(flow, (6, 2), **options), standard @ FACTORS[name].T)


@pytest.mark.parametrize("prediction", PREDICTIONS)
@pytest.mark.parametrize("name", FACTORS)
def test_every_prediction_is_read_under_a_source(mixture, x0, name, prediction):
    flow, score = with_source(mixture, name, prediction), with_source(mixture, name)
    assert_close(flow.velocity(x0, 0.4), score.net(x0, x0.new_full((16,), 0.4)))
    assert_close(rf.sample(flow, x0, steps=GRID), rf.sample(score, x0, steps=GRID))
    inner = (x0 - rf.Spherical().at(0.4).beta * MEAN) @ FACTORS[name].inverse().T
    expected = mixture.flow(rf.Spherical()).predict(inner, 0.4).score @ FACTORS[name].inverse()
    assert_close(flow.predict(x0, 0.4).score, expected)


def test_a_source_may_differ_by_row_and_must_fit():
    means = torch.arange(3.0)[:, None]
    flow = rf.Flow(lambda x, t: 0 * x, source=Normal(means, 0.5))
    assert_close(rf.sample(flow, (3, 4), steps=2, seed=0), means + 0.5 * rf.noise((3, 4), seed=0))
    with pytest.raises(ValueError, match=r"source has shape \(3, 1\)"):
        rf.sample(flow, (2, 4), steps=2)
    with pytest.raises(TypeError, match="source must be"):
        rf.Flow(print, source=torch.distributions.Uniform(0, 1))


def forward(x, t):
    return (x * (1 + t)).sinh() / 2 + t**2


def inverse(x, t):
    return (2 * (x - t**2)).asinh() / (1 + t)


def clock(t):
    return (t + t**2) / 2


def deform(flow):
    return flow.deform(forward, inverse, time=clock)


def test_natural_euler_commutes_with_a_pointwise_map(mixture, x0):
    flow, times = mixture.flow(), torch.linspace(0, 1, 6, **F64)
    zero, one = times[0], times[-1]
    original = rf.trajectory(flow, x0, steps=clock(times)).states
    deformed = rf.trajectory(deform(flow), forward(x0, zero), steps=5).states
    assert_close(deformed, forward(original, times[:, None, None]))
    # Each step follows the deformed curve between the deformed flow's own predicted ends.
    for k, (now, then) in enumerate(itertools.pairwise(times)):
        ends = deform(flow).predict(deformed[k], now.item())
        along = clock(then) * inverse(ends.data, one) + (1 - clock(then)) * inverse(
            ends.noise, zero
        )
        assert_close(forward(along, then), deformed[k + 1])


def test_the_deformed_velocity_carries_samples_along_the_mapped_paths(mixture, x0):
    deformed, options = deform(mixture.flow()), {"steps": 100, "method": rf.RK4()}
    start = forward(x0, torch.tensor(0.0))
    with torch.inference_mode():
        integrated = rf.sample(rf.Flow(deformed.velocity), start, **options)
    assert_close(integrated, rf.sample(deformed, start, **options), rtol=1e-5, atol=1e-5)


def test_a_linear_deformation_is_a_conversion(mixture, x0):
    path = rf.Spherical()
    deformed = mixture.flow().deform(
        lambda x, t: x * path.at(t).scale,
        lambda x, t: x / path.at(t).scale,
        time=lambda t: path.at(t).progress,
    )
    assert_close(deformed.velocity(x0, 0.3), mixture.flow(path).velocity(x0, 0.3))
    assert_close(rf.sample(deformed, x0, steps=4), rf.sample(mixture.flow(path), x0, steps=4))


def test_a_deformation_and_its_inverse_cancel(mixture, x0):
    def unclock(t):
        return ((1 + 8 * t).sqrt() - 1) / 2

    flow = mixture.flow(prediction="noise")
    undone = deform(flow).deform(
        lambda x, t: inverse(x, unclock(t)), lambda x, t: forward(x, unclock(t)), time=unclock
    )
    assert deform(flow).span.start == pytest.approx(
        unclock(torch.tensor(flow.span.start, **F64)).item()
    )
    assert_close(undone.velocity(x0, 0.3), flow.velocity(x0, 0.3))
    assert_close(rf.sample(undone, x0, steps=4), rf.sample(flow, x0, steps=4))


TRANSFORMS = [
    lambda flow: flow.guide(2.5, null=NULL),
    lambda flow: flow.convert(rf.Spherical()),
    deform,
]


@each_method
def test_transforms_compose_in_any_order(x0, method):
    results = []
    for order in itertools.permutations(TRANSFORMS):
        flow = rf.Flow(
            conditional, source=MultivariateNormal(MEAN, scale_tril=FACTORS["full"]), **F64
        )
        for transform in order:
            flow = transform(flow)
        cond = {"y": torch.ones(1)}
        results.append(
            (
                rf.sample(flow, (4, 2), steps=3, method=method, seed=0, cond=cond),
                flow.velocity(x0, 0.4, cond),
            )
        )
    for result in results[1:]:
        assert_close(result, results[0])


@pytest.mark.parametrize("method", [rf.NaturalEuler(), rf.Euler(), rf.Multistep()], ids=repr)
def test_linear_transforms_add_no_plane(method):
    def planes(flow, etas=()):
        return schedule_for(flow, Route(method, 10, False, False, False, etas=etas)).plan.planes

    plain = planes(rf.Flow(conditional, rf.Spherical()))
    converted = rf.Flow(conditional).guide(2, null=NULL).convert(rf.Spherical())
    assert planes(converted) == planes(converted, (0.5,)) == plain
    assert planes(rf.Flow(conditional, source=Normal(MEAN, 2.0)).convert(rf.Spherical())) == plain


def test_linear_transforms_add_no_launch():
    flow = (
        rf.Flow(conditional, source=Normal(MEAN, 2.0)).guide(2, null=NULL).convert(rf.Spherical())
    )
    assert (
        launches(flow, rf.Ancestral(), 10)
        == launches(rf.Flow(conditional), rf.Ancestral(), 10)
        == 11
    )
    full = rf.Flow(conditional, source=MultivariateNormal(MEAN, scale_tril=FACTORS["full"]))
    assert launches(full, rf.Multistep(), 10) == 11
    assert launches(deform(full), rf.Multistep(), 10) == 13  # One at each end.


def test_null_may_be_a_number_but_is_never_truncated(x0):
    flow, cond = rf.Flow(conditional), {"y": torch.tensor([2])}
    expected = rf.sample(rf.Flow(by_hand(3.0)), x0, steps=2, cond=cond)
    assert_close(rf.sample(flow.guide(3, null={"y": 0}), x0, steps=2, cond=cond), expected)
    with pytest.raises(TypeError, match="int64"):
        rf.sample(flow.guide(3, null={"y": 0.5}), x0, steps=2, cond=cond)
