import signal
import subprocess
import sys

from chiasm.child import Child
from chiasm.reaper import Reaper, kill_session, session_pids
from tests.support.requests import eventually

KILLED_AS_A_SERVICE_BEGINS = """
import os, signal, subprocess
from chiasm.child import Child
from chiasm.reaper import Reaper

def start_and_die(*arguments, start=subprocess.Popen, **options):
    service = start(*arguments, **options)
    service.send_signal(signal.SIGSTOP)
    print(service.pid, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)

reaper = Reaper(grace_seconds=0)
subprocess.Popen = start_and_die
Child("--version", {}, reaper)
"""


def test_the_reaper_kills_a_service_that_does_not_exit():
    reaper = Reaper(grace_seconds=0)
    stuck, done = (subprocess.Popen(["sleep", "600"], start_new_session=True) for _ in range(2))
    for process in (stuck, done, done):
        reaper.toggle(process.pid)
    reaper.close()
    spared = done.poll() is None
    done.terminate()
    assert (stuck.wait(), spared, done.wait()) == (-signal.SIGKILL, True, -signal.SIGTERM)


def test_the_reaper_kills_a_service_whose_launcher_died_while_spawning_it():
    command = [sys.executable, "-c", KILLED_AS_A_SERVICE_BEGINS]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as launcher:
        session = int(launcher.stdout.readline())
        try:
            assert launcher.wait() == -signal.SIGKILL
            assert eventually(lambda: not session_pids(session))
        finally:
            kill_session(session)


def test_the_reaper_lets_a_service_drain_and_kills_orphans_at_once():
    reaper = Reaper(grace_seconds=600)
    command = ["sh", "-c", "sleep 600 & read line"]
    busy, gone = (subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) for _ in range(2))
    try:
        for service in (busy, gone):
            reaper.toggle(service.pid)
        gone.communicate(b"\n")
        reaper.process.stdin.close()
        eventually(lambda: not session_pids(gone.pid) and len(session_pids(busy.pid)) == 2)
        busy.communicate(b"\n")
        assert (reaper.process.wait(30), busy.returncode, session_pids(busy.pid)) == (0, 0, [])
    finally:
        for service in (busy, gone):
            kill_session(service.pid)


def test_a_service_starts_although_the_reaper_has_died():
    reaper = Reaper(grace_seconds=0)
    reaper.process.kill()
    reaper.process.wait()
    child = Child("--version", {}, reaper)
    assert child.process.wait() == 0
    child.kill()
    reaper.close()
