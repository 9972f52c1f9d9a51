"""An image file as a sample."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor


def open_image(path: Path) -> Image.Image:
    """Upright and in RGB, with white behind whatever is transparent."""
    try:
        with Image.open(path.expanduser()) as file:
            image = ImageOps.exif_transpose(file)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} cannot be read as an image: {error}") from error
    if image.mode[0] in "IF":  # 16 bits or floats, which converting would clip and not scale.
        levels = np.asarray(image) / (1 if image.mode == "F" else 65535)
        if not 0 <= levels.min() <= levels.max() <= 1:
            raise ValueError(f"{path} has values past white or black. Save it with 8 or 16 bits.")
        if image.mode == "I" and 0 < levels.max() <= 255 / 65535:
            raise ValueError(
                f"{path} holds 32-bit integers below 256, so its white could be 255 or 65,535. "
                "Save it with 8 or 16 bits."
            )
        image = Image.fromarray(np.round(255 * levels).astype(np.uint8))
    layer = image.convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", layer.size, "white"), layer).convert("RGB")


def as_sample(image: Image.Image, shape: Sequence[int]) -> Tensor:
    """Cropped about its centre and resized to (1, channels, height, width), in [−1, 1]."""
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise ValueError(
            f"--toward needs a model of grey or RGB images, not of shape {tuple(shape)}."
        )
    channels, height, width = shape
    fitted = ImageOps.fit(image, (width, height), Image.Resampling.LANCZOS)
    pixels = np.array(fitted.convert("L" if channels == 1 else "RGB")).reshape(height, width, -1)
    return torch.from_numpy(pixels).permute(2, 0, 1)[None] / 127.5 - 1
