"""The server's Prometheus metrics, and the middleware that records them."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mldpfs.cache.object_reader import ObjectReader


class Metrics(Collector):
    """Request metrics by route. Cache metrics are read from `objects` at each scrape."""

    def __init__(self, objects: ObjectReader) -> None:
        self._objects = objects
        self.registry = registry = CollectorRegistry()
        self.requests = Counter("mldpfs_requests", "Requests handled", ["route", "status"], registry=registry)
        self.sent_bytes = Counter("mldpfs_sent_bytes", "Bytes of response bodies", ["route"], registry=registry)
        self.latency = Histogram("mldpfs_reply_seconds", "Time until a response starts", ["route"], registry=registry)
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        traffic, cache = self._objects.traffic, self._objects.cache
        yield CounterMetricFamily("mldpfs_cache_hits", "Objects found on this machine", traffic["hits"])
        yield CounterMetricFamily("mldpfs_cache_misses", "Objects fetched", traffic["misses"])
        yield CounterMetricFamily("mldpfs_store_bytes", "Bytes of objects read from the store", traffic["store_bytes"])
        yield GaugeMetricFamily("mldpfs_cache_bytes", "Size of the cache", cache.measure_usage()[1])
        yield GaugeMetricFamily("mldpfs_cache_limit_bytes", "Limit of the cache", cache.max_bytes)


class MetricsMiddleware:
    """Records the status, latency and body size of each response."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time = time.monotonic()

        async def send_and_record(message: Message) -> None:
            route_name = getattr(scope.get("route"), "name", "other")  # the router adds `route` to the scope
            if message["type"] == "http.response.start":
                self._metrics.requests.labels(route_name, message["status"]).inc()
                self._metrics.latency.labels(route_name).observe(time.monotonic() - start_time)
            else:
                self._metrics.sent_bytes.labels(route_name).inc(len(message.get("body", b"")))
            await send(message)

        await self._app(scope, receive, send_and_record)
