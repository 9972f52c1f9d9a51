"""Bits per dimension of a 32×32 picture under google/ddpm-cifar10-32.

    python examples/bits_per_dim.py docs/images/horse.png

Dequantisation is uniform: a level k of 0 to 255 becomes x = (k + u)/128 − 1, with u in [0, 1). The
mean over u of the figure printed is then an upper bound on the 8-bit picture's code length.
"""

import argparse
import math

import numpy as np
import torch
from PIL import Image, ImageOps

import rfkern as rf


def bits_per_dim(flow: rf.Flow, levels: torch.Tensor, steps: int) -> tuple[float, float]:
    """The figure and its standard error, for 8-bit `levels` of shape (1, 3, height, width)."""
    uniform = torch.rand(levels.shape, generator=torch.Generator().manual_seed(0))
    x = (levels + uniform) / 128 - 1
    # The model was trained down to a noise level of 0.01, so the run starts there, at z = α·x.
    times = rf.grids.log_uniform(steps + 1, flow.interpolation, sigma_max=1000)[:-1]
    alpha = float(flow.interpolation.at(times[-1]).alpha)
    found = rf.log_prob(flow, alpha * x, steps=times, seed=0, progress=True)
    bits = found.bits_per_dim.item() - math.log2(alpha) + 7  # A level is 2⁻⁷ wide.
    return bits, found.stderr.item() / (x.numel() * math.log(2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("image", help="cropped and resized to the model's size")
    parser.add_argument("--model", default="google/ddpm-cifar10-32")
    parser.add_argument("--steps", type=int, default=32)
    arguments = parser.parse_args()

    picture = Image.open(arguments.image).convert("RGB")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    flow = rf.diffusers.load_flow(arguments.model, device=device)
    picture = ImageOps.fit(picture, flow.net.sample_shape[:0:-1], Image.Resampling.LANCZOS)
    levels = torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None]
    print("{:.3f} ± {:.3f} bits per dimension".format(*bits_per_dim(flow, levels, arguments.steps)))


if __name__ == "__main__":
    main()
