"""The lines of a batch: reading them from the input file, and answering one through its endpoint."""

import asyncio
import json
import logging
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from functools import partial
from itertools import islice
from typing import IO, Any

import msgspec

from chiasm_core.batch_format import (
    InvalidLine,
    RequestLine,
    line_error,
    read_requests,
    result_id,
    result_record,
    text_lines,
)
from chiasm_core.errors import Overloaded, RequestError, TooLarge, Unavailable
from chiasm_core.protocol.messages import Priority
from chiasm_core.settings import Api
from chiasm_core.telemetry import RequestRecord, current
from chiasm_gateway.api.batches.store import Batch, Result
from chiasm_gateway.api.common.body import check_values
from chiasm_gateway.api.common.endpoint import Endpoint
from chiasm_gateway.api.common.replies import Json
from chiasm_gateway.media.files import Files
from chiasm_gateway.serving.gateway import Gateway

log = logging.getLogger(__name__)

MAX_LINES = 50_000
RETRY_SECONDS = 1
MAX_OUTAGES = 15  # of one line. In each, it waits --failover-seconds for a replica.

Line = RequestLine | InvalidLine


@asynccontextmanager
async def input_file(files: Files, tenant: str, file_id: str) -> AsyncIterator[IO[bytes]]:
    """A copy of an upload, in a temporary file that has no name."""
    file = await files.describe(tenant, file_id, "input_file_id")
    with tempfile.TemporaryFile() as copy:
        async for piece in files.pieces(tenant, file, "input_file_id"):
            await files.call(partial(copy.write, piece))
        yield copy


def read_lines(file: IO[bytes], endpoint: str, settings: Api) -> Iterator[Line]:
    def check(line: bytes) -> None:
        if len(line) > (limit := settings.max_body_bytes):
            raise TooLarge(f"it has {len(line)} bytes, and the limit is {limit} (--max-body-bytes)")
        check_values(line, settings.max_json_values)

    try:
        lines = read_requests(text_lines(file), "the file", [endpoint], check)
        yield from islice(lines, MAX_LINES)
        if next(lines, None):
            raise RequestError(f"the file has more than {MAX_LINES} requests. Split it.")
    except UnicodeError:
        raise RequestError("the file is not text. Save it as JSONL in UTF-8.") from None


async def next_line(lines: Iterator[Line]) -> Line | None:
    """Parses in a thread. Even if it is cancelled, it returns only once that has stopped using the file."""
    reading = asyncio.ensure_future(asyncio.to_thread(next, lines, None))
    try:
        return await asyncio.shield(reading)
    finally:
        await asyncio.wait([reading])


def record_id(batch: Batch, line: Line) -> str:
    return result_id(f"{batch.id} {line.number}".encode())


def result_of(batch: Batch, line: Line, response: Json | None, error: Json | None = None) -> Result:
    custom_id = (
        line.custom_id and line.custom_id.encode(errors="replace").decode()
    )  # for half a surrogate pair
    record = result_record(record_id(batch, line), custom_id, response, error)
    succeeded = response is not None and response["status_code"] == 200
    return Result(line.number, succeeded, msgspec.Raw(msgspec.json.encode(record)))


def unanswered(batch: Batch, line: Line, code: str, reason: str) -> Result:
    if isinstance(line, InvalidLine):
        code, reason = "invalid_input", line.reason
    return result_of(batch, line, None, line_error(code, f"line {line.number}", reason))


async def answer_line(
    gateway: Gateway, endpoint: Endpoint[Any], tenant: str, batch: Batch, line: RequestLine, raw: bytes
) -> Result:
    """What the endpoint answers to the line's body. Where it would answer 429, the line waits."""
    request_id, outages = record_id(batch, line), 0
    while True:
        current.set(RequestRecord(request_id, endpoint.operation, is_background=True))
        await gateway.admission.live.none_waiting.wait()
        try:
            status, body = 200, await call(gateway, endpoint, tenant, raw)
        except RequestError as error:
            outages += isinstance(error, Unavailable)
            if isinstance(error, Overloaded | Unavailable) and outages < MAX_OUTAGES:
                await asyncio.sleep(RETRY_SECONDS)
                continue
            status, body = error.status, endpoint.error_body(error)
        except Exception:
            log.exception("A line of %s failed.", batch.id)
            status, body = Unavailable.status, endpoint.error_body(Unavailable("The gateway failed."))
        return result_of(batch, line, {"status_code": status, "request_id": request_id, "body": body})


def body_of(batch: Batch, line: RequestLine) -> bytes:
    """The line's body as JSON. It is moved out of the line, so that it is not held twice."""
    raw = json.dumps(line.body | {"model": line.body.get("model") or batch.default_model}).encode()
    line.body.clear()
    return raw


async def call(gateway: Gateway, endpoint: Endpoint[Any], tenant: str, raw: bytes) -> Any:
    async with gateway.admission.admit(tenant, Priority.BATCH) as ctx:
        ctx.charge(len(raw))
        body = await endpoint.parse(gateway, raw, ctx)
        reply = await endpoint.handle(gateway, body, gateway.admit_to_model(body.model, ctx, len(raw)))
        return reply if isinstance(reply, dict | list) else await reply.whole()
