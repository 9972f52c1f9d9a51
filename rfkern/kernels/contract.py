"""What every back end implements: bind a run's buffers once, then launch stages on them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..plan import record
from ..theory.networks import state_dtype
from ..theory.scalars import Scalar
from .formula import Formula

# A failure flag holds `record << ELEMENT_BITS | element` for the first value that was not finite.
ELEMENT_BITS = 40
NO_FAILURE = 2**63 - 1

# The columns of a row table.
FIRST, SLOT, SOURCE, SOURCE_NULL, DEST, DEST_NULL, OFFSET = range(7)
ROW_WORDS = 7

# A row is summed in pieces of this many elements, so that the order of the sum is fixed.
PIECE = 4096
PROBE_STREAM = 2**31

# step(stage, needs, source, dest). Both tensors are contiguous, on the operands' device, of a
# dtype that `fits` the state, and as large as the stage's branches need: the caller sees to that.
Step: TypeAlias = Callable[[int, int, Tensor | None, Tensor], None]


def fits(dtype: torch.dtype, state: torch.dtype) -> bool:
    """Whether a kernel in the precision `state` can read and write `dtype`."""
    return dtype == state or (state == torch.float32 and dtype in (torch.bfloat16, torch.float16))


@dataclass(frozen=True, eq=False)
class Operands:
    """The buffers of a run. docs/architecture.md says what a launch does with them.

    Seeds, scales and the target have one entry, which rows share, or one for each slot. Without a
    row table, row i is slot i, and its null branch is `rows` further on.
    """

    rows: int
    width: int
    table: Tensor  # (records, WORDS or SHORT_WORDS)
    planes: Tensor | None = None  # (planes, at least slots × width)
    times: Tensor | None = None
    seeds: Tensor | None = None
    scales: Tensor | None = None
    target: Tensor | None = None  # (1 or slots, width)
    failure: Tensor | None = None  # One flag, or with a row table one for each slot.
    row_table: Tensor | None = None  # (rows, ROW_WORDS)
    record_per_row: bool = False  # Row i starts at record i.

    def __post_init__(self) -> None:
        state, device = self.table.dtype, self.table.device
        if state != state_dtype(state) or self.table.shape[1] not in (
            record.WORDS,
            record.SHORT_WORDS,
        ):
            raise ValueError(
                f"The table is not one of records: {state}, {tuple(self.table.shape)}."
            )
        target = (
            state
            if self.target is None or not fits(self.target.dtype, state)
            else self.target.dtype
        )
        expected = {
            "table": (state, self.rows * self.table.shape[1] if self.record_per_row else 0),
            "planes": (state, 0),
            "times": (state, self.rows),
            "seeds": (torch.int64, self.rows if self.seed_per_row else min(self.rows, 1)),
            "scales": (state, self.rows if self.scale_per_row else 1),
            "target": (
                target,
                self.width * (self.rows if self.target_per_row else min(self.rows, 1)),
            ),
            "failure": (torch.int64, 1),
            "row_table": (torch.int64, self.rows * ROW_WORDS),
        }
        for name, (dtype, least) in expected.items():
            tensor = getattr(self, name)
            if tensor is not None and not (
                (tensor.dtype, tensor.device) == (dtype, device)
                and tensor.is_contiguous()
                and tensor.numel() >= least
            ):
                raise ValueError(f"{name} must be {least} or more contiguous {dtype} on {device}.")
        if self.planes is not None and self.plane_stride < self.rows * self.width:
            raise ValueError(f"A plane must hold {self.rows} rows of {self.width}.")

    @property
    def plane_stride(self) -> int:
        return 0 if self.planes is None else self.planes.shape[1]

    @property
    def seed_per_row(self) -> bool:
        return self.seeds is not None and len(self.seeds) > 1

    @property
    def scale_per_row(self) -> bool:
        return self.scales is not None and len(self.scales) > 1

    @property
    def target_per_row(self) -> bool:
        return self.target is not None and len(self.target) > 1


class Probes(NamedTuple):
    """The probes of a launch. A tensor is int64 and on the device, so a graph follows it."""

    seed: int | Tensor  # One, or one for each row.
    draw: int | Tensor = 0
    gaussian: bool = False
    first: int = 0


class Backend(ABC):
    name: str
    capturable = False

    @abstractmethod
    def bind(self, operands: Operands) -> Step: ...

    @abstractmethod
    def probe(self, probes: Probes, values: Tensor, sums: Tensor | None) -> None:
        """One launch on contiguous `values` of shape (probes, rows, width), none of them 0.

        Without `sums` it writes the probes to `values`. With it, it adds probe·values over each
        piece of each row to `sums`, which is (probes, rows, pieces) in the state's precision.
        """

    def make_probes(self, probes: Probes, dest: Tensor) -> Tensor:
        """Fill the contiguous `dest`, of shape (probes, rows, ...)."""
        if dest.numel():
            count, rows = dest.shape[:2]
            one_seed = not isinstance(probes.seed, Tensor) or probes.seed.numel() == 1
            self.probe(probes, _viewed(dest, count, 1 if one_seed else rows), None)
        return dest

    def reduce_probes(self, probes: Probes, values: Tensor, total: Tensor) -> Tensor:
        """Add each row's probe·values to the contiguous `total`, of shape (probes, rows)."""
        if not values.numel():
            return total
        values = _viewed(values.resolve_neg().contiguous(), *total.shape)
        if values.shape[2] <= PIECE:
            self.probe(probes, values, total)
            return total
        sums = total.new_zeros(*total.shape, -(-values.shape[2] // PIECE))
        self.probe(probes, values, sums)
        return total.add_(sums.sum(dim=2))

    def immediate(
        self,
        head: Sequence[float],
        seed: int | Tensor,
        source: Tensor | None,
        target: Tensor | None,
        dest: Tensor,
        records: Tensor | None = None,
    ) -> None:
        """Run one short record given by value, on contiguous tensors of `dest`'s shape.

        The target may instead be one row. `records`, one or one a row, replace all of `head` but
        its uses.
        """
        if not dest.numel():
            return
        if records is None:
            records = torch.tensor([head], dtype=state_dtype(dest.dtype), device=dest.device)
        seeds = seed if isinstance(seed, Tensor) else dest.new_full((1,), seed, dtype=torch.int64)
        rows, width = rows_and_width(dest.shape)
        target = None if target is None else target.view(-1, width)
        operands = Operands(
            rows, width, records, seeds=seeds, target=target, record_per_row=len(records) > 1
        )
        self.bind(operands)(0, int(head[record.USES]), source, dest)

    def evaluate(self, formula: Formula, inputs: Sequence[Scalar], like: Tensor) -> Tensor | None:
        """A short record for each entry of `like`, or None if torch is to work them out.

        Each input is a number, or a tensor like `like`, of its length or of length 1.
        """
        return None

    def merge(self, held: Tensor, given: Tensor, coarse: torch.dtype) -> None:
        """Copy `given` to `held`, except where it is only `held` rounded to `coarse`."""
        torch.where(held.to(coarse) == given, held, given.to(held.dtype), out=held)


def _viewed(values: Tensor, count: int, rows: int) -> Tensor:
    shape = values.shape
    return values if len(shape) == 3 and shape[1] == rows else values.view(count, rows, -1)


def rows_and_width(shape: torch.Size) -> tuple[int, int]:
    return shape[0], shape[1:].numel()


def plain_rows(rows: int, width: int, seed_per_row: bool, device: torch.device) -> Tensor:
    """The row table that a launch without one stands for."""
    row = torch.arange(rows, device=device)
    null, offset = row + rows, row * (0 if seed_per_row else width)
    return torch.stack([0 * row, row, row, null, row, null, offset], dim=1)
