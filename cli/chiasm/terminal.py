"""Text from a model, a server or a file's name, made safe to print."""

import asyncio
import re
import signal

from chiasm.client import Failure, Lost, Refusal

# Control characters but for tab and newline, the overrides of text direction, and halves of surrogate pairs.
UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r", ""))


def one_line(text: str) -> str:
    return printable(text).replace("\n", r"\n")


def cancel_on_termination() -> None:
    """Make SIGTERM and SIGHUP cancel the current task, as Ctrl-C does, so that it deletes its uploads."""
    task = asyncio.current_task()
    for number in (signal.SIGTERM, signal.SIGHUP):
        if task and signal.getsignal(number) == signal.SIG_DFL:  # under nohup, SIGHUP stays ignored
            task.get_loop().add_signal_handler(number, task.cancel)


def explained(failure: Failure) -> str:
    """A failure as a sentence, with the flag to look at."""
    words = one_line(str(failure)).rstrip(".") + "."
    if isinstance(failure, Lost):
        return f"{words} Check that `chiasm serve` is running, or see --url."
    if isinstance(failure, Refusal) and failure.status == 401:
        return "the server refused the API key, or needs one. Give it with --api-key or CHIASM_API_KEY."
    return words
