"""A part's video as an open file. One that did not come in the request is never held in memory."""

import asyncio
import functools
import hashlib
import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from chiasm_core.budget import Budget
from chiasm_core.errors import RequestError, Unavailable
from chiasm_core.settings import Api
from chiasm_gateway.access import ApiKeys
from chiasm_gateway.admission import Ticket
from chiasm_gateway.conversation import Attachment
from chiasm_gateway.media.files import Files
from chiasm_gateway.media.images.fetch import Download, check_size
from chiasm_gateway.media.images.formats import HEAD_BYTES, is_video, mistake_in_video
from chiasm_gateway.media.images.sources import Sources, open_located, scheme_of

Charge = Callable[[int], None]
Opened = tuple[IO[bytes], int]  # a file, and where the video starts in it

DOWNLOAD_BYTES_A_SECOND = 2**20  # a video that comes this fast does not run out of time


@dataclass(eq=False)
class VideoFile:
    name: str  # the same name means the same bytes
    size: int
    opener: Callable[[], Awaitable[Opened]]
    opened: Opened | None = None
    opening: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def open(self) -> Opened:
        """It stays open until the request ends. A question about known frames never opens it."""
        async with self.opening:
            self.opened = self.opened or await self.opener()
        return self.opened


class VideoSources:
    def __init__(self, settings: Api, sources: Sources, files: Files) -> None:
        self.settings = settings
        self.sources = sources
        self.files = files
        tenants = ApiKeys(settings.api_key).tenants
        self.disk = Budget(settings.video_disk_bytes, "bytes of videos on its disk", tenants)

    async def read(self, part: Attachment, ticket: Ticket, charge: Charge) -> VideoFile | bytes:
        """The video. A `file` part that holds something else gives its bytes, for which it is charged."""
        if part.uploaded:
            return await self._uploaded(part, ticket, charge)
        if (scheme := scheme_of(part.source)) in ("http", "https"):
            return await self._downloaded(part, ticket, charge)
        if scheme == "file":
            return await self._local(part, ticket, charge)
        if scheme != "data" and part.video:
            raise RequestError(
                "this is not a URL that is read. Send an http(s) URL, or the file itself as "
                "data:video/mp4;base64,<the base64>. A path on the server needs a file:// URL and "
                "--allowed-media-path.",
                part.where,
            )
        if scheme != "data":
            return await self.sources.read(part.source, part.where, charge)
        return await self.of_bytes(await self.sources.decode(part.source, part.where), part, ticket)

    async def of_bytes(self, data: bytes, part: Attachment, ticket: Ticket) -> VideoFile | bytes:
        async def spool() -> Opened:
            async def whole() -> AsyncIterator[bytes]:
                yield data

            return await self._spool(whole(), part, ticket), 0

        if not self._is_video(part, data[:HEAD_BYTES], len(data)):
            check_size(len(data), self.settings, part.where)
            return data
        return VideoFile((await asyncio.to_thread(hashlib.sha256, data)).hexdigest(), len(data), spool)

    async def _uploaded(self, part: Attachment, ticket: Ticket, charge: Charge) -> VideoFile | bytes:
        files, tenant, where = self.files, ticket.tenant, part.where
        file = await files.describe(tenant, part.source, where)

        async def in_place_or_copied() -> Opened:
            if files.is_local:
                opened, start = await files.open(tenant, file, where)
                return ticket.held.enter_context(opened), start
            async with aclosing(files.pieces(tenant, file, where)) as pieces:
                return await self._spool(pieces, part, ticket), 0

        if self._is_video(part, await files.head(tenant, file, HEAD_BYTES, where), file.bytes):
            return VideoFile(file.id, file.bytes, in_place_or_copied)
        charge(file.bytes)
        return await files.read(tenant, file, where)

    async def _downloaded(self, part: Attachment, ticket: Ticket, charge: Charge) -> VideoFile | bytes:
        fetcher, hasher = self.sources.fetcher, hashlib.sha256()

        async def pieces(download: Download) -> AsyncIterator[bytes]:
            async for piece in download.pieces():
                download.extend(len(piece) / DOWNLOAD_BYTES_A_SECOND)
                hasher.update(piece)
                yield piece

        async def receive(download: Download) -> VideoFile | bytes:
            if not self._is_video(part, await download.peek(HEAD_BYTES), download.size):
                return await fetcher.body(download, part.where, charge)
            file = await self._spool(pieces(download), part, ticket)
            return VideoFile(hasher.hexdigest(), file.tell(), already((file, 0)))

        return await fetcher.fetch(part.source, part.where, "video" if part.video else "file", receive)

    async def _local(self, part: Attachment, ticket: Ticket, charge: Charge) -> VideoFile | bytes:
        def look(path: Path) -> tuple[IO[bytes], os.stat_result, bytes]:
            file = open_located(path)
            return file, os.fstat(file.fileno()), file.read(HEAD_BYTES) or b""

        async with self.sources.locate(part.source, part.where) as (path, _):
            file, status, head = await asyncio.to_thread(look, path)
        ticket.held.enter_context(file)
        if not self._is_video(part, head, status.st_size):
            return await self.sources.read(part.source, part.where, charge)
        # No program can change a file and keep its ctime, so a long recording need not be read to be named.
        name = repr((path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        return VideoFile(name, status.st_size, already((file, 0)))

    def _is_video(self, part: Attachment, head: bytes, size: int) -> bool:
        """Refuses a video that is too large, and a video part that holds something else."""
        if part.video and (mistake := mistake_in_video(head)):
            raise RequestError(mistake, part.where)
        if found := part.video or is_video(head):
            self._check_size(size, part.where)
        return found

    def _check_size(self, size: int, where: str, bound: str = "") -> None:
        if size > (limit := int(self.settings.max_video_bytes)):
            raise RequestError(
                f"the video has {bound}{size:,} bytes, and the limit is {limit:,} (--max-video-bytes).",
                where,
                "request_too_large",
            )

    async def _spool(self, pieces: AsyncIterator[bytes], part: Attachment, ticket: Ticket) -> IO[bytes]:
        """Into a file with no name, which goes when the request ends."""

        async def on_disk(work: Callable[[], object]) -> None:
            try:
                await asyncio.to_thread(work)
            except OSError as error:
                raise Unavailable(
                    f"The gateway cannot keep a video on its disk: {error.strerror}."
                ) from error

        charge = ticket.held.enter_context(self.disk.account(ticket.tenant))
        file = tempfile.TemporaryFile()  # noqa: SIM115
        ticket.held.callback(discard, file)
        async for piece in pieces:
            self._check_size(file.tell() + len(piece), part.where, "at least ")
            charge(len(piece))
            await on_disk(functools.partial(file.write, piece))
        await on_disk(file.flush)
        return file


def discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # on a full disk, closing tries the last write again
        file.close()


def already(opened: Opened) -> Callable[[], Awaitable[Opened]]:
    async def opener() -> Opened:
        return opened

    return opener
