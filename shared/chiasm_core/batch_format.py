"""OpenAI's JSONL formats for a batch's requests and results. `chiasm batch` and the Batch API share them."""

import hashlib
import io
import json
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any

from chiasm_core.errors import RequestError

Json = dict[str, Any]


@dataclass(frozen=True)
class RequestLine:
    number: int
    custom_id: str
    route: str
    body: Json


@dataclass(frozen=True)
class InvalidLine:
    number: int
    custom_id: str | None
    reason: str


def text_lines(file: IO[bytes]) -> Iterator[str]:
    """The lines of a file in UTF-8, UTF-16 or UTF-32. It may raise UnicodeError, and leaves the file open."""
    file.seek(0)
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
    try:
        yield from iter(text.readline, "")
    finally:
        if not file.closed:
            text.detach()


def parse_line(line: str, check: Callable[[bytes], None]) -> Json:
    try:
        check(line.encode())
        value = json.loads(line)
    except UnicodeEncodeError as error:
        raise RequestError(f"column {error.start + 1} is not UTF-8. Save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
        raise RequestError(f"not JSON ({cause}). Each line must be one whole request") from None
    except (ValueError, RecursionError):
        raise RequestError("its JSON is nested too deeply, or has too long a number") from None
    if not isinstance(value, dict):
        raise RequestError("not a JSON object. Each line must be a request, with custom_id, url and body")
    return value


def request_line(request: Json, number: int, routes: Collection[str]) -> RequestLine:
    def require(field: str, holds: object, expected: str) -> None:
        if not holds:
            found = f"not {json.dumps(request[field]):.60}" if field in request else "but it is missing"
            raise RequestError(f"{field} must be {expected}, {found}")

    name, url = request.get("custom_id", ""), str(request.get("url"))
    route = url if url in routes else f"/v1{url}"  # Azure's batch files leave out /v1
    require("custom_id", isinstance(name, str) and name, "a string")
    require("method", str(request.get("method", "POST")).upper() == "POST", "POST")
    require("url", route in routes, "one of " * (len(routes) > 1) + ", ".join(routes))
    require("body", isinstance(request.get("body"), dict), "a JSON object")
    body = {k: v for k, v in request["body"].items() if k not in ("stream", "stream_options")}
    return RequestLine(number, name, route, body)


def read_requests(
    lines: Iterable[str],
    source: str,
    routes: Collection[str],
    check: Callable[[bytes], None] = lambda _: None,
) -> Iterator[RequestLine | InvalidLine]:
    """Yields an item for each line that is not blank. `check` may refuse a line before it is parsed."""
    first_lines: dict[str, int] = {}  # by custom_id
    for number, line in enumerate(lines, 1):
        if not (line := line.lstrip("\ufeff").rstrip()):  # concatenated files have a byte-order mark each
            continue
        if not first_lines and line.startswith("[") and line[1:].lstrip()[:1] in ("", "{"):
            raise RequestError(
                f"Line {number} of {source} opens a JSON array. Put each request on its own line."
            )
        name = None
        try:
            name = (request := parse_line(line, check)).get("custom_id")
            item: RequestLine | InvalidLine = request_line(request, number, routes)
            if (first := first_lines.setdefault(str(name), number)) != number:
                raise RequestError(f"the custom_id {name!r:.60} is already that of line {first}")
        except RequestError as error:
            item = InvalidLine(number, name if isinstance(name, str) else None, error.reason)
        yield item


def result_id(content: bytes) -> str:
    return f"batch_req_{hashlib.sha256(content).hexdigest()[:32]}"


def result_record(
    record_id: str, custom_id: str | None, response: Json | None, error: Json | None = None
) -> Json:
    """A line of an output or error file."""
    return {"id": record_id, "custom_id": custom_id, "response": response, "error": error}


def line_error(code: str, location: str, reason: object) -> Json:
    return {"code": code, "message": f"{location}: {str(reason).rstrip('.')}."}
