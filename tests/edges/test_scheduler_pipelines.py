"""FlowScheduler inside real pipelines, against their stock schedulers and against the sampler."""

import json

import pytest
import torch
from torch.testing import assert_close

import rfkern as rf
from tests.edges.tiny import DPM, Euler, UniPC, diffusers, generate, image, pipeline, prompt, tuned
from tests.support import run_python

FlowScheduler, load_flow = rf.diffusers.FlowScheduler, rf.diffusers.load_flow

DYNAMIC = {"use_dynamic_shifting": True}
OPTIONS = [
    {"shift": 3.0},
    {"shift": 2.0, "shift_terminal": 0.02},
    {"shift": 2.0, "use_karras_sigmas": True},
    {"use_exponential_sigmas": True},
    {"use_beta_sigmas": True},
    {"shift": 2.0, "invert_sigmas": True},
    DYNAMIC,
    DYNAMIC | {"time_shift_type": "linear", "base_shift": 0.8, "max_image_seq_len": 1024},
]


def swapped(pipe, **arguments):
    pipe.scheduler = FlowScheduler.from_config(pipe.scheduler.config, **arguments)
    return pipe


def assert_same(ours, theirs):
    assert_close(ours, theirs, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param(name, options, id=f"{name}-{list(options)[-1]}")
        for name in ("Flux", "StableDiffusion3", "Wan")
        for options in OPTIONS
        if name != "Wan" or "use_dynamic_shifting" not in options  # Its pipeline passes no mu.
    ],
)
def test_the_default_method_gives_the_stock_latents(name, options):
    stock, ours = pipeline(name, Euler(**options)), swapped(pipeline(name, Euler(**options)))
    for steps in (2, 12) if "shift_terminal" in options else (1, 2, 12):
        assert_same(generate(ours, steps), generate(stock, steps))


@pytest.mark.filterwarnings("ignore:invalid value")
def test_one_step_to_a_terminal_level_is_right_where_stock_gives_nan():
    stock = pipeline("Flux", Euler(shift_terminal=0.02))
    assert generate(stock, 1).isnan().all()
    assert_same(generate(swapped(stock), 1), generate(pipeline("Flux", Euler()), 1))


@pytest.mark.parametrize("family", ["Flux", "StableDiffusion3"])
@pytest.mark.parametrize("task", ["Img2Img", "Inpaint"])
@pytest.mark.parametrize(("steps", "strength"), [(1, 1.0), (2, 0.5), (10, 0.6), (5, 1.0)])
def test_img2img_and_inpainting_give_the_stock_latents(family, task, steps, strength):
    pipe = pipeline(family + task, Euler(shift=3.0, use_dynamic_shifting=family == "Flux"))
    expected = generate(pipe, steps, strength=strength)
    assert_same(generate(swapped(pipe), steps, strength=strength), expected)


def test_video_to_video_finds_its_place_with_no_begin_index():
    pipe = pipeline("WanVideoToVideo", Euler(shift=3.0))
    given = {"video": rf.noise((1, 5, 3, 16, 16), seed=0).sigmoid(), "strength": 0.6}
    expected = generate(pipe, 5, **given)
    assert_same(generate(swapped(pipe), 5, **given), expected)


def test_first_order_dpm_solver_is_euler():
    pipe = pipeline("Wan", DPM(solver_order=1, flow_shift=3.0))
    expected = generate(pipe, 6)
    assert_same(generate(swapped(pipe), 6), expected)


def test_a_unipc_config_keeps_its_shift_and_gets_multistep():
    stock = pipeline("Wan", UniPC(flow_shift=5.0), torch.bfloat16)
    ours = swapped(pipeline("Wan", UniPC(flow_shift=5.0), torch.bfloat16))
    assert generate(ours, 4).dtype == generate(stock, 4).dtype == torch.float32
    assert torch.equal(ours.scheduler.timesteps, stock.scheduler.timesteps)
    assert ours.scheduler.method == rf.Multistep()


@pytest.mark.parametrize("name", ["Flux", "StableDiffusion3", "Wan"])
def test_bfloat16_is_nearer_float32_than_stock_is(name):
    shape = {"Flux": (1, 16, 64), "StableDiffusion3": (1, 16, 8, 8), "Wan": (1, 16, 2, 2, 2)}[name]
    given = {"latents": rf.noise(shape, seed=0).bfloat16(), "guidance_scale": 1.0}
    exact = generate(
        pipeline(name, Euler(shift=3.0)), 28, **given | {"latents": given["latents"].float()}
    )
    half = pipeline(name, Euler(shift=3.0), torch.bfloat16)
    stock, ours = generate(half, 28, **given), generate(swapped(half), 28, **given)
    errors = [float((result - exact).norm() / exact.norm()) for result in (ours, stock)]
    print(f"{name}: ours {errors[0]:.2%}, stock {errors[1]:.2%}")
    assert ours.dtype == torch.bfloat16
    assert errors[0] < errors[1]


