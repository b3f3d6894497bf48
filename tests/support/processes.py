"""A real `chiasm serve`, and the processes that it has started."""

import contextlib
import signal
import subprocess
import sys
import time

import psutil

from chiasm.launcher import free_ports
from tests.support.requests import Client, eventually

CHIASM = [sys.executable, "-m", "chiasm"]


def alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Server(Client):
    def __init__(self, *arguments, log=None, wrapper=()):
        [self.port] = free_ports(1)
        super().__init__(f"http://127.0.0.1:{self.port}")
        self.seen = set()
        self.started = time.monotonic()
        command = [*wrapper, *CHIASM, "serve", *map(str, arguments), "--port", str(self.port)]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)

    def __enter__(self):
        try:
            self.welcome = self.process.stdout.readline()
            assert self.url in self.welcome, "the server did not start"
        except BaseException:
            self.__exit__()
            raise
        self.seconds_to_ready = time.monotonic() - self.started
        self.everyone = self.ready()
        return self

    def __exit__(self, *_):
        self.processes()
        self.process.send_signal(signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        for process in self.survivors():
            process.kill()
        self.process.wait()
        self.process.stdout.close()

    def processes(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            launcher = psutil.Process(self.process.pid)
            self.seen |= {launcher, *launcher.children(recursive=True)}
        return self.survivors()

    def survivors(self):
        return sorted(filter(alive, self.seen), key=lambda process: process.pid)

    def named(self, words):
        """The processes whose command line contains `words`, such as `chiasm encoder` or `ServeReplica`."""
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [process] if words in " ".join(process.cmdline()) else []
        return found

    def memory(self):
        """Proportional set size, which counts a page that processes share once."""
        return sum(process.memory_full_info().pss for process in self.processes())

    def recovered(self):
        return eventually(lambda: self.ready() == self.everyone, 180)


def listening(process):
    return [c.laddr for c in process.net_connections("tcp") if c.status == psutil.CONN_LISTEN]
