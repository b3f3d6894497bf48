"""Runs one batch under a lease, from wherever earlier gateways left it to its output files."""

import asyncio
import tempfile
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from itertools import count
from typing import IO, Any

from chiasm_core.batch_format import InvalidLine, RequestLine
from chiasm_core.errors import RequestError, Unavailable
from chiasm_core.tasks import Interrupted, unless
from chiasm_gateway.api.batches.lines import (
    answer_line,
    body_of,
    input_file,
    next_line,
    read_lines,
    unanswered,
)
from chiasm_gateway.api.batches.output import BatchOutput
from chiasm_gateway.api.batches.store import Batch, BatchStore, Ending, Lease, Outcome, Progress, Result
from chiasm_gateway.api.batches.window import LineWindow
from chiasm_gateway.api.common.endpoint import Endpoint
from chiasm_gateway.serving.gateway import Gateway

BEAT_SECONDS = 1.0  # between writes of the lease, and of the results that have come since the last


class LeaseLost(Exception):
    """Another gateway has taken the batch over, or has ended it."""


class BatchRun:
    def __init__(
        self,
        gateway: Gateway,
        store: BatchStore,
        tenant: str,
        batch: Batch,
        lease_name: str,
        progress: Progress,
    ) -> None:
        self.gateway = gateway
        self.files = gateway.files
        self.store = store
        self.tenant = tenant
        self.batch = batch
        self.lease_name = lease_name
        self.progress = progress  # of the results that are in the store
        self.output = BatchOutput(tempfile.TemporaryFile(), tempfile.TemporaryFile())  # noqa: SIM115
        self.unsaved: list[Result] = []
        self.saves = count()
        self.saving = asyncio.Lock()
        self.cancelling_at: int | None = None
        self.room = 0  # bytes of the tenant's quota that the results may take
        self.stop: asyncio.Future[Outcome] = asyncio.Future()  # why the lines are given up
        self.error: dict[str, str] | None = None

    async def run(self, endpoint: Endpoint[Any] | None, window: LineWindow) -> None:
        """With no `endpoint`, the batch must have been cancelled or have expired."""
        async with AsyncExitStack() as stack:
            for file in (self.output.output_file, self.output.error_file):
                stack.enter_context(file)
            try:
                await self._renew_lease()
                ending = await unless(self._keep_lease(), self._work(endpoint, window, stack))
                await self._renew_lease()
                await self.files.call(lambda: self.store.end(replace(self.batch, ending=ending)))
            except (LeaseLost, Interrupted):
                return
            except asyncio.CancelledError:  # the gateway is stopping, so let another take over at once
                with suppress(Unavailable, LeaseLost):
                    await self._renew_lease(is_released=True)
                raise

    async def _work(
        self, endpoint: Endpoint[Any] | None, window: LineWindow, stack: AsyncExitStack
    ) -> Ending:
        batch, output, settings = self.batch, self.output, self.gateway.settings
        room = settings.max_stored_bytes - sum((await self.files.sizes(self.tenant)).values())
        await self.files.call(lambda: output.add(self.store.results(batch)))
        self.progress, self.room = output.progress, room
        status: Outcome = "completed"
        try:
            file = await stack.enter_async_context(input_file(self.files, self.tenant, batch.input_file_id))
        except Unavailable:
            raise
        except RequestError as error:
            status = "failed"
            self.error = {
                "code": "input_file_lost",
                "message": f"The input file cannot be read: {error.reason}",
            }
        else:
            if endpoint and not self.stop.done():
                with suppress(Interrupted):
                    await unless(asyncio.shield(self.stop), self._answer_all(endpoint, window, file))
            await self._renew_lease()
            if len(output.outcomes) < batch.total:
                status = self.stop.result()
                await self.files.call(lambda: output.add(self._unanswered(file, status)))
        await self._renew_lease()
        return Ending(
            status,
            int(time.time()),
            output.progress,
            output.usage,
            await self._publish(output.output_file, "output"),
            await self._publish(output.error_file, "error"),
            self.cancelling_at,
            self.error if status == "failed" else None,
        )

    async def _answer_all(self, endpoint: Endpoint[Any], window: LineWindow, file: IO[bytes]) -> None:
        batch, done = self.batch, set(self.output.outcomes)
        lines = (x for x in read_lines(file, batch.endpoint, self.gateway.settings) if x.number not in done)

        async def answer(line: RequestLine, raw: bytes) -> None:
            result = await answer_line(self.gateway, endpoint, self.tenant, batch, line, raw)
            self.unsaved.append(result)

        async with asyncio.TaskGroup() as group:
            while line := await next_line(lines):
                if isinstance(line, InvalidLine):
                    self.unsaved.append(unanswered(batch, line, "", ""))
                else:
                    raw = await asyncio.to_thread(body_of, batch, line)
                    await window.make_room(len(raw))
                    window.add(group.create_task(answer(line, raw)), len(raw))

    def _unanswered(self, file: IO[bytes], status: Outcome) -> Iterator[Result]:
        reason = f"the batch {'was ' * (status == 'cancelled')}{status} before this request was answered"
        for line in read_lines(file, self.batch.endpoint, self.gateway.settings):
            yield unanswered(self.batch, line, f"batch_{status}", reason)

    async def _publish(self, content: IO[bytes], kind: str) -> str | None:
        if not content.tell():
            return None
        name, lifetime = f"{self.batch.id}_{kind}.jsonl", self.batch.output_lifetime
        return (await self.files.put(self.tenant, name, "batch_output", content, lifetime)).id

    async def _keep_lease(self) -> None:
        """Returns when the lease is lost. While the store fails, results wait here for the next beat."""
        with suppress(LeaseLost):
            while True:
                await asyncio.sleep(BEAT_SECONDS)
                with suppress(Unavailable):
                    await asyncio.shield(self._renew_lease())

    async def _renew_lease(self, is_released: bool = False) -> None:
        """Saves the new results, renews the lease, and learns whether the batch should stop."""
        store, batch = self.store, self.batch

        def save(results: list[Result]) -> bool:
            found = store.find(batch.owner, batch.id)
            if not found or found.ending:
                return False
            if results:
                store.add_results(batch, f"{self.lease_name}-{next(self.saves):08}", results)
                self.output.add(results)
                self.progress = self.output.progress
            store.write_lease(batch, self.lease_name, Lease(self.progress, is_released))
            activity = store.activity(batch)
            self.cancelling_at = activity.cancelling_at
            return activity.lease_name == self.lease_name

        async with self.saving:
            results = list(self.unsaved)
            is_held = await self.files.call(lambda: save(results))
            del self.unsaved[: len(results)]
        if not is_held:
            raise LeaseLost
        if not self.stop.done() and (outcome := self._reason_to_stop(bool(results))):
            self.stop.set_result(outcome)

    def _reason_to_stop(self, has_grown: bool) -> Outcome | None:
        if self.cancelling_at:
            return "cancelled"
        if time.time() >= self.batch.expires_at:
            return "expired"
        if has_grown and self.output.size > self.room:
            message = "The results exceed this API key's storage (--max-stored-bytes). Delete some files."
            self.error = {"code": "storage_quota_exceeded", "message": message}
            return "failed"
        return None
