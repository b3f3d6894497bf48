"""Reads a content part's file from an upload, a download, the server's disk or a data URL.

Images and PDFs are read into memory. A video stays on disk, unless it came in the request's body.
"""

import asyncio
import hashlib
import io
import os
import re
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, aclosing, suppress
from dataclasses import dataclass, field
from typing import IO, Any

from chiasm_core.budget import Budget
from chiasm_core.errors import RequestError, TooLarge, Unavailable
from chiasm_core.settings import Api
from chiasm_gateway.access import ApiKeys
from chiasm_gateway.admission import RequestContext
from chiasm_gateway.conversation import Attachment
from chiasm_gateway.media.files import Files
from chiasm_gateway.media.formats import HEAD_BYTES, is_video, mistake_in_video
from chiasm_gateway.media.sources import data_urls
from chiasm_gateway.media.sources.fetch import Download, Fetcher
from chiasm_gateway.media.sources.local import open_local

Charge = Callable[[int], None]  # charges bytes to the request's budget before they are held, and may raise
OpenFile = tuple[IO[bytes], int]  # a file, and the offset of the video in it

SCHEME = re.compile(r"\s{0,64}([a-z][a-z0-9+.-]{1,15}):", re.IGNORECASE)
INLINE_CHARACTERS = 4 * 2**20  # up to this, clean base64 decodes in about the time of a hand-off to a thread
MIN_VIDEO_BYTES_PER_SECOND = 2**20  # a video that downloads this fast never times out


@dataclass(eq=False)
class VideoFile:
    name: str  # equal names mean equal bytes
    size: int
    file: OpenFile | Callable[[], Awaitable[OpenFile]]
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def open(self) -> OpenFile:
        """Open the file until the request ends. A request whose frames are all cached never calls this."""
        async with self.lock:
            if callable(self.file):
                self.file = await self.file()
            return self.file


