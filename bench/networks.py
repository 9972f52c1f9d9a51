"""Networks of realistic shapes, with random weights."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional


class TimeEmbedding(nn.Module):
    frequencies: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.logspace(0, math.log10(300), width // 2))
        self.mix = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, t: Tensor) -> Tensor:
        angles = t.reshape(-1, 1).float() * self.frequencies.float()
        return self.mix(torch.cat([angles.sin(), angles.cos()], dim=1).to(self.frequencies.dtype))


class Block(nn.Module):
    """Attention and an MLP, each scaled, shifted and gated by the time."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.modulation = nn.Linear(width, 6 * width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        scale, shift, gate, mlp_scale, mlp_shift, mlp_gate = self.modulation(time).chunk(6, dim=-1)
        mixed = self.qkv(functional.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift)
        q, k, v = mixed.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = x + gate * self.out(attended)
        return x + mlp_gate * self.mlp(
            functional.layer_norm(x, x.shape[-1:]) * (1 + mlp_scale) + mlp_shift
        )


class Transformer(nn.Module):
    def __init__(self, tokens: int, channels: int, width: int, layers: int) -> None:
        super().__init__()
        self.first, self.last = nn.Linear(channels, width), nn.Linear(width, channels)
        self.positions = nn.Parameter(0.02 * torch.randn(tokens, width))
        self.time = TimeEmbedding(width)
        self.blocks = nn.ModuleList(Block(width, width // 64) for _ in range(layers))

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        x, time = self.first(x) + self.positions, self.time(t)[:, None]
        for block in self.blocks:
            x = block(x, time)
        return self.last(x)


class DiT(nn.Module):
    """Six layers of width 384 on the 2×2 patches of a 4×32×32 latent."""

    def __init__(self) -> None:
        super().__init__()
        self.transformer = Transformer(tokens=256, channels=16, width=384, layers=6)

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        patches = functional.pixel_unshuffle(x, 2)
        output = self.transformer(patches.flatten(2).mT, t)
        return functional.pixel_shuffle(output.mT.reshape(patches.shape), 2)


class MLP(nn.Module):
    """Three hidden layers of 256, by default on points in the plane."""

    def __init__(self, width: int = 2) -> None:
        super().__init__()
        sizes = width + 1, 256, 256
        hidden = [layer for size in sizes for layer in (nn.Linear(size, 256), nn.SiLU())]
        self.layers = nn.Sequential(*hidden, nn.Linear(256, width))

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return self.layers(torch.cat([x, t.reshape(-1, 1).expand(len(x), 1).to(x.dtype)], dim=1))


def action_head() -> Transformer:
    """Four layers of width 256 on a chunk of 50 actions of 32 numbers."""
    return Transformer(tokens=50, channels=32, width=256, layers=4)
