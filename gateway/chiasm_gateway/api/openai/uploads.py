"""An upload's form, read as it arrives. A large file waits on disk, not in memory."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO, Literal

from fastapi import Request
from pydantic import Field
from python_multipart import create_form_parser
from python_multipart.multipart import File as FilePart

from chiasm_core.errors import RequestError, TooLarge
from chiasm_core.settings import Api
from chiasm_core.web.http import body_chunks
from chiasm_gateway.api.common.body import validated
from chiasm_gateway.api.common.fields import Fields
from chiasm_gateway.media.images.formats import HEAD_BYTES, is_video

FORM_BYTES = 2**16  # of an upload, beside its file
FORM_PARTS = 16


class UploadForm(Fields):
    file: bytes = Field(min_length=1)
    purpose: Literal["assistants", "batch", "fine-tune", "vision", "user_data", "evals"] = "user_data"


@dataclass(frozen=True)
class Upload:
    filename: str
    purpose: str
    content: BinaryIO


def check_size(size: int, head: bytes | None, settings: Api) -> None:
    """`head` is the file's beginning, once that has come."""
    image, video = (
        (settings.max_image_bytes, "--max-image-bytes"),
        (settings.max_video_bytes, "--max-video-bytes"),
    )
    limit, flag = max(image, video) if head is None else video if is_video(head) else image
    if size > limit:
        raise TooLarge(f"the file has at least {size} bytes, and the limit is {int(limit)} ({flag}).", "file")


def file_head(opening: bytes) -> bytes | None:
    """From the beginning of a form."""
    head = opening.partition(b"filename")[2].partition(b"\r\n\r\n")[2]
    return head if len(head) >= HEAD_BYTES else None


@asynccontextmanager
async def read_upload(
    request: Request, settings: Api, make_room: Callable[[int], None]
) -> AsyncIterator[Upload]:
    parts: list[Any] = []
    opening = b""

    def keep(part: Any) -> None:
        parts.append(part)
        if len(parts) > FORM_PARTS:
            raise RequestError(f"The form has more than {FORM_PARTS} parts.")

    def check(size: int) -> None:
        check_size(size - FORM_BYTES, file_head(opening), settings)
        make_room(size)

    content_type = request.headers.get("content-type", "")
    if not content_type.lower().startswith("multipart/form-data"):
        raise RequestError("Send multipart/form-data, with the fields `file` and `purpose`.")
    try:
        try:
            headers = {"Content-Type": content_type.encode()}
            parser = create_form_parser(headers, keep, keep, {"MAX_FIELD_SIZE": FORM_BYTES})
            async for chunk in body_chunks(request, check, settings.send_seconds):
                opening += chunk[: FORM_BYTES - len(opening)]
                await asyncio.to_thread(parser.write, chunk)
            parser.finalize()
        except ValueError:
            raise RequestError("The body is not valid multipart/form-data.") from None
        yield upload_of(parts, settings)
    finally:
        for part in parts:
            part.close()


def upload_of(parts: list[Any], settings: Api) -> Upload:
    form: dict[str, Any] = {}
    files: dict[str, Any] = {}
    for part in parts:
        name = (part.field_name or b"").decode(errors="replace")
        if name.startswith("expires_after"):
            raise RequestError("files do not expire here. Delete one when it is done with.", "expires_after")
        if name in form:
            raise RequestError("the form has this field twice.", name[:40])
        if isinstance(part, FilePart):
            part.file_object.seek(0)
            files[name], form[name] = part, part.file_object.read(HEAD_BYTES)
        elif name != "file":
            form[name] = (part.value or b"").decode(errors="replace")
    fields, file = validated(form, UploadForm, settings), files["file"]
    check_size(file.size, fields.file, settings)
    return Upload(file.file_name.decode(errors="replace"), fields.purpose, file.file_object)
