"""Clients that keep a gateway busy."""

# The tests' helpers and PyYAML have no types.
# mypy: disable-error-code="no-untyped-call, import-untyped"

import itertools
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.support.requests import Client, noise, user

seeds = itertools.count()


def ask(client: Client, image: bool = True, tokens: int = 4) -> int:
    """The status of a request, whose image, if any, is new."""
    seed = next(seeds)
    parts = [noise(96, 96, seed)] * image
    return int(client.post(user(*parts, f"Question {seed}."), max_tokens=tokens).status_code)


@contextmanager
def busy(client: Client, callers: int, image: bool, tokens: int) -> Iterator[list[int]]:
    """Yields the statuses of the replies so far."""
    statuses: list[int] = []
    done = threading.Event()

    def call() -> None:
        while not done.is_set():
            statuses.append(ask(client, image, tokens))

    with ThreadPoolExecutor(callers) as pool:
        calls = [pool.submit(call) for _ in range(callers)]
        try:
            yield statuses
        finally:
            done.set()
    for finished in calls:
        finished.result()
