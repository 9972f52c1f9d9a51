"""The command line's MODEL argument."""

import math
import os
import pkgutil
import re
import sys
from typing import Any

import torch

from ..theory.flow import Flow
from ..theory.mixture import GaussianMixture
from .diffusers.loading import load_unconditional_flow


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
    return load_unconditional_flow(model, dtype=dtype, device=device)


def imported(name: str, argument: str) -> Any:
    """What `package.module:object` or `folder/file.py:object` names."""
    folder, module = os.path.split(os.path.expanduser(name))
    sys.path.append(os.path.abspath(folder))  # `python -m rfkern` would look in "." too.
    try:
        return pkgutil.resolve_name(module.replace(".py:", ":"))
    except (AttributeError, ImportError, ValueError) as error:
        raise ValueError(f"{argument} {name}: {error}.") from error


def _call(name: str) -> Flow:
    function = imported(name, "MODEL")
    flow = function() if callable(function) else function
    if not isinstance(flow, Flow):
        raise TypeError(f"{name} must return an rfkern.Flow, not {type(flow).__name__}.")
    return flow
