"""The arguments that the commands share."""

import argparse
import os
import re
from pathlib import Path

import torch

from ..kernels.backends import NAMES
from ..theory import methods
from ..theory.flow import Flow
from ..theory.methods.base import steps_for
from ..theory.methods.stored import load_method
from ..theory.networks import DTYPES, innermost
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
DEFAULT_STEPS = 20

_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES}


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """MODEL, --shape, --device and --dtype, which `flow_and_shape` reads, and --backend."""
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a diffusers folder or hub name, or package.module:function returning a Flow; "
        "by default a built-in mixture in two dimensions",
    )
    parser.add_argument("--shape", type=shape, help="of one sample, such as 3,32,32")
    parser.add_argument("--device", type=device, help="by default a GPU if there is one")
    parser.add_argument("--dtype", choices=_DTYPES)
    parser.add_argument("--backend", choices=NAMES)


def add_method_arguments(parser: argparse.ArgumentParser) -> None:
    """--method and --steps, which `method_and_steps` reads."""
    parser.add_argument(
        "--method",
        type=method,
        default="natural-euler",
        metavar="NAME|FILE",
        help=f"{', '.join(METHODS)}, or a file from `rfkern tune`; by default %(default)s",
    )
    parser.add_argument(
        "--steps", type=positive, help=f"by default a tuned method's own, or else {DEFAULT_STEPS}"
    )


def flow_and_shape(arguments: argparse.Namespace) -> tuple[Flow, tuple[int, ...]]:
    """The model, loaded, and the shape of one sample."""
    flow = load_model(arguments.model, _DTYPES.get(arguments.dtype), arguments.device)
    one = arguments.shape or getattr(innermost(flow.net), "sample_shape", None)
    if one is None:
        raise ValueError(
            "The model does not say what shape a sample has. Pass --shape, such as 3,32,32."
        )
    return flow, tuple(one)


def method_and_steps(arguments: argparse.Namespace) -> tuple[methods.Method, int]:
    """The method, and a count of steps that it accepts."""
    chosen: methods.Method = arguments.method
    steps = arguments.steps or (DEFAULT_STEPS if chosen.grid is None else len(chosen.grid) - 1)
    steps_for(chosen, steps)
    return chosen, steps


def writable(output: Path) -> Path:
    """--output, checked before the work that it is to hold."""
    output = output.expanduser()
    if output.is_dir():
        raise ValueError(f"--output must name a file, and {output} is a folder.")
    if output.exists() and not output.is_file():
        raise ValueError(f"--output must name a file, and {output} is a device or a pipe.")
    folder = Path(os.path.realpath(output)).parent  # A link is written through.
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise ValueError(f"--output: {folder} is not a folder that can be written.")
    return output


def method(text: str) -> methods.Method:
    """A name as the table or Python spells it, or else a file."""
    spelled = re.sub(r"[-_ ]|\(\)$", "", text.lower())
    for name, named in METHODS.items():
        if name.replace("-", "") == spelled:
            return named
    try:
        return load_method(text)
    except FileNotFoundError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is neither a file nor one of {', '.join(METHODS)}"
        ) from None
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(str(error)) from error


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
