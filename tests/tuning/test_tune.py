import math

import pytest
import torch
from torch.distributions import Normal

import rfkern as rf
from rfkern.features.tuning import tuner
from rfkern.features.tuning.budget import spending
from rfkern.features.tuning.problem import Drawer
from rfkern.features.tuning.solution import fine_grid, solve
from tests.support import DDPM, SmallNet

MEANS = torch.randn(3, 8, generator=torch.Generator().manual_seed(0))
MIXTURE = rf.GaussianMixture([1, 2, 1], 0.6 * MEANS, [0.4, 0.6, 0.5])
FLOW = MIXTURE.flow()
LABELS = {"y": torch.arange(3)}


def tune(flow=FLOW, shape=(1, 8), **options):
    return rf.tune(
        flow, shape, **{"steps": 4, "seed": 0, "budget": 9000, "progress": False} | options
    )


def errors(flow, methods, shape=(300, 8), **options):
    """RMS distances from RK4's solution, on noises of the test's own."""
    exact = rf.sample(flow, shape, steps=100, method=rf.RK4(), seed=7, **options)
    samples = (rf.sample(flow, shape, steps=n, method=m, seed=7, **options) for m, n in methods)
    return [float((x - exact).square().mean().sqrt()) for x in samples]


def labelled(x, t, y):
    """The flow to N(MEANS[y], 0.5²), or to the whole mixture for the label 3."""
    t = t[:, None]
    mean = MEANS.to(x)[y.clamp(max=2)]
    velocity = mean + (0.25 * t - (1 - t)) / (0.25 * t**2 + (1 - t) ** 2) * (x - t * mean)
    return velocity.where(y[:, None] < 3, FLOW.net(x, t[:, 0]))


def test_on_a_gaussian_two_calls_are_exact():
    method = tune(rf.Flow(labelled), (3, 8), steps=2, cond=LABELS)
    noise = rf.noise((3, 8), seed=1)
    samples = rf.sample(rf.Flow(labelled), noise, method=method, cond=LABELS)
    torch.testing.assert_close(samples, MEANS + 0.5 * noise, atol=1e-4, rtol=0)


def test_six_calls_beat_twelve_of_multistep_and_the_report_is_true(target):
    flow = MIXTURE.flow(device=target.device)
    if target.backend == "triton" and target.device == "cpu":
        pytest.skip("too slow in the interpreter")
    method = tune(flow, steps=6, budget=30_000, backend=target.backend)
    ours, twice = errors(flow, [(method, 6), (rf.Multistep(), 12)])
    assert ours < twice
    assert method.report.error == pytest.approx(ours, rel=0.5)
    assert method.report.multistep_error > 2 * method.report.error


@pytest.mark.parametrize("spread", [0.001, 100.0])
def test_the_report_does_not_hide_the_error_of_the_solutions(spread):
    """The fit follows these solutions to rounding, but they are far less accurate than that."""
    flow = rf.GaussianMixture([1], [[1.0] * 8], spread).flow()
    method, noise = tune(flow, steps=12, budget=2000), rf.noise((100, 8), seed=1)
    true = float(
        (rf.sample(flow, noise, method=method) - 1 - spread * noise).square().mean().sqrt()
    )
    assert true / 3 < method.report.error < 3 * true


def test_least_squares_alone_beats_multistep_and_more_calls_beat_it():
    few = spending(FLOW, 8, 6, None)._replace(rows=8, runs=1).calls
    cheap, dear = tune(steps=6, budget=few), tune(steps=6, budget=30_000)
    found = errors(FLOW, [(rf.Multistep(), 6), (cheap, 6), (dear, 6)])
    assert found == sorted(found, reverse=True)


FLOWS = {
    "noise on a schedule": MIXTURE.flow(DDPM, "noise"),
    "noise, starting late": MIXTURE.flow(prediction="noise"),
    "data, spherical": MIXTURE.flow(rf.Spherical(), "data"),
    "converted": FLOW.convert(rf.VariancePreserving()),
    "tilted": FLOW.tilt(MEANS[:1], 0.5),
    "rewarded": FLOW.tilt_by(lambda x: -0.1 * x.square().sum(dim=1), jacobian=False),
    "source and tilt": rf.Flow(FLOW.net, source=Normal(0.2 * MEANS[0], 0.9)).tilt(MEANS[:1], 0.5),
    "coloured source": rf.Flow(FLOW.net, source=Normal(0.0, torch.linspace(0.8, 1.1, 8))),
    "deformed": FLOW.deform(lambda x, t: x + t, lambda x, t: x - t, time=torch.square),
    "float64": MIXTURE.flow(dtype=torch.float64),
}


