"""Continuous batching: a request joins at any network call, and leaves when it is done.

`ledger` and `batch` schedule, and hold no tensors. `group` runs a turn, and `worker` retires it.
"""

from .engine import Engine
from .errors import DeadlineError, EngineError, QueueFullError
from .ledger import Stats

__all__ = ["DeadlineError", "Engine", "EngineError", "QueueFullError", "Stats"]
