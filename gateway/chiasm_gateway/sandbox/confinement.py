"""Removes a job's access to files and the network, for the rest of its process's life."""

import ctypes
import resource
import struct
import sys

PR_SET_NO_NEW_PRIVS = 38
LANDLOCK_CREATE_RULESET, LANDLOCK_RESTRICT_SELF = 444, 446  # on every architecture
FILE_RIGHTS = {1: 13, 2: 14, 3: 15, 4: 15}  # how many each version of Landlock knows; later ones know 16


def confine() -> None:
    """Leave the process only the descriptors that it has open. All imports must come before this."""
    if sys.platform == "linux":
        enter_landlock()
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))


def enter_landlock() -> None:
    """Apply Landlock if the kernel has it. It also binds root, and bars deleting, tracing and signalling."""
    libc, word = ctypes.CDLL(None), ctypes.c_long
    version = libc.syscall(word(LANDLOCK_CREATE_RULESET), None, word(0), word(1))
    if version < 1:
        return
    files = 2 ** FILE_RIGHTS.get(version, 16) - 1
    tcp, other_processes = (0b11 if version >= least else 0 for least in (4, 6))
    barred = struct.pack("QQQ", files, tcp, other_processes)
    ruleset = libc.syscall(word(LANDLOCK_CREATE_RULESET), barred, word(len(barred)), word(0))
    libc.prctl(PR_SET_NO_NEW_PRIVS, word(1), word(0), word(0), word(0))
    libc.syscall(word(LANDLOCK_RESTRICT_SELF), word(ruleset), word(0))
