"""The models of the likelihood benchmark, each with data and its true log density."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

import rfkern as rf

from . import digits
from .networks import MLP
from .report import Settings


class Case(NamedTuple):
    net: Callable[[Tensor, Tensor], Tensor]  # A velocity on the straight path.
    x: Tensor
    truth: Tensor


class Spectral(nn.Module):
    """The exact flow to Gaussian 3×32×32 pictures whose amplitude falls as 1/f, like a photo's."""

    stds: Tensor

    def __init__(self) -> None:
        super().__init__()
        frequencies = 32 * torch.fft.fftfreq(32)
        stds = (1 + frequencies[:, None] ** 2 + frequencies**2) ** -0.5
        self.register_buffer("stds", 0.5 * stds / stds.square().mean().sqrt())

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        t, variances = t.view(-1, 1, 1, 1), self.stds**2
        return self.filter(x, (t * variances - (1 - t)) / (t**2 * variances + (1 - t) ** 2))

    def filter(self, x: Tensor, gains: Tensor) -> Tensor:
        return torch.fft.irfft2(torch.fft.rfft2(x) * gains[..., :17])


def standard_log_prob(z: Tensor) -> Tensor:
    return -(z.square().flatten(1).sum(dim=1) + z[0].numel() * math.log(2 * math.pi)) / 2


def _solved(net: Callable[[Tensor, Tensor], Tensor], x: Tensor) -> Case:
    found = rf.log_prob(rf.Flow(net), x, steps=48, method=rf.RK4(), probes="exact")
    return Case(net, x, found.value)


def _plane(settings: Settings) -> Case:
    torch.manual_seed(0)
    return _solved(MLP().to(settings.device), rf.noise((32, 2), seed=0, device=settings.device))


def _digits(settings: Settings) -> Case:
    model = digits.load_flow(settings.out, settings.device).net
    null = torch.tensor([digits.NULL], device=settings.device)

    def net(x: Tensor, t: Tensor) -> Tensor:
        return model(x, t, y=null)

    flow = rf.Flow(net, device=settings.device)
    return _solved(net, rf.sample(flow, (32, digits.PIXELS), steps=32, method=rf.RK4(), seed=0))


def _pictures(settings: Settings) -> Case:
    net, z = (
        Spectral().to(settings.device),
        rf.noise((32, 3, 32, 32), seed=0, device=settings.device),
    )
    return Case(net, net.filter(z, net.stds), standard_log_prob(z) - 3 * net.stds.log().sum())


CASES = {"d = 2, MLP": _plane, "d = 64, digits": _digits, "d = 3,072, Gaussian": _pictures}