@pytest.mark.parametrize("flow", FLOWS.values(), ids=FLOWS.keys())
def test_any_flow_can_be_tuned(flow):
    method = tune(flow, steps=7, budget=12_000)
    ours, plain = errors(flow, [(method, 7), (rf.Multistep(), 7)], (100, 8))
    assert method.weights is not None
    assert ours < plain


def test_each_row_keeps_its_own_label_scale_and_target():
    scales, targets = [1.0, 1.5, 2.0], 3 * MEANS.flip(0)
    calls = []

    def net(x, t, y):
        calls.append(len(x))
        return labelled(x, t, y)

    flow = rf.Flow(net).guide(scales, null={"y": torch.tensor([3])}).tilt(targets, [0.1, 0.5, 1.0])
    method = tune(flow, (3, 8), steps=6, cond=LABELS, batch=32)
    assert max(calls) == 2 * 32
    ours, plain = errors(flow, [(method, 6), (rf.Multistep(), 6)], (3, 8), cond=LABELS)
    assert ours < plain / 2


@pytest.mark.parametrize("interval", [(0, 1), (0.23, 0.61)])
def test_the_solutions_are_accurate_even_where_guidance_stops(interval):
    flow = rf.Flow(labelled, dtype=torch.float64)
    flow = flow.guide(3.0, null={"y": torch.tensor([3])}, interval=interval)
    problem = Drawer(flow, torch.Size([1, 8]), {"y": torch.tensor([1])}, 0, 20).draw(20, int)
    solution, end = solve(problem, fine_grid(flow, 48))
    near = [t + side for t in (0.23, 0.61) for side in (-1e-6, 1e-6)]
    grid = sorted([*rf.grids.uniform(50), *near])
    cond = {"y": torch.tensor([1])}
    states = rf.trajectory(flow, problem.start, steps=grid, method=rf.RK4(), cond=cond).states
    torch.testing.assert_close(end, states[-1], atol=2e-3, rtol=0)
    for index in (5, 12, 14, 33):
        torch.testing.assert_close(
            solution.at(grid[index])[0], states[index].float(), atol=2e-3, rtol=0
        )


@pytest.mark.parametrize("budget", [224, 1000, 5000])
def test_it_keeps_to_its_budget_and_counts_truly(budget):
    rows = []

    def net(x, t):
        assert not torch.is_grad_enabled()
        rows.append(len(x))
        return FLOW.net(x, t)

    assert tune(rf.Flow(net), budget=budget).report.calls == sum(rows) <= budget


def test_held_out_noises_are_new_and_so_are_those_of_another_seed():
    starts = []

    def net(x, t):
        starts.extend(x[t == 0, 0].tolist())
        return FLOW.net(x, t)

    plan = spending(FLOW, 8, 4, 2000)
    for seed in (0, 1):
        tune(rf.Flow(net), budget=2000, seed=seed)
    assert len(set(starts)) == 2 * (plan.rows + plan.held_out)
    assert not set(starts) & set(rf.noise((50, 8), seed=0)[:, 0].tolist())


def test_a_seed_repeats_whatever_the_settings_and_nothing_else_changes():
    net = SmallNet()
    before, state = [weight.clone() for weight in net.parameters()], torch.get_rng_state()
    first = tune(rf.Flow(net), budget=2000)
    with torch.inference_mode():
        assert tune(rf.Flow(net), budget=2000) == first
    assert torch.equal(torch.get_rng_state(), state)
    assert all(map(torch.equal, before, net.parameters()))
    assert all(weight.grad is None for weight in net.parameters())


def test_autocast_does_not_reach_the_fit():
    def net(x, t):
        with torch.autocast("cpu", enabled=False):
            return FLOW.net(x, t)

    with torch.autocast("cpu"):
        inside = tune(rf.Flow(net), budget=2000)
    assert inside == tune(budget=2000)


