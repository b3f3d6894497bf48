"""/metrics for gateway processes that share one port. A scrape reaches any one, so each reports all."""

import asyncio
from collections.abc import Iterator, Sequence

import aiohttp
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

SCRAPE_SECONDS = 5


class Scrapes:
    """Labels each gateway's samples. Summed counters would fall when one restarted, and spoil rates."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.texts = texts

    def collect(self) -> Iterator[Metric]:
        merged: dict[str, Metric] = {}
        for index, text in enumerate(self.texts):
            for family in text_string_to_metric_families(text):
                metric = merged.setdefault(
                    family.name, Metric(family.name, family.documentation, family.type)
                )
                for sample in family.samples:
                    metric.add_sample(sample.name, sample.labels | {"gateway": str(index)}, sample.value)
        yield from merged.values()


class MetricsOfAll:
    def __init__(self, app: ASGIApp, ports: Sequence[int]) -> None:
        """`ports` are the loopback ports on which each gateway reports only its own metrics."""
        self.app = app
        self.ports = ports

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] != "/metrics" or scope["server"][1] in self.ports:
            return await self.app(scope, receive, send)
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(SCRAPE_SECONDS)) as session:
            texts = await asyncio.gather(*(scrape(session, port) for port in self.ports))
        body = await asyncio.to_thread(generate_latest, Scrapes(texts))
        return await Response(body, media_type=CONTENT_TYPE_PLAIN_0_0_4)(scope, receive, send)


async def scrape(session: aiohttp.ClientSession, port: int) -> str:
    """One gateway's metrics, or none while it is being restarted."""
    try:
        async with session.get(f"http://127.0.0.1:{port}/metrics", raise_for_status=True) as response:
            return await response.text()
    except (aiohttp.ClientError, TimeoutError):
        return ""
