"""What there is to run, whether it came from a file of requests or from a folder."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass

from chiasm.client import Json

CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"


@dataclass(frozen=True)
class Job:
    custom_id: str
    where: str
    path: str
    body: Callable[[], Json]  # made only when needed, since it may hold a large file; raises Failure

    def request(self) -> tuple[str, bytes]:
        """An id that changes whenever the request does, and the bytes to send."""
        body = json.dumps(self.body()).encode()
        return result_id(json.dumps([self.custom_id, self.path]).encode() + body), body


@dataclass(frozen=True)
class Flaw:
    """Input of which no request can be made."""

    custom_id: str | None
    where: str
    reason: str


def result_id(facts: bytes) -> str:
    return f"batch_req_{hashlib.sha256(facts).hexdigest()[:32]}"