def test_a_fit_that_does_worse_gives_way_to_multistep(monkeypatch):
    poor = rf.Tuned(rf.Straight(), (0, 0.97, 0.98, 0.99, 1), [(1, 0.25)] * 4)
    monkeypatch.setattr(tuner, "_fit", lambda *_: poor)
    method = tune(budget=2000)
    assert method.report.error == method.report.multistep_error
    expected = rf.sample(FLOW, (5, 8), steps=4, method=rf.Multistep(), seed=0)
    assert torch.equal(rf.sample(FLOW, (5, 8), method=method, seed=0), expected)


def failing_in(monkeypatch, fails):
    """Makes `sample` meet a NaN with some methods."""

    def sample(flow, x, method, **options):
        flow = rf.Flow(lambda x, t: x * math.nan) if fails(method) else flow
        return rf.sample(flow, x, method=method, **options)

    monkeypatch.setattr("rfkern.features.tuning.problem.sample", sample)


def test_a_fit_is_kept_when_multistep_diverges(monkeypatch, tmp_path):
    failing_in(monkeypatch, lambda method: method.weights is None)
    tune(budget=500).save(tmp_path / "method.json")
    assert rf.load_method(tmp_path / "method.json").report.multistep_error > 1e300
    failing_in(monkeypatch, lambda method: True)
    with pytest.raises(FloatingPointError, match="Every method of 4 steps"):
        tune(budget=500)


def test_a_flow_that_cannot_be_sampled_fails_before_the_fit(monkeypatch):
    failing_in(monkeypatch, lambda method: 1 / 0)
    monkeypatch.setattr(tuner, "_fit", lambda *_: pytest.fail("The fit began."))
    with pytest.raises(ZeroDivisionError):
        tune(budget=500)


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("velocity", [0.0, 2.0])
def test_a_flow_that_is_already_straight_stays_exact(steps, velocity):
    flow = rf.Flow(lambda x, t: torch.full_like(x, velocity))
    method = tune(flow, (1,), steps=steps, budget=1000)
    noise = rf.noise((5,), seed=0)
    torch.testing.assert_close(rf.sample(flow, noise, method=method), noise + velocity)


def test_a_large_sample_in_half_precision():
    def net(x, t):
        return FLOW.net(x.reshape(-1, 8), t.repeat_interleave(600)).view_as(x)

    report = tune(rf.Flow(net, dtype=torch.bfloat16), (1, 600, 8), budget=400).report
    assert report.error < 0.7 * report.multistep_error


def test_the_bar_ends_with_the_errors(capsys):
    report = tune(budget=1000, progress=True).report
    last = capsys.readouterr().err.split("\r")[-1]
    assert f"{report.calls}/{report.calls}" in last
    assert f"error {report.error:.3g}, Multistep's {report.multistep_error:.3g}" in last


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"budget": 100}, ValueError, "budget must be at least 224 network calls for 4 steps"),
        ({"steps": 50}, ValueError, "up to 32 steps"),
        ({"steps": [0, 1]}, TypeError, "steps must be an integer"),
        ({"shape": (0, 8)}, ValueError, "no size of 0"),
        ({"seed": [1]}, TypeError, "seed must be one integer"),
        ({"cond": LABELS, "shape": (2, 8)}, ValueError, "first dimension of 2"),
        ({"flow": FLOW.tilt(MEANS, 1.0)}, ValueError, r"target has shape \(3, 8\)"),
        ({"backend": "gpu"}, ValueError, "backend"),
        (
            {"flow": rf.Flow(lambda x, t: x * math.nan)},
            FloatingPointError,
            "NaN or infinity at t=0",
        ),
    ],
)
def test_bad_input_is_named(options, error, message):
    with pytest.raises(error, match=message):
        tune(**options)


def test_the_result_runs_alike_in_the_engine_and_the_scheduler():
    pytest.importorskip("diffusers")
    flow, noise = MIXTURE.flow(prediction="reverse_velocity"), rf.noise((1, 8), seed=3)
    method = tune(flow, steps=7, budget=2000)
    expected = rf.sample(flow, noise, method=method)
    with rf.Engine(flow, (8,), method=method) as engine:
        torch.testing.assert_close(engine.submit(seed=3).result(), expected[0])

    scheduler, x = rf.diffusers.FlowScheduler(method=method), noise
    scheduler.set_timesteps(7)
    assert len(scheduler.timesteps) == 7
    for timestep in scheduler.timesteps:
        x = scheduler.step(flow.net(x, 1 - timestep[None] / 1000), timestep, x).prev_sample
    torch.testing.assert_close(x, expected, atol=1e-4, rtol=0)
