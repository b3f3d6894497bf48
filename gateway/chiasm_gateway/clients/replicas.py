"""Discovers a service's replicas by DNS, and probes them to know which are ready."""

import asyncio
import contextlib
import logging
import socket
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

import aiohttp
from yarl import URL

from chiasm_core.errors import ReplicaLost, RequestError, Unavailable
from chiasm_core.protocol.messages import ReplicaStatus
from chiasm_core.protocol.services import ReplicaApi
from chiasm_core.settings import Api
from chiasm_gateway import metrics
from chiasm_gateway.clients.remote import RemoteService

log = logging.getLogger(__name__)
S = TypeVar("S", bound=ReplicaApi)

PROBE_INTERVAL = 1.0
UNREADY_PROBE_INTERVAL = 0.2  # shorter, since requests may be waiting for the replica
DNS_INTERVAL = 2.0
CRASH_CHECK_SECONDS = 1.0  # for a replica that broke a connection to show that its process still runs


class Replica(Generic[S]):
    """One encoder or decoder, remote or in this process, and what the gateway knows of its health."""

    def __init__(self, service: str, url: str, api: S) -> None:
        self.service = service
        self.url = url
        self.api = api
        self.status: ReplicaStatus | None = None  # set while it is ready
        self.problem = ""  # why it is not ready, once that has been logged
        self.in_dns = True
        self.calls = 0  # in progress
        self.timeouts = 0  # probes that it has not answered in time

    @property
    def dtype(self) -> str:
        return self.status.dtype if self.status else ""

    def offers(self, adapter: str, dtype: str) -> bool:
        """Whether it is ready and has this adapter and dtype. An empty string matches any."""
        return (
            self.status is not None and adapter in ("", *self.status.adapters) and dtype in ("", self.dtype)
        )

    @contextlib.contextmanager
    def call(self) -> Iterator[S]:
        """Counts a call as in progress, and marks the replica down if the call loses it."""
        self.calls += 1
        try:
            yield self.api
        except ReplicaLost as error:
            self.mark_down(error)
            raise
        finally:
            self.calls -= 1

    async def probe(self, timeout: float) -> None:
        try:
            async with asyncio.timeout(timeout):
                status = await self.api.status()
        except TimeoutError:
            self.mark_down(f"silent for {timeout:g} s")
            self.timeouts += 1
            if isinstance(self.api, RemoteService):
                self.api.abort_calls()
        except RequestError as error:
            is_starting = isinstance(error.__cause__, aiohttp.ClientConnectorError) and not self.status
            if not is_starting:
                self.mark_down(error)  # its calls go on, since it may be draining
        else:
            if self.problem and not self.status:
                log.info("The %s at %s is ready.", self.service, self.url)
            self.status, self.problem = status, ""

    async def has_crashed_since(self, earlier: ReplicaStatus | None) -> bool:
        """Whether the process that reported `earlier` has ended. A broken connection does not prove it."""
        try:
            async with asyncio.timeout(CRASH_CHECK_SECONDS):
                return not earlier or (await self.api.status()).instance != earlier.instance
        except (RequestError, TimeoutError):
            return True

    def mark_down(self, cause: object) -> None:
        if not self.problem:
            self.problem = str(cause) or type(cause).__name__
            log.warning("Passing over the %s at %s: %s", self.service, self.url, self.problem)
        self.status = None


async def resolve(url: str) -> set[str]:
    """A URL for each address of the host name. An https URL keeps its name, for the certificate."""
    parsed = URL(url)
    if parsed.scheme == "https":
        return {url.rstrip("/")}
    found = await asyncio.get_running_loop().getaddrinfo(parsed.host, parsed.port, type=socket.SOCK_STREAM)
    return {str(parsed.with_host(str(address[0]))).rstrip("/") for *_, address in found}


