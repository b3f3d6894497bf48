"""What there is to run, whether it came from a file of requests or from pictures."""

import hashlib
import json
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

from chiasm.client import Caller, Json

CHAT, COMPLETIONS, RESPONSES = ROUTES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
Prepare = Callable[[Caller], AbstractAsyncContextManager[Json]]


@dataclass(frozen=True)
class Job:
    custom_id: str
    where: str
    path: str
    body: Callable[[], Json]  # made only when needed, since it may hold a large file; raises Unreadable
    labels: dict[str, str]  # what a spreadsheet's row starts with
    schema: Json | None  # of the answer
    # Where `body` only names a video or a page by its file's hash, this gives the body to send in its place.
    prepare: Prepare | None = None

    def request(self, fingerprints: Mapping[str, str]) -> tuple[list[str], bytes]:
        """The result ids that count as an answer to this job, and the bytes to send.

        A new result gets the first id, which hashes the request and the fingerprint of the model's weights.
        The second hashes the request alone: version 1 wrote it, as do runs on servers with no fingerprints.
        """
        body = self.body()
        data = json.dumps(body).encode()
        plain = result_id(json.dumps([self.custom_id, self.path]).encode() + data)
        fingerprint = fingerprints.get(str(body["model"]))
        return [result_id(f"{plain} {fingerprint}".encode()) if fingerprint else plain, plain], data


@dataclass(frozen=True)
class Flaw:
    """Input of which no request can be made."""

    custom_id: str | None
    where: str
    reason: str


def page_id(name: str, page: int | str) -> str:
    return f"{name}#page={page}"


def result_id(facts: bytes) -> str:
    return f"batch_req_{hashlib.sha256(facts).hexdigest()[:32]}"
