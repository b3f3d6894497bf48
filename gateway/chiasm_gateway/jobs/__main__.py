"""Runs one job within its limits, from standard input to standard output."""

import importlib
import resource
import sys
from contextlib import suppress

job, seconds, memory, *numbers = sys.argv[1:]
# The limit on processor time ends a job whose gateway has died.
limits = {resource.RLIMIT_CPU: int(seconds), resource.RLIMIT_AS: int(memory), resource.RLIMIT_CORE: 0}
for kind, limit in limits.items():
    with suppress(ValueError):  # a lower limit holds already
        resource.setrlimit(kind, (limit, limit))
run = importlib.import_module(f"chiasm_gateway.jobs.{job}").run
sys.stdout.buffer.write(run(sys.stdin.buffer.read(), *map(int, numbers)))
