"""A flow for other rows than those it was made for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..theory.cond import Cond, map_leaves, per_row
from ..theory.devices import Resident
from ..theory.flow import Flow
from ..theory.guidance import Guidance
from ..theory.per_row import check_rows
from ..theory.source import Source
from ..theory.tilt import Tilt


def with_rows(flow: Flow, rows: int, dimensions: int, change: Callable[[Tensor], Tensor]) -> Flow:
    """The flow with `change` applied to each tensor that has an entry for each of `rows`.

    `dimensions` counts those of a batch.
    """

    def changed(value: Any) -> Any:
        return _own_rows(value, rows, change)

    changes: dict[str, Any] = {}
    if (guidance := flow.guidance) is not None:
        null = changed(guidance.null)
        changes["guidance"] = Guidance(changed(guidance.scale), null, guidance.always)
    if (tilt := flow.tilted) is not None:
        changes["tilted"] = Tilt(changed(tilt.target), changed(tilt.eta))
    source = flow.source
    if source is not None and source.mean.value.ndim == dimensions and not source.dense:
        mean, factor = (Resident(changed(part.value)) for part in (source.mean, source.factor))
        changes["source"] = Source(mean, factor, False, source.kind)
    return flow._with(**changes) if changes else flow


def picked(flow: Flow, shape: torch.Size, cond: Cond | None, rows: Tensor) -> tuple[Flow, Cond]:
    """The flow and `cond` for these rows of a batch that passes `check_fit`."""

    def pick(leaf: Tensor) -> Tensor:
        return leaf[rows.to(leaf.device)]

    return with_rows(flow, shape[0], len(shape), pick), _own_rows(cond or {}, shape[0], pick)


def check_fit(flow: Flow, shape: torch.Size, cond: Cond | None) -> None:
    """Refuse what `sample` would for this shape, which picking other rows might hide."""
    meta = torch.device("meta")
    given = per_row(cond, shape[0], meta)
    if flow.guidance is not None:
        check_rows("scale", flow.guidance.scale, shape[0])
        flow.guidance.both(given, shape[0], meta)
    if flow.tilted is not None:
        flow.tilted.check_fit(shape)
    if flow.source is not None:
        flow.source.mean_for(shape, flow.source.mean.value)


def _own_rows(tree: Any, rows: int, change: Callable[[Tensor], Tensor]) -> Any:
    """`change` applied to each tensor of the tree that has `rows` entries and is not shared."""

    def changed(leaf: Any, _: str) -> Any:
        own = isinstance(leaf, Tensor) and leaf.shape[:1] == (rows,) and rows > 1
        return change(leaf) if own else leaf

    return map_leaves(changed, tree)
