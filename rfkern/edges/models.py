"""The command line's MODEL argument."""

import math
import os
import pkgutil
import re
import sys

import torch

from ..theory.flow import Flow
from ..theory.mixture import GaussianMixture
from .diffusers.loading import load_unconditional_flow as load_flow


def ring_of_gaussians() -> GaussianMixture:
    angles = [2 * math.pi * k / 8 for k in range(8)]
    return GaussianMixture([1] * 8, [[4 * math.cos(a), 4 * math.sin(a)] for a in angles], 0.25)


def load_model(model: str | None, dtype: torch.dtype | None, device: torch.device | None) -> Flow:
    """The built-in mixture, a diffusers folder or hub name, or `package.module:function`."""
    if (
        model is not None
        and re.fullmatch(r"([\w.]+|.+\.py):[\w.]+", model)
        and not os.path.exists(model)
    ):
        if dtype is not None or device is not None:
            raise ValueError(
                f"--dtype and --device do not apply to {model}, which places its own Flow."
            )
        return _call(model)
    device = device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if model is None:
        return ring_of_gaussians().flow(dtype=dtype, device=device)
    if not (os.path.isdir(os.path.expanduser(model)) or re.fullmatch(r"\w[\w.-]*/[\w.-]+", model)):
        raise ValueError(
            f"MODEL {model!r} is not a folder, a hub name such as google/ddpm-cifar10-32, "
            "or package.module:function."
        )
    return load_flow(model, dtype=dtype, device=device)


def _call(name: str) -> Flow:
    folder, module = os.path.split(os.path.expanduser(name))
    sys.path.append(os.path.abspath(folder))  # `python -m rfkern` would look in "." too.
    try:
        function = pkgutil.resolve_name(re.sub(r"\.py:", ":", module))
    except AttributeError as error:
        raise ValueError(f"MODEL {name}: {error}.") from error
    flow = function() if callable(function) else function
    if not isinstance(flow, Flow):
        raise TypeError(f"{name} must return an rfkern.Flow, not {type(flow).__name__}.")
    return flow
