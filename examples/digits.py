"""Train a flow on 8×8 digits, then guide it, tilt it and tune a method to it.

    python examples/digits.py

The network and its training loop are in bench/digits.py.
"""

import argparse
import sys
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

sys.path.insert(0, str(Path(__file__).parents[1]))

import rfkern as rf
from bench import digits

LABELS = {"y": torch.arange(digits.CLASSES)}
NULL = {"y": torch.tensor([digits.NULL])}
SHAPE = digits.CLASSES, digits.PIXELS
STEPS = 6


def solved(flow: rf.Flow, cond: dict[str, Tensor]) -> Tensor:
    return rf.sample(flow, SHAPE, steps=32, method=rf.RK4(), cond=cond, seed=0)


def guiding(flow: rf.Flow) -> dict[str, Tensor]:
    """Scale 0 ignores the label, 1 follows it, and more exaggerates it."""
    return {f"scale {scale}": solved(flow.guide(scale, null=NULL), LABELS) for scale in (0, 1, 3)}


def tilting(flow: rf.Flow) -> dict[str, Tensor]:
    """With no label, toward real digits that are buried in noise. eta = 1/0.6² undoes it."""
    real = digits.dataset()[0][: digits.CLASSES]
    target = real + 0.6 * rf.noise(SHAPE, seed=1)
    tilted = {f"eta {eta}": solved(flow.tilt(target, eta), NULL) for eta in (0.3, 2.8)}
    return {"target": target, **tilted}


def errors(flow: rf.Flow, tuned: rf.Tuned) -> dict[str, Tensor]:
    """How far each method is from the exact samples, magnified ten times."""
    exact, rows = solved(flow, LABELS), {}
    for name, method in {"Euler": rf.Euler(), "Multistep": rf.Multistep(), "tuned": tuned}.items():
        error = rf.sample(flow, SHAPE, steps=STEPS, method=method, cond=LABELS, seed=0) - exact
        rows[name] = 2 * (10 * error.abs()) - 1
    return rows


def draw(panels: dict[str, dict[str, Tensor]], path: Path) -> None:
    figure = Figure(figsize=(7, 7), layout="constrained")
    for axes, (title, rows) in zip(figure.subplots(len(panels)), panels.items(), strict=True):
        tiles = torch.stack(list(rows.values())).unflatten(2, (8, 8))
        tiles = torch.nn.functional.pad(tiles, (1, 1, 1, 1), value=-1)
        axes.imshow(tiles.transpose(1, 2).flatten(2).flatten(0, 1), cmap="Greys", vmin=-1, vmax=1)
        axes.set_yticks([4.5 + 10 * row for row in range(len(rows))], rows)
        axes.set(title=title, xticks=[])
    figure.savefig(path, dpi=100)
    print(f"wrote {path}")


def main(argv: list[str] | None = None) -> rf.Tuned:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-o", "--output", type=Path, default="digits.png")
    parser.add_argument("--updates", type=int, default=5000, help="of the training")
    parser.add_argument("--budget", type=int, help="network calls for the tuning")
    arguments = parser.parse_args(argv)

    print(f"training for {arguments.updates:,} updates", flush=True)
    flow = rf.Flow(digits.train(updates=arguments.updates).eval())
    tuned = rf.tune(flow, SHAPE, steps=STEPS, cond=LABELS, seed=0, budget=arguments.budget)
    print(tuned.report)
    panels = {
        "Guided toward the labels 0 to 9": guiding(flow),
        "Tilted toward noisy digits, with no label": tilting(flow),
        f"Error in {STEPS} network calls, ten times darker": errors(flow, tuned),
    }
    draw(panels, arguments.output)
    return tuned


if __name__ == "__main__":
    main()
