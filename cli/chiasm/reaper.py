"""A watchdog process that kills the services' sessions if `chiasm serve` itself is killed.

A service normally notices that through its lifeline socket and exits, but a frozen or stuck one does not.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil


def session_pids(session: int) -> list[int]:
    """The live processes of a session. Ray's workers leave their process group, but not their session."""

    def is_alive_in_it(pid: int) -> bool:
        try:
            return os.getsid(pid) == session and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except (OSError, psutil.Error):
            return False

    return list(filter(is_alive_in_it, psutil.pids()))


def signal_session(session: int, number: int) -> bool:
    """Signal every process of a session, and return whether there was any."""
    pids = session_pids(session)
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
    return bool(pids)


def kill_session(session: int) -> None:
    while signal_session(session, signal.SIGKILL):
        time.sleep(0.02)


class Reaper:
    """The launcher's handle on the watchdog process."""

    def __init__(self, grace_seconds: float) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(grace_seconds)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def register_self(self) -> None:
        """Call in a new service, between fork and exec: the launcher may be killed before `Popen` returns.

        It must take no lock there, since another thread may have held it at the fork.
        """
        self.toggle(os.getpid())

    def toggle(self, session: int) -> None:
        """Call when a session starts, and again when it has ended, since its id may then be reused."""
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(b"%d\n" % session)

    def close(self) -> None:
        self.process.communicate()


def reap(grace_seconds: float) -> None:
    sessions: set[int] = set()
    for line in sys.stdin:  # the pipe closes when the launcher exits
        sessions ^= {int(line)}
    deadline = time.monotonic() + grace_seconds
    while sessions:
        for session in list(sessions):
            has_service = session in session_pids(session)
            if has_service and time.monotonic() < deadline:
                signal_session(session, signal.SIGCONT)  # let a stopped service see its lifeline close
            else:
                kill_session(session)
                sessions.remove(session)
        time.sleep(0.2)


if __name__ == "__main__":
    reap(float(sys.argv[1]))
