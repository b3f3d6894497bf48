"""Converts messages that hold images, arrays, paths or bytes to OpenAI's JSON messages."""

import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from chiasm.content_parts import HEAD, PDF, VIDEO, data_url, media_type
from chiasm_core.errors import RequestError, TooLarge

Json = dict[str, Any]
MEDIA = (Image.Image, np.ndarray, os.PathLike, bytes)
SOURCES = ("image", "image_pil", "video", "path", "url")  # transformers' and vLLM's names
PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")
TIFF_MODES = ("CMYK", "F", "I", "I;16B", "LAB")


def as_messages(conversation: Any, limit: int) -> list[Any]:
    """`limit` is the largest file to read, in bytes. The gateway validates the rest of each message."""
    if isinstance(conversation, str):
        return [{"role": "user", "content": conversation}]
    if not isinstance(conversation, list | tuple):
        raise RequestError("a conversation is a string or a list of messages.", "messages")
    return [as_message(message, f"messages[{n}]", limit) for n, message in enumerate(conversation)]


def as_message(message: Any, where: str, limit: int) -> Json:
    if not isinstance(message, Mapping):
        raise RequestError('a message is a dict such as {"role": "user", "content": [image, "Why?"]}.', where)
    content = message.get("content")
    if not isinstance(parts := [content] if isinstance(content, MEDIA) else content, list | tuple):
        return dict(message)
    return {**message, "content": [as_part(p, f"{where}.content[{n}]", limit) for n, p in enumerate(parts)]}


def as_part(part: Any, where: str, limit: int) -> Any:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, MEDIA):
        return file_part(read(part, where, limit), {})
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind in ("image_url", "video_url"):  # a string here is always a URL, as it is to a server
        field = part.get(kind)
        options = dict(field) if isinstance(field, Mapping) else {"url": field}
        source = options.pop("url", None)
        return file_part(read(source, where, limit), options) if isinstance(source, MEDIA) else part
    if kind not in ("image", "image_pil", "video") and not (kind == "file" and "path" in part):
        return part
    source = next((part[name] for name in SOURCES if part.get(name) is not None), None)
    options = {name: value for name, value in part.items() if name not in ("type", *SOURCES)}
    if isinstance(source, str) and source.startswith(("http://", "https://", "data:", "file://")):
        name = "video_url" if kind == "video" else "image_url"
        return {"type": name, name: options | {"url": source}}
    return file_part(read(Path(source) if isinstance(source, str) else source, where, limit), options)


def file_part(data: bytes, options: Json) -> Json:
    kind = media_type(data[:HEAD]) or ""
    if kind == PDF or "pages" in options:
        return {"type": "file", "file": options | {"file_data": data_url(kind, data)}}
    name = "video_url" if kind == VIDEO else "image_url"
    return {"type": name, name: options | {"url": data_url(kind, data)}}


def read(source: Any, where: str, limit: int) -> bytes:
    if not isinstance(source, MEDIA):
        raise RequestError("this needs a Pillow image, an array, a path, a URL or a file's bytes.", where)
    if isinstance(source, bytes):
        return source
    if isinstance(source, os.PathLike):
        return read_file(Path(source).expanduser(), where, limit)
    try:
        return image_bytes(Image.fromarray(source) if isinstance(source, np.ndarray) else source)
    except Exception as error:  # Pillow reads a file only now, and each of its decoders fails in its own way
        raise RequestError(f"Pillow cannot read this image: {error}", where) from error


def read_file(path: Path, where: str, limit: int) -> bytes:
    try:
        if (size := path.stat().st_size) > limit:
            raise TooLarge(f"{path} has {size} bytes, and the limit is {limit} (max_body_bytes).", where)
        if not path.is_file():
            raise RequestError(f"{path} is not a file.", where)
        return path.read_bytes()
    except OSError as error:
        raise RequestError(f"cannot read {path}: {error.strerror}.", where) from error


def image_bytes(image: Image.Image) -> bytes:
    """Saves the image losslessly, upright and with its colour profile, so that it reads as its file does."""
    image, file = ImageOps.exif_transpose(image), io.BytesIO()
    if image.mode in TIFF_MODES:
        image.save(file, "TIFF", compression="raw")
    else:
        plain = image if image.mode in PNG_MODES else image.convert("RGBA")
        plain.save(file, "PNG", compress_level=0)
    return file.getvalue()
