"""How `ask` and `batch` behave in a terminal: escaped output, signals, error messages and exit statuses."""

import asyncio
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from chiasm.client import ConnectionLost, RequestFailed

# Control characters other than tab and newline, text direction overrides, and lone surrogates.
UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape the characters with which a model, a server or a file name could control the terminal."""
    return UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r", ""))


def one_line(text: str) -> str:
    return printable(text).replace("\n", r"\n")


def cancel_on_termination() -> None:
    """Make SIGTERM and SIGHUP cancel the current task, as Ctrl-C does, so that it deletes its uploads."""
    task = asyncio.current_task()
    for number in (signal.SIGTERM, signal.SIGHUP):
        if task and signal.getsignal(number) == signal.SIG_DFL:  # under nohup, SIGHUP stays ignored
            task.get_loop().add_signal_handler(number, task.cancel)


@contextmanager
def exit_on_failure() -> Iterator[None]:
    """Exit with status 1 and one line if a request fails, or with 143 after `cancel_on_termination`."""
    try:
        yield
    except asyncio.CancelledError:
        sys.exit(143)
    except RequestFailed as error:
        message = one_line(str(error)).rstrip(".") + "."
        if isinstance(error, ConnectionLost):
            message += " Check that `chiasm serve` is running, or see --url."
        if error.status == 401:
            message = "the server refused the API key, or needs one. Give --api-key or CHIASM_API_KEY."
        sys.exit(f"chiasm: {message}")
