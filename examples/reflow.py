"""Train a flow in the plane, reflow it twice, and watch the paths straighten.

    python examples/reflow.py

Each round trains on pairs that the last flow made, which never cross. One Euler step then suffices.
"""

import argparse
import math
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import rfkern as rf
from rfkern import diagnostics, training

BATCH, SHOWN = 512, 2000


class Figures(NamedTuple):
    straightness: float
    transport_cost: float
    one_step_error: float


class Net(nn.Module):
    def __init__(self, width: int = 96) -> None:
        super().__init__()
        hidden = [layer for _ in range(2) for layer in (nn.Linear(width, width), nn.SiLU())]
        self.layers = nn.Sequential(nn.Linear(3, width), nn.SiLU(), *hidden, nn.Linear(width, 2))

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return self.layers(torch.cat([x, 4 * t[:, None] - 2], dim=1))


def ring(count: int) -> Tensor:
    """Points near the corners of a hexagon."""
    angles = math.pi / 3 * torch.randint(6, (count,))
    return 4 * torch.stack([angles.cos(), angles.sin()], dim=1) + 0.3 * torch.randn(count, 2)


def train(flow: rf.Flow, data: Tensor, noise: Tensor | None, updates: int) -> None:
    """With no `noise`, each update pairs the data with fresh noise."""
    optimizer = torch.optim.Adam(flow.net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=updates)
    for rows in torch.randint(len(data), (updates, BATCH)):
        loss = training.flow_loss(flow, data[rows], None if noise is None else noise[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()


def show(name: str, flow: rf.Flow, column: list) -> Figures:
    """Draw the paths and the one-step samples."""
    noise = rf.noise((SHOWN, 2), seed=0)
    paths = rf.trajectory(flow, noise, steps=32, method=rf.RK4())
    one_step = rf.sample(flow, noise, steps=1)
    straightness = float(diagnostics.straightness(flow, noise).value)
    cost = float(diagnostics.transport_cost(flow, noise).value)
    error = float((one_step - paths.states[-1]).square().mean().sqrt())
    print(f"{name:<16}{straightness:>14.4f}{cost:>16.2f}{error:>18.3f}", flush=True)

    diagnostics.plot_trajectories(paths, axes=column[0]).set_title(f"{name}: paths")
    column[1].scatter(*one_step.T, s=2, color="C1")
    column[1].set_title("one Euler step")
    for axes in column:
        axes.set(xlim=(-5.4, 5.4), ylim=(-5, 5), xticks=[], yticks=[], aspect="equal")
    return Figures(straightness, cost, error)


def main(argv: list[str] | None = None) -> list[Figures]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-o", "--output", type=Path, default="reflow.png")
    parser.add_argument("--updates", type=int, default=4000, help="in each round")
    parser.add_argument("--pairs", type=int, default=50_000)
    arguments = parser.parse_args(argv)

    torch.manual_seed(0)
    flow, figure = rf.Flow(Net()), Figure(figsize=(9, 6), layout="constrained")
    columns = figure.subplots(2, 3).T
    print(f"{'':<16}{'straightness':>14}{'transport cost':>16}{'one-step error':>18}")
    train(flow, ring(arguments.pairs), None, arguments.updates)
    figures = [show("trained", flow, columns[0])]
    for name, column in zip(("reflowed once", "reflowed twice"), columns[1:], strict=True):
        data, noise = training.reflow_pairs(flow, (arguments.pairs, 2))
        train(flow, data, noise, arguments.updates)
        figures.append(show(name, flow, column))
    figure.savefig(arguments.output, dpi=100)
    print(f"wrote {arguments.output}")
    return figures


if __name__ == "__main__":
    main()
