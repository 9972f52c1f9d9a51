"""A diffusers pipeline as a `Flow`."""

import os
from typing import Any

import torch
from torch import Tensor

from ..theory.flow import Flow
from ..theory.interpolations import Straight, Tabulated

_PREDICTIONS = {"epsilon": "noise", "sample": "data", "v_prediction": "v"}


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
    """The flow of a pixel-space pipeline, such as `google/ddpm-cifar10-32`.

    Args:
        model: A folder, a hub name, or a loaded pipeline with a `UNet2DModel` and a scheduler.
        dtype: What to cast the weights to.
        device: Where to move them.

    Samples are images in [−1, 1], of shape `flow.net.sample_shape`.
    """
    try:
        from diffusers import DiffusionPipeline
    except ImportError as error:
        raise ImportError(
            "Loading a diffusers model needs the `diffusers` extra. "
            'In rfkern\'s folder, run: pip install ".[diffusers]"'
        ) from error

    if isinstance(model, DiffusionPipeline):
        _check_components(model.config)
        pipeline = model
    else:
        name = os.path.expanduser(model)
        _check_components(DiffusionPipeline.load_config(name))  # Before any weights are fetched.
        pipeline = DiffusionPipeline.from_pretrained(name)
    net = _Denoiser(pipeline.unet).to(device=device, dtype=dtype).eval()

    scheduler = pipeline.scheduler
    config = scheduler.config
    if type(scheduler).__name__.startswith("FlowMatch") or config.get("use_flow_sigmas"):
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


def _check_components(config: Any) -> None:
    parts = {name: v[1] for name, v in config.items() if isinstance(v, list | tuple) and v[0]}
    if set(parts) != {"unet", "scheduler"} or parts["unet"] != "UNet2DModel":
        raise ValueError(
            "load_flow takes a pipeline of a UNet2DModel and a scheduler, but this one has "
            f"{', '.join(map(str, parts.values()))}. Wrap its network in rfkern.Flow yourself."
        )
