"""`rfkern sample`: sample a model and write a picture."""

import argparse
import os
import re
import sys
import time
from pathlib import Path

import torch

from ..features.sampler import Sampler
from ..kernels.backends import NAMES, backend_for, instruction_set
from ..theory import methods
from ..theory.networks import DTYPES
from . import pictures
from .models import load_model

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
        "-n", "--count", type=positive, help="samples; by default 16, or 2,000 points"
    )
    parser.add_argument("--steps", type=positive, default=20, help="by default %(default)s")
    parser.add_argument("--method", choices=METHODS, default="natural-euler")
    parser.add_argument("--seed", type=int, default=0, help="by default %(default)s")
    parser.add_argument("--shape", type=shape, help="of one sample, such as 3,32,32")
    parser.add_argument("--device", type=device, help="by default a GPU if there is one")
    parser.add_argument("--dtype", choices=_DTYPES)
    parser.add_argument("--backend", choices=NAMES)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)


def shape(text: str) -> tuple[int, ...]:
    return tuple(map(positive, re.split(r"[,x×\s]+", text.strip("()[], "))))


def device(text: str) -> torch.device:
    try:
        return torch.empty(0, device=text).device
    except (RuntimeError, AssertionError) as error:  # Torch asserts that it was built with CUDA.
        raise argparse.ArgumentTypeError(str(error).splitlines()[0]) from error


def run(arguments: argparse.Namespace) -> int:
    output = arguments.output.expanduser()
    if output.suffix.lower() != ".png" or output.is_dir():
        raise ValueError(f"--output must name a .png file, not {output}.")
    if not (output.parent.is_dir() and os.access(output.parent, os.W_OK)):
        raise ValueError(f"--output: {output.parent} is not a folder that can be written.")

    flow = load_model(arguments.model, _DTYPES.get(arguments.dtype), arguments.device)
    one = arguments.shape or getattr(flow.net, "sample_shape", None)
    if one is None:
        raise ValueError(
            "The model does not say what shape a sample has. Pass --shape, such as 3,32,32."
        )
    planar = tuple(one) == (2,)
    size = (arguments.count or (2000 if planar else 16), *one)
    method = METHODS[arguments.method]
    sampler = Sampler(flow, steps=arguments.steps, method=method, backend=arguments.backend)
    options = {"seed": arguments.seed, "progress": not planar and sys.stderr.isatty()}

    began = time.perf_counter()
    result = sampler.trajectory(size, **options).states if planar else sampler(size, **options)
    seconds = time.perf_counter() - began
    (pictures.paths if planar else pictures.sheet)(result).save(output)

    backend = backend_for(arguments.backend, result.device).name
    detail = (
        f" ({instruction_set()}, {torch.get_num_threads()} threads)" if backend == "cpu" else ""
    )
    print(f"model     {arguments.model or 'the built-in mixture'}")
    print(f"flow      {flow.prediction} prediction on {flow.interpolation!r}")
    print(f"method    {method!r}, {arguments.steps} steps, seed {arguments.seed}")
    print(f"samples   {' × '.join(map(str, size))}, {result.dtype} on {result.device}")
    print(f"back end  {backend}{detail}")
    print(f"time      {seconds:.3g} s")
    print(f"wrote     {output}")
    return 0
