"""How near each way of following a reward comes to the tilted law, on a mixture."""

import math

import torch
from torch import Tensor

import rfkern as rf

from .report import Settings, print_table, save

COUNT, STEPS = 20_000, 200
AIM = torch.tensor([[-1.0, 2.0]])


def _distance(samples: Tensor, exact: Tensor) -> float:
    """The sliced Wasserstein-1 distance, over 32 directions."""
    angles = torch.arange(32) * math.pi / 32
    directions = torch.stack([angles.cos(), angles.sin()])
    ours, theirs = ((x @ directions).sort(dim=0).values for x in (samples, exact))
    return float((ours - theirs).abs().mean())


def _row(flow: rf.Flow, eta: float) -> dict[str, object]:
    def log_reward(x: Tensor) -> Tensor:
        return -eta * (x - AIM).square().sum(dim=1) / 2

    def sample(flow: rf.Flow, seed: int = 0) -> Tensor:
        return rf.sample(flow, (COUNT, 2), steps=STEPS, method=rf.Multistep(), seed=seed)

    steered = rf.steer(flow, (1, 2), log_reward, particles=COUNT, steps=STEPS, seed=0)
    generator = torch.Generator().manual_seed(0)
    drawn = torch.multinomial(steered.weights[0], COUNT, replacement=True, generator=generator)
    samples = {
        "untilted": sample(flow),
        "tilt_by": sample(flow.tilt_by(log_reward)),
        "tilt_by, no Jacobian": sample(flow.tilt_by(log_reward, jacobian=False)),
        "steer": steered.samples[0, drawn],
        "tilt": sample(flow.tilt(AIM, eta)),
    }
    exact = sample(flow.tilt(AIM, eta), seed=1)
    return {"η": eta} | {name: _distance(x, exact) for name, x in samples.items()}


def run(settings: Settings) -> None:
    flow = rf.GaussianMixture([0.3, 0.7], [[-2, 1], [1.5, -0.5]], [0.5, 0.8]).flow()
    rows = [_row(flow, eta) for eta in (0.1, 0.7, 5.0)]
    print_table(f"Distance from {COUNT:,} other samples of the exact tilt, {STEPS} steps", rows)
    save(settings, rows)
