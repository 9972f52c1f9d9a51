"""`rfkern sample`: sample a model and write a picture."""

import argparse
import os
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
from ..kernels.backends import NAMES, backend_for, instruction_set
from ..theory import methods
from ..theory.flow import Flow
from ..theory.networks import DTYPES, innermost
from . import images, pictures
from .models import load_model

# The samples, how to draw them, and lines to print.
Drawn: TypeAlias = tuple[Tensor, Callable[[], Image], str]

METHODS: dict[str, methods.Method] = {
    "natural-euler": methods.NaturalEuler(),
    "euler": methods.Euler(),
    "natural-sde": methods.NaturalSDE(),
    "ancestral": methods.Ancestral(),
    "sde": methods.SDE(),
    "renoise": methods.Renoise(),
    "overshoot": methods.Overshoot(),
    "langevin": methods.Langevin(),
    "multistep": methods.Multistep(),
    "heun": methods.Heun(),
    "midpoint": methods.Midpoint(),
    "rk4": methods.RK4(),
}
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a diffusers folder or hub name, or package.module:function returning a Flow; "
        "by default a built-in mixture in two dimensions",
    )
    parser.add_argument("-o", "--output", type=Path, default="samples.png", help="the PNG to write")
    parser.add_argument(
        "-n",
        "--count",
        type=positive,
        help="samples; by default 16, 2,000 points, or 8 for each eta",
    )
    parser.add_argument("--steps", type=positive, default=20, help="by default %(default)s")
    parser.add_argument("--method", choices=METHODS, default="natural-euler")
    parser.add_argument("--seed", type=int, default=0, help="by default %(default)s")
    parser.add_argument("--shape", type=shape, help="of one sample, such as 3,32,32")
    parser.add_argument("--toward", type=Path, metavar="IMAGE", help="tilt the samples toward this")
    parser.add_argument(
        "--eta",
        type=etas,
        nargs="+",
        action="extend",
        help="the tilt's strengths, a row for each; by default 0,0.01,0.1,1",
    )
    parser.add_argument("--device", type=device, help="by default a GPU if there is one")
    parser.add_argument("--dtype", choices=_DTYPES)
    parser.add_argument("--backend", choices=NAMES)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)


def shape(text: str) -> tuple[int, ...]:
    return tuple(map(positive, re.split(r"[,x×\s]+", text.strip("()[], "))))


def etas(text: str) -> list[float]:
    return [float(part) for part in re.split(r"[,;\s]+", text.strip("()[], ")) if part]


def device(text: str) -> torch.device:
    try:
        return torch.empty(0, device=text).device
    except (RuntimeError, AssertionError) as error:  # Torch asserts that it was built with CUDA.
        raise argparse.ArgumentTypeError(str(error).splitlines()[0]) from error


def run(arguments: argparse.Namespace) -> int:
    output = _writable(arguments.output, arguments.toward)
    if arguments.eta is not None and arguments.toward is None:
        raise ValueError("--eta needs --toward IMAGE.")
    reference = None if arguments.toward is None else images.open_image(arguments.toward)

    flow = load_model(arguments.model, _DTYPES.get(arguments.dtype), arguments.device)
    one = arguments.shape or getattr(innermost(flow.net), "sample_shape", None)
    if one is None:
        raise ValueError(
            "The model does not say what shape a sample has. Pass --shape, such as 3,32,32."
        )
    method = METHODS[arguments.method]
    sampler_of = partial(Sampler, steps=arguments.steps, method=method, backend=arguments.backend)

    began = time.perf_counter()
    if reference is not None:
        samples, picture, note = _toward(
            flow, sampler_of, images.as_sample(reference, one), arguments
        )
    else:
        samples, picture, note = _plain(sampler_of(flow), tuple(one), arguments)
    seconds = time.perf_counter() - began
    picture().save(output)

    backend = backend_for(arguments.backend, samples.device).name
    detail = (
        f" ({instruction_set()}, {torch.get_num_threads()} threads)" if backend == "cpu" else ""
    )
    print(f"model     {arguments.model or 'the built-in mixture'}")
    print(f"flow      {flow.prediction} prediction on {flow.interpolation!r}")
    print(f"method    {method!r}, {arguments.steps} steps, seed {arguments.seed}")
    print(f"samples   {' × '.join(map(str, samples.shape))}, {samples.dtype} on {samples.device}")
    print(f"{note}back end  {backend}{detail}")
    print(f"time      {seconds:.3g} s")
    print(f"wrote     {output}")
    return 0


def _writable(output: Path, reference: Path | None) -> Path:
    output = output.expanduser()
    if output.suffix.lower() != ".png" or output.is_dir():
        raise ValueError(f"--output must name a .png file, not {output}.")
    if not (output.parent.is_dir() and os.access(output.parent, os.W_OK)):
        raise ValueError(f"--output: {output.parent} is not a folder that can be written.")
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
