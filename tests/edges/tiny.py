"""Real pipelines of diffusers with tiny random weights, and a pipeline's loop on its own."""

import functools
import inspect

import pytest
import torch

import rfkern as rf

diffusers = pytest.importorskip("diffusers")
Euler = diffusers.FlowMatchEulerDiscreteScheduler
FLOW = {"use_flow_sigmas": True, "prediction_type": "flow_prediction"}
UniPC = functools.partial(diffusers.UniPCMultistepScheduler, **FLOW)
DPM = functools.partial(diffusers.DPMSolverMultistepScheduler, **FLOW)

_TRANSFORMERS = {
    "Flux": lambda: diffusers.FluxTransformer2DModel(
        patch_size=1, in_channels=64, num_layers=1, num_single_layers=1, attention_head_dim=16,
        num_attention_heads=2, joint_attention_dim=32, pooled_projection_dim=32,
        axes_dims_rope=(4, 4, 8), guidance_embeds=True,
    ),
    "StableDiffusion3": lambda: diffusers.SD3Transformer2DModel(
        sample_size=8, patch_size=2, in_channels=16, out_channels=16, num_layers=1,
        attention_head_dim=8, num_attention_heads=4, joint_attention_dim=32,
        caption_projection_dim=32, pooled_projection_dim=32, pos_embed_max_size=8,
    ),
    "Wan": lambda: diffusers.WanTransformer3DModel(
        patch_size=(1, 2, 2), in_channels=16, out_channels=16, num_layers=1, num_attention_heads=2,
        attention_head_dim=12, text_dim=32, freq_dim=32, ffn_dim=32, rope_max_seq_len=32,
    ),
    "LTX": lambda: diffusers.LTXVideoTransformer3DModel(
        in_channels=8, out_channels=8, num_attention_heads=4, attention_head_dim=8,
        cross_attention_dim=32, num_layers=1, caption_channels=32,
    ),
}  # fmt: skip


def _vae(family):
    if family == "Wan":
        return diffusers.AutoencoderKLWan(base_dim=2, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    if family == "LTX":
        return diffusers.AutoencoderKLLTXVideo(
            latent_channels=8, block_out_channels=(8, 8, 8, 8), patch_size=1,
            decoder_block_out_channels=(8, 8, 8, 8), layers_per_block=(1,) * 5,
            decoder_layers_per_block=(1,) * 5, spatio_temporal_scaling=(True, True, False, False),
            decoder_spatio_temporal_scaling=(True, True, False, False),
        )  # fmt: skip
    return diffusers.AutoencoderKL(
        block_out_channels=(4,),
        latent_channels=16,
        norm_num_groups=1,
        scaling_factor=1.5,
        shift_factor=0.06,
    )


@functools.cache
def _models(family, dtype):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        made = {"transformer": _TRANSFORMERS[family](), "vae": _vae(family)}
    # Weights that bfloat16 can hold, so that both precisions run the same model.
    for weight in made["transformer"].parameters():
        weight.data = weight.data.bfloat16().float()
    return {name: model.to(dtype).eval() for name, model in made.items()}


def pipeline(name, scheduler, dtype=torch.float32):
    """`name` is the class's, less "Pipeline". Pipelines of one family share their weights."""
    kind = getattr(diffusers, f"{name}Pipeline")
    family = next(family for family in _TRANSFORMERS if name.startswith(family))
    parts = {part: None for part in inspect.signature(kind).parameters if part.startswith("t")}
    made = kind(**{**parts, **_models(family, dtype), "scheduler": scheduler})
    made.set_progress_bar_config(disable=True)
    return made


def prompt(seed=1):
    embeds, pooled = rf.noise((1, 6, 32), seed=seed), rf.noise((1, 32), seed=seed + 100)
    return {
        "prompt_embeds": embeds.bfloat16().float(),
        "pooled_prompt_embeds": pooled.bfloat16().float(),
    }


def image():
    return rf.noise((1, 3, 8, 8), seed=5).sigmoid()


def generate(pipe, steps, **given):
    """The pipeline's latents, for fixed prompts and a fixed generator."""
    taken = inspect.signature(pipe.__call__).parameters
    embeds = prompt() | {f"negative_{name}": value for name, value in prompt(2).items()}
    usual = {name: value.to(pipe.transformer.dtype) for name, value in embeds.items()}
    side = {"Wan": 16, "LTX": 32}.get(type(pipe).__name__[:3], 8)
    usual |= {"height": side, "width": side, "num_frames": 5, "output_type": "latent"}
    usual |= {"prompt_attention_mask": torch.ones(1, 6), "max_sequence_length": 6}
    usual |= {"negative_prompt_attention_mask": torch.ones(1, 6)}
    usual |= {"generator": torch.Generator().manual_seed(0), "num_inference_steps": steps}
    if "image" in taken and "Condition" not in type(pipe).__name__:
        usual |= {"image": image(), "mask_image": (torch.arange(8) > 3).float().expand(1, 1, 8, 8)}
    arguments = {name: value for name, value in usual.items() if name in taken} | given
    return pipe(**arguments, return_dict=False)[0]


def network(x, timestep):
    """A field that is curved in both x and time. It is the same for any device or precision."""
    sigma = timestep.double().reshape(-1, *[1] * (x.ndim - 1)) / 1000
    return (torch.sin(x.double() + 2 * sigma) - 0.5 * x.double().flip(-1)).to(x.dtype)


FIELD = rf.Flow(network, prediction="reverse_velocity", time=lambda t: 1000 * (1 - t))


def loop(scheduler, x, steps=None, *, begin=0, end=None, edit=None, net=network, **given):
    """What a pipeline does. `edit(call, x)` is its callback, and `given` goes to `step`."""
    if steps is not None:
        scheduler.set_timesteps(steps, device=x.device)
    for call, t in enumerate(scheduler.timesteps[begin:end], start=begin):
        x = scheduler.step(net(x, t), t, x, return_dict=False, **given)[0]
        x = x if edit is None else edit(call, x)
    return x


def times_of(stock, steps):
    stock.set_timesteps(steps)
    return (1 - stock.sigmas.double()).tolist()


def tuned(lead=0.0):
    weights = (1.0, 0.2), (1.01, 0.4, -0.1), (0.99, 0.7, -0.3, 0.1)
    return rf.Tuned(rf.Straight(), (0.0, 0.2, 0.5, 1.0), weights, lead)