class SourceReader:
    def __init__(self, settings: Api, files: Files) -> None:
        self.settings = settings
        self.files = files
        self.fetcher = Fetcher(settings)
        tenants = ApiKeys(settings.api_key).tenants
        self.disk = Budget(settings.video_disk_bytes, "bytes of videos on its disk", tenants)

    async def read(self, part: Attachment, ctx: RequestContext, charge: Charge) -> VideoFile | bytes:
        """Return a video as a file and anything else as bytes. Bytes from outside the body are charged."""
        scheme = found[1].lower() if (found := SCHEME.match(part.source)) else None
        if part.uploaded:
            return await self._uploaded(part, ctx, charge)
        if scheme in ("http", "https"):
            return await self._downloaded(part, ctx, charge)
        if scheme == "file":
            return await self._local(part, ctx, charge)
        if scheme == "data" or (not scheme and data_urls.is_base64_image(part.source)):
            return await self._inline(part, ctx)
        raise RequestError(
            f"{f'{scheme}: URLs are not read' if scheme else 'this is not a URL'}. Send an http(s) URL, or "
            f"the file itself as data:{'video/mp4' if part.video else 'image/png'};base64,<the base64>. "
            "A path on the server needs a file:// URL and --allowed-media-path."
        )

    async def _inline(self, part: Attachment, ctx: RequestContext) -> VideoFile | bytes:
        async def chunks() -> AsyncIterator[bytes]:
            yield data

        quick = len(part.source) <= INLINE_CHARACTERS and data_urls.decode_clean(part.source)
        data = quick or await asyncio.to_thread(data_urls.decode, part.source)
        if not self._check(part, data[:HEAD_BYTES], len(data)):
            return data
        digest = (await asyncio.to_thread(hashlib.sha256, data)).hexdigest()
        return VideoFile(digest, len(data), lambda: self._spool(chunks(), ctx))

    async def _uploaded(self, part: Attachment, ctx: RequestContext, charge: Charge) -> VideoFile | bytes:
        files, tenant, where = self.files, ctx.tenant, part.where
        file = await files.describe(tenant, part.source, where)

        async def open_or_copy() -> OpenFile:
            if files.is_local:
                opened, start = await files.open(tenant, file, where)
                return ctx.held.enter_context(opened), start
            async with aclosing(files.pieces(tenant, file, where)) as chunks:
                return await self._spool(chunks, ctx)

        if (part.video or part.document) and holds_video(
            part, await files.head(tenant, file, HEAD_BYTES, where)
        ):
            self._check_size(file.bytes, video=True)
            return VideoFile(file.id, file.bytes, open_or_copy)
        charge(file.bytes)
        return await files.read(tenant, file, where)

    async def _downloaded(self, part: Attachment, ctx: RequestContext, charge: Charge) -> VideoFile | bytes:
        async def hashed(download: Download, hasher: Any) -> AsyncIterator[bytes]:
            async for chunk in download.chunks():
                download.extend_deadline(len(chunk) / MIN_VIDEO_BYTES_PER_SECOND)
                hasher.update(chunk)
                yield chunk

        async def receive(download: Download) -> VideoFile | bytes:
            head = await download.peek(HEAD_BYTES) if part.video or part.document else b""
            if self._check(part, head, download.size):
                spooled = await self._spool(hashed(download, hasher := hashlib.sha256()), ctx)
                return VideoFile(hasher.hexdigest(), spooled[0].tell(), spooled)
            body = io.BytesIO()
            async for chunk in download.chunks():
                self._check_size(body.tell() + len(chunk), video=False, bound="at least ")
                charge(len(chunk))
                body.write(chunk)
            return body.getvalue()

        what = "video" if part.video else "file" if part.document else "image"
        return await self.fetcher.fetch(part.source, what, receive)

    async def _local(self, part: Attachment, ctx: RequestContext, charge: Charge) -> VideoFile | bytes:
        def read() -> tuple[IO[bytes], os.stat_result, bytes]:
            file = stack.enter_context(open_local(part.source, self.settings.allowed_media_path))
            return file, os.fstat(file.fileno()), os.pread(file.fileno(), HEAD_BYTES, 0)

        with ExitStack() as stack:
            file, stat, head = await asyncio.to_thread(read)
            if not self._check(part, head, stat.st_size):
                charge(stat.st_size)
                return await asyncio.to_thread(file.read, stat.st_size)
            ctx.held.enter_context(stack.pop_all())
        # No program can change a file and keep its ctime, so a long recording need not be hashed.
        name = repr((file.name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
        return VideoFile(name, stat.st_size, (file, 0))

    def _check(self, part: Attachment, head: bytes, size: int) -> bool:
        """Return whether the file is a video, and refuse it if it is too large for its kind."""
        self._check_size(size, video := holds_video(part, head))
        return video

    def _check_size(self, size: int, video: bool, bound: str = "") -> None:
        limit = int(self.settings.max_video_bytes if video else self.settings.max_image_bytes)
        if size > limit:
            what, flag = ("video", "--max-video-bytes") if video else ("image file", "--max-image-bytes")
            message = f"the {what} has {bound}{size:,} bytes, and the limit is {limit:,} ({flag})."
            raise (RequestError if video else TooLarge)(message, code=TooLarge.code)

    async def _spool(self, chunks: AsyncIterator[bytes], ctx: RequestContext) -> OpenFile:
        """Write a video to an unnamed temporary file, which disappears when the request ends."""

        def write(chunk: bytes) -> None:
            try:
                file.write(chunk)
                file.flush()
            except OSError as error:
                raise Unavailable(
                    f"The gateway cannot keep a video on its disk: {error.strerror}."
                ) from error

        charge = ctx.held.enter_context(self.disk.account(ctx.tenant))
        file = tempfile.TemporaryFile()  # noqa: SIM115
        ctx.held.callback(close_quietly, file)
        async for chunk in chunks:
            self._check_size(file.tell() + len(chunk), video=True, bound="at least ")
            charge(len(chunk))
            await asyncio.to_thread(write, chunk)
        return file, 0


def holds_video(part: Attachment, head: bytes) -> bool:
    """A video part must hold a video, a `file` part may, and an image part never does."""
    if part.video and (mistake := mistake_in_video(head)):
        raise RequestError(mistake)
    return part.video or (part.document and is_video(head))


def close_quietly(file: IO[bytes]) -> None:
    with suppress(OSError):  # on a full disk, closing retries the last write
        file.close()
