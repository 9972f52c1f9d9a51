"""Arguments that are a number, or one for each row."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from .scalars import Scalar, checked_number

PerRow: TypeAlias = float | Sequence[float] | npt.NDArray[Any] | Tensor


def parse_per_row(name: str, values: PerRow) -> Scalar:
    """A finite number, or a tensor of one for each row."""
    if not isinstance(values, Tensor | np.ndarray | list | tuple):
        return checked_number(name, values, -math.inf)
    tensor = (
        values
        if isinstance(values, Tensor)
        else torch.from_numpy(np.array(values, dtype=np.float64))
    )
    if tensor.numel() != 1 and tensor.numel() != len(tensor):
        raise ValueError(f"{name} must be a number or one a row, not shape {tuple(tensor.shape)}.")
    if tensor.is_cpu and not tensor.isfinite().all():  # Reading a device's would wait for it.
        raise ValueError(f"{name} must be finite.")
    return tensor.reshape(-1).clone()


def check_rows(name: str, values: Scalar, rows: int) -> None:
    if isinstance(values, Tensor) and len(values) not in (1, rows):
        raise ValueError(f"{name} has {len(values)} entries for {rows} rows.")
