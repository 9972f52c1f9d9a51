"""The C++ and CUDA back ends: tensors become addresses."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from ..plan import record
from ..theory.networks import DTYPES
from ..theory.scalars import Scalar
from .contract import Backend, Operands, Probes, Step, fits, rows_and_width
from .extension import extension
from .formula import Formula

_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}

# On a CPU a formula takes its sines and exponentials one by one, where torch takes a vector.
_MOST_SCALAR_ROWS = 4096


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _typed(tensor: Tensor | None) -> tuple[int, int]:
    return (0, 0) if tensor is None else (tensor.data_ptr(), _CODES[tensor.dtype])


def _seeds(seed: int | Tensor) -> tuple[int, int, bool]:
    if isinstance(seed, Tensor):
        return 0, seed.data_ptr(), seed.numel() > 1
    return seed % 2**64, 0, False


def _column(values: Scalar) -> tuple[int, int, float]:
    if isinstance(values, Tensor):
        return values.data_ptr(), values.stride(0) if values.numel() > 1 else 0, 0.0
    return 0, 0, values


def current_stream(device: int) -> int:
    """The handle of torch's current stream. The public route makes an object each time."""
    return torch._C._cuda_getCurrentRawStream(device)


@cache
def _context(device: int) -> Callable[[], int]:
    """Asked at each launch: a new Python thread would otherwise ignore torch's thread count."""
    return partial(current_stream, device) if device >= 0 else torch.get_num_threads


class NativeBackend(Backend):
    """The extension's kernels for one instruction set, or for CUDA."""

    def __init__(self, name: str, kernel: int) -> None:
        self.name, self._kernel = name, kernel
        self.capturable = name == "cuda"
        self._merges = kernel in extension.cpu_kernels().values()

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
        context, codes = _context(device), _CODES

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
            _context(device)(),
        )

    def immediate(
        self,
        head: Sequence[float],
        seed: int | Tensor,
        source: Tensor | None,
        target: Tensor | None,
        dest: Tensor,
        records: Tensor | None = None,
    ) -> None:
        device = dest.get_device()
        rows, width = rows_and_width(dest.shape)
        table, per_row = (0, False) if records is None else (records.data_ptr(), len(records) > 1)
        key, seeds, seed_per_row = _seeds(seed)
        (read, read_type), (aim, aim_type) = _typed(source), _typed(target)
        extension.launch_immediate(
            self._kernel, device, rows, width, head, table, per_row, key, seeds, seed_per_row,
            read, read_type, aim, aim_type, target is None or target.numel() > width,
            dest.data_ptr(), _CODES[dest.dtype], _context(device)(),
        )  # fmt: skip

    def evaluate(self, formula: Formula, inputs: Sequence[Scalar], like: Tensor) -> Tensor | None:
        device, rows = like.get_device(), like.numel()
        if device < 0 and formula.transcendental and rows > _MOST_SCALAR_ROWS:
            return None
        records = like.new_empty((rows, record.SHORT_WORDS))
        extension.launch_formula(
            self._kernel,
            *(device, rows, *formula[:3], list(map(_column, inputs)), *_typed(records)),
            _context(device)(),
        )
        return records

    def merge(self, held: Tensor, given: Tensor, coarse: torch.dtype) -> None:
        alike = held.device == given.device and held.shape == given.shape and held.is_contiguous()
        if self._merges and alike and held.dtype is torch.float32 and fits(given.dtype, held.dtype):
            given = given.resolve_neg().contiguous()
            operands = held.numel(), held.data_ptr(), *_typed(given), _CODES[coarse]
            extension.launch_merge(self._kernel, *operands, _context(held.get_device())())
        else:
            super().merge(held, given, coarse)
