"""A question about files → the body of a chat completion."""

import asyncio
import base64
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from io import BufferedReader
from pathlib import Path, PurePosixPath

from chiasm.client import Caller, Json, Unreadable
from chiasm.client_settings import ClientSettings
from chiasm_gateway.media.images.formats import format_of, is_video

PICTURE_SUFFIXES = {f".{s}" for s in "avif bmp gif heic heif jfif jpeg jpg png tif tiff webp".split()}  # noqa: SIM905
TRANSPORT_SUFFIXES = {".mts", ".ts"}  # MPEG transport streams share these with TypeScript
VIDEO_SUFFIXES = TRANSPORT_SUFFIXES | {
    f".{s}"
    for s in "3g2 3gp asf avi flv m2t m2ts m4v mkv mov mp4 mpeg mpg mxf ogv vob webm wmv".split()  # noqa: SIM905
}
PDF, VIDEO = "application/pdf", "video/mp4"  # servers go by a video's bytes, whatever its container
HEAD = 4096
INLINE_VIDEO_BYTES = 8 * 2**20  # a larger one is uploaded


def media_type(head: bytes, suffix: str = "") -> str | None:
    if name := format_of(head):
        return f"image/{name.lower()}"
    if is_video(head):
        return VIDEO
    if b"%PDF-" in head[:1024]:
        return PDF
    return VIDEO if suffix.lower() in VIDEO_SUFFIXES and b"\0" in head else None  # the server has FFmpeg


def media_type_at(path: Path) -> str | None:
    """None for a pipe too, which can be read only once."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return media_type(file.read(HEAD), path.suffix)
    return None


@contextmanager
def reading(path: Path) -> Iterator[BufferedReader]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise Unreadable(f"cannot read {path}: {error.strerror}") from None


def read_whole(path: Path, settings: ClientSettings) -> bytes:
    with reading(path) as file:
        data = file.read(settings.max_file_bytes + 1)
    if len(data) > settings.max_file_bytes:
        limit = settings.max_file_bytes.human_readable()
        raise Unreadable(f"{path} is larger than {limit} (--max-file-bytes)")
    return data


def data_url(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def video_options(settings: ClientSettings) -> Json:
    options = {
        "fps": settings.fps,
        "num_frames": settings.num_frames,
        "start": settings.video_start,
        "end": settings.video_end,
    }
    return {name: value for name, value in options.items() if value is not None}


def image_part(url: str, settings: ClientSettings) -> Json:
    return {"type": "image_url", "image_url": {"url": url, "detail": settings.detail}}


def video_part(source: Json, settings: ClientSettings) -> Json:
    return {"type": "video_url", "video_url": source | {"detail": settings.detail} | video_options(settings)}


def url_part(url: str, settings: ClientSettings) -> Json:
    suffix = PurePosixPath(url.partition("?")[0]).suffix.lower()
    if suffix in PICTURE_SUFFIXES:
        return image_part(url, settings)
    if suffix in VIDEO_SUFFIXES:
        return video_part({"url": url}, settings)
    # Only the server will see what it is.
    return {"type": "file", "file": {"file_url": url, "detail": settings.detail} | video_options(settings)}


def file_part(path: Path, settings: ClientSettings) -> Json:
    """A file of no known kind is sent all the same, since the server says best what is wrong."""
    return inline_part(read_whole(path, settings), settings, path.suffix)


def inline_part(data: bytes, settings: ClientSettings, suffix: str = "") -> Json:
    kind = media_type(data[:HEAD], suffix)
    url = data_url(kind or "application/octet-stream", data)
    if kind == PDF:
        return {"type": "file", "file": {"filename": "file.pdf", "file_data": url, "detail": settings.detail}}
    if kind == VIDEO or (not kind and suffix.lower() in VIDEO_SUFFIXES):
        return video_part({"url": url}, settings)
    return image_part(url, settings)


@asynccontextmanager
async def attached(path: Path, settings: ClientSettings, caller: Caller) -> AsyncIterator[Json]:
    """A file's part. A large video is never in memory: it is uploaded, and deleted on leaving."""
    inline = min(INLINE_VIDEO_BYTES, settings.max_file_bytes)
    if media_type_at(path) != VIDEO or path.stat().st_size <= inline:
        yield await asyncio.to_thread(file_part, path, settings)
        return
    with reading(path) as file:
        file_id = await caller.upload(settings.url, file, settings.upload_lifetime)
    try:
        yield video_part({"file_id": file_id}, settings)
    finally:
        await caller.delete(settings.url, file_id)


def chat_body(question: str, parts: list[Json], settings: ClientSettings) -> Json:
    # Pictures come first, so that another question about them finds its prefix cached.
    message = {"role": "user", "content": [*parts, {"type": "text", "text": question}]}
    body = {"messages": [message], "max_tokens": settings.max_tokens, "temperature": settings.temperature}
    optional = {"reasoning_effort": settings.reasoning_effort, "max_tiles": settings.max_tiles}
    return body | {name: value for name, value in optional.items() if value}
