"""Notices when a captured network no longer is what its graphs replay.

A graph reads weights by address, so an update in place needs no notice. A rebound weight, a
swapped submodule, a new hook and a changed attribute of a module each do.
"""

import inspect
import itertools
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..theory.networks import innermost

_CONTAINERS = (
    "__dict__",
    "_parameters",
    "_buffers",
    "_modules",
    "_forward_hooks",
    "_forward_pre_hooks",
)


class Watch:
    def __init__(self, net: object) -> None:
        self._modules = dict.fromkeys(_modules_near(net))
        self._tensors: dict[int, Tensor] = {}
        # The memory that graphs read stays ours even if the tensor's `.data` is replaced.
        self._memory: list[Tensor] = []
        self.extend([], [])

    def extend(self, modules: Iterable[torch.nn.Module], tensors: Iterable[Tensor]) -> None:
        """Watch these too, and take things as they are now for what was captured."""
        known = self._modules
        for root in [*known, *modules]:
            known |= dict.fromkeys(root.modules())
        new = {
            id(t): t for t in tensors if id(t) not in self._tensors and t.layout == torch.strided
        }
        self._tensors |= new
        self._memory += [tensor.detach() for tensor in new.values()]
        self._containers = [getattr(module, name) for module in known for name in _CONTAINERS]
        self._containers = [found for found in self._containers if isinstance(found, dict)]
        self._addresses, self._contents = self._current_addresses(), self._current_contents()

    def moved(self) -> bool:
        """Whether a tensor has other memory. This takes about 30 ns a tensor."""
        return self._current_addresses() != self._addresses

    def rearranged(self) -> bool:
        """Whether a module holds anything else. This takes about 1 µs a module."""
        contents = self._current_contents()
        same = len(contents) == len(self._contents) and all(
            map(operator.is_, contents, self._contents)
        )
        return not same

    def _current_addresses(self) -> list[int]:
        return list(map(Tensor.data_ptr, self._tensors.values()))

    def _current_contents(self) -> list[Any]:
        return list(itertools.chain.from_iterable(map(dict.values, self._containers)))


def _modules_near(net: object) -> list[torch.nn.Module]:
    """The network if it is a module, else those that it names. Others are seen when they run."""
    found = innermost(net)
    candidates = [found]
    if inspect.isfunction(found):
        variables = inspect.getclosurevars(found)
        candidates += [*variables.nonlocals.values(), *variables.globals.values()]
    return [module for module in candidates if isinstance(module, torch.nn.Module)]
