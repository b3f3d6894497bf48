"""Bounds the batch lines that one gateway has in flight, over all of its batches."""

import asyncio

from chiasm_gateway.admission import AdmissionControl

SHARE = 1 / 8  # of --max-requests and --max-queued-bytes, which grow with the decoders' capacity


class LineWindow:
    def __init__(self, admission: AdmissionControl) -> None:
        self.admission = admission
        self.sizes: dict[asyncio.Task[None], int] = {}  # the bytes of each line in flight
        self.turn = asyncio.Lock()  # it is first come, first served, so batches take turns

    async def make_room(self, size: int) -> None:
        """Waits until a line of `size` bytes may start. Call `add` before anything else is awaited."""
        async with self.turn:
            while self.sizes and not self._fits(size):
                await asyncio.wait(self.sizes, return_when=asyncio.FIRST_COMPLETED)

    def add(self, task: asyncio.Task[None], size: int) -> None:
        self.sizes[task] = size
        task.add_done_callback(self.sizes.pop)

    def _fits(self, size: int) -> bool:
        requests, memory = self.admission.requests, self.admission.memory
        return (
            len(self.sizes) < SHARE * requests.limit
            and sum(self.sizes.values()) + size <= SHARE * memory.limit
        )
