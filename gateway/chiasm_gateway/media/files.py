"""Uploaded files, in a folder or an object store. docs/api.md describes the stored format."""

import asyncio
import functools
import hashlib
import io
import itertools
import logging
import os
import re
import secrets
import shutil
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, BinaryIO, TypeVar

import fsspec
import msgspec
from fsspec.implementations.local import LocalFileSystem

from chiasm_core.errors import NotFound, RequestError, SetupError, Unavailable

log = logging.getLogger(__name__)

T = TypeVar("T")
FORMAT = "v1"
ID = re.compile(r"file-[0-9a-f]{32}")  # the time, so that ids sort by age, then random digits
HEADER_BYTES = 4096  # the longest that a file's line of metadata can be
NAME_CHARACTERS = 255
PIECE_BYTES = 4 * 2**20
# The objects that may lie beside a file: its content while that is written, and an empty one whose name says
# when the file expires, so that a listing finds expired files without reading them.
COMPANION = re.compile(
    r"(?P<id>file-(?P<created>[0-9a-f]{14})[0-9a-f]{18})\.(partial|expires-(?P<expires>\d+))"
)
ABANDONED_SECONDS = 6 * 3600  # after which a .partial can only be a killed gateway's


@dataclass(frozen=True)
class File:
    id: str
    filename: str
    purpose: str
    bytes: int
    created_at: int
    expires_at: int | None = None


