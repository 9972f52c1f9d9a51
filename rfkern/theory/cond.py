"""`cond`: the network's keyword arguments, nested in dicts, lists, tuples and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .devices import moved

Cond: TypeAlias = Mapping[str, Any]


def children(tree: Any) -> Mapping[Any, Any] | None:
    """What a container holds, by key, index or field. None for a leaf."""
    if isinstance(tree, Tensor):
        return None
    if isinstance(tree, dict | Mapping):
        return tree
    if isinstance(tree, list | tuple):
        return dict(enumerate(tree))
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return None


def rebuilt(tree: Any, items: dict[Any, Any]) -> Any:
    """A container of the same kind as `tree`, holding `items`."""
    if isinstance(tree, list | tuple):
        return getattr(tree, "_make", type(tree))(items.values())
    if type(tree) is dict or (isinstance(tree, Mapping) and not isinstance(tree, MutableMapping)):
        return items
    tree = copy.copy(tree)
    put = type(tree).__setitem__ if isinstance(tree, MutableMapping) else object.__setattr__
    for key, item in items.items():
        put(tree, key, item)
    return tree


def map_leaves(function: Callable[[Any, str], Any], tree: Any, path: str = "cond") -> Any:
    """The tree with `function(leaf, path)` for each leaf. An unchanged part is not copied."""
    held = children(tree)
    if held is None:
        return function(tree, path)
    items = {key: map_leaves(function, item, f"{path}[{key!r}]") for key, item in held.items()}
    return tree if all(items[key] is item for key, item in held.items()) else rebuilt(tree, items)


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
        leaf = moved(leaf, device)
        return leaf if leaf.shape[0] == rows else leaf.expand(rows, *leaf.shape[1:])

    return map_leaves(expand, cond, name)
