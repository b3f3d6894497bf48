"""Identifies requests that crash decoders, and refuses them for a while."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import replace

import msgspec
from cachetools import TTLCache

from chiasm_core.errors import Unprocessable
from chiasm_core.protocol.keys import digest
from chiasm_core.protocol.messages import GenerateRequest

MAX_REPLAYS = 2  # after crashes with no token gained between them
BAN_SECONDS = 600


def signature(request: GenerateRequest) -> str:
    """A hash that is the same when a client sends the request again, whatever its seed."""
    unseeded = replace(request, sampling=replace(request.sampling, seed=0), request_id="")
    return digest("request", msgspec.msgpack.encode(unseeded))


class CrashGuard:
    def __init__(self) -> None:
        self.banned: TTLCache[str, None] = TTLCache(4096, BAN_SECONDS)
        self.last_replay = asyncio.Lock()

    async def check(self, signature: str, crashes: int, until_first_token: AsyncExitStack) -> None:
        """Call before each attempt, with the number of decoders that have crashed since its latest token."""
        # Last replays run one at a time, so that a request is not banned for another's crash.
        if crashes == MAX_REPLAYS:
            await until_first_token.enter_async_context(self.last_replay)
        if crashes > MAX_REPLAYS:
            self.banned[signature] = None
        if signature in self.banned:
            raise Unprocessable(
                f"This request brought down {MAX_REPLAYS + 1} decoders, so it is not run again."
            )
