"""Caches the attachments that a client names with a `uuid`, so that later requests can omit the files."""

import asyncio
from collections.abc import Callable
from dataclasses import replace

import msgspec
import pybase64

from chiasm_core.errors import RequestError, TooLarge
from chiasm_core.protocol.keys import uuid_key
from chiasm_core.settings import Api, GatewaySettings
from chiasm_core.store import MemoryStore, Store
from chiasm_gateway.conversation import BY_NAME, Attachment, Chat
from chiasm_gateway.media.preprocessing import PlannedImage
from chiasm_gateway.media.sources import data_urls


class NamedMedia:
    """Keeps uuids per tenant even with --share-caches, because a guessed uuid would reveal a file."""

    def __init__(self, settings: Api, shared: Store | None) -> None:
        self.settings = settings
        # Without Redis, a gateway cannot learn that a sibling has moved a uuid, so it must remember none.
        self.disabled = not shared and isinstance(settings, GatewaySettings) and bool(settings.sibling_ports)
        self.store = shared or MemoryStore(settings.named_media_bytes, settings.cache_seconds)

    async def resolve(self, chat: Chat, tenant: str, charge: Callable[[int], None]) -> Chat:
        """Replace each part that has only a uuid with the attachment that was last sent under it."""
        if not (wanted := [part for part in chat.attachments if part.uuid and part.source == BY_NAME]):
            return chat
        known, total = files_by_uuid(chat), 0
        for part in wanted:
            if part.uuid not in known:
                known[part.uuid] = await self._find(uuid_key(tenant, chat.cache_salt, part.uuid), part)
            charge(size := len(known[part.uuid].source))
            if (total := total + size) > self.settings.max_body_bytes:
                limit = f"the limit is {self.settings.max_body_bytes} (--max-body-bytes)"
                raise TooLarge(
                    f"the files that uuids name have at least {total} bytes, and {limit}.", part.where
                )

        def filled(part: str | Attachment) -> str | Attachment:
            if isinstance(part, str) or not part.uuid or part.source != BY_NAME:
                return part
            sent = known[part.uuid]
            detail = sent.detail if part.detail == "auto" else part.detail
            options, pages = part.options.over(sent.options), part.pages or sent.pages
            return replace(sent, where=part.where, detail=detail, options=options, pages=pages)

        return replace(chat, messages=[replace(m, parts=[*map(filled, m.parts)]) for m in chat.messages])

    async def keep(self, chat: Chat, images: list[PlannedImage], tenant: str) -> None:
        """Store each attachment that came with a file and a uuid, replacing what that uuid named before."""
        if self.disabled:
            return
        files = {image.where: image.data for image in images}
        for uuid, part in files_by_uuid(chat).items():
            entry = await asyncio.to_thread(serialize, part, files.get(part.where, b""))
            await self.store.overwrite(uuid_key(tenant, chat.cache_salt, uuid), entry)

    async def _find(self, key: str, part: Attachment) -> Attachment:
        if not (found := await self.store.get([key])):
            cause = ", as several --gateways keep uuids only with --redis-url" if self.disabled else ""
            raise RequestError(
                f"the server holds nothing under the uuid {part.uuid[:100]!r}{cause}. Send the image again, "
                "with that uuid.",
                part.where,
                "media_not_found",
            )
        return msgspec.msgpack.decode(found[key], type=Attachment)


def files_by_uuid(chat: Chat) -> dict[str, Attachment]:
    return {part.uuid: part for part in chat.attachments if part.uuid and part.source != BY_NAME}


def serialize(part: Attachment, data: bytes) -> bytes:
    """Embed a download, because its URL may expire. A video is never in memory, so it keeps its URL."""
    if data and not part.uploaded and not data_urls.HEADER.match(part.source):
        part = replace(part, source="data:;base64," + pybase64.b64encode_as_string(data))
    return msgspec.msgpack.encode(part)
