"""Many requests, with every kind of trouble among them. None may be lost, or be wrong."""

import functools
import gc
import math
import random
import sys
import threading
from collections import Counter
from concurrent.futures import Future
from typing import Any

import psutil  # type: ignore[import-untyped]
import torch
from torch import Tensor

import rfkern as rf

_METHODS = rf.NaturalEuler(), rf.NaturalSDE(2.0), rf.Heun(), rf.Multistep()
_PLAIN, _NAN, _RAISING = 0.0, 1.0, 2.0
_TROUBLE = {"none": 83, "cancel": 6, "bad": 4, "nan": 4, "deadline": 2.7, "eta": 0.3}
_IN_FLIGHT, _KINDS = 128, 240

# What may become of a request, by its trouble. Any may share a call with one that raises.
_ALLOWED = {"cancel": {"cancelled", "right"}, "deadline": {"DeadlineError", "right"}}
_ALLOWED |= {"none": {"right"}, "eta": {"finite"}, "nan": {"NonFiniteError"}, "raise": set()}


def _net(x: Tensor, t: Tensor, y: Tensor, poison: Tensor) -> Tensor:
    if (poison == _RAISING).any():
        raise LookupError
    output = torch.sin(x + y[:, None]) - t[:, None] * x
    return output.masked_fill(((poison == _NAN) & (t > 0.2))[:, None], math.nan)


class Soak:
    def __init__(self, device: torch.device) -> None:
        self._flow = rf.Flow(_net, device=device).guide(2.0, null={"y": 0}, interval=(0.2, 0.7))
        self._chance, self._room = random.Random(0), threading.Semaphore(_IN_FLIGHT)
        self._expected = [self._alone(kind) for kind in range(_KINDS)]
        self.outcomes: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._doomed: Future[Tensor] = Future()

    def _request(self, kind: int, poison: float = _PLAIN) -> dict[str, Any]:
        cond = {"y": torch.tensor([kind % 7.0]), "poison": torch.tensor([poison])}
        shape = (8 if kind % 11 else 3 + kind % 3,)
        request = {"seed": kind, "steps": 2 + kind % 5, "method": _METHODS[kind % 4]}
        return request | {"cond": cond, "guidance": kind % 3, "shape": shape}

    def _alone(self, kind: int) -> Tensor:
        request = self._request(kind)
        shape, method = request.pop("shape"), request.pop("method")
        return rf.Sampler(self._flow, steps=1, method=method)((1, *shape), **request)[0]

    def run(self, count: int, checkpoints: int = 10) -> list[dict[str, float]]:
        """The memory in use at even distances along the way, with the engine idle."""
        memory = []
        with rf.Engine(self._flow, (8,), max_groups=3) as engine:
            for number in range(1, count + 1):
                assert self._room.acquire(timeout=60), "requests are stuck"
                self._send(engine, number)
                if number % (count // checkpoints) == 0:
                    assert all(self._room.acquire(timeout=60) for _ in range(_IN_FLIGHT))
                    memory.append({"requests": number} | self._memory())
                    self._room.release(_IN_FLIGHT)
        assert engine.healthy
        return memory

    def _send(self, engine: rf.Engine, number: int) -> None:
        (trouble,) = self._chance.choices(list(_TROUBLE), list(_TROUBLE.values()))
        trouble, kind = trouble if number % 999 else "raise", self._chance.randrange(_KINDS)
        request = self._request(kind, {"nan": _NAN, "raise": _RAISING}.get(trouble, _PLAIN))
        if trouble == "bad":
            request |= self._chance.choice([{"steps": 0}, {"seed": "7"}, {"cond": {}}])
        elif trouble == "deadline":
            request["timeout"] = self._chance.uniform(0, 0.02)
        elif trouble == "eta":  # Each has a table of its own.
            request["tilt"] = torch.ones(1, *request["shape"]), self._chance.random()
        try:
            future = engine.submit(**request)
        except (TypeError, ValueError):
            return self._count("refused at submit" if trouble == "bad" else "WRONG")
        future.add_done_callback(functools.partial(self._judge, trouble, kind))
        if trouble == "cancel":
            self._doomed, doomed = future, self._doomed
            doomed.cancel()  # The one before, which by now may be waiting, running or done.
        return None

    def _judge(self, trouble: str, kind: int, future: Future[Tensor]) -> None:
        if future.cancelled():
            outcome = "cancelled"
        elif (error := future.exception()) is not None:
            outcome = type(error).__name__
        elif trouble == "eta":
            outcome = "finite" if future.result().isfinite().all() else "WRONG"
        else:
            close = torch.allclose(future.result(), self._expected[kind], rtol=1e-4, atol=1e-4)
            outcome = "right" if close else "WRONG"
        self._count(outcome if outcome in {"LookupError", *_ALLOWED.get(trouble, ())} else "WRONG")

    def _count(self, outcome: str) -> None:
        with self._lock:
            self.outcomes[outcome] += 1
        self._room.release()

    def _memory(self) -> dict[str, float]:
        gc.collect()
        kinds = Counter(map(type, gc.get_objects()))
        return {
            "resident MiB": psutil.Process().memory_info().rss / 2**20,
            "GPU MiB": torch.cuda.memory_allocated() / 2**20,
            "Python blocks": sys.getallocatedblocks(),
            "tensors": kinds[Tensor],
            "futures": kinds[Future],
        }
