"""`rfkern sample`: sample a model and write a picture."""

import argparse
import re
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeAlias

import torch
from PIL.Image import Image
from torch import Tensor

from ..features.sampler import Sampler
from ..kernels.backends import backend_for, instruction_set
from ..theory.flow import Flow
from . import images, pictures
from .arguments import (
    add_method_arguments,
    add_model_arguments,
    flow_and_shape,
    method_and_steps,
    positive,
    writable,
)

# The samples, how to draw them, and lines to print.
Drawn: TypeAlias = tuple[Tensor, Callable[[], Image], str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_method_arguments(parser)
    parser.add_argument("-o", "--output", type=Path, default="samples.png", help="the PNG to write")
    parser.add_argument(
        "-n",
        "--count",
        type=positive,
        help="samples; by default 16, 2,000 points, or 8 for each eta",
    )
    parser.add_argument("--seed", type=int, default=0, help="by default %(default)s")
    parser.add_argument("--toward", type=Path, metavar="IMAGE", help="tilt the samples toward this")
    parser.add_argument(
        "--eta",
        type=etas,
        nargs="+",
        action="extend",
        help="the tilt's strengths, a row for each; by default 0,0.01,0.1,1",
    )


def etas(text: str) -> list[float]:
    return [float(part) for part in re.split(r"[,;\s]+", text.strip("()[], ")) if part]


def run(arguments: argparse.Namespace) -> int:
    output = _writable(arguments.output, arguments.toward)
    if arguments.eta is not None and arguments.toward is None:
        raise ValueError("--eta needs --toward IMAGE.")
    reference = None if arguments.toward is None else images.open_image(arguments.toward)

    method, steps = method_and_steps(arguments)
    flow, one = flow_and_shape(arguments)
    sampler_of = partial(Sampler, steps=steps, method=method, backend=arguments.backend)

    began = time.perf_counter()
    if reference is not None:
        samples, picture, note = _toward(
            flow, sampler_of, images.as_sample(reference, one), arguments
        )
    else:
        samples, picture, note = _plain(sampler_of(flow), one, arguments)
    seconds = time.perf_counter() - began
    picture().save(output)

    backend = backend_for(arguments.backend, samples.device).name
    detail = (
        f" ({instruction_set()}, {torch.get_num_threads()} threads)" if backend == "cpu" else ""
    )
    print(f"model     {arguments.model or 'the built-in mixture'}")
    print(f"flow      {flow.prediction} prediction on {flow.interpolation!r}")
    print(f"method    {method!r}, {steps} steps, seed {arguments.seed}")
    print(f"samples   {' × '.join(map(str, samples.shape))}, {samples.dtype} on {samples.device}")
    print(f"{note}back end  {backend}{detail}")
    print(f"time      {seconds:.3g} s")
    print(f"wrote     {output}")
    return 0


def _writable(output: Path, reference: Path | None) -> Path:
    if output.suffix.lower() != ".png":
        raise ValueError(f"--output must name a .png file, not {output}.")
    output = writable(output)
    if reference is not None and output.exists() and output.samefile(reference.expanduser()):
        raise ValueError(f"--output would overwrite the image {reference}. Name another file.")
    return output


def _plain(sampler: Sampler, one: tuple[int, ...], arguments: argparse.Namespace) -> Drawn:
    if one == (2,):
        states = sampler.trajectory((arguments.count or 2000, 2), seed=arguments.seed).states
        return states[-1], partial(pictures.paths, states), ""
    size = (arguments.count or 16, *one)
    samples = sampler(size, seed=arguments.seed, progress=sys.stderr.isatty())
    return samples, partial(pictures.sheet, samples), ""


def _toward(
    flow: Flow, sampler_of: Callable[[Flow], Sampler], target: Tensor, arguments: argparse.Namespace
) -> Drawn:
    """A row for each η, which begins with the target. A column shares its noise."""
    strengths = [eta for given in arguments.eta or () for eta in given] or [0, 0.01, 0.1, 1]
    count = arguments.count or 8
    samples = sampler_of(flow.tilt(target, [eta for eta in strengths for _ in range(count)]))(
        (len(strengths) * count, *target.shape[1:]),
        seed=[(arguments.seed + column) % 2**64 for column in range(count)] * len(strengths),
        progress=sys.stderr.isatty(),
    )
    rows = samples.float().cpu().unflatten(0, (-1, count))
    tiles = torch.cat([target.expand_as(rows[:, :1]), rows], dim=1).flatten(0, 1)
    distances = (rows - target).square().flatten(1).mean(dim=1).sqrt()
    note = "".join(
        f"eta {eta:<5g} RMS distance {distance:.3f} from the image\n"
        for eta, distance in zip(strengths, distances, strict=True)
    )
    return samples, partial(pictures.sheet, tiles, count + 1), note
