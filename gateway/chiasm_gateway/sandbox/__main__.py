"""The child's side of a sandbox: sets its limits, then runs each job that arrives on standard input."""

import importlib
import json
import os
import resource
import signal
import sys
from contextlib import suppress

from chiasm_gateway.sandbox import JobRefused

module, seconds, memory = sys.argv[1:]
for kind, limit in {resource.RLIMIT_AS: int(memory), resource.RLIMIT_CORE: 0}.items():
    with suppress(ValueError):  # a lower limit holds already
        resource.setrlimit(kind, (limit, limit))
requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)  # what a library prints is no part of a reply
job = importlib.import_module(module)

while header := requests.readline():
    function, numbers, size = json.loads(header)
    # The limit on processor time ends a job whose gateway has died.
    signal.setitimer(signal.ITIMER_PROF, float(seconds))
    try:
        refused, result = False, getattr(job, function)(requests.read(size), *numbers)
    except JobRefused as error:
        refused, result = True, str(error).encode()
    replies.write(json.dumps([refused, len(result)]).encode() + b"\n")
    replies.write(result)
    replies.flush()
