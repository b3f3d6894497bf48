"""Finds a service's replicas, watches them, and ends calls to those that fall silent."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from typing import TypeVar

import aiohttp
import msgspec
from yarl import URL

from chiasm_core.errors import Overloaded, RequestError, Unavailable, Unprocessable
from chiasm_core.protocol.messages import ReplicaStatus
from chiasm_core.settings import Api
from chiasm_core.tasks import Interrupted, unless
from chiasm_core.telemetry import onward_headers
from chiasm_gateway import metrics

log = logging.getLogger(__name__)
T = TypeVar("T")

PROBE_INTERVAL = 1.0
EAGER_INTERVAL = 0.2  # for a replica that is not ready, since requests may be waiting for it
DNS_INTERVAL = 2.0
AFTER_A_BREAK = 1.0  # seconds in which a replica that broke a connection may show that it lives
# The refusals that are the request's own, which another replica would repeat or which the client should hear.
REFUSALS = {kind.status: kind for kind in (RequestError, Unprocessable, Overloaded)}


class Lost(Exception):
    """The replica failed, not the request."""


class Replica:
    def __init__(self, url: str, session: aiohttp.ClientSession, service: str) -> None:
        self.url = url
        self.session = session
        self.service = service
        self.status: ReplicaStatus | None = None  # set while it is ready
        self.problem = ""
        self.listed = True
        self.calls = 0
        self.silent = asyncio.Event()
        self.responses: set[aiohttp.ClientResponse] = set()

    @property
    def dtype(self) -> str:
        return self.status.dtype if self.status else ""

    @property
    def instance(self) -> str:
        return self.status.instance if self.status else ""

    def offers(self, adapter: str, dtype: str) -> bool:
        """Either may be empty, which asks for nothing."""
        return (
            self.status is not None and adapter in ("", *self.status.adapters) and dtype in ("", self.dtype)
        )

    @contextlib.asynccontextmanager
    async def call(self, path: str, message: object) -> AsyncIterator[aiohttp.ClientResponse]:
        """A call has no time limit of its own: it lasts as long as the replica answers its probes."""

        async def post() -> aiohttp.ClientResponse:
            request = self.session.post(
                self.url + path, data=aiohttp.BytesPayload(body), headers=onward_headers()
            )
            return await held.enter_async_context(request)  # closed even if the caller leaves as it arrives

        body = msgspec.msgpack.encode(message)
        self.calls += 1
        try:
            async with contextlib.AsyncExitStack() as held:
                response = await unless(self.silent.wait(), post())
                self.responses.add(response)
                held.callback(self.responses.remove, response)
                await check(response)
                yield response
        except (aiohttp.ClientError, msgspec.DecodeError, Interrupted, Lost, TimeoutError) as error:
            self.mark_down(error)
            raise Lost from error
        finally:
            self.calls -= 1

    async def ask(self, path: str, message: object, answer: type[T]) -> T:
        async with self.call(path, message) as response:
            return msgspec.msgpack.decode(await response.read(), type=answer)

    async def probe(self, seconds: float) -> None:
        try:
            status = await self._ask_status(seconds)
        except TimeoutError:
            self.mark_down(f"silent for {seconds:g} s")
            self.silent.set()
            self.silent = asyncio.Event()
            for open_response in self.responses:
                open_response.close()
        except (aiohttp.ClientError, msgspec.DecodeError, Lost, RequestError) as error:
            self.mark_down(error)  # its calls go on: it may be draining
        else:
            if self.problem and not self.status:
                log.info("The %s at %s is ready.", self.service, self.url)
            self.status, self.problem = status, ""

    async def still_runs(self, instance: str) -> bool:
        """Whether that process answers. A broken connection alone does not show that it has ended."""
        try:
            return (await self._ask_status(AFTER_A_BREAK)).instance == instance
        except (aiohttp.ClientError, msgspec.DecodeError, Lost, RequestError, TimeoutError):
            return False

    async def _ask_status(self, seconds: float) -> ReplicaStatus:
        async with asyncio.timeout(seconds), self.session.get(self.url + "/ready") as response:
            await check(response)
            return msgspec.json.decode(await response.read(), type=ReplicaStatus)

    def mark_down(self, cause: object) -> None:
        starting = isinstance(cause, aiohttp.ClientConnectorError) and not self.status
        if not self.problem and not starting:
            self.problem = str(cause) or type(cause).__name__
            log.warning("Passing over the %s at %s: %s", self.service, self.url, self.problem)
        self.status = None


async def check(response: aiohttp.ClientResponse) -> None:
    if response.status == 200:
        return
    try:
        error = msgspec.json.decode(await response.read())["error"]
        message, code = error["message"], error["code"]
    except (msgspec.DecodeError, KeyError, TypeError):
        raise Lost(f"HTTP {response.status}") from None
    raise REFUSALS[response.status](message, code=code) if response.status in REFUSALS else Lost(message)


async def resolve(url: str) -> set[str]:
    """A URL for each of the name's addresses. An https name stays whole, for its certificate."""
    parsed = URL(url)
    if parsed.scheme == "https":
        return {url.rstrip("/")}
    found = await asyncio.get_running_loop().getaddrinfo(parsed.host, parsed.port, type=socket.SOCK_STREAM)
    return {str(parsed.with_host(str(address[0]))).rstrip("/") for *_, address in found}


