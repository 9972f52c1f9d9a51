"""One request's time in the engine, whose OpenMP workers share the cores with its caller's."""

import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

import rfkern as rf

from .report import Settings
from .timing import Run, interleaved

STEPS = 20

_ROUNDS = 5


def measure(flow: rf.Flow, shape: tuple[int, ...], settings: Settings) -> dict[str, object]:
    """Each contender runs with no other's threads alive, so they take longer turns than usual."""
    direct = partial(rf.Sampler(flow, steps=STEPS), (1, *shape), seed=0)
    wide = torch.ones(2**16)

    def timed(run: Run) -> float:
        return interleaved({"": run}, torch.device("cpu"), settings.seconds)[""] / 1000

    def served(between: Run) -> float:
        with rf.Engine(flow, shape, steps=STEPS) as engine:
            return timed(lambda: (between(), engine.submit(seed=0).result()))

    def handed_over() -> float:
        wide.neg_()  # As loading a model does.
        with ThreadPoolExecutor(1) as pool:
            return timed(lambda: pool.submit(direct).result())

    contenders: dict[str, Callable[[], float]] = {
        "Sampler": partial(timed, direct),
        "Sampler in a second thread": handed_over,
        "engine": partial(served, lambda: None),
        "engine, and a parallel operator in the caller": partial(served, wide.neg_),
    }
    rounds = [{name: time() for name, time in contenders.items()} for _ in range(_ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in contenders}
