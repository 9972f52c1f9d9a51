"""The kernels in plain PyTorch: their readable definition, differentiable, and for any device."""

from functools import partial

import torch
from torch import Tensor

from ..plan import record
from ..theory.networks import state_dtype
from . import contract
from .contract import Backend, Operands, Probes, Step
from .philox import normal, signs, time_word

# The words that decide which memory a stage touches.
_STRUCTURE = [
    record.USES,
    *range(record.OUTPUTS + record.PLANE, record.READS, record.OUTPUT_WORDS),
    *range(record.READS, record.WORDS),
]


class TorchBackend(Backend):
    name = "torch"

    def bind(self, operands: Operands) -> Step:
        return partial(_step, operands)

    def probe(self, probes: Probes, values: Tensor, sums: Tensor | None) -> None:
        made = _probes(probes, values)
        if sums is None:
            values.copy_(made)
        else:
            pieces = (made * values).split(contract.PIECE, dim=2)
            sums += torch.stack([piece.sum(dim=2) for piece in pieces], dim=2).view(sums.shape)


def _probes(probes: Probes, like: Tensor) -> Tensor:
    (count, rows, width), device = like.shape, like.device
    seeds, draw = (torch.as_tensor(v, device=device).view(-1, 1) for v in probes[:2])
    row = torch.arange(rows, device=device).repeat(count)[:, None]
    seeds, offsets = (seeds.repeat(count, 1), 0 * row) if len(seeds) > 1 else (seeds, row * width)
    numbers = torch.arange(count, device=device).repeat_interleave(rows)[:, None] + probes.first
    make = normal if probes.gaussian else signs
    counter = draw, contract.PROBE_STREAM + numbers
    return make(seeds, offsets, width, *counter, state_dtype(like.dtype)).view(like.shape)


def _step(operands: Operands, stage: int, needs: int, source: Tensor | None, dest: Tensor) -> None:
    if operands.rows * operands.width == 0:
        return None
    if operands.row_table is None and not operands.record_per_row:
        rows = _Rows(operands, stage, None)
        return _apply(operands, rows, operands.table[stage : stage + 1], source, dest)
    # Rows whose stages touch the same operands run together.
    places = _default_rows(operands) if operands.row_table is None else operands.row_table
    records = operands.table[places[:, contract.FIRST] + stage]
    structure = records[:, [word for word in _STRUCTURE if word < records.shape[1]]].detach()
    kinds, kind_of = structure.unique(dim=0, return_inverse=True)
    # The source may be the destination, and one group may write the rows that another reads.
    source = None if source is None else source.clone()
    for kind in range(len(kinds)):
        chosen = kind_of == kind
        _apply(operands, _Rows(operands, stage, places[chosen]), records[chosen], source, dest)
    return None


def _default_rows(operands: Operands) -> Tensor:
    device = operands.table.device
    places = contract.plain_rows(operands.rows, operands.width, operands.seed_per_row, device)
    places[:, contract.FIRST] = places[:, contract.SLOT] * operands.record_per_row
    return places


class _Rows:
    """Some rows of a launch, as indices. With no table they are all rows, as slices."""

    def __init__(self, operands: Operands, stage: int, places: Tensor | None) -> None:
        self._operands, self._stage, self._places = operands, stage, places

    def index(self, column: int) -> Tensor | slice:
        if self._places is not None:
            return self._places[:, column]
        count = self._operands.rows
        null = column in (contract.SOURCE_NULL, contract.DEST_NULL)
        return slice(count, 2 * count) if null else slice(count)

    def numbers(self, column: int) -> Tensor:
        places = _default_rows(self._operands) if self._places is None else self._places
        return places[:, column, None] + (self._stage if column == contract.FIRST else 0)

    def own(self, values: Tensor | None) -> Tensor:
        """Each row's entry of an operand that may be shared."""
        assert values is not None
        values = values.reshape(len(values), -1)
        return values[self.index(contract.SLOT)] if len(values) > 1 else values

    def plane(self, number: float) -> Tensor:
        assert self._operands.planes is not None
        plane, width = self._operands.planes[int(number)], self._operands.width
        return plane[: len(plane) // width * width].view(-1, width)


def _apply(
    operands: Operands, rows: _Rows, records: Tensor, source: Tensor | None, dest: Tensor
) -> None:
    words = records[0].tolist()
    uses = int(words[record.USES])
    inputs = _load(operands, rows, records, source)

    def output(number: int) -> Tensor:
        start = record.OUTPUTS + number * record.OUTPUT_WORDS
        terms = (records[:, start + word, None] * values for word, values in inputs.items())
        return sum(terms, start=records.new_zeros(1, operands.width))

    result, *written = map(output, range(1 + record.writes_of(uses)))
    for number, values in enumerate(written, start=1):
        plane = words[record.OUTPUTS + number * record.OUTPUT_WORDS + record.PLANE]
        rows.plane(plane)[rows.index(contract.SLOT)] = values
    result = result.to(dest.dtype)
    for branch in (contract.DEST, contract.DEST_NULL)[: 2 if uses & record.DOUBLED else 1]:
        dest.view(-1, operands.width)[rows.index(branch)] = result
        if uses & record.TIME and operands.times is not None:
            operands.times[rows.index(branch)] = records[:, record.NEXT_TIME]
    if operands.failure is not None:
        _report(operands, operands.failure, rows, result.detach())


def _load(
    operands: Operands, rows: _Rows, records: Tensor, source: Tensor | None
) -> dict[int, Tensor]:
    """The operands that the stage uses, by the word of their coefficient."""
    words, state = records[0].tolist(), records.dtype
    uses = int(words[record.USES])
    inputs = {
        record.ON_PLANES + read: rows.plane(words[record.READS + read])[rows.index(contract.SLOT)]
        for read in range(record.reads_of(uses))
    }
    if uses & record.TARGET:
        inputs[record.ON_TARGET] = rows.own(operands.target).to(state)
    if uses & record.SOURCE and source is not None:
        source = source.view(-1, operands.width)
        values = source[rows.index(contract.SOURCE)].to(state)
        if uses & record.GUIDED:
            null = source[rows.index(contract.SOURCE_NULL)].to(state)
            values = null + rows.own(operands.scales) * (values - null)
        inputs[record.ON_SOURCE] = values
    if uses & record.NOISE:
        time, draw = (records[:, word, None].detach() for word in (record.NOISE_TIME, record.DRAW))
        seeds, offsets = rows.own(operands.seeds), rows.numbers(contract.OFFSET)
        counter = time_word(time), draw.long()
        inputs[record.ON_NOISE] = normal(seeds, offsets, operands.width, *counter, state)
    return inputs


def _report(operands: Operands, failure: Tensor, rows: _Rows, result: Tensor) -> None:
    bad = ~result.isfinite()
    if not bad.any():
        return
    slots = rows.numbers(contract.SLOT)
    elements = slots * operands.width + bad.byte().argmax(dim=1, keepdim=True)
    codes = rows.numbers(contract.FIRST) << contract.ELEMENT_BITS | elements
    codes = codes.where(bad.any(dim=1, keepdim=True), contract.NO_FAILURE)
    flags = slots if operands.row_table is not None else torch.zeros_like(slots)
    failure.scatter_reduce_(0, flags.flatten(), codes.flatten(), "amin")
