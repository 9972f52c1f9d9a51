"""A local Ray cluster with two replicas, one of which is killed under load. Run as a program."""

import contextlib
import functools
import os
import signal
import socket
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import torch

from rfkern.edges.serving.api import is_loopback
from rfkern.serving import ray_application
from tests.engine.helpers import alone
from tests.serving import models

CLIENTS, SEEDS, STEPS, PATIENCE = 8, 16, 40, 180


@contextlib.contextmanager
def cluster():
    """Ray on loopback, calling nothing outside this machine."""
    with tempfile.TemporaryDirectory(prefix="ray") as home:
        # Without this file Ray asks three clouds' metadata services which of them it runs on,
        # even with its dashboard and usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        os.environ.update(
            HOME=home,
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Or it swaps 127.0.0.1 for a public address.
        )
        import ray
        from ray import serve

        ray.init(
            address="local",
            num_cpus=3,
            num_gpus=0,
            resources={"TPU": 0},  # Detecting one would ask a metadata service too.
            object_store_memory=100 * 2**20,
            include_dashboard=False,
            log_to_driver=False,
            _node_ip_address="127.0.0.1",
            _temp_dir=home,
        )
        try:
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            serve.start(http_options={"host": "127.0.0.1", "port": port})
            yield serve, f"http://127.0.0.1:{port}"
            serve.shutdown()
        finally:
            ray.shutdown()


def make_engine():
    """Each replica opens a gRPC port on every address, with no setting. Move it to loopback."""
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")
    return models.signing_engine()


class Load:
    """Clients that send request after request, and check every answer."""

    def __init__(self, http):
        self.http, self.stop = http, threading.Event()
        self.answered, self.broken = [], []  # The answering processes, and the seeds that failed.
        self._expected = functools.cache(lambda n: alone(models.slow(), (2,), seed=n, steps=STEPS))

    def ask(self, seed):
        response = self.http.post("/sample", json={"seed": seed, "steps": STEPS})
        if response.status_code >= 500:
            return self.broken.append(seed)
        *sample, process = response.json()["samples"][0]
        torch.testing.assert_close(torch.tensor(sample), self._expected(seed))
        return self.answered.append(int(process))

    def client(self, seed):
        while not self.stop.is_set():
            self.ask(seed := (seed + 1) % SEEDS)

    def until_served_by(self, count):
        deadline = time.monotonic() + PATIENCE
        while len(set(self.answered)) < count:
            assert time.monotonic() < deadline, f"{set(self.answered)} answered"
            time.sleep(0.05)


def kill_one_under_load(load):
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(load.client, number) for number in range(CLIENTS)]
        try:
            load.until_served_by(2)
            assert not load.broken
            victim, before = load.answered[-1], len(load.answered)
            assert victim in [child.pid for child in psutil.Process().children(recursive=True)]
            os.kill(victim, signal.SIGKILL)
            load.until_served_by(3)
            lost = len(load.broken)
            print(f"killed: {lost} failed, {len(load.answered) - before} answered meanwhile")
            assert lost <= 2 * CLIENTS  # Those in the replica, and those on their way to it.

            assert load.http.post("/sample", json={"start": [1e6, 0]}).status_code == 503
            load.until_served_by(4)
        finally:
            load.stop.set()
        for client in clients:
            client.result()
    failed, load.broken = set(load.broken), []
    for seed in failed:
        load.ask(seed)
    assert not load.broken


def main():
    with (
        cluster() as (serve, url),
        httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as http,
    ):
        serve.run(ray_application(make_engine, replicas=2, health_check_period_s=0.2))
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                listening = [c.laddr for c in child.net_connections() if c.status == "LISTEN"]
                assert all(is_loopback(address.ip) for address in listening), (child, listening)
        assert http.post("/sample", json={"count": 0}).status_code == 422
        kill_one_under_load(Load(http))
    print("every answer was right")


if __name__ == "__main__":
    main()
