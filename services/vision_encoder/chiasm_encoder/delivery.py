"""The stream that takes tiles' rows to a decoder, each as soon as it is there."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence

from chiasm_core.errors import RequestError
from chiasm_core.protocol.messages import EmbeddingsFrame
from chiasm_core.protocol.wire import json_line
from chiasm_encoder.batcher import Batcher, Job

HEARTBEAT_SECONDS = 0.25
PIECE_BYTES = 2**19  # the server copies what it sends, which is cheap while that fits a core's cache


async def is_done_within(job: Job, seconds: float) -> bool:
    if not job.rows.done():
        await asyncio.wait([job.rows], timeout=seconds)
    return job.rows.done()


async def stream_rows(
    batcher: Batcher, jobs: Sequence[Job], pixel_seconds: float
) -> AsyncGenerator[bytes | memoryview, None]:
    """It breaks off if a tile's pixels have not come after `pixel_seconds`, so the gateway starts again."""
    for job in jobs:
        await job.looked_up.wait()
    yield json_line(EmbeddingsFrame(needs_pixels=[job.key for job in jobs if job.needs_pixels]))
    for job in jobs:
        deadline = time.monotonic() + pixel_seconds
        while not await is_done_within(job, HEARTBEAT_SECONDS):
            if job.needs_pixels:
                if time.monotonic() > deadline:
                    return
                await batcher.look_again(job)
            yield json_line(EmbeddingsFrame())
        if isinstance(rows := job.rows.result(), RequestError):
            yield json_line(EmbeddingsFrame(tile=job.key, error=str(rows)))
            return
        yield json_line(EmbeddingsFrame(tile=job.key, size=len(rows)))
        for start in range(0, len(rows), PIECE_BYTES):
            yield memoryview(rows)[start : start + PIECE_BYTES]
