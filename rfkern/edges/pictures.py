"""Samples as a picture."""

import math

import torch
from PIL import Image, ImageDraw
from torch import Tensor

_SIDE = 640
_MOST_PATHS = 200
_NOISE_COLOUR, _PATH_COLOUR, _DATA_COLOUR = (
    (150, 160, 175, 150),
    (60, 110, 200, 70),
    (225, 85, 35, 200),
)


def paths(states: Tensor) -> Image.Image:
    """Trajectories in the plane, from states of shape (times, samples, 2)."""
    side = 2 * _SIDE  # Drawn large and reduced, which smooths the lines.
    states = states.detach().float().cpu()
    low, high = states.amin(dim=(0, 1)), states.amax(dim=(0, 1))
    scale = 0.94 * side / (high - low).max().clamp(min=1e-12)
    pixels = side / 2 + (states - (low + high) / 2) * scale * torch.tensor([1, -1])

    image = Image.new("RGB", (side, side), "white")
    draw = ImageDraw.Draw(image, "RGBA")
    for path in pixels.transpose(0, 1)[:_MOST_PATHS]:
        draw.line(path.flatten().tolist(), fill=_PATH_COLOUR, width=2)
    for points, colour in ((pixels[0], _NOISE_COLOUR), (pixels[-1], _DATA_COLOUR)):
        for x, y in points.tolist():
            draw.ellipse((x - 3.5, y - 3.5, x + 3.5, y + 3.5), fill=colour)
    return image.reduce(2)


def sheet(samples: Tensor, columns: int | None = None) -> Image.Image:
    """A grid of images with values in [−1, 1]. Other samples become grey tiles, scaled to fit."""
    samples = samples.detach().float().cpu()
    if samples.ndim != 4 or samples.shape[1] not in (1, 3):
        width = samples.shape[-1] if samples.ndim > 1 else 1
        samples = samples.reshape(len(samples), 1, -1, width) / samples.abs().max().clamp(min=1)
    tiles = (127.5 * (samples + 1)).round().clamp(0, 255).byte().expand(-1, 3, -1, -1)
    count, _, height, width = tiles.shape
    columns = columns or min(count, math.ceil(math.sqrt(count * height / width)))
    size = columns * (width + 1) + 1, math.ceil(count / columns) * (height + 1) + 1

    image = Image.new("RGB", size, "white")
    for index, tile in enumerate(tiles):
        row, column = divmod(index, columns)
        corner = 1 + column * (width + 1), 1 + row * (height + 1)
        image.paste(Image.fromarray(tile.permute(1, 2, 0).numpy()), corner)
    zoom = max(1, _SIDE // max(size))
    return image.resize((zoom * size[0], zoom * size[1]), Image.Resampling.NEAREST)
