"""The router's own series, and those of the replicas behind it."""

import asyncio
import contextlib
import functools
from collections.abc import Iterator, Sequence

import httpx2
import prometheus_client as prometheus
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from .upstreams import Upstream

_SECONDS = 2


def own_registry(servers: Sequence[Upstream]) -> prometheus.CollectorRegistry:
    registry, labels = prometheus.CollectorRegistry(), ("role", "url")
    prometheus.ProcessCollector(registry=registry)
    gauge = functools.partial(prometheus.Gauge, labelnames=labels, registry=registry)
    up = gauge("router_server_up", "Whether a server answers its health check.")
    busy = gauge("router_server_requests", "Requests that a server has open.")
    for server in servers:
        up.labels(server.role, server.url).set_function(server.is_up)
        busy.labels(server.role, server.url).set_function(
            functools.partial(getattr, server, "busy")
        )
    return registry


async def engine_series(client: httpx2.AsyncClient, replicas: Sequence[Upstream]) -> bytes:
    """As vLLM gives them, with each replica's number as `engine`."""

    async def page(server: Upstream) -> str:
        with contextlib.suppress(httpx2.HTTPError):
            if server.is_up():
                answer = await client.get(f"{server.url}/metrics", timeout=_SECONDS)
                return answer.raise_for_status().text
        return ""

    pages = await asyncio.gather(*map(page, replicas))
    return await asyncio.to_thread(prometheus.generate_latest, _Engines(pages))


class _Engines(Collector):
    def __init__(self, pages: Sequence[str]) -> None:
        self._pages = pages

    def collect(self) -> Iterator[Metric]:
        merged: dict[str, Metric] = {}
        for number, page in enumerate(self._pages):
            for family in text_string_to_metric_families(page):
                if family.name.startswith("vllm:"):
                    empty = Metric(family.name, family.documentation, family.type)
                    merged.setdefault(family.name, empty).samples += [
                        sample._replace(labels=sample.labels | {"engine": str(number)})
                        for sample in family.samples
                    ]
        return iter(merged.values())
