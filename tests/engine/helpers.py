"""Ways to decide which requests share a call, without a clock."""

import contextlib
import threading

import torch

import rfkern as rf

PATIENCE = 60  # Seconds. Only a failing test waits for them.


class Gated(torch.nn.Module):
    """Logs each call. While `held`, a call waits inside the network for `step`."""

    def __init__(self, net):
        super().__init__()
        self.net, self.calls = net, []
        self._holding = False
        self._arrived, self._permits = threading.Semaphore(0), threading.Semaphore(0)

    def forward(self, x, t, **cond):
        self.calls.append((x.clone(), t.clone(), torch.utils._pytree.tree_map(_copy, cond)))
        if self._holding:
            self._arrived.release()
            assert self._permits.acquire(timeout=PATIENCE)
        return self.net(x, t, **cond)

    @property
    def sizes(self):
        return [len(x) for x, _, _ in self.calls]

    @contextlib.contextmanager
    def held(self, engine, **first):
        """Yields the future of the request `first`, with the engine inside its first call."""
        self.calls.clear()
        self._holding = True
        try:
            future = engine.submit(**first)
            assert self._arrived.acquire(timeout=PATIENCE)
            yield future
        finally:
            self._holding = False
            self._permits.release()

    def step(self, calls=1):
        """Let the engine go on, until it is inside a later call."""
        for _ in range(calls):
            self._permits.release()
            assert self._arrived.acquire(timeout=PATIENCE)


def _copy(leaf):
    return leaf.clone() if isinstance(leaf, torch.Tensor) else leaf


def wavy(x, t, y=None):
    """Not linear, and different for each element, time and label."""
    column = (-1, *[1] * (x.ndim - 1))
    shift = 0 if y is None else y.reshape(len(x), -1).sum(dim=1).view(column)
    return (torch.sin(2 * x + shift) - t.view(column) * x).to(x.dtype)


def alone(flow, shape, /, *, start=None, steps=20, method=None, backend=None, **request):
    """What the engine must give for this request."""
    shape = request.pop("shape", shape)
    sampler = rf.Sampler(flow, steps=steps, method=method or rf.NaturalEuler(), backend=backend)
    return sampler((1, *shape) if start is None else start.reshape(1, *shape), **request)[0]


def staggered(engine, net, requests):
    """Futures of requests that arrive one network call apart."""
    keeper = {**requests[0], "steps": len(requests) + 2, "method": rf.NaturalEuler()}
    futures = []
    with net.held(engine, **keeper):
        for request in requests:
            futures.append(engine.submit(**request))
            net.step()
    return futures


def assert_as_alone(flow, shape, requests, futures, **tolerance):
    for request, future in zip(requests, futures, strict=True):
        expected = alone(flow, shape, **request)
        torch.testing.assert_close(future.result(PATIENCE), expected, **tolerance)
