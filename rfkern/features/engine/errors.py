"""What an engine raises of its own."""


class EngineError(RuntimeError):
    """The engine is closed, or has stopped after a fault."""


class QueueFullError(RuntimeError):
    """`max_queue` requests are waiting already. The request was not taken: send it again later."""


class DeadlineError(TimeoutError):
    """The request's `timeout` passed before it was done."""
