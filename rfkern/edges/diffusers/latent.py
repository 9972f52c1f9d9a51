"""The transformers of SD3 and FLUX as networks on the latents of their VAE."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...theory.networks import state_dtype
from ...theory.steps import parse_count
from .stock import ASSIGNED, EULER, Stock


class LatentNetwork(torch.nn.Module, ABC):
    """A pipeline's transformer, with the way into its latents and out of them.

    A state has the shape (batch, channels, height, width), at any size that the model takes.
    `cond` holds `prompt_embeds` and `pooled_prompt_embeds`, as `encode_prompt` returns them.
    """

    patch: int  # The side of a token, in latent pixels.
    channels: int
    _max_shift: float  # What the pipeline assumes of a config that has none.

    def __init__(self, pipeline: Any) -> None:
        super().__init__()
        self.transformer, self.pipeline = pipeline.transformer, pipeline

    @property
    def sample_shape(self) -> tuple[int, int, int]:
        """Of the latents of one image, at the pipeline's default size."""
        side = self.pipeline.default_sample_size
        return self.channels, side, side

    def grid(self, steps: int, shape: Sequence[int] | None = None) -> tuple[float, ...]:
        """The times that the pipeline would visit for latents of `shape`. Pass them as `steps`."""
        from diffusers.pipelines.flux.pipeline_flux import calculate_shift

        scheduler, (*_, height, width) = self.pipeline.scheduler, shape or self.sample_shape
        stock, config = Stock(scheduler.config, {}), scheduler.config
        for name in ASSIGNED if stock.name == EULER else ():
            setattr(stock.scheduler, name, getattr(scheduler, name))
        ends = {"base_image_seq_len": 256, "max_image_seq_len": 4096}
        ends_and_shifts = {**ends, "base_shift": 0.5, "max_shift": self._max_shift}
        tokens = (height // self.patch) * (width // self.patch)
        mu = calculate_shift(tokens, *map(config.get, ends_and_shifts, ends_and_shifts.values()))
        grid = stock.grid(steps, self._sigmas(parse_count(steps), config), mu)
        return tuple(dict.fromkeys(stock.times(grid.sigmas)))

    @torch.no_grad()
    def encode_prompt(self, prompt: str | list[str], **options: Any) -> dict[str, Tensor]:
        """A `cond` for the prompt, or a `null` for a negative one. `options` are the pipeline's."""
        if self.pipeline.text_encoder is None:
            raise ValueError("This pipeline has no text encoder. Pass its embeddings in cond.")
        embeds, pooled = self._embeddings(prompt, options)
        return {"prompt_embeds": embeds, "pooled_prompt_embeds": pooled}

    def encode(self, images: Tensor) -> Tensor:
        """The latents of images in [−1, 1]: the mode of the VAE's posterior."""
        vae, (scale, shift) = self.pipeline.vae, self._normalisation()
        with _recording(images):
            posterior = vae.encode(images.to(self.pipeline._execution_device, vae.dtype))[0]
            return (posterior.mode() - shift) * scale

    def decode(self, latents: Tensor) -> Tensor:
        """The images, in [−1, 1]. `pipeline.image_processor.postprocess` makes pictures of them."""
        vae, (scale, shift) = self.pipeline.vae, self._normalisation()
        latents = (latents / scale + shift).to(self.pipeline._execution_device, vae.dtype)
        with _recording(latents):
            return vae.decode(latents)[0]

    def pack(self, latents: Tensor) -> Tensor:
        """Our state as the pipeline's `latents`."""
        return latents

    def unpack(self, latents: Tensor, shape: Sequence[int]) -> Tensor:
        """The pipeline's `latents` as our state, whose height and width end `shape`."""
        return latents

    def _normalisation(self) -> tuple[float, float]:
        if self.pipeline.vae is None:
            raise ValueError("This pipeline has no VAE, so it has no images.")
        config = self.pipeline.vae.config
        return config.scaling_factor, config.shift_factor or 0.0

    def _arguments(self, x: Tensor, embeds: Tensor | None, pooled: Tensor | None) -> dict[str, Any]:
        if x.ndim != 4 or x.shape[1] != self.channels or any(n % self.patch for n in x.shape[2:]):
            raise ValueError(
                f"The state has shape {tuple(x.shape)}, but needs (batch, {self.channels}, height, "
                f"width), with sides that are multiples of {self.patch}. For a pipeline's own "
                "latents, see flow.net.unpack."
            )
        if embeds is None or pooled is None:
            raise ValueError(
                "This model needs a prompt. Pass cond=flow.net.encode_prompt('...'), or a cond "
                "with prompt_embeds and pooled_prompt_embeds."
            )
        given = {"encoder_hidden_states": embeds, "pooled_projections": pooled}
        return {name: value.to(x.dtype) for name, value in given.items()} | {"return_dict": False}

    @abstractmethod
    def _sigmas(self, steps: int, config: Any) -> Any:
        """What the pipeline passes its scheduler, to be shifted."""

    @abstractmethod
    def _embeddings(self, prompt: str | list[str], options: Any) -> tuple[Tensor, Tensor]: ...


def _recording(x: Tensor) -> torch.set_grad_enabled:
    """Gradients for a reward on the pixels, but not for the VAE's weights alone: that is costly."""
    return torch.set_grad_enabled(torch.is_grad_enabled() and x.requires_grad)


class SD3(LatentNetwork):
    _max_shift = 1.16

    def __init__(self, pipeline: Any) -> None:
        super().__init__(pipeline)
        self.patch, self.channels = map(self.transformer.config.get, ("patch_size", "in_channels"))

    def forward(
        self,
        x: Tensor,
        t: Tensor,
        prompt_embeds: Tensor | None = None,
        pooled_prompt_embeds: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        arguments = self._arguments(x, prompt_embeds, pooled_prompt_embeds)
        return self.transformer(hidden_states=x, timestep=t, **arguments, **others)[0]

    def _sigmas(self, steps: int, config: Any) -> None:
        return None

    def _embeddings(self, prompt: str | list[str], options: Any) -> tuple[Tensor, Tensor]:
        defaults = {"prompt_2": None, "prompt_3": None, "do_classifier_free_guidance": False}
        embeds, _, pooled, _ = self.pipeline.encode_prompt(prompt, **defaults | options)
        return embeds, pooled


class Flux(LatentNetwork):
    """`cond` may also hold `guidance_scale`, for a model that was distilled to take one."""

    patch, _max_shift = 2, 1.15

    def __init__(self, pipeline: Any) -> None:
        super().__init__(pipeline)
        self.channels = self.transformer.config.in_channels // self.patch**2

    def forward(
        self,
        x: Tensor,
        t: Tensor,
        prompt_embeds: Tensor | None = None,
        pooled_prompt_embeds: Tensor | None = None,
        guidance_scale: float | Tensor = 3.5,
        **others: Any,
    ) -> Tensor:
        arguments = self._arguments(x, prompt_embeds, pooled_prompt_embeds)
        if self.transformer.config.guidance_embeds:
            arguments["guidance"] = torch.ones_like(t) * guidance_scale
        # A token's position is (0, row, column), and that of each word is 0.
        sides = 1, x.shape[2] // self.patch, x.shape[3] // self.patch
        axes = (torch.arange(n, dtype=state_dtype(x.dtype), device=x.device) for n in sides)
        image = torch.cartesian_prod(*axes)
        text = image.new_zeros(arguments["encoder_hidden_states"].shape[1], 3)
        output = self.transformer(
            self.pack(x), timestep=t / 1000, img_ids=image, txt_ids=text, **arguments, **others
        )
        return self.unpack(output[0], x.shape)

    def pack(self, latents: Tensor) -> Tensor:
        return functional.pixel_unshuffle(latents, self.patch).flatten(2).mT.contiguous()

    def unpack(self, latents: Tensor, shape: Sequence[int]) -> Tensor:
        sides = [side // self.patch for side in shape[-2:]]
        return functional.pixel_shuffle(latents.mT.unflatten(2, sides), self.patch).contiguous()

    def _sigmas(self, steps: int, config: Any) -> Any:
        return None if config.get("use_flow_sigmas") else np.linspace(1, 1 / steps, steps)

    def _embeddings(self, prompt: str | list[str], options: Any) -> tuple[Tensor, Tensor]:
        return self.pipeline.encode_prompt(prompt, **{"prompt_2": None} | options)[:2]
