"""Opens the file that a file:// URL names, if it lies under --allowed-media-path."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import IO
from urllib.parse import unquote

from chiasm_core.errors import RequestError
from chiasm_gateway.media.sources.fetch import MAX_URL

FILE_URL = re.compile(r"\s*file:(?://(?:localhost)?)?(/(?!/).*)", re.IGNORECASE)
SAFE_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK  # in case the file becomes a link or a FIFO after the check


def open_local(url: str, folder: Path | None) -> IO[bytes]:
    if not folder:
        raise RequestError(
            "file:// URLs are off, as the server has no --allowed-media-path. Send a data URL."
        )
    with suppress(OSError, ValueError):
        if len(url) <= MAX_URL and (found := FILE_URL.fullmatch(url)):
            path = Path(os.path.realpath(unquote(found[1], errors="surrogateescape"), strict=True))
            if path.is_relative_to(folder) and path.is_file():
                return open(path, "rb", opener=lambda name, flags: os.open(name, flags | SAFE_FLAGS))
    # One message for every cause, so that it reveals nothing about what lies outside the folder.
    raise RequestError(
        "this URL names no readable file under --allowed-media-path. Send file:///<the full path>."
    )
