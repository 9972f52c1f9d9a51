"""One watched network call before a capture: can it be captured, and what does it read?

A capture that fails can damage torch's allocator, so the causes are looked for first. A dispatch
mode sees only this thread, where torch's synchronisation check would raise in all of them.
"""

import threading
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..theory.switches import uncompiled

aten = torch.ops.aten
_LIBRARIES = str(Path(torch.__file__).parent), str(Path(__file__).parent)


class CaptureError(RuntimeError):
    """The network cannot be captured as a CUDA graph."""

    @classmethod
    def because(cls, cause: str, remedy: str) -> "CaptureError":
        return cls(
            f"The network cannot be captured as a CUDA graph: {cause}. {remedy}, "
            "or pass compile=False (the network itself may still be under torch.compile)."
        )


class Rehearsal(TorchDispatchMode):
    """Collects the modules that run, and the tensors that they read but do not make."""

    supports_higher_order_operators = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.modules: list[torch.nn.Module] = []
        self.tensors: dict[int, Tensor] = {}
        self._device, self._thread = device, threading.get_ident()
        self._made: set[int] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operator would import Dynamo, which takes seconds.

    def run(self, call: Callable[[], object]) -> None:
        with (
            torch.nn.modules.module.register_module_forward_pre_hook(self._note),
            uncompiled(),  # Dynamo gives up for good on what it first meets under a dispatch mode.
            warnings.catch_warnings(),
            self,
        ):
            warnings.filterwarnings(
                "ignore", "Using `torch.compile.module.` when there are global hooks"
            )
            call()

    def _note(self, module: torch.nn.Module, _: object) -> None:
        if threading.get_ident() == self._thread:
            self.modules.append(module)

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        self.tensors |= {id(t): t for t in inputs if id(t) not in self._made}
        result = operator(*args, **(kwargs or {}))
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        self._made |= {id(t) for t in outputs if id(t) not in self.tensors}
        if problem := self._problem(operator, inputs, outputs, "output_size" in (kwargs or {})):
            frames = reversed(traceback.extract_stack())
            frame = next(f for f in frames if not f.filename.startswith(_LIBRARIES))
            place = f"{frame.filename}:{frame.lineno}" + (f", `{frame.line}`" if frame.line else "")
            raise CaptureError.because(f"{problem[0]} ({place})", problem[1])
        return result

    def _problem(
        self, operator: Any, inputs: list[Tensor], outputs: list[Tensor], sized: bool
    ) -> tuple[str, str] | None:
        if not hasattr(operator, "tags"):  # Such as flex_attention: the capture will tell.
            return None
        if not any(tensor.device == self._device for tensor in inputs + outputs):
            if torch.Tag.nondeterministic_seeded in operator.tags and outputs:
                return "it draws random numbers on the host", "Draw them on the device"
            return None
        if torch.Tag.data_dependent_output in operator.tags:
            return "it reads a tensor's value on the host", "Use torch.where in place of a branch"
        if operator is aten.repeat_interleave.Tensor and sized:
            return None
        masked = any(tensor.dtype in (torch.bool, torch.uint8) for tensor in inputs[1:])
        if torch.Tag.dynamic_output_shape in operator.tags and (
            masked or operator is not aten.index.Tensor
        ):
            return (
                "a shape in it depends on a tensor's values",
                "Use torch.where in place of a mask",
            )
        # Forward-mode differentiation works out shapes on the meta device.
        elsewhere = [t for t in inputs + outputs if t.device != self._device and not t.is_meta]
        copies = operator in (aten._to_copy.default, aten.copy_.default)
        lifted = operator is aten.lift_fresh.default and not outputs[0].is_cpu
        if lifted or any(copies or tensor.numel() > 1 for tensor in elsewhere):
            return "it copies between host and device", "Keep that tensor in a buffer on the device"
        return None
