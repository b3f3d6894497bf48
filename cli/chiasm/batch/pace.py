"""How many requests may be out at a time, and when the next may leave."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from email.utils import parsedate_to_datetime

LONGEST_BACKOFF = 30


def delay(retry_after: str, attempt: int) -> float:
    """What Retry-After asks for, as seconds or as a date, or else a backoff that doubles."""
    asked = 0.0
    with suppress(ValueError):
        asked = parsedate_to_datetime(retry_after).timestamp() - time.time()
    with suppress(ValueError):
        asked = float(retry_after)
    return asked if asked > 0 else min(LONGEST_BACKOFF, 0.5 * 2.0 ** min(attempt, 10))


class Pace:
    """A window that halves when the server is busy, and widens by one for each window of answers."""

    def __init__(self, most: int) -> None:
        self.most = most
        self.window = float(most)
        self.out = 0
        self.resume_at = 0.0
        self.turn = asyncio.Lock()
        self.returned = asyncio.Event()

    @asynccontextmanager
    async def place(self) -> AsyncIterator[None]:
        async with self.turn:
            while (pause := self.resume_at - time.monotonic()) > 0 or self.out >= int(self.window):
                self.returned.clear()
                await (asyncio.sleep(pause) if pause > 0 else self.returned.wait())
            self.out += 1
        try:
            yield
        finally:
            self.out -= 1
            self.returned.set()

    def slow_down(self, seconds: float) -> None:
        now = time.monotonic()
        if now >= self.resume_at:  # refusals that come together count once
            self.window = max(1, self.window / 2)
        self.resume_at = max(self.resume_at, now + seconds)

    def speed_up(self) -> None:
        self.window = min(self.most, self.window + 1 / self.window)
