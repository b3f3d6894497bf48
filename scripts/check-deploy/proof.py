"""Helpers that report a check's result, and wait for a condition."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import httpx

T = TypeVar("T")


def prove(claim: str, holds: object) -> None:
    print("ok    " if holds else "FAILED", claim, flush=True)
    if not holds:
        sys.exit(1)


def until(what: str, condition: Callable[[], T], seconds: float = 600) -> T:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(httpx.TransportError, ConnectionError):
            if result := condition():
                return result
        time.sleep(1)
    sys.exit(f"FAILED waiting for {what}")


def output(*command: str | Path, given: str | None = None, cwd: Path | None = None) -> str:
    return subprocess.run(command, input=given, cwd=cwd, text=True, stdout=subprocess.PIPE, check=True).stdout
