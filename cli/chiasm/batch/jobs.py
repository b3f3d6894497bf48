"""A batch's jobs, one for each request, and the reader of OpenAI's JSONL batch input format."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path

from chiasm.batch.schemas import request_schema
from chiasm.client import Client, Json, UnreadableInput
from chiasm_core.errors import SetupError

CHAT = "/v1/chat/completions"
ROUTES = (CHAT, "/v1/completions", "/v1/responses")
Prepare = Callable[[Client], AbstractAsyncContextManager[Json]]


@dataclass(frozen=True)
class Job:
    custom_id: str
    location: str  # the line or file, for error messages
    route: str
    body: Callable[[], Json]  # lazy, because it may hold a large file; raises UnreadableInput
    labels: dict[str, str]  # the first cells of the job's CSV row
    schema: Json | None  # the JSON schema of the answer
    # For a video or a page, `body` holds only the file's hash, so that resuming uploads and renders nothing.
    # This then yields the body that is really sent.
    prepare: Prepare | None = None

    def serialize(self, fingerprints: Mapping[str, str]) -> tuple[list[str], bytes]:
        """The result ids that count as an answer to this job, and its body as JSON.

        A new result gets the first id, which hashes the request and the fingerprint of the model's weights.
        The second hashes the request alone: version 1 wrote it, as do runs on servers with no fingerprints.
        """
        data = json.dumps(body := self.body()).encode()
        plain = result_id(json.dumps([self.custom_id, self.route]).encode() + data)
        fingerprint = fingerprints.get(str(body["model"]))
        return [result_id(f"{plain} {fingerprint}".encode()) if fingerprint else plain, plain], data


@dataclass(frozen=True)
class InvalidJob:
    """A line or file from which no request can be made. It is reported in the errors file."""

    custom_id: str | None
    location: str
    reason: str


def page_id(name: str, page: int | str) -> str:
    return f"{name}#page={page}"


def result_id(content: bytes) -> str:
    return f"batch_req_{hashlib.sha256(content).hexdigest()[:32]}"


def text_lines(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.read(4))
        with path.open(encoding=encoding, errors="surrogateescape") as text:
            yield from text
    except (OSError, UnicodeError) as error:
        raise SetupError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None


def parse_line(line: str) -> Json:
    try:
        line.encode()
        value = json.loads(line)
    except UnicodeEncodeError as error:
        raise UnreadableInput(f"column {error.start + 1} is not UTF-8. Save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
        raise UnreadableInput(f"not JSON ({cause}). Each line must be one whole request") from None
    except (ValueError, RecursionError):
        raise UnreadableInput("its JSON is nested too deeply, or has too long a number") from None
    if not isinstance(value, dict):
        raise UnreadableInput("not a JSON object. Each line must be a request, with custom_id, url and body")
    return value


def job_from_request(request: Json, location: str, model: str, overrides: Json) -> Job:
    def require(field: str, holds: object, expected: str) -> None:
        if not holds:
            found = f"not {json.dumps(request[field]):.60}" if field in request else "but it is missing"
            raise UnreadableInput(f"{field} must be {expected}, {found}")

    name = request.get("custom_id", "")
    route = "/v1" + str(request.get("url")).removeprefix("/v1")  # Azure's batch files leave out /v1
    require("custom_id", isinstance(name, str) and name, "a string")
    require("method", str(request.get("method", "POST")).upper() == "POST", "POST")
    require("url", route in ROUTES, f"one of {', '.join(ROUTES)}")
    require("body", isinstance(request.get("body"), dict), "a JSON object")
    body = {k: v for k, v in request["body"].items() if k not in ("stream", "stream_options")}
    body |= {"model": body.get("model") or model} | overrides
    return Job(name, location, route, lambda: body, {"custom_id": name}, request_schema(body))


def read_jsonl_jobs(path: Path, model: str, overrides: Json) -> Iterator[Job | InvalidJob]:
    """Yield a job for each line. `model` is for lines that name none, and `overrides` are for all."""
    first_lines: dict[str, int] = {}  # by custom_id
    for number, line in enumerate(text_lines(path), 1):
        if not (line := line.lstrip("\ufeff").rstrip()):  # concatenated files have a byte-order mark each
            continue
        if not first_lines and line.startswith("[") and line[1:].lstrip()[:1] in ("", "{"):
            raise SetupError(f"Line {number} of {path} opens a JSON array. Put each request on its own line.")
        name = None
        try:
            name = (request := parse_line(line)).get("custom_id")
            job = job_from_request(request, f"line {number}", model, overrides)
            if (first := first_lines.setdefault(job.custom_id, number)) != number:
                raise UnreadableInput(f"the custom_id {name!r:.60} is already that of line {first}")
            yield job
        except UnreadableInput as error:
            yield InvalidJob(name if isinstance(name, str) else None, f"line {number}", str(error))
