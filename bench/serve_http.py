"""The cost of HTTP, with a network that costs nothing. Run as a program, it is the server."""

import contextlib
import http.client
import itertools
import json
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

import rfkern as rf

SHAPE, STEPS, CLIENTS = (50, 32), 4, 16

# Opens a connection, and gives a function that sends one request over it.
Connect = Callable[[], contextlib.AbstractContextManager[Callable[[], object]]]


def _engine(device: str) -> rf.Engine:
    flow = rf.Flow(lambda x, t: x, device=device)
    return rf.Engine(flow, SHAPE, steps=STEPS, compile="graph")


@contextlib.contextmanager
def _server(device: torch.device) -> Iterator[int]:
    command = [sys.executable, "-m", __name__, str(device), str(torch.get_num_threads())]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            yield int(re.findall(r"127\.0\.0\.1:(\d+)", process.stdout.readline())[0])
        finally:
            process.terminate()


@contextlib.contextmanager
def _connection(port: int, format: str) -> Iterator[Callable[[], object]]:
    """The answer is read, and not parsed: that is the client's cost."""
    body = json.dumps({"seed": 0, "format": format}).encode()
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:

        def ask() -> bytes:
            connection.request("POST", "/sample", body)
            response = connection.getresponse()
            assert response.status == 200
            return response.read()

        yield ask


def _latencies(connect: Connect, seconds: float) -> list[float]:
    with connect() as ask:
        times = [time.perf_counter()]
        while times[-1] - times[0] < seconds:
            ask()
            times.append(time.perf_counter())
    return [after - before for before, after in itertools.pairwise(times)]


def measure(device: torch.device, seconds: float) -> list[dict[str, object]]:
    with _server(device) as port, _engine(str(device)) as engine:
        ways: dict[str, Connect] = {
            "engine.submit": lambda: contextlib.nullcontext(lambda: engine.submit(seed=0).result()),
            "HTTP, safetensors": partial(_connection, port, "safetensors"),
            "HTTP, JSON": partial(_connection, port, "json"),
        }
        rows: list[dict[str, object]] = []
        for name, connect in ways.items():
            latency = statistics.median(_latencies(connect, seconds))
            with ThreadPoolExecutor(CLIENTS) as pool:
                each = pool.map(_latencies, [connect] * CLIENTS, [seconds] * CLIENTS)
                rate = sum(len(found) / sum(found) for found in each)
            rows.append(
                {"": name, "ms, alone": 1e3 * latency, f"requests/s, {CLIENTS} clients": rate}
            )
    return rows


if __name__ == "__main__":
    from rfkern.serving import serve

    torch.set_num_threads(int(sys.argv[2]))
    serve(partial(_engine, sys.argv[1]), port=0)
