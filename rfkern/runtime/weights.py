"""Notices when a captured network no longer is what its graphs replay.

A graph reads weights by address, so an update in place needs no notice. A rebound weight, a
swapped submodule, a new hook and a changed attribute of a module each do.
"""

import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

# How far to look for modules from the network, and into how much of one container.
_DEPTH, _BREADTH = 5, 256
_MISSING = object()


class Slot(NamedTuple):
    container: Any
    key: Any

    def read(self) -> Any:
        try:
            return self.container[self.key]
        except (LookupError, ValueError):
            return _MISSING


class _Derived:
    """Makes `function(owner)` readable as a slot."""

    def __init__(self, owner: object) -> None:
        self.owner = owner

    def __getitem__(self, function: Callable[[Any], object]) -> object:
        return function(self.owner)


_CELL = operator.attrgetter("cell_contents")


class Watch:
    def __init__(self, net: object) -> None:
        self._net = net
        self._modules: dict[Module, None] = {}
        self._tensors: dict[int, Tensor] = {}
        # The memory that graphs read stays ours even if the tensor's `.data` is replaced.
        self._memory: list[Tensor] = []
        self._restless: set[tuple[int, object]] = set()
        self._slots: list[Slot] = []
        self._sized: list[Any] = []
        self._snapshot()

    def extend(self, modules: Iterable[Module], tensors: Iterable[Tensor]) -> None:
        """Watch the modules that ran, the tensors that were read, and the way to them."""
        self.settle()
        new = {
            id(t): t for t in tensors if id(t) not in self._tensors and t.layout == torch.strided
        }
        self._tensors |= new
        self._memory += [tensor.detach() for tensor in new.values()]
        self._modules |= dict.fromkeys(modules)
        self._slots = []
        self._trace(self._net, _DEPTH, {})
        self._sized = []
        for module in dict.fromkeys(m for root in self._modules for m in root.modules()):
            held = [value for value in vars(module).values() if isinstance(value, dict | list)]
            self._sized += held
            self._slots += itertools.chain.from_iterable(map(_slots_of, [vars(module), *held]))
        self.settle(changed=False)

    def settle(self, changed: bool = True) -> None:
        """Stop watching what the network's own calls have changed, such as a cache or a counter."""
        if changed:
            pairs = zip(self._slots, self._contents, strict=True)
            self._restless |= {(id(s.container), s.key) for s, old in pairs if s.read() is not old}
            sizes = zip(self._sized, self._sizes, strict=True)
            self._restless |= {(id(held), len) for held, size in sizes if len(held) != size}
        self._slots = [s for s in self._slots if (id(s.container), s.key) not in self._restless]
        self._sized = [held for held in self._sized if (id(held), len) not in self._restless]
        self._snapshot()

    def moved(self) -> bool:
        """Whether a tensor that was read has other memory. This is the quick check."""
        return list(map(Tensor.data_ptr, self._tensors.values())) != self._addresses

    def change(self) -> str | None:
        """What holds something else than it did, if anything does."""
        try:
            now = map(operator.getitem, self._containers, self._keys)
            if all(map(operator.is_, now, self._contents)):
                same = list(map(len, self._sized)) == self._sizes
                return None if same else "a module's list of weights, submodules or hooks"
        except (LookupError, ValueError):
            pass
        pairs = zip(self._slots, self._contents, strict=True)
        return next((repr(slot.key) for slot, old in pairs if slot.read() is not old), "a weight")

    def _snapshot(self) -> None:
        self._slots = [slot for slot in self._slots if slot.read() is not _MISSING]
        self._containers = [slot.container for slot in self._slots]
        self._keys = [slot.key for slot in self._slots]
        self._contents = [slot.read() for slot in self._slots]
        self._sizes = list(map(len, self._sized))
        self._addresses = list(map(Tensor.data_ptr, self._tensors.values()))

    def _trace(self, found: object, depth: int, seen: dict[int, bool]) -> bool:
        """Whether `found` leads to something that was used. Each slot on the way is watched."""
        if isinstance(found, Tensor):
            return id(found) in self._tensors
        if isinstance(found, Module):
            used = found is self._net or any(module in self._modules for module in found.modules())
            if used or any(id(weight) in self._tensors for weight in found.parameters()):
                self._modules[found] = None
            return found in self._modules
        if depth and id(found) not in seen:
            seen[id(found)] = False
            leading = [s for s in _slots_of(found) if self._trace(s.read(), depth - 1, seen)]
            self._slots += leading
            seen[id(found)] = bool(leading)
        return seen.get(id(found), False)


def _slots_of(found: Any) -> Iterator[Slot]:
    if isinstance(found, dict):
        yield from (Slot(found, key) for key in list(found)[:_BREADTH])
    elif isinstance(found, list | tuple):
        yield from (Slot(found, index) for index in range(min(len(found), _BREADTH)))
    elif inspect.isfunction(found):
        yield from (Slot(_Derived(cell), _CELL) for cell in found.__closure__ or ())
        yield from (Slot(found.__globals__, name) for name in found.__code__.co_names)
        yield from _slots_of(found.__defaults__ or ())
    elif inspect.ismethod(found):
        yield from _slots_of((found.__self__, found.__func__))
    elif isinstance(found, functools.partial):
        yield from _slots_of((found.func, *found.args, *found.keywords.values()))
    elif not (inspect.ismodule(found) or inspect.isclass(found)):
        yield from _slots_of(getattr(found, "__dict__", ()))
