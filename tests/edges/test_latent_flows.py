"""`load_flow` on SD3 and FLUX."""

import pytest
import torch
from torch.testing import assert_close

import rfkern as rf
from rfkern.diffusers import load_flow
from rfkern.edges.command import main
from tests.edges.tiny import Euler, UniPC, diffusers, generate, image, pipeline, prompt

each_family = pytest.mark.parametrize("name", ["Flux", "StableDiffusion3"])


@pytest.fixture
def x():
    return rf.noise((1, 16, 8, 12), seed=0)


@each_family
@pytest.mark.parametrize("options", [{"shift": 3.0}, {"use_dynamic_shifting": True}], ids=str)
def test_the_flow_gives_the_pipelines_latents(name, options, x):
    pipe = pipeline(name, Euler(**options))
    flow = load_flow(pipe)
    scales = {"true_cfg_scale": 4.0, "guidance_scale": 2.0} if name == "Flux" else {}
    given = {"guidance_scale": 4.0, "width": 12, "latents": flow.net.pack(x)} | scales
    cond = prompt() | ({"guidance_scale": 2.0} if name == "Flux" else {})
    steps = flow.net.grid(6, x.shape)
    result = rf.sample(flow.guide(4.0, null=prompt(2)), x, steps=steps, cond=cond)
    assert_close(result, flow.net.unpack(generate(pipe, 6, **given), x.shape), atol=1e-5, rtol=1e-5)


def test_the_grid_is_the_pipelines_under_unipc_too(x):
    pipe = pipeline("Flux", UniPC(flow_shift=3.0))
    generate(pipe, 4)
    assert load_flow(pipe).net.grid(4) == tuple((1 - pipe.scheduler.sigmas.double()).tolist())


def test_the_grid_follows_attributes_assigned_to_the_scheduler():
    pipe = pipeline("StableDiffusion3", Euler())
    pipe.scheduler.set_shift(2.0)
    pipe.scheduler.sigma_min = 0.2
    generate(pipe, 4)
    assert load_flow(pipe).net.grid(4) == tuple((1 - pipe.scheduler.sigmas.double()).tolist())


@each_family
def test_a_method_tuned_on_the_flow_serves_in_the_pipeline(name):
    pipe = pipeline(name, Euler(num_train_timesteps=1))
    flow, x = load_flow(pipe), rf.noise((1, 16, 8, 8), seed=0)
    guided, options = flow.guide(3.0, null=prompt(2)), {"cond": prompt(), "seed": 0}
    method = rf.tune(guided, x.shape, steps=3, budget=900, progress=False, **options)
    result = rf.sample(guided, x, method=method, **options)
    exact = rf.sample(guided, x, steps=8, method=rf.RK4(), **options)
    assert (result - exact).norm() < (rf.sample(guided, x, steps=3, **options) - exact).norm() / 2

    pipe.scheduler = rf.diffusers.FlowScheduler.from_config(pipe.scheduler.config, method=method)
    scale = {"true_cfg_scale" if name == "Flux" else "guidance_scale": 3.0}
    latents = generate(pipe, 3, latents=flow.net.pack(x), **scale)
    assert_close(latents, flow.net.pack(result), atol=1e-5, rtol=1e-5)


def test_flow_loss_is_the_training_step_of_diffusers():
    pipe, (data, noise) = pipeline("StableDiffusion3", Euler()), rf.noise((2, 1, 16, 8, 8), seed=0)
    timestep = pipe.scheduler.timesteps[[300]]
    noised = pipe.scheduler.scale_noise(data, timestep, noise)
    output = pipe.transformer(noised, *prompt().values(), timestep).sample
    loss = rf.training.flow_loss(load_flow(pipe), data, noise, t=1 - timestep / 1000, cond=prompt())
    assert loss.requires_grad
    assert_close(loss, (output - (noise - data)).square().mean())


@each_family
def test_images_are_the_pipelines(name):
    pipe, x = pipeline(name, Euler()), rf.noise((1, 16, 8, 8), seed=0)
    net, given = load_flow(pipe).net, {"latents": load_flow(pipe).net.pack(x)}
    latents = net.unpack(generate(pipe, 2, **given), x.shape)
    pictures = pipe.image_processor.postprocess(net.decode(latents), "pt")
    assert_close(pictures, generate(pipe, 2, output_type="pt", **given))
    mean = pipe.vae.encode(image()).latent_dist.mean
    assert_close(net.decode(net.encode(image())), pipe.vae.decode(mean).sample)
    assert not net.decode(net.encode(image())).requires_grad
    assert net.decode(x.requires_grad_()).requires_grad


@each_family
def test_a_folder_loads_in_the_dtype_asked_for(name, tmp_path, x, capsys):
    pipeline(name, Euler()).save_pretrained(tmp_path)
    flow = load_flow(tmp_path, dtype=torch.bfloat16, device="cpu")
    expected = load_flow(pipeline(name, Euler(), torch.bfloat16))
    assert flow.placement()[0] == torch.bfloat16
    assert flow.net.sample_shape == ((16, 128, 128) if name == "Flux" else (16, 8, 8))
    assert_close(
        flow.velocity(x, 0.5, prompt()), expected.velocity(x, 0.5, prompt()), atol=0.05, rtol=0
    )
    assert main(["sample", str(tmp_path), "-o", str(tmp_path / "out.png")]) == 1
    assert "needs a prompt" in capsys.readouterr().err


