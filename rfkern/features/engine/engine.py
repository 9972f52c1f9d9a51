"""`Engine`: checks each request in its caller's thread, and hands it to the worker."""

import contextlib
import math
import threading
import time
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, Self

from torch import Tensor

from ...kernels.backends import backend_for
from ...runtime.failure import NonFiniteError
from ...runtime.request import Varying
from ...runtime.runner import Compile
from ...runtime.schedule import Route, schedule_for
from ...runtime.untraced import untraced
from ...theory.cond import Cond
from ...theory.flow import Flow, check_flow
from ...theory.methods import Method
from ...theory.methods.base import check_method, steps_for
from ...theory.scalars import checked_number
from ...theory.steps import Steps
from ..sampler import NATURAL_EULER
from .errors import EngineError
from .intake import checked_counts, make_work, one_start, parse_sample_shape
from .ledger import Stats
from .worker import CLOSED, Decode, Options, Worker

DEFAULT_STEPS = 20


class Engine:
    """Samples single requests from any threads, in batches that change at every network call.

    Each result is that of `rfkern.sample(flow, (1, *shape), ...)[0]`, to rounding. The network
    must treat its rows separately, each at its own time.

    Args:
        flow: What to sample.
        shape: That of one sample, for requests that give none.
        max_batch: The most requests in one network call. A guided one takes two of its rows.
        steps: For requests that give none. By default a tuned method's own, or else 20.
        method: For requests that give none.
        compile: As for `Sampler`. Each batch size is compiled and captured before this returns.
        example: A `cond` like those of the requests, to compile and capture with.
        decode: A function of a batch of finished samples, such as a VAE's decoder.
        max_queue: The most requests that may wait for a row.
        max_groups: The most shapes, of sample and `cond`, that have buffers at one time.
        max_bytes: The most memory for those buffers. A shape that needs more has a smaller batch.
        check: Refuse a network whose rows depend on each other, for four calls at the start.
        backend: As for `Sampler`.
    """

    @untraced
    def __init__(
        self,
        flow: Flow,
        shape: Sequence[int],
        max_batch: int = 32,
        *,
        steps: Steps | None = None,
        method: Method = NATURAL_EULER,
        compile: Compile = False,
        example: Cond | None = None,
        decode: Decode | None = None,
        max_queue: int = 1024,
        max_groups: int = 8,
        max_bytes: int = 2**32,
        check: bool = True,
        backend: str | None = None,
    ) -> None:
        check_flow(flow)
        check_method(method)
        if not (isinstance(compile, bool) or compile == "graph"):
            raise ValueError(f"compile must be True, False or 'graph', not {compile!r}.")
        if decode is not None and not callable(decode):
            raise TypeError(f"decode must be a function of a batch, not {decode!r:.60}.")
        limits = checked_counts(
            max_batch=max_batch, max_queue=max_queue, max_groups=max_groups, max_bytes=max_bytes
        )
        self._options = Options(flow.placement()[1], compile, decode, check, **limits)
        backend_for(backend, self._options.device)
        self.flow, self.shape, self.method = flow, parse_sample_shape(shape), method
        self._backend = backend
        grid = steps_for(method, DEFAULT_STEPS if steps is None and not method.grid else steps)
        schedule_for(flow, Route(method, grid, True, False, False))
        # A tuned grid suits no other method, which gets as many steps, evenly spaced.
        self._steps = grid if method.grid is None else len(method.grid) - 1

        self._worker = Worker(flow, self._options)
        weakref.finalize(self, self._worker.ledger.refuse, CLOSED)
        if compile or example is not None:
            try:
                self.warmup(cond=example)
            except BaseException as error:
                self.close(0)
                if example is None:
                    error.add_note("If the network needs a cond, pass one to Engine as example=.")
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(0 if kind is KeyboardInterrupt else None)

    @untraced
    def submit(
        self,
        *,
        seed: int | None = None,
        steps: Steps | None = None,
        method: Method | None = None,
        cond: Cond | None = None,
        guidance: float | None = None,
        tilt: tuple[Tensor, float] | None = None,
        start: Tensor | None = None,
        shape: Sequence[int] | None = None,
        timeout: float | None = None,
    ) -> Future[Tensor]:
        """Queue one request. The future holds its sample, which has no batch dimension.

        A bad request raises here, as does a full queue (`QueueFullError`) or a closed engine
        (`EngineError`). The tensors are copied. `future.cancel()` frees the row, even in mid-run.

        Args:
            seed: By default one from torch's global generator.
            steps: A count, or increasing times.
            method: The rule for one step.
            cond: The network's keyword arguments. Each tensor has a first dimension of 1.
            guidance: Replaces a guided flow's scale.
            tilt: `(target, eta)`, which replaces the flow's. The target has a first dimension of 1.
            start: The state at the first time, with or without a first dimension of 1.
            shape: That of the sample, if it is not the engine's or the start's.
            timeout: Seconds from now, after which the future fails with `DeadlineError`.
        """
        seconds = _seconds(timeout)
        deadline = math.inf if seconds is None else time.monotonic() + seconds
        given = Varying(seed, cond, guidance, tilt)
        return self._submit(given, self._route(method, steps, start), start, shape, deadline)

    async def sample(self, **request: Any) -> Tensor:
        """`await` the result of `submit(**request)`. Cancelling the task cancels the request."""
        import asyncio  # Whoever awaits has it already, and `import rfkern` need not.

        return await asyncio.wrap_future(self.submit(**request))

    def warmup(self, shape: Sequence[int] | None = None, cond: Cond | None = None) -> None:
        """Compile and capture every batch size for such requests, and run a short one."""
        if self._worker.is_current:
            raise RuntimeError("warmup waits for the engine, so a callback cannot call it.")
        route = Route(NATURAL_EULER, 2, True, False, False)
        with contextlib.suppress(NonFiniteError):  # The example need not be meaningful.
            self._submit(Varying(0, cond), route, None, shape, math.inf, warming=True).result()

    def close(self, timeout: float | None = None) -> None:
        """Take no more requests, and finish the rest. Those left after `timeout` seconds fail."""
        self._worker.close(_seconds(timeout))

    @property
    def healthy(self) -> bool:
        """False for good after a fault of the device, and in a forked child."""
        return not (self._worker.faulted or self._worker.forked)

    @property
    def ready(self) -> bool:
        """Whether it takes requests: it is healthy, and not closed."""
        return self._worker.ledger.accepting and self.healthy

    @property
    def max_queue(self) -> int:
        return self._options.max_queue

    def stats(self) -> Stats:
        return self._worker.stats()

    def _route(self, method: Method | None, steps: Steps | None, start: Tensor | None) -> Route:
        method = self.method if method is None else method
        check_method(method)
        grid = self._steps if steps is None and not method.grid else steps_for(method, steps)
        return Route(method, grid, start is None, False, False)

    def _submit(
        self,
        given: Varying,
        route: Route,
        start: Tensor | None,
        shape: Sequence[int] | None,
        deadline: float,
        warming: bool = False,
    ) -> Future[Tensor]:
        if self._worker.forked:
            raise EngineError("An engine does not survive a fork. Make one in each process.")
        ledger = self._worker.ledger
        ledger.check_room()  # Before the work of planning, so that refusing is cheap.
        size = None if shape is None else parse_sample_shape(shape)
        if start is not None:
            start = one_start(start, size, len(self.shape))
            size = start.shape[1:]
        size = self.shape if size is None else size
        with self._worker.making_way():
            work = make_work(self.flow, route, start, size, self._backend, given, self._options)
        return ledger.add(work.kind, work._replace(warming=True) if warming else work, deadline)


def _seconds(timeout: float | None) -> float | None:
    if timeout is None or timeout == math.inf:
        return None
    return min(checked_number("timeout", timeout), threading.TIMEOUT_MAX)
