"""The ways to batch, run on paper against measured call times. This is how each is tuned."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

ONE, DYNAMIC, ENGINE = "one at a time", "dynamic batching", "engine"

# How long dynamic batching may hold a request back for others, as a share of the bound.
_WAITS = 0.0, 0.02, 0.05, 0.1, 0.2, 0.4


class Policy(NamedTuple):
    name: str
    max_batch: int = 1
    wait: float = 0.0
    head_start: float = 0.0  # Seconds for each of its steps: with a step's time, least slack first.


class Trace(NamedTuple):
    """Poisson arrivals at one a second. Only requests of one class are equal."""

    times: list[float]
    classes: list[int]

    @classmethod
    def draw(cls, count: int, classes: int) -> "Trace":
        generator = np.random.default_rng(0)
        gaps = generator.exponential(size=count)
        # Exactly the stated rate and mix, so that a short trace is no lighter than a long one.
        drawn = generator.permutation(np.arange(count) % classes)
        return cls((gaps.cumsum() / gaps.mean()).tolist(), drawn.tolist())


class Model(NamedTuple):
    seconds: Sequence[float]  # Of one step, by the number of requests in it.
    steps: Sequence[int]  # By class.
    bound: float

    def latencies(self, policy: Policy, trace: Trace, rate: float) -> list[float]:
        arrivals = deque(zip([t / rate for t in trace.times], trace.classes, strict=True))
        return (self._continuous if policy.name == ENGINE else self._whole)(policy, arrivals)

    def _whole(self, policy: Policy, arrivals: deque[tuple[float, int]]) -> list[float]:
        queues: list[deque[float]] = [deque() for _ in self.steps]
        now, found = 0.0, list[float]()
        while arrivals or any(queues):
            while arrivals and arrivals[0][0] <= now:
                arrived, kind = arrivals.popleft()
                queues[kind].append(arrived)
            heads = [(queue[0], len(queue)) if queue else None for queue in queues]
            kind, when = next_batch(heads, self.steps, policy, now)
            if when > now:
                now = min(when, arrivals[0][0] if arrivals else math.inf)
                continue
            batch = [
                queues[kind].popleft() for _ in range(min(policy.max_batch, len(queues[kind])))
            ]
            now += self.steps[kind] * self.seconds[len(batch)]
            found += [now - arrived for arrived in batch]
        return found

    def _continuous(self, policy: Policy, arrivals: deque[tuple[float, int]]) -> list[float]:
        running: list[tuple[int, float]] = []  # The call at which each ends, and when it arrived.
        now, call, found = 0.0, 0, list[float]()
        while arrivals or running:
            now = now if running else max(now, arrivals[0][0])
            while arrivals and arrivals[0][0] <= now and len(running) < policy.max_batch:
                arrived, kind = arrivals.popleft()
                heapq.heappush(running, (call + self.steps[kind], arrived))
            calls, each = running[0][0] - call, self.seconds[len(running)]
            if arrivals and len(running) < policy.max_batch:
                calls = min(calls, math.ceil((arrivals[0][0] - now) / each))
            now, call = now + calls * each, call + calls
            while running and running[0][0] == call:
                found.append(now - heapq.heappop(running)[1])
        return found

    def best_rate(self, policy: Policy, trace: Trace, floor: float = 0.0) -> float:
        """The most requests a second within the bound, or 0 if that is less than `floor`."""

        def holds(rate: float) -> bool:
            return p99(self.latencies(policy, trace, rate)) <= self.bound

        if floor and not holds(floor):
            return 0.0
        return search(holds, floor or 1 / self.bound, trials=14, factor=2.0)

    def tuned(self, name: str, sizes: Sequence[int], trace: Trace) -> Policy:
        waits = _WAITS if name == DYNAMIC else [0.0]
        head_starts = [0.0] if name == ENGINE else [0.0, self.seconds[1]]
        # Of equals the first wins: a full batch, no wait, and the order of arrival.
        options = itertools.product([1] if name == ONE else reversed(sizes), waits, head_starts)
        best, rate = Policy(name), 0.0
        for size, wait, head_start in options:
            policy = Policy(name, size, wait * self.bound, head_start)
            if (found := self.best_rate(policy, trace, 1.005 * rate)) > rate:
                best, rate = policy, found
        return best


def next_batch(
    queues: Sequence[tuple[float, int] | None], steps: Sequence[int], policy: Policy, now: float
) -> tuple[int, float]:
    """Which class to run, and when. A queue is its first arrival and its length.

    A class is ready when it is full or has waited, and the most urgent of those goes first.
    """
    ready = []
    for kind, queue in enumerate(queues):
        if queue is not None:
            arrived, length = queue
            when = now if length >= policy.max_batch else max(now, arrived + policy.wait)
            ready.append((when, arrived - policy.head_start * steps[kind], kind))
    when, _, kind = min(ready, default=(math.inf, 0.0, 0))
    return kind, when


def p99(latencies: Sequence[float]) -> float:
    return float(np.quantile(latencies, 0.99))


class Bracket:
    """Closes in on the highest rate that holds: by a growing factor, and then by bisection."""

    def __init__(self, guess: float, factor: float) -> None:
        self.low, self._high, self.next, self._factor = 0.0, math.inf, guess, factor

    def record(self, held: bool) -> None:
        self.low, self._high = (self.next, self._high) if held else (self.low, self.next)
        if self.low and self._high < math.inf:
            self.next = math.sqrt(self.low * self._high)
        else:
            self.next *= self._factor if held else 1 / self._factor
            self._factor = min(2.0, self._factor**1.5)


def search(holds: Callable[[float], bool], guess: float, trials: int, factor: float) -> float:
    bracket = Bracket(guess, factor)
    for _ in range(trials):
        bracket.record(holds(bracket.next))
    return bracket.low
