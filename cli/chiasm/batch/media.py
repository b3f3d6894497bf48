"""Makes a job for each image, PDF, video or page in a folder, from --prompt and --json-schema."""

import asyncio
import hashlib
import os
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from functools import cache, partial
from pathlib import Path

from chiasm import content_parts
from chiasm.batch.jobs import CHAT, InvalidJob, Job, Prepare, page_id
from chiasm.batch.schemas import read_schema
from chiasm.client import Client, Json, UnreadableInput
from chiasm.client_settings import BatchSettings
from chiasm.content_parts import (
    PDF,
    VIDEO,
    attach,
    data_url,
    file_part,
    image_part,
    media_type_at,
    video_part,
)

# Files that file managers, archivers and network drives leave behind, besides names that start with a dot.
IGNORED_NAMES = {"__macosx", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}
# TypeScript also uses .ts and .mts, so those files are videos only if their bytes say so.
MEDIA_SUFFIXES = {".pdf", *content_parts.IMAGE_SUFFIXES, *content_parts.VIDEO_SUFFIXES} - {".mts", ".ts"}


def is_media(path: Path) -> bool:
    """Go by the suffix first, so that a damaged file or a dead link is reported and not skipped."""
    if os.path.exists(path) and not os.path.isfile(path):  # noqa: PTH110, PTH113
        return False  # reading a pipe would block
    if path.suffix.lower() in (".json", ".jsonl"):  # a request may quote a PDF's signature
        return False
    return path.suffix.lower() in MEDIA_SUFFIXES or media_type_at(path) is not None


def walk(folder: Path) -> Iterator[Path | OSError]:
    """Yield every file, sorted by name. Links to folders are not followed, since they may form a cycle."""
    try:
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
    except OSError as error:
        yield error
        return
    for entry in entries:
        if not entry.name.startswith(".") and entry.name.lower() not in IGNORED_NAMES:
            yield from walk(Path(entry)) if entry.is_dir(follow_symlinks=False) else [Path(entry)]


def relative_name(path: Path, folder: Path) -> str:
    return os.fsencode(path.relative_to(folder).as_posix()).decode(errors="backslashreplace")


def sha256_of(path: Path) -> str:
    with content_parts.open_input(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class MediaJobs:
    def __init__(self, settings: BatchSettings, model: str) -> None:
        self.settings = settings
        self.schema = read_schema(settings.json_schema) if settings.json_schema else None
        self.fields: Json = {"model": model}
        if self.schema is not None:
            json_schema = {"name": "answer", "schema": self.schema}
            self.fields["response_format"] = {"type": "json_schema", "json_schema": json_schema}

    def find(self) -> tuple[list[Job | InvalidJob], list[str]]:
        """Return the jobs, and the names of the files that were skipped because they are not media."""
        source = self.settings.input
        folder, found = (source, walk(source)) if source.is_dir() else (source.parent, iter([source]))
        jobs: list[Job | InvalidJob] = []
        skipped = []
        for entry in found:
            path = Path(entry.filename) if isinstance(entry, OSError) else entry
            name = relative_name(path, folder)
            if isinstance(entry, OSError):
                jobs.append(InvalidJob(None, name, f"cannot list it: {entry.strerror}"))
            elif not is_media(path):
                skipped.append(name)
            else:
                jobs += self.jobs_of(path, name)
        return jobs, skipped

    def jobs_of(self, path: Path, name: str) -> list[Job | InvalidJob]:
        if (kind := media_type_at(path)) == VIDEO:
            return [self._video_job(path, name)]
        if self.settings.per_page and kind in (PDF, "image/tiff"):
            return self._page_jobs(path, name)
        return [self._job(name, partial(file_part, path, self.settings))]

    def _video_job(self, path: Path, name: str) -> Job:
        @asynccontextmanager
        async def upload(client: Client) -> AsyncIterator[Json]:
            async with attach(path, self.settings, client) as part:
                yield self._body(part)

        fields = self.settings.video_fields
        return self._job(name, lambda: video_part(sha256=sha256_of(path), **fields), upload)

    def _page_jobs(self, path: Path, name: str) -> list[Job | InvalidJob]:
        from chiasm.batch.pages import count_pages, page_text, render_page  # these need the `gateway` extra

        settings, digest = self.settings, cache(partial(sha256_of, path))

        def hashed_part() -> Json:
            edge = {"edge": settings.max_page_edge} if settings.max_page_edge else {}
            return image_part(f"sha256:{digest()}", settings.detail) | {"dpi": settings.pdf_dpi} | edge

        @asynccontextmanager
        async def render(index: int, client: Client) -> AsyncIterator[Json]:
            png = await asyncio.to_thread(render_page, path, index, settings)
            body, text = self._body(image_part(data_url("image/png", png), settings.detail)), ""
            if client.is_chiasm:  # other servers may refuse a prediction, or bill for it
                text = await asyncio.to_thread(page_text, path, index)
            yield {"prediction": {"type": "content", "content": text}} | body if text else body

        try:
            pages = range(count_pages(path, settings))
        except UnreadableInput as error:
            return [InvalidJob(name, name, str(error))]
        return [self._job(name, hashed_part, partial(render, index), page=index + 1) for index in pages]

    def _job(self, name: str, part: Callable[[], Json], prepare: Prepare | None = None, page: int = 0) -> Job:
        custom_id = page_id(name, page) if page else name
        labels = {"file": name} | ({"page": str(page or "")} if self.settings.per_page else {})
        return Job(custom_id, custom_id, CHAT, lambda: self._body(part()), labels, self.schema, prepare)

    def _body(self, part: Json) -> Json:
        return content_parts.chat_body(self.settings.prompt or "", [part], self.settings) | self.fields