@pytest.fixture(params=["Flux", "StableDiffusion3"])
def smooth(request):
    """Random weights on 1000·σ are far rougher in time than trained ones, so this takes σ."""
    return load_flow(pipeline(request.param, Euler(num_train_timesteps=1)))


def test_inversion_undoes_sampling(smooth, x):
    options = {"steps": 8, "method": rf.RK4(), "cond": prompt()}
    assert_close(
        rf.invert(smooth, rf.sample(smooth, x, **options), **options), x, atol=1e-3, rtol=0
    )


def test_a_tilt_draws_the_latents_toward_its_target(smooth, x):
    aim = rf.noise(x.shape, seed=3)
    results = [rf.sample(smooth.tilt(aim, eta), x, steps=8, cond=prompt()) for eta in (0, 1, 1e4)]
    far, nearer, near = (float((result - aim).square().mean().sqrt()) for result in results)
    assert far > nearer > 0.05 > near


def test_the_network_is_differentiable_in_the_state(smooth, x):
    direction, x = rf.noise(x.shape, seed=3), x.requires_grad_()

    def along(x):
        return (smooth.velocity(x, 0.5, prompt()) * direction).sum()

    (gradient,) = torch.autograd.grad(along(x), x)
    difference = (along(x + 0.01 * direction) - along(x - 0.01 * direction)) / 0.02
    assert_close((gradient * direction).sum(), difference, atol=0, rtol=0.01)


def test_log_prob_is_the_change_of_variables(smooth):
    x, options = rf.noise((1, 16, 2, 2), seed=0), {"steps": 4, "method": rf.RK4(), "cond": prompt()}
    nudges = 0.01 * torch.eye(64).view(64, 16, 2, 2)
    ahead, behind = rf.invert(smooth, torch.cat([x + nudges, x - nudges]), **options).chunk(2)
    volume = ((ahead - behind).flatten(1) / 0.02).slogdet().logabsdet
    found = rf.log_prob(smooth, x, probes="exact", **options)
    source = torch.distributions.Normal(0, 1).log_prob(found.noise).sum()
    assert abs(volume) > 0.02
    assert_close(found.value[0].float(), source + volume, atol=0.002, rtol=0)


@each_family
def test_prompts_are_encoded_by_the_pipeline(name, x):
    pipe = pipeline(name, Euler())
    with pytest.raises(ValueError, match="no text encoder"):
        load_flow(pipe).net.encode_prompt("a cat")
    pipe = with_text_encoders(pipe)
    flow, cond = load_flow(pipe), load_flow(pipe).net.encode_prompt("a cat", max_sequence_length=6)
    null = flow.net.encode_prompt("", max_sequence_length=6)
    guided = flow if name == "Flux" else flow.guide(7.0, null=null)
    result = rf.sample(guided, x, steps=flow.net.grid(2, x.shape), cond=cond)
    given = {"latents": flow.net.pack(x), "height": 8, "width": 12, "max_sequence_length": 6}
    expected = pipe("a cat", num_inference_steps=2, output_type="latent", **given).images
    assert_close(flow.net.pack(result), expected, atol=1e-5, rtol=1e-5)


def with_text_encoders(pipe):
    transformers, tokenizers = map(pytest.importorskip, ["transformers", "tokenizers"])
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"_": 0, "a": 1, "cat": 2}, "_"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="_", model_max_length=4
    )
    flux = isinstance(pipe, diffusers.FluxPipeline)
    width = 32 if flux else 16
    sizes = {"hidden_size": width, "projection_dim": width, "intermediate_size": 8}
    config = transformers.CLIPTextConfig(
        vocab_size=3,
        num_hidden_layers=1,
        num_attention_heads=2,
        bos_token_id=0,
        eos_token_id=2,
        **sizes,
    )
    clip = (transformers.CLIPTextModel if flux else transformers.CLIPTextModelWithProjection)(
        config
    )
    t5 = transformers.T5Config(vocab_size=3, d_model=32, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    encoders = [clip, transformers.T5EncoderModel(t5)] if flux else [clip, clip]
    parts = {}
    for suffix, encoder in zip(["", "_2"], encoders, strict=True):
        parts |= {f"text_encoder{suffix}": encoder.eval(), f"tokenizer{suffix}": tokenizer}
    made = type(pipe)(**pipe.components | parts)
    made.set_progress_bar_config(disable=True)
    return made


def test_misuse_is_refused(x, tmp_path):
    flow = load_flow(pipeline("Flux", Euler()))
    with pytest.raises(ValueError, match="needs a prompt"):
        rf.sample(flow, x, steps=1)
    with pytest.raises(ValueError, match=r"needs \(batch, 16, height, width\)"):
        rf.sample(flow, flow.net.pack(x), steps=1, cond=prompt())
    with pytest.raises(ValueError, match=r"WanTransformer3DModel.*Give it a FlowScheduler"):
        load_flow(pipeline("Wan", Euler()))
    with pytest.raises(TypeError, match="a folder, a hub name or a pipeline"):
        load_flow(flow.net.transformer)
    with pytest.raises(FileNotFoundError, match="missing is not a folder"):
        load_flow(tmp_path / "missing")
    with pytest.raises(TypeError, match="dtype"):
        load_flow(flow.net.pipeline, dtype="bfloat16")
