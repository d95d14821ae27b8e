"""What the service tells Prometheus."""

import time
from collections.abc import Container, Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_PREFIX = "hetero_mmoe"
_SECONDS = 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.model = Info(f"{_PREFIX}_model", "The model in use.", registry=registry)
        self.requests = Counter(f"{_PREFIX}_requests", "Requests answered.", ["route", "status"], registry=registry)
        self.seconds = Histogram(
            f"{_PREFIX}_request_seconds", "The time to answer.", ["route"], registry=registry, buckets=_SECONDS
        )
        self.events = Counter(f"{_PREFIX}_events", "Rows added to users' journals.", registry=registry)
        self.forgotten = Counter(f"{_PREFIX}_users_forgotten", "Users who were erased.", registry=registry)
        self.rebuilt = Counter(f"{_PREFIX}_states_rebuilt", "Requests that read a whole history.", registry=registry)
        self.counts_age = Gauge(
            f"{_PREFIX}_item_counts_age_seconds", "Since the item counts last had all posted rows.", registry=registry
        )
        self.uncounted = Counter(
            f"{_PREFIX}_item_counts_unreadable_rows", "Rows that item counts had to leave out.", registry=registry
        )
        self._unknown = Counter(f"{_PREFIX}_unknown_ids", "Ids that training never met.", ["field"], registry=registry)

    def count_unknown(self, counts: Mapping[str, int]) -> None:
        for field, count in counts.items():
            self._unknown.labels(field).inc(count)


class Measured:
    """Counts and times every request. Paths that are not `routes` share one label, or labels would pile up."""

    def __init__(self, app: ASGIApp, metrics: Metrics, routes: Container[str]) -> None:
        self._app, self._metrics, self._routes = app, metrics, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.perf_counter(), 500

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, noting)
        finally:
            route = scope["path"] if scope["path"] in self._routes else "other"
            self._metrics.requests.labels(route, status).inc()
            self._metrics.seconds.labels(route).observe(time.perf_counter() - started)
