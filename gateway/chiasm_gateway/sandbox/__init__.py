"""Runs native code on users' data in a child process, where a crash or a hang harms no other request.

`pool.Sandbox` is the gateway's side, and `__main__` the child's. A job is a function in any module. Most
jobs start a new interpreter, so that module and its packages' `__init__.py` must import little.
"""


class JobRefused(Exception):
    """Raised in a job, and again in the gateway. The message tells the user what to change."""


class JobFailed(Exception):
    """The job crashed, or ran out of time or memory."""
