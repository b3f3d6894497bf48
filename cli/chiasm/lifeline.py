"""A service's socket to `chiasm serve`. It reports on the start, and closes if the launcher dies."""

import contextlib
import os
import signal
import sys
import threading
from typing import NoReturn

VARIABLE = "CHIASM_LIFELINE"
SETUP_FAILED = 2
RAY_IS_UP = b"\0"  # anything else that a service writes is the reason why it failed


def has_launcher() -> bool:
    return VARIABLE in os.environ


def watch_launcher() -> None:
    """Send this process SIGTERM when its launcher dies."""

    def wait() -> None:
        with contextlib.suppress(ConnectionResetError):  # if it died with a report unread
            os.read(int(os.environ[VARIABLE]), 1)
        os.kill(os.getpid(), signal.SIGTERM)

    if has_launcher():
        os.set_inheritable(int(os.environ[VARIABLE]), False)
        threading.Thread(target=wait, daemon=True).start()


def report_ray_is_up() -> None:
    if has_launcher():
        with contextlib.suppress(ConnectionError):  # the launcher has died, which `watch_launcher` handles
            os.write(int(os.environ[VARIABLE]), RAY_IS_UP)


def fail(message: str) -> NoReturn:
    """Exit with an error. A launcher prints it once, since several services may fail for one reason."""
    if has_launcher():
        os.write(int(os.environ[VARIABLE]), message.encode()[:4000])
    else:
        print(f"chiasm: {message}", file=sys.stderr)
    sys.exit(SETUP_FAILED)
