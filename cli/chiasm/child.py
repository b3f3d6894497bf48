"""A service that runs as a supervised child process, in a session of its own."""

import os
import signal
import socket
import subprocess
import sys
import time

from chiasm import lifeline
from chiasm.reaper import Reaper, kill_session

STEADY_SECONDS = 30  # a service that ran for this long is restarted with no delay
MAX_BACKOFF_SECONDS = 10


class Child:
    def __init__(
        self, command: str, environment: dict[str, str], reaper: Reaper | None = None, model: str = ""
    ) -> None:
        """`model` is the one that this service runs, if the server has several."""
        self.command = command
        self.model = model
        self.name = f"{command} of {model}" if model else command
        self.environment = environment
        self.reaper = reaper
        self.backoff = 0.0
        self.restart_at: float | None = None
        self.start()

    def start(self) -> None:
        self.lifeline_socket, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "chiasm", self.command],
                env=os.environ | self.environment | {lifeline.VARIABLE: str(theirs.fileno())},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C reaches only the launcher, which stops things in order
                preexec_fn=self.reaper.register_self if self.reaper else None,
                restore_signals=False,  # keeps SIGPIPE ignored, in case the reaper has died
            )
        self.started = time.monotonic()

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    def _reported(self) -> bytes:
        """Everything that the service has written to its lifeline."""
        try:
            return self.lifeline_socket.recv(4096, socket.MSG_DONTWAIT | socket.MSG_PEEK)
        except BlockingIOError:
            return b""

    def has_started_ray(self) -> bool:
        return self._reported().startswith(lifeline.RAY_IS_UP)

    def exit_reason(self) -> str:
        if words := self._reported().removeprefix(lifeline.RAY_IS_UP):
            return (f"{self.model}: " if self.model else "") + words.decode(errors="replace")
        code = self.process.returncode
        return f"The {self.name} " + (
            f"was killed by signal {-code}." if code < 0 else f"exited with status {code}."
        )

    def restart_if_dead(self) -> str | None:
        """Restart the service if it has died, with exponential backoff. Return why it died, once."""
        now, cause = time.monotonic(), None
        if self.restart_at is None and not self.running:
            cause = self.exit_reason()
            self.kill()
            self.backoff = (
                0 if now - self.started > STEADY_SECONDS else min(2 * self.backoff + 0.5, MAX_BACKOFF_SECONDS)
            )
            self.restart_at = now + self.backoff
        if self.restart_at is not None and now >= self.restart_at:
            self.restart_at = None
            self.start()
        return cause

    def terminate(self) -> None:
        self.process.terminate()
        self.process.send_signal(signal.SIGCONT)  # a stopped process must run to handle SIGTERM

    def kill(self) -> None:
        """Kill every process that is left in the service's session."""
        if self.lifeline_socket.fileno() < 0:
            return
        kill_session(self.process.pid)
        if self.reaper:
            self.reaper.toggle(self.process.pid)
        self.process.wait()
        self.lifeline_socket.close()
