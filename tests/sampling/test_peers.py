"""Where a peer has the same method, the two agree. Peers are given our noise."""

import pytest
import torch
from torch.testing import assert_close

import rfkern as rf
from bench import peers
from tests.support import DDPM


def step_noise(like, t, seed=0):
    """What a step from `t` draws: renoising a prediction of 0 leaves β′ times it."""
    flow, then = rf.Flow(lambda x, t: 0 * x, prediction="data"), (1 + t) / 2
    return rf.sample(flow, like, steps=[t, then], method=rf.Renoise(), seed=seed) / (1 - then)


@pytest.mark.parametrize(("eta", "name"), [(1, "DDPM"), (0, "DDIM"), (0.5, "DDIM")])
def test_ancestral_is_ddpm_and_ddim(mixture, x0, monkeypatch, eta, name):
    diffusers = pytest.importorskip("diffusers")
    scheduler = getattr(diffusers, f"{name}Scheduler")(
        timestep_spacing="trailing", clip_sample=False
    )
    scheduler.set_timesteps(10)
    flow, x = mixture.flow(DDPM, "noise"), x0
    for step, n in enumerate(scheduler.timesteps):
        drawn = step_noise(x0, step / 10)
        monkeypatch.setattr(
            f"{type(scheduler).__module__}.randn_tensor", lambda *_, z=drawn, **__: z
        )
        output = flow.net(x, x.new_full((len(x),), step / 10))
        x = scheduler.step(output, n, x, **({"eta": eta} if name == "DDIM" else {})).prev_sample
    # diffusers holds its schedule in float32.
    assert_close(
        rf.sample(flow, x0, steps=10, method=rf.Ancestral(eta), seed=0), x, atol=1e-5, rtol=0
    )


@pytest.mark.parametrize(
    ("method", "path", "sampler", "options"),
    [
        (rf.Euler(), "spherical", "euler_sampler.EulerSampler", {}),
        (rf.NaturalEuler(), "spherical", "curved_euler_sampler.CurvedEulerSampler", {}),
        (
            rf.NaturalSDE(2),
            "spherical",
            "stochastic_curved_euler_sampler.StochasticCurvedEulerSampler",
            {"noise_replacement_rate": lambda t, then: 2 * (then - t)},
        ),
        (
            rf.Overshoot(0.5),
            "straight",
            "overshooting_sampler.OverShootingSampler",
            {"c": 0.5, "overshooting_method": lambda t, dt: t + dt},
        ),
        *(
            (
                rf.SDE(lambda t: 1.5 * (1 - t) if t < 0.8 else 0, stable=kind == "stable"),
                "straight",
                "sde_sampler.SDESampler",
                {
                    "noise_scale": lambda t: 1.5 * (t < 0.8),
                    "noise_method": kind,
                    "ode_method": "euler",
                },
            )
            for kind in ("stable", "euler")
        ),
    ],
)
def test_rectified_flow(mixture, x0, monkeypatch, method, path, sampler, options):
    flow, x = mixture.flow(rf.Straight() if path == "straight" else rf.Spherical()), x0.float()
    loop = peers.rectified_flow(sampler, flow.net, 8, x, path, **options)
    if loop is None:
        pytest.skip("rectified-flow is not installed")
    draws = iter([step_noise(x, step / 8) for step in range(8)])
    monkeypatch.setattr(
        "rectified_flow.RectifiedFlow.sample_source_distribution", lambda *_: next(draws)
    )
    assert_close(rf.sample(flow, x, steps=8, method=method, seed=0), loop(x))


@pytest.mark.parametrize(
    ("method", "name"),
    [(rf.Euler(), "euler"), (rf.Midpoint(), "midpoint"), (rf.Heun(), "heun2"), (rf.RK4(), "rk4")],
)
def test_torchdiffeq(mixture, x0, monkeypatch, method, name):
    torchdiffeq = pytest.importorskip("torchdiffeq")
    # Its "rk4" is the 3/8 rule. It has the classical one too, under another name.
    classical = torchdiffeq._impl.rk_common.rk4_step_func
    monkeypatch.setattr("torchdiffeq._impl.fixed_grid.rk4_alt_step_func", classical)
    flow, grid = mixture.flow(), torch.tensor(rf.grids.shifted(6), dtype=torch.float64)
    theirs = torchdiffeq.odeint(lambda t, x: flow.velocity(x, t), x0, grid, method=name)
    assert_close(rf.trajectory(flow, x0, steps=grid, method=method).states, theirs)
