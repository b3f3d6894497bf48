"""Sends a batch's jobs with retries and adaptive concurrency, and makes an output record of each."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from email.utils import parsedate_to_datetime

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, wait_exponential

from chiasm.batch.jobs import InvalidJob, Job
from chiasm.batch.results import cut_off_reason
from chiasm.client import Client, ConnectionLost, HTTPError, Json, RequestFailed, UnreadableInput
from chiasm.client_settings import BatchSettings
from chiasm_core.batch_format import line_error, result_id, result_record
from chiasm_core.errors import SetupError

TOKEN_LIMIT_REASONS = ("length", "max_output_tokens")
BACKOFF = wait_exponential(multiplier=0.5, max=30)
CUT_OFF_ADVICE = ". Allow it more tokens. `chiasm batch` accepts such answers with --allow-cut-off"


class ConcurrencyLimiter:
    """An AIMD window of requests: it halves on a 429, and grows by one after a window of successes."""

    def __init__(self, maximum: int) -> None:
        self.maximum, self.window = maximum, float(maximum)
        self.in_flight = 0
        self.resume_at = 0.0
        self.queue, self.released = asyncio.Lock(), asyncio.Event()

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        async with self.queue:
            while (pause := self.resume_at - time.monotonic()) > 0 or self.in_flight >= int(self.window):
                self.released.clear()
                await (asyncio.sleep(pause) if pause > 0 else self.released.wait())
            self.in_flight += 1
        try:
            yield
            self.window = min(self.maximum, self.window + 1 / self.window)
        finally:
            self.in_flight -= 1
            self.released.set()

    def back_off(self, seconds: float) -> None:
        """Hold back every request for `seconds`. Several 429s within one pause halve the window once."""
        if (now := time.monotonic()) >= self.resume_at:
            self.window = max(1, self.window / 2)
        self.resume_at = max(self.resume_at, now + seconds)


def retry_after_seconds(header: str) -> float:
    """Parse Retry-After, which is a number of seconds or a date. Anything else gives 0."""
    with suppress(ValueError):
        return max(0, float(header))
    with suppress(ValueError):
        return max(0, parsedate_to_datetime(header).timestamp() - time.time())
    return 0


def is_transient(error: BaseException) -> bool:
    if isinstance(error, HTTPError):
        return error.status == 429 or error.status >= 500
    return isinstance(error, ConnectionLost)


def response_field(status: int, headers: Mapping[str, str], body: object) -> Json:
    return {"status_code": status, "request_id": headers.get("x-request-id", ""), "body": body}


def error_record(job: Job | InvalidJob, code: str, reason: object, response: Json | None = None) -> Json:
    record_id = result_id(json.dumps([job.custom_id, job.location]).encode())
    return result_record(record_id, job.custom_id, response, line_error(code, job.location, reason))


class Sender:
    def __init__(self, client: Client, settings: BatchSettings, fingerprints: dict[str, str]) -> None:
        self.client, self.settings, self.fingerprints = client, settings, fingerprints
        self.limiter = ConcurrencyLimiter(settings.concurrency)

    async def run(self, job: Job | InvalidJob) -> Json:
        """Return the job's record. Raise only if every job would fail: no server, a bad key or schema."""
        if isinstance(job, InvalidJob):
            return error_record(job, "invalid_input", job.reason)
        try:
            (record_id, _), body = await asyncio.to_thread(job.serialize, self.fingerprints)
            async with AsyncExitStack() as uploads:
                response, reason = await self._send(job, body, uploads)
        except UnreadableInput as error:
            return error_record(job, "invalid_input", error)
        except HTTPError as error:
            if error.status == 401 or (self.settings.json_schema and "response_format" in str(error)):
                raise
            response = response_field(error.status, error.headers, error.body)
            return error_record(job, "refused", error, response)
        except RequestFailed as error:
            if isinstance(error, ConnectionLost):
                await self.client.list_models()  # raises if the server is gone, and not just this connection
            return error_record(job, "no_answer", error)
        if reason and not (reason in TOKEN_LIMIT_REASONS and self.settings.allow_cut_off):
            advice = CUT_OFF_ADVICE * (reason in TOKEN_LIMIT_REASONS)
            return error_record(job, "cut_off", f"the answer was cut off ({reason}){advice}", response)
        return result_record(record_id, job.custom_id, response)

    async def _send(self, job: Job, body: bytes, uploads: AsyncExitStack) -> tuple[Json, str | None]:
        """Return the record's `response`, and its cut-off reason. A 429 does not count against --retries."""
        settings, prepare = self.settings, job.prepare
        server_errors, busy_wait = 0, 0.0

        async def send() -> tuple[Json, str | None]:
            nonlocal prepare, body
            async with self.limiter.slot():
                if server_errors:
                    await self._check_same_weights()
                if prepare:  # a failed upload is retried, and a successful one is kept for later attempts
                    body = json.dumps(await uploads.enter_async_context(prepare(self.client))).encode()
                    prepare = None
                # The client's URL ends in /v1, and some routes lie outside it.
                path = job.route.removeprefix("/v1") if job.route.startswith("/v1/") else f"/..{job.route}"
                async with self.client.post(path, body) as response:
                    answer = json.loads(await response.read())
                    return response_field(200, response.headers, answer), cut_off_reason(answer)

        def wait(state: RetryCallState) -> float:
            nonlocal server_errors, busy_wait
            error = state.outcome and state.outcome.exception()
            assert isinstance(error, RequestFailed)
            seconds = retry_after_seconds(error.headers.get("retry-after", "")) or BACKOFF(state)
            if error.status == 429:
                busy_wait += seconds
                self.limiter.back_off(min(seconds, settings.busy_seconds))
            else:
                server_errors += 1
            return seconds

        def stop(state: RetryCallState) -> bool:  # tenacity calls this after `wait`
            too_long = max(busy_wait, state.upcoming_sleep) > settings.busy_seconds
            return too_long or server_errors > settings.retries

        retrying = AsyncRetrying(retry=retry_if_exception(is_transient), wait=wait, stop=stop, reraise=True)
        return await retrying(send)

    async def _check_same_weights(self) -> None:
        """Stop the run if the server has restarted with other weights, whose results would be mislabelled."""
        now = await self.client.list_models()
        if any(now.get(name, before) != before for name, before in self.fingerprints.items()):
            raise SetupError("The server has restarted with other weights, so the run has stopped.")
