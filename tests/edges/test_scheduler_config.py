"""The configs that FlowScheduler takes, the grids that they make, and saving."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import rfkern as rf
from tests.edges.tiny import DPM, Euler, UniPC, diffusers, loop

FlowScheduler = rf.diffusers.FlowScheduler


def assert_same_grid(ours, stock, *arguments, **options):
    for one in (ours, stock):
        one.set_timesteps(*arguments, **options)
    assert_close(ours.timesteps, stock.timesteps, atol=0, rtol=0)
    assert_close(ours.sigmas, stock.sigmas, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("kind", "options", "given"),
    [
        (Euler, {"shift": 3.0}, {"sigmas": [1.0, 0.7, 0.5, 0.1]}),
        (Euler, {}, {"timesteps": torch.tensor([1000, 700, 500, 100])}),
        (Euler, {"shift": 2.0}, {"timesteps": [990, 700, 400, 9], "sigmas": [1, 0.7, 0.4, 0.1]}),
        (UniPC, {"flow_shift": 5.0}, {}),
        (UniPC, {"flow_shift": 5.0}, {"sigmas": np.array([1.0, 0.7, 0.5, 0.1])}),
        (UniPC, {"use_dynamic_shifting": True, "shift_terminal": 0.1}, {"mu": 0.8}),
        (UniPC, {"use_karras_sigmas": True, "sigma_max": 200.0, "sigma_min": 0.01}, {}),
        (UniPC, {"final_sigmas_type": "sigma_min"}, {}),
        (DPM, {"flow_shift": 3.0}, {}),
        (DPM, {"use_dynamic_shifting": True, "final_sigmas_type": "sigma_min"}, {"mu": 0.8}),
    ],
)
def test_the_grid_is_the_stock_one(kind, options, given, tmp_path):
    stock = kind(**options)
    stock.save_pretrained(tmp_path)
    for ours in (
        FlowScheduler(kind(**options).config),
        FlowScheduler.from_pretrained(tmp_path, torch_dtype=torch.bfloat16),
    ):
        assert_same_grid(ours, stock, 4, **given)


@pytest.mark.parametrize(
    ("kind", "option"),
    [
        *(
            (kind, f"use_{name}_sigmas")
            for kind in (UniPC, DPM)
            for name in ("exponential", "beta")
        ),
        (DPM, "use_karras_sigmas"),
        (DPM, "use_lu_lambdas"),
    ],
)
def test_spacings_that_give_stock_nan_reach_the_data(kind, option):
    def net(x, t):  # For data that is always 3.
        return (x - 3) / made.sigmas[made.step_index or 0]

    x, made = rf.noise((2, 3), seed=0).double(), kind(**{option: True})
    assert loop(made, x, 6, net=net).isnan().all()
    ratios, made = made.sigmas, FlowScheduler(made.config)
    assert_close(loop(made, x, 6, net=net), torch.full_like(x, 3))
    assert_close(made.sigmas / (1 - made.sigmas), ratios, rtol=1e-4, atol=0)
    assert_close(made.timesteps.float(), 1000 * made.sigmas[:-1], atol=1, rtol=0)


@pytest.mark.parametrize(
    ("stock", "method"),
    [
        (Euler(), rf.NaturalEuler()),
        (Euler(stochastic_sampling=True), rf.Renoise()),
        (UniPC(), rf.Multistep()),
        (DPM(), rf.Multistep()),
        (DPM(algorithm_type="sde-dpmsolver++"), rf.Ancestral()),
    ],
)
def test_the_default_method_is_the_nearest_to_the_stock_one(stock, method):
    assert FlowScheduler.from_config(stock.config).method == method


def test_a_config_that_has_been_through_other_classes_means_what_it_meant_last():
    unipc = diffusers.UniPCMultistepScheduler.from_config(
        Euler(shift=2.0).config, **UniPC.keywords, flow_shift=5.0
    )
    euler = Euler.from_config(UniPC(flow_shift=5.0).config, shift=2.0)
    for stock in (unipc, euler):
        ours = FlowScheduler.from_config(stock.config, method=rf.Euler())
        again, back = FlowScheduler.from_config(ours.config), type(stock).from_config(ours.config)
        for one in (ours, again, back):
            assert_same_grid(one, stock, 4)
        assert again.method == rf.Euler()
        assert FlowScheduler.from_config(back.config).method != rf.Euler()


def test_options_replace_the_configs():
    assert_same_grid(FlowScheduler.from_config(Euler(shift=2.0).config, shift=5), Euler(shift=5), 4)
    assert_same_grid(FlowScheduler(flow_shift=5.0, **UniPC.keywords), UniPC(flow_shift=5.0), 4)
    ours = FlowScheduler()
    ours.set_shift(2.0)
    ours.register_to_config(use_karras_sigmas=True)
    stock = Euler(use_karras_sigmas=True)
    stock.set_shift(ours.shift)
    assert_same_grid(ours, stock, 4)


@pytest.mark.parametrize(("name", "value"), [("_shift", 5), ("sigma_min", 0), ("sigma_max", 0.9)])
def test_an_assigned_attribute_moves_the_grid(name, value):
    ours, stock = FlowScheduler(shift=3.0), Euler(shift=3.0)
    assert getattr(ours, name) == getattr(stock, name)
    for one in (ours, stock):
        setattr(one, name, value)
    assert_same_grid(ours, stock, 4)


@pytest.mark.parametrize("kind", [Euler, UniPC])
def test_noising_is_the_stock_one(kind):
    data, noise = rf.noise((2, 2, 3), seed=0)
    stock, ours = kind(), FlowScheduler(kind().config)
    for begin in (None, 2):
        for one in (stock, ours):
            one.set_timesteps(4)
            if begin:
                one.set_begin_index(begin)
        at = stock.timesteps[[1, 3]]
        theirs = (
            stock.scale_noise(data, at, noise)
            if kind is Euler
            else stock.add_noise(data, noise, at)
        )
        assert_close(ours.scale_noise(data, at, noise), theirs)
        assert_close(ours.add_noise(data, noise, at), theirs)


def test_noising_for_training_needs_no_run():
    data, noise = rf.noise((2, 2, 3), seed=0)
    stock, ours = Euler(shift=3.0), FlowScheduler(shift=3.0)
    at = ours.timesteps[[17, 900]]
    assert_close(ours.scale_noise(data, at, noise), stock.scale_noise(data, at, noise))


@dataclass(frozen=True)
class Idle(rf.Method):
    def step(self, flow, z, now, then):
        return z


@dataclass(frozen=True)
class Clipping(rf.Method):
    def step(self, flow, z, now, then):
        return z.clamp(-1, 1)


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        (diffusers.DDIMScheduler().config, {}, "this is of another scheduler"),
        (diffusers.FlowMatchLCMScheduler().config, {}, "this is of another scheduler"),
        ({"_class_name": "PNDMScheduler"}, {}, "this is of PNDMScheduler"),
        (diffusers.UniPCMultistepScheduler().config, {}, "not set up for a flow"),
        (UniPC(thresholding=True).config, {}, "thresholding is not linear"),
        (UniPC().config, {"shift": 3.0}, "'shift' is not an option of UniPC"),
        (None, {"shfit": 3.0}, "'shfit' is not an option"),
        (Euler(), {}, r"as pipe\.scheduler\.config is"),
        (None, {"method": rf.Multistep}, "must be an instance"),
        (None, {"method": Idle()}, "never calls the network"),
        (None, {"method": Clipping()}, "may only add states"),
        (None, {"method": rf.Tuned(rf.Spherical(), (0, 1), None)}, "tuned on the interpolation"),
        (None, {"backend": "fast"}, "backend must be one of"),
    ],
)
def test_what_cannot_work_is_refused_when_the_scheduler_is_made(config, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        FlowScheduler.from_config(config, **arguments)


@pytest.mark.parametrize(
    ("config", "given", "message"),
    [
        ({}, {}, "needs num_inference_steps"),
        ({}, {"num_inference_steps": 0}, "num_inference_steps must be from 1"),
        ({}, {"sigmas": []}, "one or more numbers"),
        ({}, {"sigmas": [80.0, 1.0]}, "sigmas are from 0 to 1"),
        ({}, {"sigmas": [1.0, float("nan")]}, "sigma=nan"),
        ({"stochastic_sampling": True}, {"sigmas": [0.5, 0.9]}, "from noise to data"),
        (DPM().config, {"sigmas": [1.0, 0.5]}, "cannot take sigmas"),
    ],
)
def test_a_bad_grid_is_refused(config, given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        FlowScheduler(config).set_timesteps(**given)


def test_a_method_that_holds_code_runs_but_is_never_dropped_in_silence(tmp_path):
    made = FlowScheduler(method=rf.NaturalSDE(lambda t: 2 * t))
    assert loop(made, rf.noise((2, 3), seed=0), 3).isfinite().all()
    with pytest.raises(TypeError, match="holds no code"):
        made.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="Pass it again"):
        FlowScheduler.from_config(made.config)
