"""Runs native code on users' data in a process of its own, where a crash or a hang harms nobody else."""

import asyncio
import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from chiasm_core.errors import Unavailable
from chiasm_core.machine import usable_cores

ENVIRONMENT = ("HOME", "LD_LIBRARY_PATH", "PATH", "PYTHONHOME", "PYTHONPATH")  # so no key reaches a job


class JobFailed(Exception):
    """The job crashed, or ran out of time or memory."""


class Sandbox:
    def __init__(self, job: str, seconds: float, memory: int) -> None:
        """`job` is a module of `jobs`."""
        self.seconds = seconds
        limits = [str(math.ceil(seconds)), str(int(memory))]
        self.command = [sys.executable, "-P", "-m", "chiasm_gateway.jobs", job, *limits]
        self.threads = ThreadPoolExecutor(min(4, max(2, usable_cores())), job)

    async def run(self, data: bytes, *numbers: int) -> bytes:
        """What the job's `run` returns for these arguments."""
        return await asyncio.wrap_future(self.threads.submit(self._run, data, numbers))

    def _run(self, data: bytes, numbers: tuple[int, ...]) -> bytes:
        try:
            return subprocess.run(
                [*self.command, *map(str, numbers)],
                input=data,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # it may quote the data
                env={name: os.environ[name] for name in ENVIRONMENT if name in os.environ},
                timeout=self.seconds,
                check=True,
            ).stdout
        except subprocess.SubprocessError as error:
            raise JobFailed from error
        except OSError as error:
            raise Unavailable(f"The gateway cannot start a process: {error.strerror}.") from error
