"""Parses an upload's multipart form as it arrives.

Starlette spools a large file to a temporary file that has no name, so nothing is left on disk if the client
breaks off or the gateway is killed.
"""

import logging
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any, BinaryIO, Literal

from pydantic import Field
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from chiasm_core.errors import RequestError, TooLarge, Unavailable
from chiasm_core.settings import Api
from chiasm_core.web.http import body_chunks
from chiasm_gateway.api.common.body import validated
from chiasm_gateway.api.common.fields import Fields
from chiasm_gateway.media.formats import HEAD_BYTES, is_video

log = logging.getLogger(__name__)

MAX_FORM_BYTES = 2**16  # for all of a form except its file
MAX_FORM_FIELDS = 16


class UploadForm(Fields):
    file: bytes = Field(min_length=1)  # validated on its first HEAD_BYTES only
    purpose: Literal["assistants", "batch", "fine-tune", "vision", "user_data", "evals"] = "user_data"
    anchor: Literal["created_at"] = Field("created_at", alias="expires_after[anchor]")
    lifetime: int | None = Field(None, ge=3600, le=30 * 86400, alias="expires_after[seconds]")


@dataclass(frozen=True)
class Upload:
    filename: str
    purpose: str
    content: BinaryIO
    lifetime: int | None  # in seconds; None keeps the file until it is deleted


class FormParser(MultiPartParser):
    """Notes whether the closing boundary came. Starlette alone takes a truncated file for a whole one."""

    complete = False

    def on_end(self) -> None:
        self.complete = True


def check_size(size: int, head: bytes | None, settings: Api) -> None:
    """Apply the limit for a video or an image, or the larger one until the file's `head` has arrived."""
    image = settings.max_image_bytes, "--max-image-bytes"
    video = settings.max_video_bytes, "--max-video-bytes"
    limit, flag = max(image, video) if head is None else video if is_video(head) else image
    if size > limit:
        raise TooLarge(f"the file has at least {size} bytes, and the limit is {int(limit)} ({flag}).", "file")


@asynccontextmanager
async def read_upload(
    request: Request, settings: Api, reserve: Callable[[int], None]
) -> AsyncIterator[Upload]:
    """Yield the request's file. `reserve` charges the size so far to the tenant's quota, or raises."""
    opening = b""  # the form's first bytes

    def check(size: int) -> None:
        head = opening.partition(b"filename")[2].partition(b"\r\n\r\n")[2]
        check_size(size - MAX_FORM_BYTES, head if len(head) >= HEAD_BYTES else None, settings)
        reserve(size)

    async def chunks() -> AsyncGenerator[bytes, None]:
        nonlocal opening
        async for chunk in body_chunks(request, check, settings.send_seconds):
            opening += chunk[: MAX_FORM_BYTES - len(opening)]
            yield chunk

    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise RequestError("Send multipart/form-data, with the fields `file` and `purpose`.")
    parser = FormParser(
        request.headers, chunks(), max_files=1, max_fields=MAX_FORM_FIELDS, max_part_size=MAX_FORM_BYTES
    )
    async with AsyncExitStack() as stack:
        try:
            form = await parser.parse()
            stack.push_async_callback(form.close)
            if not parser.complete:
                raise MultiPartException("It ends before its closing boundary.")
        except MultiPartException as error:
            raise RequestError(f"The body is not valid multipart/form-data. {error.message}") from None
        except OSError as error:
            log.warning("An upload cannot be written to the temporary folder (TMPDIR): %r", error)
            raise Unavailable(f"The server cannot keep the upload on disk: {error.strerror}.") from error
        yield await validate_form(form, settings)


async def validate_form(form: FormData, settings: Api) -> Upload:
    values: dict[str, Any] = {}
    for name, value in form.multi_items():
        if name in values:
            raise RequestError("the form has this field twice.", name[:40])
        if name == "expires_after":
            raise RequestError("send `expires_after[anchor]` and `expires_after[seconds]`.", name)
        values[name] = value
    file = values.get("file")
    if not isinstance(file, UploadFile):
        raise RequestError("the form needs a file, with a filename, in this field.", "file")
    fields = validated(values | {"file": await file.read(HEAD_BYTES)}, UploadForm, settings)
    check_size(file.size or 0, fields.file, settings)
    return Upload(file.filename or "", fields.purpose, file.file, fields.lifetime)
