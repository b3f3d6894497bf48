"""What an encoder and a decoder offer. The services implement these, and so does the gateway's HTTP client.

Every method raises ReplicaLost if the replica has failed, and another RequestError if the request is refused.
"""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import Protocol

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


class ReplicaApi(Protocol):
    async def status(self) -> ReplicaStatus: ...

    async def load_adapter(self, request: LoadAdapter) -> ReplicaStatus: ...


class EncoderApi(ReplicaApi, Protocol):
    async def encode(self, request: EncodeRequest) -> TileKeys:
        """Waits until every tile has embeddings. Returns those that the tower ran on for this call."""

    async def find(self, tiles: TileKeys) -> TileKeys:
        """The tiles whose embeddings this encoder can give with neither Redis nor more pixels."""

    async def pause(self, nothing: TileKeys) -> TileKeys:
        """Holds back background tiles until the call is cancelled, for at most --send-seconds."""

    def embeddings(self, tiles: TileKeys) -> AsyncGenerator[EmbeddingsFrame, None]:
        """A frame that lists the tiles whose pixels are needed, then each tile's embeddings in order."""


class DecoderApi(ReplicaApi, Protocol):
    async def match(self, request: MatchRequest) -> MatchResponse: ...

    def generate(
        self, request: GenerateRequest
    ) -> AbstractAsyncContextManager[AsyncIterator[GenerateOutput]]:
        """Entering admits the sequence and leaving aborts it. If the engine dies, the outputs end early."""
