"""Holds a back end to the contract: random launches, beside the definition run in float64.

Every buffer starts as NaN wherever the launch should not look, so that a stray read or write shows.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ..plan import record
from ..theory.networks import DTYPES, state_dtype
from . import contract
from .contract import Backend, Operands
from .reference import TorchBackend

EVERYTHING = sum(
    (record.SOURCE, record.TARGET, record.NOISE, record.GUIDED, record.DOUBLED, record.TIME)
)
_GUARD = 16
_STAGE = 1


@dataclass(frozen=True)
class Case:
    """One launch. `rows_differ` is what each row has of its own, with the choices before it.

    If `alike`, most rows follow their neighbours in place and operands, and differ in numbers.
    """

    rows: int = 3
    width: int = 340
    flags: int = record.SOURCE | record.TIME
    reads: int = 1
    writes: int = 1
    source: torch.dtype = torch.float32
    dest: torch.dtype = torch.float32
    rows_differ: Literal["nothing", "operands", "records", "places"] = "nothing"
    alike: bool = False
    misaligned: bool = False
    seed: int = 0


def short_pass() -> list[Case]:
    """Each dtype, each variant of the GPU kernels, and the awkward sizes."""
    noisy = record.SOURCE | record.NOISE | record.TIME
    cases = [Case(flags=noisy, source=dtype, dest=dtype, width=4100) for dtype in DTYPES]
    double = torch.float64
    return [
        *cases,
        Case(rows=1001, width=2),
        Case(rows=5, width=7, flags=EVERYTHING, reads=4, writes=2, misaligned=True),
        Case(flags=EVERYTHING, reads=8, writes=3, rows_differ="operands"),
        Case(flags=EVERYTHING, reads=3, writes=2, rows_differ="places", rows=9),
        Case(rows=99, width=11, flags=EVERYTHING, rows_differ="places", alike=True),
        Case(3000, 3, EVERYTHING, source=double, dest=double, rows_differ="records", alike=True),
    ]


def mismatch(backend: Backend, device: torch.device, case: Case) -> float:
    """The largest error, beyond the final cast, over what rounding allows: below 1 is right."""
    operands, needs, source, dest = _draw(case)
    actual = _launch(backend, operands, needs, source, dest, device, case.misaligned)
    expected = _launch(TorchBackend(), operands, needs, source, dest, None, False)
    # Sums reach about 10, and the noise is good to a few units in the last place.
    absolute = 64 * torch.finfo(operands.table.dtype).eps
    worst = 0.0
    for got, exact in zip(actual, expected, strict=True):
        got, relative = got.cpu().double(), torch.finfo(got.dtype).eps / 2
        if not torch.equal(got.isnan(), exact.isnan()):
            return math.inf
        errors = ((got - exact).abs() - relative * exact.abs()) / absolute
        worst = max(worst, float(errors.nan_to_num(0.0).max()))
    return worst


def _launch(
    backend: Backend,
    operands: Operands,
    needs: int,
    source: Tensor,
    dest: Tensor,
    device: torch.device | None,
    misaligned: bool,
) -> list[Tensor]:
    """What a launch writes to copies of the buffers, which with no device are in float64."""
    guarded: dict[int, Tensor] = {}

    def place(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor.to(device, copy=True)
        dtype = torch.float64 if device is None else tensor.dtype
        memory = torch.full(
            (tensor.numel() + 2 * _GUARD + 1,), math.nan, dtype=dtype, device=device
        )
        memory = memory[int(misaligned and tensor is not operands.table) :][
            : tensor.numel() + 2 * _GUARD
        ]
        guarded[id(tensor)] = memory
        return memory[_GUARD:-_GUARD].view(tensor.shape).copy_(tensor)

    tensors = {name: place(v) for name, v in vars(operands).items() if isinstance(v, Tensor)}
    placed = dataclasses.replace(operands, **tensors)  # type: ignore[arg-type]
    backend.bind(placed)(_STAGE, needs, place(source), place(dest))
    clear = (tensors["failure"] == contract.NO_FAILURE).double()
    return [*(guarded[id(tensor)] for tensor in (dest, operands.planes, operands.times)), clear]


def _draw(case: Case) -> tuple[Operands, int, Tensor, Tensor]:
    generator = torch.Generator().manual_seed(case.seed)
    rows, width, state = case.rows, case.width, state_dtype(case.dest)
    own, scattered = case.rows_differ != "nothing", case.rows_differ == "places"
    slots = rows + 2 if scattered else rows

    def normal(*shape: int, dtype: torch.dtype = state, used: int = True) -> Tensor:
        values = torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")
        return values.to(dtype) if used else values.to(dtype) * math.nan

    stages = rows if case.rows_differ in ("records", "places") else 1
    table = torch.stack([_record(case, generator, vary=i > _STAGE) for i in range(stages + _STAGE)])
    if case.alike:
        _make_alike(table[_STAGE:], case, generator)
    planes = normal(record.MAX_READS + 1, 4 * math.ceil(slots * width / 4))
    read = table[_STAGE:, record.READS : record.READS + case.reads].unique().long()
    planes[~torch.isin(torch.arange(len(planes)), read)] = math.nan
    source = normal(2 * rows, width, dtype=case.source, used=case.flags & record.SOURCE)
    if not case.flags & record.GUIDED and not scattered:
        source[rows:] = math.nan
    # One of the two modes without a row table shares its target, and the other its seed and scale.
    targets = 1 if case.rows_differ == "operands" or case.seed % 2 else slots
    own = own and not (case.alike and case.seed % 4 < 2)
    operands = Operands(
        rows,
        width,
        table.to(state),
        planes,
        times=normal(2 * rows, used=False),
        seeds=torch.randint(-(2**63), 2**63 - 1, (slots if own else 1,), generator=generator),
        scales=normal(slots if own else 1, used=case.flags & record.GUIDED).clamp(-1, 1),
        target=normal(targets, width, dtype=case.source, used=case.flags & record.TARGET),
        failure=torch.full((slots,), contract.NO_FAILURE),
        row_table=_row_table(case, slots, own, generator) if scattered else None,
        record_per_row=case.rows_differ == "records",
    )
    needs = record.uses(case.flags, case.reads, case.writes)
    return operands, needs, source, normal(2 * rows, width, dtype=case.dest, used=False)


def _record(case: Case, generator: torch.Generator, vary: bool) -> Tensor:
    """Random coefficients. If `vary`, the stage uses only some of what the case allows."""

    def below(bound: int) -> int:
        return int(torch.randint(bound, (), generator=generator))

    words = (2 * torch.rand(record.WORDS, generator=generator, dtype=torch.float32) - 1).double()
    flags, reads, writes = case.flags, case.reads, case.writes
    if vary:
        flags, reads, writes = flags & below(64), below(reads + 1), below(writes + 1)
    if not flags & record.SOURCE:
        flags &= ~record.GUIDED
    words[record.USES] = record.uses(flags, reads, writes)
    words[record.NOISE_TIME].abs_()
    words[record.DRAW] = record.STEP_STREAM + below(3)
    words[record.READS :] = torch.randperm(record.MAX_READS + 1, generator=generator)[:-1]
    written = torch.randperm(record.MAX_READS + 1, generator=generator)[: 1 + record.MAX_WRITES]
    words[record.OUTPUTS + record.PLANE : record.READS : record.OUTPUT_WORDS] = written
    return words


def _make_alike(table: Tensor, case: Case, generator: torch.Generator) -> None:
    """All but a few take the first record's operands. The few differ from it in one word."""
    planes = range(record.OUTPUTS + record.PLANE, record.READS, record.OUTPUT_WORDS)
    words = [record.USES, *planes, *range(record.READS, record.WORDS)]
    words += [record.NOISE_TIME, record.DRAW] if case.seed % 3 else []
    table[:, words] = table[0, words].clone()
    odd = torch.randint(200, (len(table),), generator=generator)
    table[odd == 0, record.USES] = record.uses(case.flags & ~record.TARGET, case.reads, case.writes)
    table[odd == 1, record.READS] = table[0, record.WORDS - 1].item()
    table[odd == 2, planes[1]] = table[0, planes[0]].item()


def _row_table(case: Case, slots: int, seed_per_row: bool, generator: torch.Generator) -> Tensor:
    rows, width = case.rows, case.width

    def shuffled(count: int) -> Tensor:
        return torch.randperm(count, generator=generator)

    # Some offsets make the counter carry into its second word.
    offsets = (2**34 - 40) * (shuffled(rows) % 2) + torch.randint(9, (rows,), generator=generator)
    offsets *= 4 if width % 4 == 0 else 1
    branches = *shuffled(2 * rows).view(2, rows), *shuffled(2 * rows).view(2, rows)
    table = torch.stack([shuffled(rows), shuffled(slots)[:rows], *branches, offsets], dim=1)
    if case.alike:  # In order, but for one jump in each column. The last third shares a record.
        ordered = contract.plain_rows(rows, width, seed_per_row, table.device)
        ordered[:, contract.OFFSET] += offsets[0]
        for column in range(contract.SLOT, contract.ROW_WORDS):
            table[:, column] = ordered[:, column].roll(int(shuffled(rows)[0]))
        table[2 * rows // 3 :, contract.FIRST] = 0
    return table
