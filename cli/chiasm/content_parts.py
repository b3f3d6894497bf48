"""Builds a chat completion request from a question and the files that it is about."""

import asyncio
import base64
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from io import BufferedReader
from pathlib import Path, PurePosixPath

from chiasm.client import Client, Json, UnreadableInput
from chiasm.client_settings import QuestionSettings
from chiasm_gateway.media.formats import format_of, is_video

IMAGE_SUFFIXES = set(".avif .bmp .gif .heic .heif .jfif .jpeg .jpg .png .tif .tiff .webp".split())  # noqa: SIM905
VIDEO_SUFFIXES = {
    *(".3g2", ".3gp", ".asf", ".avi", ".flv", ".m2t", ".m2ts", ".m4v", ".mkv", ".mov"),
    *(".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".vob", ".webm", ".wmv"),
}
PDF, VIDEO = "application/pdf", "video/mp4"  # any container is sent as video/mp4: servers read the bytes
HEAD = 4096  # the number of leading bytes from which a file's type is detected
INLINE_VIDEO_BYTES = 8 * 2**20  # a larger video is uploaded to /v1/files


def media_type(head: bytes, suffix: str = "") -> str | None:
    if name := format_of(head):
        return f"image/{name.lower()}"
    if is_video(head):
        return VIDEO
    if b"%PDF-" in head[:1024]:
        return PDF
    return VIDEO if suffix.lower() in VIDEO_SUFFIXES and b"\0" in head else None  # FFmpeg may know it


def media_type_at(path: Path) -> str | None:
    """The media type of a regular file. A pipe gives None, because it can be read only once."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return media_type(file.read(HEAD), path.suffix)
    return None


@contextmanager
def open_input(path: Path) -> Iterator[BufferedReader]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise UnreadableInput(f"cannot read {path}: {error.strerror}") from None


def check_size(data: bytes, name: object, settings: QuestionSettings) -> bytes:
    if len(data) > (limit := settings.max_file_bytes):
        raise UnreadableInput(f"{name} is larger than {limit.human_readable()} (--max-file-bytes)")
    return data


def read_file(path: Path, settings: QuestionSettings) -> bytes:
    with open_input(path) as file:
        return check_size(file.read(settings.max_file_bytes + 1), path, settings)


def data_url(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def image_part(url: str, detail: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def video_part(**fields: object) -> Json:
    return {"type": "video_url", "video_url": fields}


def url_part(url: str, settings: QuestionSettings) -> Json:
    """The content part for a URL. If its suffix is unknown, the server detects the type."""
    suffix = PurePosixPath(url.partition("?")[0]).suffix.lower()
    if suffix in IMAGE_SUFFIXES:
        return image_part(url, settings.detail)
    if suffix in VIDEO_SUFFIXES:
        return video_part(url=url, **settings.video_fields)
    return {"type": "file", "file": {"file_url": url} | settings.video_fields}


def inline_part(data: bytes, settings: QuestionSettings, suffix: str = "") -> Json:
    """The content part for a file's bytes. An unknown type is sent too, so that the server diagnoses it."""
    kind = media_type(data[:HEAD], suffix)
    url = data_url(kind or "application/octet-stream", data)
    if kind == PDF:
        return {"type": "file", "file": {"filename": "file.pdf", "file_data": url, "detail": settings.detail}}
    if kind == VIDEO or (not kind and suffix.lower() in VIDEO_SUFFIXES):
        return video_part(url=url, **settings.video_fields)
    return image_part(url, settings.detail)


def file_part(path: Path, settings: QuestionSettings) -> Json:
    return inline_part(read_file(path, settings), settings, path.suffix)


@asynccontextmanager
async def attach(path: Path, settings: QuestionSettings, client: Client) -> AsyncIterator[Json]:
    """Yield a file's content part. A large video is uploaded for the length of the block, not inlined."""
    inline_bytes = min(INLINE_VIDEO_BYTES, settings.max_file_bytes)
    if media_type_at(path) != VIDEO or path.stat().st_size <= inline_bytes:
        yield await asyncio.to_thread(file_part, path, settings)
        return
    with open_input(path) as file:
        async with client.uploaded(file, settings.upload_lifetime) as file_id:
            yield video_part(file_id=file_id, **settings.video_fields)


def chat_body(question: str, parts: list[Json], settings: QuestionSettings) -> Json:
    """`chiasm batch` hashes this body into result ids, so a change to it makes stored results stale."""
    # Files come first, so that another question about them hits the prefix cache.
    message = {"role": "user", "content": [*parts, {"type": "text", "text": question}]}
    system = [{"role": "system", "content": settings.system}] if settings.system else []
    body = {
        "messages": [*system, message],
        "max_tokens": settings.max_tokens,
        "temperature": settings.temperature,
    }
    optional = {"reasoning_effort": settings.reasoning_effort, "max_tiles": settings.max_tiles}
    return body | {name: value for name, value in optional.items() if value} | settings.extra_body
