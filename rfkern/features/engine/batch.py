"""Which stage each row runs next, and where it sits in the network's input. No tensors.

A row's stages are known when it joins, and so is the turn at which it next needs attention: to
gain or lose its null branch, to visit the host, or to end. Other turns cost nothing for it.
"""

import bisect
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from ...kernels.contract import DEST, DEST_NULL, FIRST, ROW_WORDS, SLOT, SOURCE, SOURCE_NULL
from ...plan.planner import Stage
from ...plan.trace import Action
from ...runtime.rows import Indices

Owner = TypeVar("Owner")

# Tables that no row follows are kept for the next request, up to this many and this far.
_MOST_IDLE_TABLES, _MOST_IDLE_RECORDS = 64, 2**15


@dataclass(eq=False, slots=True)
class Row(Generic[Owner]):
    owner: Owner
    slot: int
    first: int  # The record of its first stage.
    stages: Sequence[Stage]
    due: int = -1  # The turn at which it next needs attention.


class Packing(NamedTuple):
    """The row tables that fill the input for the next call."""

    staying: Indices  # These rows read the network's output,
    entering: Indices  # and these what the host left for them.
    order: Indices | None  # For each row of the input, slot·branches + branch, if that changed.


class Batch(Generic[Owner]):
    def __init__(self, capacity: int, branches: int, sizes: Sequence[int]) -> None:
        self.rows: dict[Owner, Row[Owner]] = {}
        self.sizes, self._per_slot = sizes, branches
        self.used = self.size = 0  # The rows of the next call, without and with its padding.
        self._free = list(reversed(range(capacity)))
        self._turn = self._packed_at = 0
        self._due: dict[int, dict[Row[Owner], None]] = {}
        # By slot. A row's record is its FIRST plus the turn.
        self._places = np.zeros((capacity, ROW_WORDS), np.int64)
        self._places[:, SLOT] = range(capacity)
        self._branches = np.zeros(capacity, np.int64)
        self._from_host: set[int] = set()
        self._moved = False
        self._unsettled: Indices | None = None  # The last turn's row table, if rows moved in it.

    @property
    def room(self) -> int:
        return len(self._free)

    def join(self, owner: Owner, first: int, stages: Sequence[Stage], given: bool) -> Row[Owner]:
        """`given`: its first stage reads a start that the host leaves for it."""
        row = self.rows[owner] = Row(owner, self._free.pop(), first, stages)
        self._places[row.slot, FIRST] = first - self._turn
        if given:
            self._read_from_host(row.slot)
        return row

    def leave(self, row: Row[Owner]) -> None:
        del self.rows[row.owner]
        if row.due in self._due:
            self._due[row.due].pop(row, None)
            if not self._due[row.due]:
                del self._due[row.due]
        self._free.append(row.slot)
        self._branches[row.slot], self._moved = 0, True
        self._from_host.discard(row.slot)

    def due(self) -> Collection[Row[Owner]]:
        return self._due.pop(self._turn, ())

    def seat(self, row: Row[Owner]) -> Stage | None:
        """Give the row its place in the next call, or return its next stage if that has no call."""
        stages = row.stages
        now = end = int(self._places[row.slot, FIRST]) + self._turn - row.first
        action, self._moved = stages[now].action, True
        if action > Action.CALL_GUIDED:
            return stages[now]
        while stages[end].action is action:
            end += 1
        self._branches[row.slot], row.due = action, self._turn + end - now
        self._due.setdefault(row.due, {})[row] = None
        return None

    def aside(self, rows: Sequence[Row[Owner]]) -> Indices:
        """The row table that hands these rows to the host, each at its slot."""
        slots = [row.slot for row in rows]
        table = self._places.take(slots, axis=0)
        table[:, FIRST] += self._turn
        table[:, DEST] = slots
        for slot in slots:
            self._places[slot, FIRST] += 1
            self._read_from_host(slot)
        return table

    def _read_from_host(self, slot: int) -> None:
        self._places[slot, SOURCE] = slot
        self._from_host.add(slot)

    def pack(self) -> Packing | int:
        """End the turn. A number says that the last row table serves, that many stages on."""
        turn, self._turn = self._turn, self._turn + 1
        if not self._moved:
            return self._repeat(turn)
        live = self._branches.nonzero()[0]
        table = self._places.take(live, axis=0)
        table[:, FIRST] += turn
        table[:, DEST] = np.arange(len(live))
        order = live * self._per_slot
        if self._per_slot == 2:  # The null branches follow all the conditional ones.
            guided = (self._branches[live] == 2).nonzero()[0]
            table[guided, DEST_NULL] = np.arange(len(live), len(live) + len(guided))
            order = np.concatenate([order, order[guided] + 1])
        self._places[live, SOURCE : SOURCE_NULL + 1] = table[:, DEST : DEST_NULL + 1]
        self.used = len(order)
        self.size = self.used and self.sizes[bisect.bisect_left(self.sizes, self.used)]

        self._unsettled, entering = table, table[:0]
        if self._from_host:
            from_host = np.zeros(len(live), bool)
            from_host[live.searchsorted(list(self._from_host))] = True
            self._from_host.clear()
            table, entering = table[~from_host], table[from_host]
        self._moved, self._packed_at = False, turn
        return Packing(table, entering, order)

    def _repeat(self, turn: int) -> Packing | int:
        """After a move the sources differ from the destinations, so one more table is needed."""
        if self._unsettled is None:
            return turn - self._packed_at
        table, self._unsettled, self._packed_at = self._unsettled.copy(), None, turn
        table[:, FIRST] += 1
        table[:, SOURCE : SOURCE_NULL + 1] = table[:, DEST : DEST_NULL + 1]
        return Packing(table, table[:0], None)


class Shelf:
    """Where each schedule's records lie in the one table. A table never moves."""

    def __init__(self) -> None:
        self._spans: dict[Hashable, tuple[int, int]] = {}

    def find(self, key: Hashable) -> int | None:
        return self._spans[key][0] if key in self._spans else None

    def gap(self, length: int, in_use: Collection[Hashable]) -> int:
        """The first record of the lowest gap that is long enough."""
        idle = [end - begin for old, (begin, end) in self._spans.items() if old not in in_use]
        if len(idle) > _MOST_IDLE_TABLES or sum(idle) > _MOST_IDLE_RECORDS:
            self._spans = {old: span for old, span in self._spans.items() if old in in_use}
        first = 0
        for begin, end in sorted(self._spans.values()):
            if begin - first >= length:
                break
            first = end
        return first

    def note(self, key: Hashable, first: int, length: int) -> None:
        self._spans[key] = first, first + length


def batch_sizes(capacity: int, branches: int, always_guided: bool, few: bool) -> list[int]:
    """With `few`: 1, 2, 3, 4, 6, 8, 12 and so on, so that padding is under a third of a call."""
    each, most = (2, capacity) if always_guided else (1, capacity * branches)
    ladder = {base << shift for base in (1, 3) for shift in range(most.bit_length())}
    return [each * n for n in range(1, most + 1) if not few or n in ladder or n == most]
