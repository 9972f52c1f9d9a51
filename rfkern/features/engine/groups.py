"""The groups that have buffers, within one bound on their number and their memory."""

import math
from collections.abc import Hashable, Iterator

from ...runtime.sized import SizedCalls
from ...theory.flow import Flow
from .group import Group, Task, Work
from .independence import inner_times
from .ledger import Ledger


class Groups:
    """While a kind waits for room, the others admit nothing that came after it.

    So one of them soon falls idle and gives way, and no kind starves.
    """

    def __init__(
        self, flow: Flow, calls: SizedCalls, ledger: Ledger[Work], most: int, most_bytes: int
    ) -> None:
        self._calls, self._ledger, self._most, self._most_bytes = calls, ledger, most, most_bytes
        self._always_guided = flow.guidance is not None and flow.guidance.always
        self._idle_time = inner_times(flow)[1]
        self.by_kind: dict[Hashable, Group] = {}
        self.nbytes = 0
        self._opened: dict[Group, int] = {}  # How many jobs had arrived by then.
        self._last_job: dict[Group, int] = {}
        self._blocked: float = math.inf

    def needed(self) -> Iterator[Task]:
        """The first job of each kind that has no group, for as long as room can be made."""
        self._blocked = math.inf
        while (job := self._ledger.first_outside(self.by_kind)) is not None:
            if not self._make_room(job):
                self._blocked = job.number
                return
            yield job

    def open(self, job: Task) -> None:
        group = Group(job.work, self._calls, self._always_guided, self._idle_time)
        self.by_kind[job.kind], self.nbytes = group, self.nbytes + group.nbytes
        self._opened[group], self._last_job[group] = self._ledger.issued, job.number

    def admissions(self, group: Group) -> list[Task]:
        jobs = self._ledger.take(group.kind, group.batch.room, self._horizon(group, self._blocked))
        if jobs:
            self._last_job[group] = jobs[-1].number
        return jobs

    def clear(self) -> None:
        self.by_kind, self._opened, self._last_job, self.nbytes = {}, {}, {}, 0

    def _horizon(self, group: Group, blocked: float) -> float:
        """A group serves all that waited when it opened, or it might serve one row at a time."""
        return max(blocked, self._opened[group])

    def _make_room(self, job: Task) -> bool:
        while len(self.by_kind) >= self._most or self.nbytes + job.work.nbytes > self._most_bytes:
            idle = [
                group
                for kind, group in self.by_kind.items()
                if not group.batch.rows
                and self._ledger.oldest(kind) >= self._horizon(group, job.number)
            ]
            if not idle:
                return False
            group = min(idle, key=lambda g: (self._calls.has_graphs(g.space), self._last_job[g]))
            self._calls.drop(group.space)
            del self.by_kind[group.kind], self._opened[group], self._last_job[group]
            self.nbytes -= group.nbytes
        return True