class Files:
    """The store of uploads. A file's metadata and content are one object, so a write is atomic."""

    def __init__(self, url: str) -> None:
        try:
            # Other gateways write here too, and a cached listing would hide their files.
            self.fs, self.root = fsspec.url_to_fs(url, use_listings_cache=False)
        except Exception as error:
            raise SetupError(f"--files-url cannot be used: {error}") from error
        self.threads = ThreadPoolExecutor(8, "files")  # a slow store must not block other work

    async def put(
        self, tenant: str, filename: str, purpose: str, data: IO[bytes], lifetime: int | None = None
    ) -> File:
        """Store a file for `lifetime` seconds, or until it is deleted."""
        now = time.time_ns() // 1000
        created_at, size = now // 10**6, data.seek(0, os.SEEK_END)
        name = f"file-{now:014x}{secrets.token_hex(9)}"
        file = File(
            name, filename[:NAME_CHARACTERS], purpose, size, created_at, lifetime and created_at + lifetime
        )
        await self.call(lambda: self._write(self._folder(tenant), file, data))
        return file

    async def describe(self, tenant: str, name: str, where: str = "file_id") -> File:
        return await self._with_file(tenant, name, where, self._describe)

    async def read(self, tenant: str, file: File, where: str = "file_id") -> bytes:
        return b"".join([piece async for piece in self.pieces(tenant, file, where)])

    async def pieces(self, tenant: str, file: File, where: str = "file_id") -> AsyncGenerator[bytes, None]:
        """Yields the content in pieces. A missing or damaged file raises before the first one."""
        start = await self._content_start(tenant, file, where)
        end = start + file.bytes
        for offset in range(start, end, PIECE_BYTES):
            piece = functools.partial(self.fs.cat_file, start=offset, end=min(offset + PIECE_BYTES, end))
            yield await self._with_file(tenant, file.id, where, piece)

    async def head(self, tenant: str, file: File, count: int, where: str) -> bytes:
        start = await self._content_start(tenant, file, where)
        piece = functools.partial(self.fs.cat_file, start=start, end=start + min(count, file.bytes))
        head: bytes = await self._with_file(tenant, file.id, where, piece)
        return head

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    async def open(self, tenant: str, file: File, where: str) -> tuple[BinaryIO, int]:
        """Opens a file in a local store. Returns it with the offset at which its content starts."""
        start = await self._content_start(tenant, file, where)
        return await self._with_file(tenant, file.id, where, lambda path: Path(path).open("rb")), start

    async def delete(self, tenant: str, name: str) -> None:
        def remove(path: str) -> None:
            self.fs.info(path)  # object stores delete what is not there without complaint
            with suppress(RequestError):  # a damaged file can be deleted too
                if expires_at := self._describe(path).expires_at:
                    self._remove(f"{path}.expires-{expires_at}")
            self.fs.rm_file(path)

        await self._with_file(tenant, name, "file_id", remove)

    async def list(self, tenant: str, newest_first: bool, after: str, purpose: str, limit: int) -> list[File]:
        def files(folder: str) -> Iterator[File]:
            for name in sorted(self._sizes(folder), reverse=newest_first):
                if not after or (name < after if newest_first else name > after):
                    with suppress(FileNotFoundError, RequestError):  # deleted meanwhile, or damaged
                        yield self._describe(f"{folder}/{name}")

        wanted = (file for file in files(self._folder(tenant)) if purpose in ("", file.purpose))
        return await self.call(lambda: list(itertools.islice(wanted, limit)))

    async def sizes(self, tenant: str) -> dict[str, int]:
        """The stored size of each of the tenant's files, by id."""
        return await self.call(lambda: self._sizes(self._folder(tenant)))

    async def sweep_hourly(self) -> None:
        """Remove expired and abandoned files, also for tenants who never list or upload again."""

        def sweep() -> None:
            with suppress(FileNotFoundError):
                for folder in self.fs.ls(f"{self.root.rstrip('/')}/{FORMAT}", detail=False):
                    self._sizes(folder)

        while True:
            with suppress(Unavailable):  # it has been logged
                await self.call(sweep)
            await asyncio.sleep(3600)

    async def _content_start(self, tenant: str, file: File, where: str) -> int:
        def find(path: str) -> int:
            start = len(self._header(path)) + 1
            if self.fs.size(path) != start + file.bytes:
                raise RequestError("the stored file is damaged. Upload it again.", where)
            return start

        return await self._with_file(tenant, file.id, where, find)

    def _sizes(self, folder: str) -> dict[str, int]:
        """List a tenant's files, and remove those that have expired or were abandoned half written."""
        try:
            entries = self.fs.ls(folder, detail=True)
        except FileNotFoundError:
            return {}
        sizes = {entry["name"].rpartition("/")[2]: entry["size"] for entry in entries}
        for found in filter(None, map(COMPANION.fullmatch, list(sizes))):
            if found["expires"] and int(found["expires"]) <= time.time():
                sizes.pop(found["id"], None)
                self._remove(f"{folder}/{found['id']}", f"{folder}/{found[0]}")
            elif (
                not found["expires"] and int(found["created"], 16) / 10**6 + ABANDONED_SECONDS <= time.time()
            ):
                self._remove(f"{folder}/{found[0]}")
        return {name: size for name, size in sizes.items() if ID.fullmatch(name)}

    def _remove(self, *paths: str) -> None:
        for path in paths:
            with suppress(FileNotFoundError):  # another gateway removed it first
                self.fs.rm_file(path)

    def _folder(self, tenant: str) -> str:
        return f"{self.root.rstrip('/')}/{FORMAT}/{hashlib.sha256(tenant.encode()).hexdigest()}"

    def _write(self, folder: str, file: File, data: IO[bytes]) -> None:
        partial = f"{folder}/{file.id}.partial"
        if self.is_local:
            Path(folder).mkdir(0o700, parents=True, exist_ok=True)
        else:
            self.fs.makedirs(folder, exist_ok=True)
        try:
            if file.expires_at:
                self.fs.pipe_file(f"{folder}/{file.id}.expires-{file.expires_at}", b"")
            with self.fs.open(partial, "wb") as stream:
                stream.write(msgspec.json.encode(file) + b"\n")
                data.seek(0)
                shutil.copyfileobj(data, stream, PIECE_BYTES)
                stream.flush()
                with suppress(io.UnsupportedOperation, AttributeError):  # only a local file has a descriptor
                    os.fsync(stream.fileno())
            self.fs.mv(partial, f"{folder}/{file.id}")
        except Exception:
            with suppress(Exception):
                self.fs.rm_file(partial)
            raise

    def _header(self, path: str) -> bytes:
        head: bytes = self.fs.cat_file(path, start=0, end=HEADER_BYTES)
        return head.partition(b"\n")[0]

    def _describe(self, path: str) -> File:
        try:
            file = msgspec.json.decode(self._header(path), type=File)
        except ValueError:
            raise RequestError("The stored file is damaged. Delete it and upload it again.") from None
        if file.expires_at and file.expires_at <= time.time():
            raise FileNotFoundError(path)
        return file

    async def _with_file(self, tenant: str, name: str, where: str, work: Callable[[str], T]) -> T:
        def attempt() -> T:
            if ID.fullmatch(name):
                with suppress(FileNotFoundError):
                    return work(f"{self._folder(tenant)}/{name}")
            raise NotFound(f"this API key has no file {name[:80]!r}.", where, "file_not_found")

        return await self.call(attempt)

    async def call(self, work: Callable[[], T]) -> T:
        """Runs blocking work on the store in a thread. If the store fails, it raises Unavailable."""
        try:
            return await asyncio.wrap_future(self.threads.submit(work))
        except RequestError:
            raise
        except Exception as error:  # each fsspec driver has its own exceptions
            log.warning("The store of files (--files-url) failed: %r", error)
            raise Unavailable("The server cannot use its store of files (--files-url).") from error
