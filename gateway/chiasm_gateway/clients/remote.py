"""The HTTP client of one encoder or decoder."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from typing import TypeVar

import aiohttp
import msgspec

from chiasm_core.errors import Overloaded, ReplicaLost, RequestError, Unprocessable
from chiasm_core.protocol.messages import (
    EmbeddingsFrame,
    EncodeRequest,
    GenerateOutput,
    GenerateRequest,
    LoadAdapter,
    MatchRequest,
    MatchResponse,
    ReplicaStatus,
    TileKeys,
)
from chiasm_core.protocol.wire import download_embeddings
from chiasm_core.tasks import Interrupted, unless
from chiasm_core.telemetry import onward_headers

T = TypeVar("T")

OUTPUT = msgspec.json.Decoder(GenerateOutput)
# These statuses are passed on to the client. Any other failure is the replica's, and another is tried.
REFUSALS = {kind.status: kind for kind in (RequestError, Unprocessable, Overloaded)}


class RemoteService:
    """Implements EncoderApi and DecoderApi. Calls have no timeout: `abort_calls` ends them if probes fail."""

    def __init__(self, url: str, session: aiohttp.ClientSession, probe_seconds: float) -> None:
        self.url = url
        self.session = session
        self.probe_seconds = probe_seconds
        self.aborted = asyncio.Event()
        self.responses: set[aiohttp.ClientResponse] = set()

    async def status(self) -> ReplicaStatus:
        try:
            async with self.session.get(self.url + "/ready") as response:
                await raise_for_status(response)
                return msgspec.json.decode(await response.read(), type=ReplicaStatus)
        except (aiohttp.ClientError, msgspec.DecodeError) as error:
            raise ReplicaLost(str(error) or type(error).__name__) from error

    async def load_adapter(self, request: LoadAdapter) -> ReplicaStatus:
        return await self._call("/load_adapter", request, ReplicaStatus)

    async def encode(self, request: EncodeRequest) -> TileKeys:
        return await self._call("/encode", request, TileKeys)

    async def find(self, tiles: TileKeys) -> TileKeys:
        return await self._call("/find", tiles, TileKeys)

    async def pause(self, nothing: TileKeys) -> TileKeys:
        return await self._call("/pause", nothing, TileKeys)

    def embeddings(self, tiles: TileKeys) -> AsyncGenerator[EmbeddingsFrame, None]:
        headers = {**self.session.headers, **onward_headers()}
        return download_embeddings(self.url, tiles, headers, self.probe_seconds)

    async def match(self, request: MatchRequest) -> MatchResponse:
        return await self._call("/match", request, MatchResponse)

    @asynccontextmanager
    async def generate(self, request: GenerateRequest) -> AsyncIterator[AsyncIterator[GenerateOutput]]:
        async with self._post("/generate", request) as response, aclosing(read_outputs(response)) as outputs:
            yield outputs

    def abort_calls(self) -> None:
        self.aborted.set()
        self.aborted = asyncio.Event()
        for response in self.responses:
            response.close()

    async def _call(self, path: str, message: object, answer: type[T]) -> T:
        async with self._post(path, message) as response:
            return msgspec.msgpack.decode(await response.read(), type=answer)

    @asynccontextmanager
    async def _post(self, path: str, message: object) -> AsyncIterator[aiohttp.ClientResponse]:
        async def post() -> aiohttp.ClientResponse:
            body = aiohttp.BytesPayload(msgspec.msgpack.encode(message))
            request = self.session.post(self.url + path, data=body, headers=onward_headers())
            return await held.enter_async_context(request)  # closed even if the caller leaves as it arrives

        try:
            async with AsyncExitStack() as held:
                response = await unless(self.aborted.wait(), post())
                self.responses.add(response)
                held.callback(self.responses.remove, response)
                await raise_for_status(response)
                yield response
        except (aiohttp.ClientError, msgspec.DecodeError, Interrupted, TimeoutError) as error:
            raise ReplicaLost(str(error) or type(error).__name__) from error


async def raise_for_status(response: aiohttp.ClientResponse) -> None:
    if response.status == 200:
        return
    try:
        error = msgspec.json.decode(await response.read())["error"]
        message, code = error["message"], error["code"]
    except (msgspec.DecodeError, KeyError, TypeError):
        raise ReplicaLost(f"HTTP {response.status}") from None
    raise REFUSALS.get(response.status, ReplicaLost)(message, code=code)


async def read_outputs(response: aiohttp.ClientResponse) -> AsyncGenerator[GenerateOutput, None]:
    rest = bytearray()
    async for data in response.content.iter_any():
        rest += data
        if b"\n" not in data:  # a line of vectors may span many reads
            continue
        *lines, rest = rest.split(b"\n")
        for line in lines:
            output = OUTPUT.decode(line)
            if output.finish:
                with suppress(aiohttp.ClientError):
                    await response.read()  # to its end, so that the connection can be reused
            yield output
