"""Where stored responses are kept: in Redis, or else in the memory of the gateway that gave each."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import aiohttp
import msgspec

from chiasm_core.errors import Unavailable
from chiasm_core.protocol.keys import digest
from chiasm_core.protocol.wire import SECRET_HEADER
from chiasm_core.settings import Api, GatewaySettings
from chiasm_core.store import MemoryStore, RedisStore
from chiasm_core.tasks import together

SIBLING_PATH = "/sibling/responses"
REDIS_DOWN = "The Redis that holds stored responses (--redis-url) does not answer. Try again shortly."


@dataclass(frozen=True)
class SiblingCall:
    """Reads or deletes entries in the memory of another gateway of the same `chiasm serve`."""

    tenant: str
    names: list[str]
    deletes: bool = False


def redis_key(tenant: str, name: str) -> str:
    return digest(["stored response", tenant, name])


class ResponseStore:
    """Entries by tenant and name. Each expires --stored-response-seconds after it was last read."""

    def __init__(self, settings: Api, num_tenants: int) -> None:
        seconds, share = settings.stored_response_seconds, settings.stored_response_bytes // num_tenants
        self.settings = settings
        self.redis = RedisStore(settings.redis_url, seconds) if settings.redis_url else None
        # A cache for each tenant, so that one cannot evict another's conversations.
        self.memory: defaultdict[str, MemoryStore] = defaultdict(lambda: MemoryStore(share, seconds))
        self.sibling_ports: set[int] = set()
        if isinstance(settings, GatewaySettings):
            self.sibling_ports = {port for port in settings.sibling_ports if port != settings.own_port}

    async def close(self) -> None:
        if self.redis:
            await self.redis.close()

    async def put(self, tenant: str, entries: Mapping[str, bytes]) -> None:
        if self.redis:
            await self.redis.put({redis_key(tenant, name): value for name, value in entries.items()})
        else:
            await self.memory[tenant].put(entries)

    async def get(self, tenant: str, names: list[str]) -> dict[str, bytes]:
        """The entries that exist. If it cannot be known whether one does, this raises Unavailable."""
        if self.redis:
            by_key = {redis_key(tenant, name): name for name in names}
            found = await self.redis.get(by_key)
            if len(found) < len(by_key) and self.redis.is_down:
                raise Unavailable(REDIS_DOWN)
            return {by_key[key]: value for key, value in found.items()}
        found = await self.answer(SiblingCall(tenant, names))
        if missing := [name for name in names if name not in found]:
            found |= await self._ask_siblings(SiblingCall(tenant, missing))
        return found

    async def delete(self, tenant: str, names: list[str]) -> None:
        if not self.redis:
            await self.answer(call := SiblingCall(tenant, names, deletes=True))
            await self._ask_siblings(call)
        elif not await self.redis.delete([redis_key(tenant, name) for name in names]):
            raise Unavailable(REDIS_DOWN)

    async def answer(self, call: SiblingCall) -> dict[str, bytes]:
        """Serves a call from this gateway's own memory."""
        if call.tenant not in self.memory:
            return {}
        if call.deletes:
            for name in call.names:
                self.memory[call.tenant].entries.pop(name, None)
        return await self.memory[call.tenant].get(call.names)

    async def _ask_siblings(self, call: SiblingCall) -> dict[str, bytes]:
        async def ask(port: int) -> dict[str, bytes]:
            url, body = f"http://127.0.0.1:{port}{SIBLING_PATH}", msgspec.msgpack.encode(call)
            try:
                async with aiohttp.request(
                    "POST", url, data=body, headers=headers, timeout=timeout, raise_for_status=True
                ) as response:
                    return msgspec.msgpack.decode(await response.read(), type=dict[str, bytes])
            except aiohttp.ClientConnectorError:  # it has exited, and its memory is gone
                return {}
            except (aiohttp.ClientError, TimeoutError) as error:
                raise Unavailable("A gateway that may hold this response does not answer.") from error

        headers = {SECRET_HEADER: self.settings.secret or ""}
        timeout = aiohttp.ClientTimeout(self.settings.send_seconds)
        answers = await together(map(ask, self.sibling_ports))
        return {name: value for answer in answers for name, value in answer.items()}
