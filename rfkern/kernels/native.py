"""The C++ and CUDA back ends: tensors become addresses."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ..theory.networks import DTYPES
from .contract import Backend, Operands, Probes, Step, rows_and_width
from .extension import extension

_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _typed(tensor: Tensor | None) -> tuple[int, int]:
    return (0, 0) if tensor is None else (tensor.data_ptr(), _CODES[tensor.dtype])


def _seeds(seed: int | Tensor) -> tuple[int, int, bool]:
    if isinstance(seed, Tensor):
        return 0, seed.data_ptr(), len(seed) > 1
    return seed % 2**64, 0, False


def current_stream(device: int) -> int:
    """The handle of torch's current stream. The public route makes an object each time."""
    return torch._C._cuda_getCurrentRawStream(device)


class NativeBackend(Backend):
    """The extension's kernels for one instruction set, or for CUDA."""

    def __init__(self, name: str, kernel: int) -> None:
        self.name, self._kernel = name, kernel
        self.capturable = name == "cuda"

    def _context(self, device: int) -> Callable[[], int]:
        # Asked at each launch: a new Python thread would otherwise ignore torch's thread count.
        return partial(current_stream, device) if device >= 0 else torch.get_num_threads

    def bind(self, operands: Operands) -> Step:
        table = operands.table
        device = table.get_device()
        launch = extension.Step(
            self._kernel,
            *(device, operands.rows, operands.width, _CODES[table.dtype]),
            *(table.data_ptr(), table.shape[1], operands.record_per_row),
            _address(operands.row_table),
            *(_address(operands.planes), operands.plane_stride),
            _address(operands.times),
            *(_address(operands.seeds), operands.seed_per_row),
            *(_address(operands.scales), operands.scale_per_row),
            *(*_typed(operands.target), operands.target_per_row),
            _address(operands.failure),
        ).launch
        context, codes = self._context(device), _CODES

        def step(stage: int, needs: int, source: Tensor | None, dest: Tensor) -> None:
            address, code = (0, 0) if source is None else (source.data_ptr(), codes[source.dtype])
            launch(stage, needs, address, code, dest.data_ptr(), codes[dest.dtype], context())

        step.operands = operands  # type: ignore[attr-defined]  # The addresses must outlive it.
        return step

    def probe(self, probes: Probes, values: Tensor, sums: Tensor | None) -> None:
        device, draw = values.get_device(), probes.draw
        extension.launch_probe(
            self._kernel,
            device,
            *(*values.shape, *_typed(values), _address(sums), probes.gaussian, probes.first),
            *_seeds(probes.seed),
            *((0, draw.data_ptr()) if isinstance(draw, Tensor) else (draw, 0)),
            self._context(device)(),
        )

    def immediate(
        self,
        head: Sequence[float],
        seed: int | Tensor,
        source: Tensor | None,
        target: Tensor | None,
        dest: Tensor,
    ) -> None:
        device = dest.get_device()
        extension.launch_immediate(
            self._kernel,
            device,
            *rows_and_width(dest.shape),
            head,
            *_seeds(seed),
            *_typed(source),
            *_typed(target),
            *_typed(dest),
            self._context(device)(),
        )
