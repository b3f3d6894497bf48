"""One job → one record in OpenAI's batch output format."""

import asyncio
import json
import time
from collections.abc import Mapping
from contextlib import AsyncExitStack
from itertools import count

from chiasm.batch.answers import AT_THE_LIMIT, cut_off
from chiasm.batch.jobs import Flaw, Job, result_id
from chiasm.batch.pace import Pace, delay
from chiasm.client import Caller, Failure, Json, Lost, Refusal, Unreadable
from chiasm.client_settings import BatchSettings
from chiasm_core.errors import SetupError


def response_of(status: int, headers: Mapping[str, str], body: object) -> Json:
    return {"status_code": status, "request_id": headers.get("x-request-id", ""), "body": body}


def failed(job: Job | Flaw, code: str, reason: object, response: Json | None = None) -> Json:
    error = {"code": code, "message": f"{job.where}: {str(reason).rstrip('.')}."}
    own_id = result_id(json.dumps([job.custom_id, job.where]).encode())
    return {"id": own_id, "custom_id": job.custom_id, "response": response, "error": error}


class Sender:
    def __init__(self, caller: Caller, settings: BatchSettings, fingerprints: dict[str, str]) -> None:
        self.caller = caller
        self.fingerprints = fingerprints
        self.settings = settings
        self.pace = Pace(settings.concurrency)

    async def run(self, job: Job | Flaw) -> Json:
        """Raises only what every other job would meet too: a server that is gone, a refused key or schema."""
        if isinstance(job, Flaw):
            return failed(job, "invalid_input", job.reason)
        try:
            (own_id, _), body = await asyncio.to_thread(job.request, self.fingerprints)
            async with AsyncExitStack() as uploads:
                response, end = await self._persist(job, body, uploads)
        except Unreadable as failure:
            return failed(job, "invalid_input", failure)
        except Refusal as refusal:
            if refusal.status == 401 or (self.settings.json_schema and "response_format" in str(refusal)):
                raise
            return failed(job, "refused", refusal, response_of(refusal.status, refusal.headers, refusal.body))
        except Failure as failure:
            if isinstance(failure, Lost):  # this raises unless the server is there, and only this job fails
                await self.caller.first_model(self.settings.url, "--model")
            return failed(job, "no_answer", failure)
        if end and not (end in AT_THE_LIMIT and self.settings.allow_cut_off):
            advice = ". Allow it more tokens, or give --allow-cut-off" if end in AT_THE_LIMIT else ""
            return failed(job, "cut_off", f"the answer was cut off ({end}){advice}", response)
        return {"id": own_id, "custom_id": job.custom_id, "response": response, "error": None}

    async def _check_same_weights(self) -> None:
        """Stop the run if the server has restarted with other weights, whose results would be mislabelled."""
        now = await self.caller.list_models(self.settings.url)
        if any(now.get(name, before) != before for name, before in self.fingerprints.items()):
            raise SetupError("The server has restarted with other weights, so the run has stopped.")

    async def _persist(self, job: Job, body: bytes, uploads: AsyncExitStack) -> tuple[Json, str | None]:
        """The response, and what cut it off."""
        url, retries, busy_since = (
            self.settings.url + job.path.removeprefix("/v1"),
            self.settings.retries,
            0.0,
        )
        attempts, prepare, status = count(), job.prepare, 200
        while True:
            try:
                async with self.pace.place():
                    if status >= 500:
                        await self._check_same_weights()
                    if prepare:  # an upload may be refused for now too, but is not repeated once it is there
                        body = json.dumps(await uploads.enter_async_context(prepare(self.caller))).encode()
                        prepare = None
                    async with self.caller.call(url, body) as reply:
                        answer = json.loads(await reply.read())
                        self.pace.speed_up()
                        return response_of(200, reply.headers, answer), cut_off(job.path, answer)
            except (Refusal, Lost) as failure:
                status, headers = (
                    (failure.status, failure.headers) if isinstance(failure, Refusal) else (503, {})
                )
                seconds = delay(headers.get("retry-after", ""), next(attempts))
                if status == 429:
                    busy_since = busy_since or time.monotonic()
                    self.pace.slow_down(min(seconds, self.settings.busy_seconds))
                    if time.monotonic() + seconds - busy_since > self.settings.busy_seconds:
                        raise
                elif status < 500 or (retries := retries - 1) < 0 or seconds > self.settings.busy_seconds:
                    raise
                else:
                    await asyncio.sleep(seconds)
