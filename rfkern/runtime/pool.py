"""Idle workspaces, kept for the next run of the same layout."""

import threading
from collections.abc import Hashable

from .workspace import Workspace


class Pool:
    """A run takes a workspace out and puts it back, so that no two threads share one."""

    def __init__(self, most: int, most_bytes: float = float("inf")) -> None:
        self._most, self._most_bytes = most, most_bytes
        self._idle: list[tuple[Hashable, Workspace]] = []  # Least recently used first.
        self._bytes = 0
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._idle)

    def take(self, key: Hashable) -> Workspace | None:
        with self._lock:
            for index in reversed(range(len(self._idle))):
                if self._idle[index][0] == key:
                    return self._remove(index)
        return None

    def put(self, key: Hashable, workspace: Workspace) -> None:
        if workspace.nbytes > self._most_bytes:
            return
        with self._lock:
            self._idle.append((key, workspace))
            self._bytes += workspace.nbytes
            while len(self._idle) > self._most or self._bytes > self._most_bytes:
                self._remove(0)

    def clear(self) -> None:
        with self._lock:
            self._idle, self._bytes = [], 0

    def _remove(self, index: int) -> Workspace:
        workspace = self._idle.pop(index)[1]
        self._bytes -= workspace.nbytes
        return workspace