@pytest.mark.parametrize("method", [rf.Multistep(), rf.Heun(), tuned(lead=0.5)], ids=repr)
@pytest.mark.parametrize("name", ["Flux", "StableDiffusion3"])
def test_a_method_in_a_pipeline_is_the_samplers(name, method):
    pipe = swapped(pipeline(name, Euler(shift=3.0)), method=method)
    flow, x = load_flow(pipe), rf.noise((1, 16, 8, 8), seed=0)
    steps = method.grid or flow.net.grid(3, x.shape)
    cond = prompt() | ({"guidance_scale": 1.0} if name == "Flux" else {})
    expected = rf.sample(flow, x, steps=steps, method=method, cond=cond)
    result = generate(pipe, 3, latents=flow.net.pack(x), guidance_scale=1.0)
    assert_same(result, flow.net.pack(expected))


@pytest.mark.parametrize("name", ["FluxImg2Img", "StableDiffusion3Img2Img"])
@pytest.mark.parametrize("method", [rf.Heun(), rf.RK4()], ids=repr)
def test_strength_means_the_same_under_a_method_of_several_calls(name, method):
    def first_timestep(**arguments):
        seen = []
        pipe = swapped(pipeline(name, Euler(shift=3.0)), **arguments)
        watch = lambda pipe, call, t, tensors: seen.append(t) or tensors  # noqa: E731
        generate(pipe, 4, strength=0.5, callback_on_step_end=watch)
        return seen[0]

    assert first_timestep(method=method) == first_timestep()


@pytest.mark.parametrize("method", [rf.Multistep(), rf.Midpoint()], ids=repr)
def test_inpainting_converges_sooner_with_a_better_method(method):
    def result(steps, **arguments):
        pipe = swapped(
            pipeline("StableDiffusion3Inpaint", Euler(num_train_timesteps=4)), **arguments
        )
        sigmas = torch.linspace(1, 0, steps + 1)[:-1].tolist()
        return generate(pipe, steps, sigmas=sigmas, strength=1.0, guidance_scale=1.0)

    exact = result(24, method=rf.Heun())
    assert (result(8, method=method) - exact).norm() < (result(8) - exact).norm() / 3


@pytest.mark.parametrize("conditioned", [False, True])
@pytest.mark.parametrize("denoise_strength", [1.0, 0.5])
def test_ltx_has_a_time_for_each_token(conditioned, denoise_strength):
    pipe = pipeline("LTXCondition", Euler())
    given = {"image": [image()], "strength": [0.4]} if conditioned else {}
    given |= {"denoise_strength": denoise_strength, "latents": rf.noise((1, 8, 2, 8, 8), seed=0)}
    expected = generate(pipe, 6, **given)
    assert_same(generate(swapped(pipe), 6, **given), expected)
    better = generate(swapped(pipe, method=rf.Multistep()), 6, **given)
    assert 1e-3 < (better - expected).norm() / expected.norm() < 0.5


def test_a_modular_pipeline_takes_it_as_a_component():
    blocks, parts = diffusers.FluxAutoBlocks(), pipeline("Flux", Euler(shift=3.0))
    for unused in ("text_encoder", "decode"):
        blocks.sub_blocks.pop(unused)
    pipe, x = blocks.init_pipeline(), rf.noise((1, 16, 64), seed=0)
    scheduler = swapped(parts, method=rf.Heun()).scheduler
    pipe.update_components(transformer=parts.transformer, vae=parts.vae, scheduler=scheduler)
    result = pipe(**prompt(), latents=x, height=8, width=8, num_inference_steps=3, output="latents")
    assert_same(load_flow(parts).net.pack(result), generate(parts, 3, latents=x))


def test_a_pipeline_that_was_stopped_or_has_finished_can_run_again():
    def stop(pipe, call, t, tensors):
        pipe._interrupt = call == 2
        return tensors

    for name in ("Flux", "StableDiffusion3"):
        pipe = swapped(pipeline(name, Euler(shift=3.0)), method=rf.Multistep())
        first = generate(pipe, 5)
        kept = first.clone()
        assert not torch.equal(generate(pipe, 5, callback_on_step_end=stop), first)
        assert generate(pipe, 3, height=16).shape != first.shape
        assert torch.equal(generate(pipe, 5), kept)
        assert torch.equal(first, kept)


@pytest.mark.parametrize("method", [rf.Langevin(rf.Multistep(), 0.1), tuned()], ids=repr)
def test_a_saved_pipeline_comes_back_with_its_method(tmp_path, method):
    pipe = swapped(pipeline("Wan", UniPC(flow_shift=5.0)), method=method)
    pipe.save_pretrained(tmp_path)
    index = json.loads((tmp_path / "model_index.json").read_text())
    assert index["scheduler"] == ["rfkern.diffusers", "FlowScheduler"]
    absent = {name: None for name, entry in index.items() if entry == [None, None]}
    back = diffusers.DiffusionPipeline.from_pretrained(tmp_path, **absent)
    back.set_progress_bar_config(disable=True)
    assert back.scheduler.method == method
    for one in (pipe, back):
        one.scheduler.set_seed(0)
    assert_same(generate(back, 3), generate(pipe, 3))


def test_the_facade_imports_diffusers_only_when_it_is_used():
    script = (
        "import sys, rfkern.diffusers as d; assert 'diffusers' not in sys.modules; "
        "sys.modules['diffusers'] = None; d.FlowScheduler"
    )
    assert 'pip install ".[diffusers]"' in run_python("-c", script, check=False).stderr
