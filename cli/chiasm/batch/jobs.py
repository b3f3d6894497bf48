"""A batch's jobs, one for each request, and how the lines of a JSONL file become jobs."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from pathlib import Path

from chiasm.batch.schemas import request_schema
from chiasm.client import Client, Json
from chiasm_core.batch_format import InvalidLine, RequestLine, read_requests, result_id, text_lines
from chiasm_core.errors import RequestError, SetupError

CHAT = "/v1/chat/completions"
SEARCH_ROUTES = ("/v1/embeddings", "/v1/rerank", "/v1/score", "/v2/embed", "/v2/rerank", "/pooling")
ROUTES = (CHAT, "/v1/completions", "/v1/responses", *SEARCH_ROUTES)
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


def job_from_line(line: RequestLine | InvalidLine, model: str, overrides: Json) -> Job | InvalidJob:
    location = f"line {line.number}"
    if isinstance(line, InvalidLine):
        return InvalidJob(line.custom_id, location, line.reason)
    body = line.body | {"model": line.body.get("model") or model} | overrides
    labels = {"custom_id": line.custom_id}
    return Job(line.custom_id, location, line.route, lambda: body, labels, request_schema(body))


def read_jsonl_jobs(path: Path, model: str, overrides: Json) -> Iterator[Job | InvalidJob]:
    """Yield a job for each line. `model` is for lines that name none, and `overrides` are for all."""
    try:
        with path.open("rb") as file:
            for line in read_requests(text_lines(file), str(path), ROUTES):
                yield job_from_line(line, model, overrides)
    except (OSError, UnicodeError) as error:
        raise SetupError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None
    except RequestError as error:
        raise SetupError(error.reason) from None
