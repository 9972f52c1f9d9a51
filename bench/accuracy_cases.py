"""The models of the accuracy benchmark, each with its noise and an accurate solution."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import rfkern as rf
from rfkern.diffusers import load_flow
from rfkern.edges.models import ring_of_gaussians
from rfkern.theory.cond import Cond

from . import digits
from .report import Settings

_SEED = 0


class Case(NamedTuple):
    flow: rf.Flow
    noise: Tensor
    fine: tuple[float, ...]  # The grid on which RK4 is taken for the truth.
    cond: Cond | None = None
    screened: int | None = None  # For a slow network: the rows that try every setting of a peer.
    grid: Callable[[int], tuple[float, ...]] = rf.grids.uniform  # For every contender.


def _noise(settings: Settings, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(_SEED)).to(settings.device)


def _two_gaussians() -> rf.GaussianMixture:
    return rf.GaussianMixture([0.3, 0.7], [[-2, 1], [1.5, -0.5]], [0.5, 0.8])


def _scattered_gaussians() -> rf.GaussianMixture:
    generator = torch.Generator().manual_seed(_SEED + 1)
    means = 0.5 * torch.randn(10, 16, generator=generator)
    return rf.GaussianMixture([1] * 10, means, torch.linspace(0.1, 0.6, 10))


def _mixture(make: Callable[[], rf.GaussianMixture], settings: Settings) -> Case:
    mixture = make()
    noise = _noise(settings, 4000, mixture.means.shape[1])
    return Case(mixture.flow(device=settings.device), noise, rf.grids.uniform(100))


def _digits(scale: float | None, settings: Settings) -> Case:
    flow = digits.load_flow(settings.out, settings.device)
    labels = torch.arange(1000, device=settings.device) % digits.CLASSES
    if scale is not None:
        flow = flow.guide(scale, null={"y": labels.new_tensor([digits.NULL])})
    noise = _noise(settings, len(labels), digits.PIXELS)
    return Case(flow, noise, rf.grids.uniform(100), {"y": labels})


def _shifted_digits(settings: Settings) -> Case:
    return _digits(3.0, settings)._replace(grid=rf.grids.shifted)


def _cifar(settings: Settings) -> Case:
    with warnings.catch_warnings(action="ignore"):
        flow = load_flow("google/ddpm-cifar10-32", device=settings.device)
    # The highest level is cut to the schedule's own, so this grid starts at t = 0.
    fine = rf.grids.karras(32, flow.interpolation, sigma_min=0.01, sigma_max=1000)
    return Case(flow, _noise(settings, 18, 3, 32, 32), fine, screened=1)


CASES: dict[str, Callable[[Settings], Case]] = {
    "mixture of 2": partial(_mixture, _two_gaussians),
    "mixture of 8, ring": partial(_mixture, ring_of_gaussians),
    "mixture of 10, 16-d": partial(_mixture, _scattered_gaussians),
    "digits": partial(_digits, None),
    "digits, guidance 2": partial(_digits, 2.0),
    "digits, guidance 3": partial(_digits, 3.0),
    "digits, guidance 5": partial(_digits, 5.0),
    "digits, guidance 3, shifted grid": _shifted_digits,
    "ddpm-cifar10-32": _cifar,
}
