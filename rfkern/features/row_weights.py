"""A step's weights from its times: looked up for numbers, and in one launch for tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ..kernels.backends import backend_for
from ..kernels.formula import Formula, recorded
from ..kernels.library import Weights, words_of
from ..theory.interpolations import Interpolation
from ..theory.networks import row_values, state_dtype
from ..theory.readings import Direct
from ..theory.scalars import Scalar, checked_time
from ..theory.watching import is_transformed, is_watched

# From a reading and up to three values, which are all numbers or all tensors.
Rule: TypeAlias = Callable[..., Weights]


class Records(NamedTuple):
    """Weights as the step kernel reads them."""

    table: Tensor


def is_on_hand(t: Any) -> bool:
    """Whether a value is one number that the host can read now.

    A trace keeps numbers as tensors, so that a new one is no reason to compile again.
    """
    if torch.compiler.is_compiling():
        return False
    if type(t) is float:
        return True
    if isinstance(t, Tensor):
        single = t.is_cpu and t.numel() == 1
        return single and not (t.requires_grad or is_watched() or is_transformed())
    return np.ndim(t) == 0


def as_number(t: Any) -> float:
    return t.item() if isinstance(t, (Tensor, np.ndarray)) else t


def time_or_column(name: str, t: Any, x: Tensor) -> Scalar:
    return checked_time(name, as_number(t)) if is_on_hand(t) else column(name, t, x)


def column(name: str, value: Any, x: Tensor) -> Tensor:
    """One value or one for each row, on x's device."""
    dtype = state_dtype(x.dtype)
    if isinstance(value, Tensor):
        if value.shape == x.shape[:1] and value.dtype == dtype and value.device == x.device:
            return value
    elif isinstance(value, list | tuple | np.ndarray):
        value = torch.as_tensor(value, dtype=dtype, device=x.device)
    else:
        value = torch.ones((), dtype=dtype, device=x.device) * value
    return row_values(name, value, x).flatten()


def weights_at(rule: Rule, path: Interpolation, prediction: str, *numbers: Any) -> Weights:
    try:
        return _looked_up(rule, path, prediction, *numbers)
    except TypeError:  # If an argument has no hash, the checks inside say what it should be.
        return _looked_up.__wrapped__(rule, path, prediction, *numbers)


@functools.lru_cache(maxsize=4096)
def _looked_up(rule: Rule, path: Interpolation, prediction: str, *numbers: Any) -> Weights:
    return rule(Direct(path, prediction), *numbers)


def weights_for_rows(
    rule: Rule,
    path: Interpolation,
    prediction: str,
    values: Sequence[Scalar],
    x: Tensor,
    backend: str | None,
) -> Weights | Records:
    """Each of `values` is a number, or a `column` for x. At least one is a column."""
    reading, columns = Direct(path, prediction), [v for v in values if isinstance(v, Tensor)]
    if not (is_watched() or is_transformed()) and x.numel() and all(map(_is_plain, columns)):
        formula = _formula(rule, reading, len(values))
        like = max(columns, key=Tensor.numel)
        records = formula and backend_for(backend, x.device).evaluate(formula, values, like)
        if records is not None:
            return Records(records)
    return rule(reading, *(column("t", value, x) for value in values))


def _is_plain(values: Tensor) -> bool:
    return type(values) is Tensor and not (values.requires_grad or values.is_neg())


@functools.lru_cache(maxsize=256)
def _formula(rule: Rule, reading: Direct, inputs: int) -> Formula | None:
    return recorded(lambda *values: words_of(rule(reading, *values)), inputs)
