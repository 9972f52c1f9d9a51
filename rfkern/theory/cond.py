"""`cond`: the network's keyword arguments, nested in dicts, lists and tuples."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

Cond: TypeAlias = Mapping[str, Any]


def map_leaves(function: Callable[[Any, str], Any], tree: Any, path: str = "cond") -> Any:
    """The tree with `function(leaf, path)` in place of each leaf."""
    if isinstance(tree, Tensor):
        return function(tree, path)
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, item, f"{path}[{key!r}]") for key, item in tree.items()}
    if isinstance(tree, list | tuple):
        items = [map_leaves(function, item, f"{path}[{i}]") for i, item in enumerate(tree)]
        return tree._make(items) if hasattr(tree, "_make") else type(tree)(items)
    return function(tree, path)


def per_row(cond: Cond | None, rows: int, device: torch.device, name: str = "cond") -> Cond:
    """`cond` with each tensor on `device` and of `rows` entries; a shared one is not copied."""
    if cond is None:
        return {}
    if not isinstance(cond, Mapping) or not all(isinstance(key, str) for key in cond):
        raise TypeError(
            f"{name} must be a dict of the network's keyword arguments, such as {{'y': labels}}, "
            f"not {type(cond).__name__}."
        )

    def expand(leaf: Any, path: str) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if leaf.ndim == 0 or leaf.shape[0] not in (1, rows):
            raise ValueError(
                f"{path} has shape {tuple(leaf.shape)}, but a tensor in {name} needs a first "
                f"dimension of {rows} (one entry a row) or 1 (shared). Any other tensor belongs "
                "in a closure around the network."
            )
        leaf = leaf.to(device)
        return leaf if leaf.shape[0] == rows else leaf.expand(rows, *leaf.shape[1:])

    return map_leaves(expand, cond, name)
