"""Prometheus metrics: the engine's own figures, and those of the sampling route."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...features.engine import Engine
from ...features.engine.ledger import OUTCOMES

_GAUGES = {
    "waiting": ("samples_waiting", "Samples in the queue."),
    "running": ("samples_running", "Samples that have a row."),
    "groups": ("groups", "Shapes that have buffers."),
    "bytes": ("buffer_bytes", "The memory of those buffers."),
}
_COUNTERS = {
    "calls": ("network_calls", "Calls of the network."),
    "rows": ("network_rows", "Rows in those calls, without padding."),
    "padding": ("padding_rows", "Rows of padding in those calls."),
}
_SECONDS = [base * 10.0**power for power in range(-3, 3) for base in (1, 2.5, 5)]


class EngineCollector(Collector):
    """Register it with any Prometheus registry. It reads the engine only when scraped."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()._asdict()
        yield GaugeMetricFamily("rfkern_healthy", "0 after a device fault.", self._engine.healthy)
        for key, (name, meaning) in _GAUGES.items():
            yield GaugeMetricFamily(f"rfkern_{name}", meaning, stats[key])
        for key, (name, meaning) in _COUNTERS.items():
            yield CounterMetricFamily(f"rfkern_{name}", meaning, stats[key])
        samples = CounterMetricFamily("rfkern_samples", "By how they ended.", labels=["outcome"])
        for outcome in OUTCOMES:
            samples.add_metric([outcome], stats[outcome])
        yield samples


class Metrics:
    """A registry for one app, so that a process may have several."""

    def __init__(self, engine: Engine) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(EngineCollector(engine))
        ProcessCollector(registry=registry)
        self.responses = Counter(
            "rfkern_responses", "To sampling requests, by status.", ["status"], registry=registry
        )
        self.seconds = Histogram(
            "rfkern_request_seconds", "Of those that succeed.", registry=registry, buckets=_SECONDS
        )


class Measure:
    """Counts and times every POST, whoever answers it."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = time.perf_counter()

        async def noting(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.responses.labels(message["status"]).inc()
                if message["status"] == 200:
                    self._metrics.seconds.observe(time.perf_counter() - began)
            await send(message)

        await self._app(scope, receive, noting if scope.get("method") == "POST" else send)
