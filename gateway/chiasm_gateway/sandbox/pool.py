"""The gateway's side of a sandbox: starts child processes, sends them jobs, and kills slow ones."""

import asyncio
import json
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import IO

import psutil

from chiasm_core.errors import Unavailable
from chiasm_core.machine import usable_cores
from chiasm_gateway.fair_semaphore import Caller, FairSemaphore, current_caller
from chiasm_gateway.sandbox import JobFailed, JobRefused
from chiasm_gateway.working_memory import working_memory

# The only variables that a job inherits, so that no key reaches it. The last two say where fonts are.
INHERITED = ("HOME", "LD_LIBRARY_PATH", "PATH", "PYTHONHOME", "PYTHONPATH", "XDG_DATA_DIRS", "XDG_DATA_HOME")
REUSED_BYTES = 2**27  # a process that has grown larger is not reused


class JobProcess:
    """A child process. Each request and each reply is a line of JSON followed by raw bytes."""

    def __init__(self, command: list[str], descriptors: list[int]) -> None:
        try:
            self.child = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # it may quote the data
                pass_fds=descriptors,
                env={name: os.environ[name] for name in INHERITED if name in os.environ},
            )
        except OSError as error:
            raise Unavailable(f"The gateway cannot start a process: {error.strerror}.") from error

    def call(self, function: str, data: bytes, numbers: list[int]) -> bytes:
        requests, replies = self.child.stdin, self.child.stdout
        assert requests and replies
        try:
            requests.write(json.dumps([function, numbers, len(data)]).encode() + b"\n")
            requests.write(data)
            requests.flush()
            refused, size = json.loads(replies.readline())
            result: bytes = replies.read(size)
        except (OSError, ValueError) as error:
            raise JobFailed from error
        if len(result) < size:
            raise JobFailed
        if refused:
            raise JobRefused(result.decode())
        return result

    def memory(self) -> int:
        return psutil.Process(self.child.pid).memory_info().rss

    def close(self) -> None:
        """Close the pipes of a process that has been killed, and reap it."""
        for pipe in filter(None, (self.child.stdin, self.child.stdout)):
            with suppress(OSError):
                pipe.close()
        self.child.wait()


def end_all(processes: list[JobProcess]) -> None:
    for process in processes:
        process.child.kill()
        process.close()


class Sandbox:
    def __init__(self, module: str, seconds: float, memory: int, reuse: bool = False) -> None:
        """`module` is the full name of the module whose functions are the jobs.

        With `reuse`, a process serves one job after another, for any tenant. That is only safe for code that
        cannot corrupt its memory.
        """
        self.seconds = seconds
        self.memory = memory
        self.reuse = reuse
        self.command = [sys.executable, "-P", "-m", __package__, module, str(seconds), str(int(memory))]
        self.turns = FairSemaphore(min(4, max(2, usable_cores())))
        self.threads = ThreadPoolExecutor(2 * (self.turns.slots + 1), module)  # to call and to close
        self.idle: list[JobProcess] = []
        weakref.finalize(self, end_all, self.idle)

    async def run(
        self, data: bytes, *numbers: int, function: str = "run", file: IO[bytes] | None = None
    ) -> bytes:
        """Wait for the current request's turn, then call the job's `function` and return its result.

        The job inherits `file`, and gets its descriptor as the last number. Cancelling the call ends the job.
        """
        loop, caller = asyncio.get_running_loop(), current_caller.get(Caller(""))
        async with self.turns.take(caller), working_memory().for_job(self.memory, caller.tenant):
            descriptors = [file.fileno()] if file else []
            process, keep = self._process(descriptors), False
            timer = loop.call_later(self.seconds, process.child.kill)
            try:
                arguments = function, data, [*numbers, *descriptors]
                result = await loop.run_in_executor(self.threads, process.call, *arguments)
                keep = self.reuse and loop.time() < timer.when() and process.memory() < REUSED_BYTES
                return result
            finally:
                timer.cancel()
                if keep:
                    self.idle.append(process)
                else:
                    self._end(process)

    def _process(self, descriptors: list[int]) -> JobProcess:
        while self.idle and not descriptors:
            if (process := self.idle.pop()).child.poll() is None:
                return process
            self._end(process)
        return JobProcess(self.command, descriptors)

    def _end(self, process: JobProcess) -> None:
        process.child.kill()
        self.threads.submit(process.close)
