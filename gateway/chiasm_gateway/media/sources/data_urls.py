"""Decodes data URLs, including the non-standard spellings that real clients send."""

import re
import string
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import unquote_to_bytes

import pybase64

from chiasm_core.errors import RequestError
from chiasm_gateway.media.formats import format_of

# The header appears twice when a program puts its own before what is already a data URL.
# A browser's recording has a comma in its type: video/webm;codecs=vp8,opus.
HEADER = re.compile(r"(\s{0,64}data:(video/[^/]{0,256}?;base64|[^,]{0,1024}),){1,2}", re.IGNORECASE)
URL_SAFE = bytes.maketrans(b"-_", b"+/")
WHITESPACE = string.whitespace.encode()
SLICE = 2**18
OPENING = 256  # characters, which hold 64 of base64 even if each is percent-encoded


def is_base64_image(text: str) -> bool:
    """Whether the text begins like an image in any spelling of base64 that `decode` accepts."""
    with suppress(ValueError):
        letters = unquote_to_bytes(text[:OPENING]).translate(URL_SAFE, WHITESPACE)[:64].rstrip(b"=")
        return format_of(pybase64.b64decode(letters[: len(letters) // 4 * 4])) is not None
    return False


def decode_clean(url: str) -> bytes | None:
    """Decode a standard base64 data URL in one fast pass. Return None for any other spelling."""
    if (header := HEADER.match(url)) and header[0].endswith(";base64,"):
        with suppress(ValueError):
            return pybase64.b64decode(url[header.end() :], validate=True)
    return None


def decode(url: str) -> bytes:
    """Decode a data URL in any spelling, or bare base64."""
    if (data := decode_clean(url)) is not None:
        return data
    header = HEADER.match(url)
    start = header.end() if header else 0
    if not header and not is_base64_image(url):
        raise RequestError("this data URL has no comma. Send data:image/png;base64,<the base64>.")
    opening = url[start : start + OPENING]
    if opening.startswith(("b'", 'b"')):
        raise RequestError("the base64 is wrapped in b'...'. In Python, call .decode() on it first.")
    try:
        if header and "base64" not in header[0].lower() and not is_base64_image(opening):
            return b"".join(unescaped(url, start))
        text = bytearray()
        for piece in unescaped(url, start):
            text += piece.translate(URL_SAFE, WHITESPACE)
        text[-4:] = text[-4:].rstrip(b"=")
        text += b"=" * (-len(text) % 4)
        return pybase64.b64decode(text, validate=True)
    except ValueError:
        raise RequestError(
            "the data URL's base64 is cut off or holds characters that are not base64. "
            "Send data:image/png;base64,<the whole file in base64>."
        ) from None


def unescaped(url: str, start: int) -> Iterator[bytes]:
    """Undo percent-encoding in slices, so that the event loop can take the GIL between them."""
    while start < len(url):
        end = start + SLICE
        if (escape := url.find("%", end - 2, end)) >= 0:
            end = escape
        yield unquote_to_bytes(url[start:end])
        start = end
