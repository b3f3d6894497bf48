"""Finds the requests that bring decoders down, and refuses them for a while."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import replace

import msgspec

from chiasm_core.errors import Unprocessable
from chiasm_core.protocol.keys import digest
from chiasm_core.protocol.messages import GenerateRequest
from chiasm_core.store import MemoryStore

REPLAYS = 2  # with no token gained, before a request is held to be what brings its decoders down
BAN_SECONDS = 600


def signature(request: GenerateRequest) -> str:
    """Names a request, whatever its seed."""
    unseeded = replace(request, sampling=replace(request.sampling, seed=0), request_id="")
    return digest("request", msgspec.msgpack.encode(unseeded))


class Blame:
    def __init__(self) -> None:
        self.banned = MemoryStore(2**20, BAN_SECONDS)
        self.last_replay = asyncio.Lock()

    async def check(self, name: str, crashes: int, until_first_token: AsyncExitStack) -> None:
        """Call before each attempt, with the decoders that ended under it since its latest token."""
        if crashes == REPLAYS:  # one at a time, so that no bystander shares the culprit's last step
            await until_first_token.enter_async_context(self.last_replay)
        if crashes > REPLAYS:
            await self.banned.put({name: b""})
        if name in self.banned:
            raise Unprocessable(f"This request brought down {REPLAYS + 1} decoders, so it is not run again.")
