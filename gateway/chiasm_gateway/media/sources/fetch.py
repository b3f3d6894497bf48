"""Downloads media within a time limit, and only from allowed addresses."""

import asyncio
import socket
import string
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar
from urllib.parse import quote, urljoin, urlsplit

import aiohttp
from yarl import URL

from chiasm_core.errors import RequestError
from chiasm_core.settings import Api
from chiasm_gateway.media.sources.addresses import AllowedHosts

HEADERS = {
    "User-Agent": "Mozilla/5.0 (compatible; Chiasm image fetcher)",
    "Accept": "image/*,*/*;q=0.8",
    "Accept-Encoding": "identity",
}
REDIRECTS = (301, 302, 303, 307, 308)
MAX_REDIRECTS = 10
MAX_URL = 2**16

T = TypeVar("T")


class NotAllowed(OSError):
    """An address is not allowed. As this is an OSError, aiohttp then tries the host's other addresses."""


class Download:
    """The body of an HTTP response, and the deadline for reading it."""

    def __init__(self, reply: aiohttp.ClientResponse, deadline: asyncio.Timeout) -> None:
        self.content = reply.content
        self.size = reply.content_length or 0  # 0 if the host does not say
        self.deadline = deadline
        self.head = b""

    async def peek(self, count: int) -> bytes:
        while len(self.head) < count and (chunk := await self.content.read(count - len(self.head))):
            self.head += chunk
        return self.head

    async def chunks(self) -> AsyncIterator[bytes]:
        yield self.head
        async for chunk in self.content.iter_chunked(2**18):
            yield chunk

    def extend_deadline(self, seconds: float) -> None:
        if (when := self.deadline.when()) and not self.deadline.expired():
            self.deadline.reschedule(when + seconds)


class Fetcher:
    def __init__(self, settings: Api) -> None:
        self.settings = settings
        self.allowed = AllowedHosts(settings.allowed_media_hosts)
        # c-ares resolves without threads. A few stalled look-ups would fill a thread pool.
        self.resolver = aiohttp.AsyncResolver()
        self.guarded = self._session(self._guarded_socket)
        self.trusting = self._session(None)

    def _session(self, socket_factory: aiohttp.SocketFactoryType | None) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            # No limit on connections, since stalled downloads would use it up.
            connector=aiohttp.TCPConnector(limit=0, resolver=self.resolver, socket_factory=socket_factory),
            headers=HEADERS,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
            max_field_size=MAX_URL,
        )

    def _guarded_socket(self, target: aiohttp.AddrInfoType) -> socket.socket:
        """Check the resolved address just before connecting, so that no spelling or DNS answer evades it."""
        family, kind, protocol, _, address = target
        if not self.allowed.admits_address(str(address[0])):
            raise NotAllowed
        return socket.socket(family, kind, protocol)

    async def fetch(self, link: str, what: str, receive: Callable[[Download], Awaitable[T]]) -> T:
        """Follow redirects to the file, and return what `receive` makes of it. Errors call it `what`."""
        host = "the host"
        try:
            async with asyncio.timeout(self.settings.fetch_seconds) as deadline:
                for _ in range(MAX_REDIRECTS + 1):
                    url = parse(link)
                    host = str(url.raw_host)[:255]
                    session = self.trusting if self.allowed.admits_name(url) else self.guarded
                    async with session.get(url, allow_redirects=False) as reply:
                        if reply.status in (200, 203):
                            return await receive(Download(reply, deadline))
                        if reply.status not in REDIRECTS or "Location" not in reply.headers:
                            cause = f"{host} answered HTTP {reply.status}"
                            break
                        link = urljoin(str(url), reply.headers["Location"])
                else:
                    cause = f"it redirects more than {MAX_REDIRECTS} times"
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError) as error:
            cause = self._explain(error, host)
        raise RequestError(f"the {what} could not be fetched: {cause}. Check the URL, or send a data URL.")

    def _explain(self, error: Exception, host: str) -> str:
        """Describe a failure without aiohttp's message, which holds the URL and so perhaps a signature."""
        match error:
            case TimeoutError():
                return f"{host} took more than {self.settings.fetch_seconds:g} s (--fetch-seconds)"
            case aiohttp.ClientConnectorDNSError():
                return f"the name {host} was not found"
            case aiohttp.ClientSSLError():
                return f"the TLS certificate or handshake of {host} is not valid"
            case aiohttp.ClientConnectorError(os_error=NotAllowed()):
                return f"{host} is not a public address, and is not in --allowed-media-hosts"
            case aiohttp.ClientConnectorError():
                return f"{host} could not be reached"
            case ValueError():
                return "its URL, or one that it redirects to, is not a valid http(s) URL"
        return f"the answer from {host} was cut off or malformed"

    async def close(self) -> None:
        await self.guarded.close()
        await self.trusting.close()
        await self.resolver.close()


def parse(link: str) -> URL:
    """Parse a URL and escape as little as possible, because a signature covers its exact path and query."""
    if len(link) > MAX_URL:
        raise ValueError("The URL is too long.")
    parts = urlsplit(link.strip())
    origin = URL(f"{parts.scheme}://{parts.netloc}")
    if origin.scheme not in ("http", "https") or not origin.raw_host:
        raise ValueError("The URL names no web host.")
    path, query = (quote(part, string.punctuation, errors="surrogateescape") for part in parts[2:4])
    return URL.build(
        scheme=origin.scheme, authority=origin.raw_authority, path=path, query_string=query, encoded=True
    )
