"""Times contenders in turns, so that a change in the machine's speed falls on all of them."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeAlias

import torch

Run: TypeAlias = Callable[[], object]

_ROUNDS = 7


def _seconds(run: Run, repeats: int, device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    began = time.perf_counter()
    for _ in range(repeats):
        run()
        wait()
    return (time.perf_counter() - began) / repeats


def interleaved(runs: Mapping[str, Run], device: torch.device, seconds: float) -> dict[str, float]:
    """The median wall time of each run, in microseconds, until its result is ready."""
    repeats = {}
    for name, run in runs.items():
        _seconds(run, 3, device)  # Compilation and capture take up to three calls.
        repeats[name] = max(1, int(seconds / _ROUNDS / _seconds(run, 1, device)))
    rounds = [
        {name: _seconds(run, repeats[name], device) for name, run in runs.items()}
        for _ in range(_ROUNDS)
    ]
    return {name: 1e6 * statistics.median(times[name] for times in rounds) for name in runs}
