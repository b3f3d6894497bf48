"""Adds other processes' metrics to a gateway's /metrics: its siblings on a shared port, and its replicas."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import aiohttp
from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families

SCRAPE_SECONDS = 2  # a frozen process must not make the whole scrape miss Prometheus's timeout


@dataclass(frozen=True)
class Target:
    """A process to scrape. Each has its own labels, since a summed counter would fall at a restart."""

    url: str
    labels: dict[str, str]
    prefixes: tuple[str, ...] = ("",)  # of the metrics to keep
    headers: Mapping[str, str] = field(default_factory=dict)


def sibling_targets(ports: Sequence[int], authorization: str) -> list[Target]:
    """The gateways on these loopback ports, where each reports only its own metrics."""
    headers = {"authorization": authorization} if authorization else {}
    return [
        Target(f"http://127.0.0.1:{port}", {"gateway": str(index)}, headers=headers)
        for index, port in enumerate(ports)
    ]


def replica_targets(model: str, service: str, urls: Sequence[object]) -> list[Target]:
    """A model's encoders or decoders. Their request durations are left out, or requests would count twice."""
    prefixes = (f"chiasm_{service}_", "chiasm_redis_", "process_")
    return [
        Target(str(url).rstrip("/"), {"model": model, "service": service, "replica": str(index)}, prefixes)
        for index, url in enumerate(urls)
    ]


class Merged:
    """A collector over several processes' reports, in which each metric appears once."""

    def __init__(self, reports: Sequence[tuple[Target, str]]) -> None:
        self.reports = reports

    def collect(self) -> Iterator[Metric]:
        merged: dict[str, Metric] = {}
        for target, text in self.reports:
            for family in text_string_to_metric_families(text):
                if not family.name.startswith(target.prefixes):
                    continue
                metric = merged.setdefault(
                    family.name, Metric(family.name, family.documentation, family.type)
                )
                for sample in family.samples:
                    metric.add_sample(sample.name, sample.labels | target.labels, sample.value)
        yield from merged.values()


async def merged_report(own: bytes, targets: Sequence[Target]) -> bytes:
    """The report `own`, together with those of the `targets` that answer."""
    if not targets:
        return own
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(SCRAPE_SECONDS)) as session:
        texts = await asyncio.gather(*(scrape(session, target) for target in targets))
    reports = [(Target("", {}), own.decode()), *zip(targets, texts, strict=True)]
    return await asyncio.to_thread(generate_latest, Merged(reports))


async def scrape(session: aiohttp.ClientSession, target: Target) -> str:
    """One process's metrics, or none while it is being restarted."""
    try:
        url = f"{target.url}/metrics"
        async with session.get(url, headers=target.headers, raise_for_status=True) as response:
            return await response.text()
    except (aiohttp.ClientError, TimeoutError):
        return ""