class Replicas(Generic[S]):
    """All replicas of one service."""

    def __init__(self, service: str, settings: Api) -> None:
        self.service = service
        self.settings = settings
        self.by_url: dict[str, Replica[S]] = {}
        self.unused: list[str] = []  # for their precision, as last logged
        self.probed = asyncio.Event()
        self.failovers = metrics.FAILOVERS.labels(service, settings.model_names[0])

    def count_ready(self) -> int:
        return len(self.ready())

    def ready(self) -> list[Replica[S]]:
        """One for each ready process, however many addresses lead to it."""
        replicas = sorted(self.by_url.items(), reverse=True)
        return list({r.status.instance: r for _, r in replicas if r.status and r.in_dns}.values())

    def precision(self) -> str:
        """The most common precision among the ready replicas, which all new work uses. "" if none is ready.

        A tie goes to the first by name, so that all gateways agree.
        """
        counts = Counter(replica.dtype for replica in self.ready())
        return max(sorted(counts), key=counts.__getitem__, default="")

    def warn_of_mixed_precisions(self) -> None:
        """Logs one warning each time the set of replicas that go unused for their precision changes."""
        used = self.precision()
        unused = sorted(
            f"{replica.url} ({replica.dtype})" for replica in self.ready() if replica.dtype != used
        )
        if unused and unused != self.unused:
            log.warning(
                "Sending new work only to the %ss that compute in %s, and none to %s. Give all replicas "
                "the same --dtype and --quantization. On CPUs of different kinds, use --dtype float32.",
                *(self.service, used, ", ".join(unused)),
            )
        self.unused = unused

    async def wait(self, suits: Callable[[Replica[S]], bool] = lambda _: True) -> list[Replica[S]]:
        """The ready replicas that suit, as soon as there are any. Raises after --failover-seconds."""
        try:
            async with asyncio.timeout(self.settings.failover_seconds):
                while not (found := list(filter(suits, self.ready()))):
                    await self.next_probe()
        except TimeoutError:
            waited = f"{self.settings.failover_seconds:g} s (--failover-seconds)"
            raise Unavailable(f"No {self.service} for this model became ready within {waited}.") from None
        return found

    async def next_probe(self) -> None:
        self.probed.clear()
        await self.probed.wait()

    def add(self, url: str, api: S) -> Replica[S]:
        self.by_url[url] = Replica(self.service, url, api)
        return self.by_url[url]

    async def watch_dns(self, urls: Sequence[object], connect: Callable[[str], S]) -> None:
        """Adds and watches a replica for each address that `urls` resolve to, until it is cancelled."""
        addresses: dict[str, set[str]] = {str(url): set() for url in urls}

        async def follow(url: str) -> None:
            while True:
                # While DNS is failing, its last answer stands, and probes find out which replicas have gone.
                with contextlib.suppress(OSError, UnicodeError):
                    addresses[url] = await resolve(url)
                listed = set().union(*addresses.values())
                for address in listed - self.by_url.keys():
                    group.create_task(self.watch(self.add(address, connect(address))))
                for address, replica in self.by_url.items():
                    replica.in_dns = address in listed
                await asyncio.sleep(DNS_INTERVAL)

        try:
            async with asyncio.TaskGroup() as group:
                for url in addresses:
                    group.create_task(follow(url))
        except Exception:
            log.exception("This gateway can no longer watch its %ss.", self.service)

    async def watch(self, replica: Replica[S]) -> None:
        """Probes a replica until it has left DNS and its last call has ended."""
        while replica.in_dns or replica.calls:
            earlier = replica.status
            try:
                await replica.probe(self.settings.probe_seconds)
            except Exception as error:  # or this would end the watch over all the others
                log.exception("Probing the %s at %s failed.", self.service, replica.url)
                replica.mark_down(error)
            if replica.status != earlier:
                self.warn_of_mixed_precisions()
            self.probed.set()
            await asyncio.sleep(PROBE_INTERVAL if replica.status else UNREADY_PROBE_INTERVAL)
        del self.by_url[replica.url]
