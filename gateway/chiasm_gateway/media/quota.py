"""Enforces --max-stored-bytes, the storage that one tenant's uploaded files may use."""

from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from chiasm_core.errors import TooLarge
from chiasm_gateway.media.files import Files

FILE_OVERHEAD = 4096  # a disk's block, so that a great many tiny files are bounded too


class Quota:
    """Tracks each tenant's usage. It lists the store for each upload, as other gateways write there too."""

    def __init__(self, files: Files, limit: int) -> None:
        self.files = files
        self.limit = limit
        self.arriving: Counter[str] = Counter()  # bytes of uploads under way
        self.arrived: Counter[str] = Counter()  # bytes of the uploads that this gateway has completed

    @asynccontextmanager
    async def upload(self, tenant: str) -> AsyncIterator[Callable[[int], None]]:
        """Yield a function that reserves space for the upload's size so far, or refuses the upload."""
        arrived_before, reserved = self.arrived[tenant], 0
        listed = sum(size + FILE_OVERHEAD for size in (await self.files.sizes(tenant)).values())

        def reserve(size: int) -> None:
            nonlocal reserved
            others = listed + self.arrived[tenant] - arrived_before + self.arriving[tenant] - reserved
            if others + size + FILE_OVERHEAD > self.limit:
                raise TooLarge(
                    f"This API key's files take {others} bytes, this one has at least {size}, and the limit "
                    f"is {self.limit} (--max-stored-bytes). Delete files that are done with.",
                    code="storage_quota_exceeded",
                )
            self.arriving[tenant] += size + FILE_OVERHEAD - reserved
            reserved = size + FILE_OVERHEAD

        try:
            yield reserve
            self.arrived[tenant] += reserved
        finally:
            self.arriving[tenant] -= reserved
