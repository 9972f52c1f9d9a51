"""`rfkern tune`: fit a method to a model, and save it."""

import argparse
import json
import re
import sys
import time
from pathlib import Path

import torch

from ..features.tuning import tune
from ..features.tuning.budget import batch_size, spending
from ..theory.flow import Flow
from ..theory.methods import Method
from ..theory.methods.stored import load_method, to_json
from .arguments import add_model_arguments, flow_and_shape, positive, writable

_TIMED_SECONDS = 0.2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument(
        "--steps", type=positive, default=8, help="network calls a sample; by default %(default)s"
    )
    parser.add_argument(
        "-o", "--output", type=Path, default="method.json", help="by default %(default)s"
    )
    parser.add_argument(
        "--budget",
        type=count,
        metavar="CALLS",
        help="the most network calls to make, counting one for each row, such as 5000 or 2e5",
    )
    parser.add_argument("--batch", type=positive, help="the most rows in a network call")
    parser.add_argument("--seed", type=int, default=0, help="by default %(default)s")
    parser.add_argument("--dry-run", action="store_true", help="say what it would cost, and stop")
    parser.add_argument("--force", action="store_true", help="replace a method saved earlier")


def count(text: str) -> int:
    """As the command prints it, 20,000, or as 20_000, 2e4 or 20k."""
    plain = re.sub(r",(?=\d{3}(\D|$))", "", text.strip().lower())
    number = float(re.sub("m$", "e6", re.sub("k$", "e3", plain)))
    if not (number >= 1 and number.is_integer()):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, not {text}")
    return int(number)


def run(arguments: argparse.Namespace) -> int:
    output = _output(arguments.output, arguments.force or arguments.dry_run)
    flow, one = flow_and_shape(arguments)
    elements = torch.Size(one).numel()
    plan = spending(flow, elements, arguments.steps, arguments.budget)
    rows = min(arguments.batch or batch_size(elements), plan.rows)
    seconds = plan.calls * _seconds_a_row(flow, (rows, *one))
    print(f"model     {arguments.model or 'the built-in mixture'}")
    print(f"plan      {plan.runs} runs on {plan.rows:,} noises, and {plan.held_out:,} held out")
    print(f"cost      up to {plan.calls:,} network calls, about {_duration(seconds)}")
    print("          The fit's own arithmetic adds seconds, or minutes at many steps.", flush=True)
    if arguments.dry_run:
        return 0

    method = tune(
        flow,
        (1, *one),
        steps=arguments.steps,
        seed=arguments.seed,
        budget=arguments.budget,
        batch=arguments.batch,
        backend=arguments.backend,
        progress=sys.stderr.isatty(),
    )
    print(f"result    {method.report}")
    if method.weights is None:
        print("method    Multistep, since the fit did no better. A larger --budget may.")
    _save(method, output, arguments.force)
    print(f"wrote     {output}")
    return 0


def _save(method: Method, output: Path, force: bool) -> None:
    """Since the first check, another run may have taken the name, or the disk filled."""
    try:
        method.save(_output(output, force))
    except (OSError, ValueError):
        print("unsaved   The next line is the method. Put it in a file to use it.")
        print(json.dumps(to_json(method)), flush=True)
        raise


def _output(output: Path, force: bool) -> Path:
    """A method can take hours to make again, and any other file is not ours to replace."""
    output = writable(output)
    if not output.exists() or not output.stat().st_size:
        return output
    try:
        load_method(output)
    except ValueError:
        raise ValueError(
            f"--output would overwrite {output}, which is not a saved method. Name another file."
        ) from None
    if not force:
        raise ValueError(f"{output} holds a method. Name another file, or pass --force.")
    return output


@torch.no_grad()
def _seconds_a_row(flow: Flow, shape: tuple[int, ...]) -> float:
    """From the quickest of a few calls, since the first one also warms the network up."""
    x, t = torch.zeros(shape), (flow.span.start + flow.span.last_call) / 2
    taken: list[float] = []
    while len(taken) < 2 or sum(taken) < _TIMED_SECONDS:
        began = time.perf_counter()
        flow.predict(x, t).data.cpu()
        taken.append(time.perf_counter() - began)
    return min(taken) / shape[0]


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:,.1f} h"
