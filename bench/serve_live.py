"""The contenders as running servers, and the load that is put on them."""

import bisect
import contextlib
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

import rfkern as rf
from rfkern.features.engine.batch import batch_sizes

from . import formulas
from .serve_policies import ENGINE, Policy, Trace, next_batch

_IDLE_KEPT = 1e-3  # Seconds.

Class: TypeAlias = tuple[int, rf.Method]

# Takes a request's class and its seed.
Submit: TypeAlias = Callable[[int, int], Future[Tensor]]


class Workload:
    """One network and the classes of its requests. On a GPU every contender replays graphs."""

    def __init__(
        self, flow: rf.Flow, shape: tuple[int, ...], classes: Sequence[Class], max_batch: int
    ) -> None:
        self.flow, self.shape, self.classes, self.max_batch = flow, shape, classes, max_batch
        self.dtype, self.device = flow.placement()
        self.longest = max(range(len(classes)), key=lambda kind: classes[kind][0])
        self.sizes = batch_sizes(max_batch, 1, always_guided=False, few=True)
        self._samplers = [
            rf.Sampler(flow, steps=steps, method=method, compile="graph")
            for steps, method in classes
        ]
        for sampler in self._samplers:
            shapes = [(n, *shape) for n in (self.sizes if self.device.type == "cuda" else [1])]
            sampler.warmup(shapes, seed=lambda size: range(size[0]))

    def padded(self, count: int) -> int:
        on_gpu = self.device.type == "cuda"
        return self.sizes[bisect.bisect_left(self.sizes, count)] if on_gpu else count

    def whole(self, kind: int, seeds: list[int]) -> Tensor:
        """Equal requests as one trajectory, by rfkern's own `Sampler`."""
        size = self.padded(len(seeds))
        return self._samplers[kind]((size, *self.shape), seed=seeds + [0] * (size - len(seeds)))

    def engine(self, max_batch: int) -> rf.Engine:
        return rf.Engine(self.flow, self.shape, max_batch, compile="graph", max_queue=10**6)

    def submitting(self, engine: rf.Engine) -> Submit:
        def submit(kind: int, seed: int) -> Future[Tensor]:
            steps, method = self.classes[kind]
            return engine.submit(seed=seed, steps=steps, method=method)

        return submit

    @contextlib.contextmanager
    def server(self, policy: Policy) -> Iterator[Submit]:
        if policy.name == ENGINE:
            with self.engine(policy.max_batch) as engine:
                yield self.submitting(engine)
        else:
            with contextlib.closing(Batcher(self, policy)) as batcher:
                yield batcher.submit


class Batcher:
    """Dynamic batching of whole trajectories, with a queue for each class."""

    def __init__(self, workload: Workload, policy: Policy) -> None:
        self._workload, self._policy = workload, policy
        self._steps = [steps for steps, _ in workload.classes]
        self._queues: list[deque[tuple[float, int, Future[Tensor]]]]
        self._queues = [deque() for _ in workload.classes]
        self._changed, self._closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()

    def submit(self, kind: int, seed: int) -> Future[Tensor]:
        future: Future[Tensor] = Future()
        with self._changed:
            self._queues[kind].append((time.perf_counter(), seed, future))
            self._changed.notify()
        return future

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _serve(self) -> None:
        while not self._closed:
            with self._changed:
                now, heads = (
                    time.perf_counter(),
                    [(q[0][0], len(q)) if q else None for q in self._queues],
                )
                kind, when = next_batch(heads, self._steps, self._policy, now)
                if when > now:
                    self._changed.wait(min(when - now, 1.0))
                    continue
                queue = self._queues[kind]
                batch = [queue.popleft() for _ in range(min(self._policy.max_batch, len(queue)))]
            batch = [entry for entry in batch if entry[2].set_running_or_notify_cancel()]
            if batch:
                samples = self._workload.whole(kind, [seed for _, seed, _ in batch])
                for (_, _, future), sample in zip(batch, samples, strict=False):
                    future.set_result(sample)


def offer(submit: Submit, trace: Trace, rate: float, bound: float) -> list[float]:
    """Each request's latency, from when it was due, so that a late sender hides nothing.

    A spell with no request in the server is cut short, which changes no request's wait. Once the
    bound is lost beyond doubt, the remaining requests are dropped and count as late.
    """
    latencies, late, changed = [10 * bound] * len(trace.times), 0, threading.Condition()
    # Thousands of finished futures would bring on collections, each longer than the bound.
    pending: set[Future[Tensor]] = set()

    def note(number: int, due: float, future: Future[Tensor]) -> None:
        nonlocal late
        if not future.cancelled() and future.exception() is None:
            latencies[number] = time.perf_counter() - due
        with changed:
            late += latencies[number] > bound
            pending.remove(future)
            if not pending:
                changed.notify()

    began = time.perf_counter()
    for number, (at, kind) in enumerate(zip(*trace, strict=True)):
        if late > 2 + len(latencies) // 50:
            break
        with changed:
            changed.wait_for(lambda: not pending, began + at / rate - time.perf_counter())
        if (early := began + at / rate - time.perf_counter()) > 0:
            began -= max(0.0, early - _IDLE_KEPT)
            time.sleep(min(early, _IDLE_KEPT))
        pending.add(future := submit(kind, number))
        future.add_done_callback(partial(note, number, began + at / rate))
    with changed:
        changed.wait_for(lambda: not pending, 2 * bound)
        left = list(pending)
    for future in left:
        future.cancel()
    with changed:
        changed.wait_for(lambda: not pending)
    submit(0, 0).result()  # The next trial must find the server idle.
    return latencies


def saturated(workload: Workload, engine: rf.Engine, seconds: float) -> float:
    """Rows a second, while each request that ends is replaced, and others wait."""
    submit, count = workload.submitting(engine), len(workload.classes)
    marks: list[tuple[float, int]] = []
    sent: set[Future[Tensor]] = set()
    numbers = itertools.count()
    enough, lock = threading.Event(), threading.RLock()

    def send(done: Future[Tensor] | None = None) -> None:
        with lock:
            if enough.is_set():
                return
            if done is not None:
                sent.remove(done)
                marks.append((time.perf_counter(), engine.stats().rows))
                if marks[-1][0] - marks[0][0] > seconds:
                    enough.set()
                    return
            number = next(numbers)
            sent.add(future := submit(number % count, number))
            future.add_done_callback(send)

    with lock:
        for _ in range(3 * workload.max_batch):
            send()
    enough.wait()
    for future in sent:
        future.cancel()
    submit(0, 0).result()
    return (marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0])


def network_alone(workload: Workload) -> Callable[[float], float]:
    """Rows a second of the network at a full batch, over so many seconds."""
    size, device = workload.max_batch, workload.device
    x = torch.randn(size, *workload.shape, dtype=workload.dtype, device=device)
    t, calls = torch.rand(size, device=device), 10 if x.is_cuda else 1

    def loop(x: Tensor) -> Tensor:
        for _ in range(calls):
            output = workload.flow.net(x, t)
        return output

    run = formulas.captured(loop, x) if x.is_cuda else loop

    def rate(seconds: float) -> float:
        began, rows = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - began) < seconds:
            run(x)
            if x.is_cuda:
                torch.cuda.synchronize()
            rows += calls * size
        return rows / elapsed

    return rate
