"""Runs a PDF or video library's jobs in a sandbox, and turns their failures into refusals."""

import json
from collections.abc import Awaitable, Callable
from typing import IO, Any

from chiasm_core.errors import RequestError
from chiasm_core.machine import show_bytes
from chiasm_core.store import MemoryStore
from chiasm_gateway.sandbox import JobFailed, JobRefused
from chiasm_gateway.sandbox.pool import Sandbox

MEASUREMENT_CACHE_BYTES = 4 * 2**20


class MediaJobs:
    def __init__(self, kind: str, seconds: float, memory: int, cache_seconds: float, advice: str) -> None:
        """`kind` is "pdf" or "video", which names both the job's package and the flags of its limits."""
        self.sandbox = Sandbox(f"chiasm_gateway.media.{kind}.job", seconds, memory)
        self.measurements = MemoryStore(MEASUREMENT_CACHE_BYTES, cache_seconds)
        self.failure = (
            f"is cut off or damaged, or takes more than {seconds:g} s (--{kind}-seconds) or "
            f"{show_bytes(memory)} (--{kind}-bytes) to read. {advice}"
        )

    async def run(
        self, subject: str, function: str, data: bytes, *numbers: int, file: IO[bytes] | None = None
    ) -> bytes:
        """Run a job. If it crashes or exceeds a limit, the refusal begins with `subject`."""
        try:
            return await self.sandbox.run(data, *numbers, function=function, file=file)
        except JobRefused as refusal:
            raise RequestError(str(refusal)) from None
        except JobFailed:
            raise RequestError(f"{subject} {self.failure}") from None

    async def measured(self, name: str, tenant: str, measure: Callable[[], Awaitable[bytes]]) -> Any:
        """Return the parsed JSON that `measure` gives for a file, cached by its name and the tenant."""
        key = repr((name, tenant))
        entry = (await self.measurements.get([key])).get(key) or await measure()
        await self.measurements.put({key: entry})
        return json.loads(entry)