class Replicas:
    def __init__(
        self, service: str, urls: Sequence[object], session: aiohttp.ClientSession, settings: Api
    ) -> None:
        self.service = service
        self.addresses: dict[str, set[str]] = {str(url): set() for url in urls}
        self.session = session
        self.settings = settings
        self.known: dict[str, Replica] = {}
        self.probed = asyncio.Event()
        self.failovers = metrics.FAILOVERS.labels(service)
        metrics.READY.labels(service).set_function(lambda: len(self.ready()))

    def ready(self) -> list[Replica]:
        """One for each process, however many addresses lead to it."""
        live = sorted(self.known.items(), reverse=True)
        return list({r.status.instance: r for _, r in live if r.status and r.listed}.values())

    async def wait(self, suits: Callable[[Replica], bool] = lambda _: True) -> list[Replica]:
        """The ready replicas, as soon as there are any."""
        try:
            async with asyncio.timeout(self.settings.failover_seconds):
                while not (found := list(filter(suits, self.ready()))):
                    self.probed.clear()
                    await self.probed.wait()
        except TimeoutError:
            waited = f"{self.settings.failover_seconds:g} s (--failover-seconds)"
            raise Unavailable(f"No {self.service} for this model became ready within {waited}.") from None
        return found

    async def report_places(self, report: Callable[[int], None]) -> None:
        """After each probe, the ready replicas' sum. With none ready, requests wait for them to return."""
        while True:
            if ready := self.ready():
                report(sum(replica.status.queue_capacity for replica in ready if replica.status))
            self.probed.clear()
            await self.probed.wait()

    async def watch(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                for url in self.addresses:
                    group.create_task(self._follow_name(url, group))
        except Exception:
            log.exception("This gateway can no longer watch its %ss.", self.service)

    async def _follow_name(self, url: str, group: asyncio.TaskGroup) -> None:
        while True:
            # While DNS is failing, the last answer stands: probes find out which of it has gone.
            with contextlib.suppress(OSError, UnicodeError):
                self.addresses[url] = await resolve(url)
            listed = set().union(*self.addresses.values())
            for address in listed - self.known.keys():
                self.known[address] = Replica(address, self.session, self.service)
                group.create_task(self._follow_replica(self.known[address]))
            for address, replica in self.known.items():
                replica.listed = address in listed
            await asyncio.sleep(DNS_INTERVAL)

    async def _follow_replica(self, replica: Replica) -> None:
        while replica.listed or replica.calls:
            try:
                await replica.probe(self.settings.probe_seconds)
            except Exception as error:  # or this would end the watch over all the others
                log.exception("Probing the %s at %s failed.", self.service, replica.url)
                replica.mark_down(error)
            self.probed.set()
            await asyncio.sleep(PROBE_INTERVAL if replica.status else EAGER_INTERVAL)
        del self.known[replica.url]
