"""The user's network under torch.compile, compiled once whatever the batch size."""

import itertools
import types
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ..theory.cond import Cond, map_leaves
from ..theory.networks import Network

_numbers = itertools.count()


def _call(net: Network, x: Tensor, t: Tensor, cond: Cond) -> Tensor:
    return net(x, t, **cond)


class CompiledNetwork:
    def __init__(self, net: Network) -> None:
        self.plain = net
        self.functions: dict[object, Callable[..., Any]] = {}
        self._compiled = self.compiled(_call)

    def __call__(self, x: Tensor, t: Tensor, **cond: Any) -> Tensor:
        cond = map_leaves(_any_batch, cond) if cond else cond
        return self._compiled(self.plain, _any_batch(x), _any_batch(t), cond)

    def compiled(self, function: Any) -> Callable[..., Any]:
        """A function that calls the plain network, compiled for this network alone."""
        if function not in self.functions:
            # Dynamo keeps its variants, and its limit on them, by code object.
            code = function.__code__.replace(co_name=f"network_{next(_numbers)}")
            self.functions[function] = torch.compile(types.FunctionType(code, function.__globals__))
        return self.functions[function]


def always_compiling() -> AbstractContextManager[object]:
    """By default the ninth variant of a function would silently run uncompiled."""
    return torch._dynamo.config.patch(recompile_limit=256, fail_on_recompile_limit_hit=True)


def _any_batch(leaf: Any, path: str = "") -> Any:
    if isinstance(leaf, Tensor):
        leaf = leaf.detach()  # The mark must not land on the caller's tensor.
        torch._dynamo.maybe_mark_dynamic(leaf, 0)
    return leaf
