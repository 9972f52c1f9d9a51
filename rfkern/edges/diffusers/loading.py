"""A diffusers pipeline as a `Flow`."""

import os
from typing import Any

import torch
from torch import Tensor

from ...theory.flow import Flow
from ...theory.interpolations import Straight, Tabulated
from ...theory.networks import check_dtype
from .extra import diffusers_package
from .latent import SD3, Flux, LatentNetwork

_PREDICTIONS = {"epsilon": "noise", "sample": "data", "v_prediction": "v"}
_TRANSFORMERS = {"SD3Transformer2DModel": SD3, "FluxTransformer2DModel": Flux}


class _Denoiser(torch.nn.Module):
    """A UNet2DModel, called as rfkern calls a network."""

    def __init__(self, unet: Any) -> None:
        super().__init__()
        self.unet = unet
        size = unet.config.sample_size
        sides = (size, size) if isinstance(size, int) else size
        self.sample_shape = (unet.config.in_channels, *sides) if sides else None
        self._indexes_time = unet.config.time_embedding_type == "learned"

    def forward(self, x: Tensor, t: Tensor, **cond: Any) -> Tensor:
        output = self.unet(x, t.round().long() if self._indexes_time else t, **cond).sample
        return output[:, : x.shape[1]]  # Any further channels are a learnt variance.


def load_flow(
    model: str | os.PathLike[str] | Any,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> Flow:
    """The flow of SD3, of FLUX, or of a pixel-space pipeline such as `google/ddpm-cifar10-32`.

    Args:
        model: A folder, a hub name, or a loaded pipeline, whose weights are then shared.
        dtype: What to cast the weights to.
        device: Where to move them.

    A sample has the shape `flow.net.sample_shape`. In pixel space it is an image in [−1, 1]. For
    SD3 and FLUX it is the VAE's latents, and `flow.net` has `encode_prompt` for the `cond`, `grid`
    for the pipeline's own `steps`, and `encode` and `decode` for images.
    """
    if dtype is not None:
        check_dtype("dtype", dtype)
    config = _config_of(model)  # Checked before any weights are fetched.
    kind = _latent_kind(config)
    if isinstance(model, str | os.PathLike):
        absent = {name: None for name, v in config.items() if v == [None, None]}
        load = diffusers_package().DiffusionPipeline.from_pretrained
        model = load(os.path.expanduser(model), dtype=dtype if kind else None, **absent)
    if kind is None:
        return _pixel_flow(model, dtype, device)
    return _latent_flow(kind, model, dtype, device)


def load_unconditional_flow(
    model: str, *, dtype: torch.dtype | None, device: torch.device | None
) -> Flow:
    """For the command line, which has no prompt to give."""
    if _latent_kind(_config_of(model)) is not None:
        raise ValueError(
            f"{model} needs a prompt, which the command line cannot give it. In Python, use "
            "rfkern.diffusers.FlowScheduler or load_flow: see docs/diffusers.md."
        )
    return load_flow(model, dtype=dtype, device=device)


def _config_of(model: Any) -> Any:
    pipeline = diffusers_package().DiffusionPipeline
    if isinstance(model, str | os.PathLike):
        name = os.path.expanduser(model)
        if (os.path.isabs(name) or name.startswith(".")) and not os.path.isdir(name):
            raise FileNotFoundError(f"{name} is not a folder. Pass one that save_pretrained wrote.")
        return pipeline.load_config(name)
    if not isinstance(model, pipeline):
        raise TypeError(
            f"model must be a folder, a hub name or a pipeline, not {type(model).__name__}. "
            "Wrap a bare network in rfkern.Flow."
        )
    return model.config


def _latent_kind(config: Any) -> type[LatentNetwork] | None:
    """None for a pipeline in pixel space."""
    parts = {name: v[1] for name, v in config.items() if isinstance(v, list | tuple) and v[0]}
    if set(parts) == {"unet", "scheduler"} and parts["unet"] == "UNet2DModel":
        return None
    if parts.get("transformer") not in _TRANSFORMERS or "controlnet" in parts:
        raise ValueError(
            "load_flow takes SD3, FLUX, or a pipeline of a UNet2DModel and a scheduler, but this "
            f"one has {', '.join(map(str, parts.values()))}. Give it a FlowScheduler, or wrap its "
            "network in rfkern.Flow yourself."
        )
    return _TRANSFORMERS[parts["transformer"]]


def _latent_flow(
    kind: type[LatentNetwork], pipeline: Any, dtype: torch.dtype | None, device: Any
) -> Flow:
    config = pipeline.transformer.config
    if (config.out_channels or config.in_channels) != config.in_channels:
        raise ValueError(
            f"This transformer takes {config.in_channels} channels and returns "
            f"{config.out_channels}, so it needs more than a prompt. Give its pipeline a "
            "FlowScheduler."
        )
    if dtype not in (None, pipeline.transformer.dtype):
        pipeline.to(dtype=dtype)
    if device is not None:
        pipeline.to(device=device)
    # Offloaded weights do not say where the network runs.
    place = pipeline._execution_device if hasattr(pipeline.transformer, "_hf_hook") else None
    scale = pipeline.scheduler.config.num_train_timesteps
    net = kind(pipeline).eval()
    return Flow(net, Straight(), "reverse_velocity", time=lambda t: scale * (1 - t), device=place)


def _pixel_flow(pipeline: Any, dtype: torch.dtype | None, device: Any) -> Flow:
    net = _Denoiser(pipeline.unet).to(device=device, dtype=dtype).eval()
    scheduler = pipeline.scheduler
    config = scheduler.config
    if type(scheduler).__name__.startswith("Flow") or config.get("use_flow_sigmas"):
        scale = config.num_train_timesteps
        return Flow(net, Straight(), "reverse_velocity", time=lambda t: scale * (1 - t))
    prediction = _PREDICTIONS.get(config.get("prediction_type", "epsilon"))
    if prediction is None or not hasattr(scheduler, "alphas_cumprod"):
        raise ValueError(
            f"load_flow cannot tell the interpolation of a {type(scheduler).__name__}. "
            "Wrap the network in rfkern.Flow yourself."
        )
    path = Tabulated(scheduler.alphas_cumprod)
    return Flow(net, path, prediction, time=path.timestep)
