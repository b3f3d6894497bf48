"""The socket between `chiasm serve` and a service."""

import signal
import sys

import pytest

from chiasm.child import Child
from tests.support.requests import eventually

SERVICE = """#!{python}
import time
from chiasm import lifeline

lifeline.watch_launcher()
lifeline.report_ray_is_up()
{then}
"""


@pytest.fixture
def service(tmp_path, monkeypatch):
    """Starts a stand-in for a decoder, which reports that Ray is up and then runs the given line."""
    started = []

    def start(then):
        script = tmp_path / "service"
        script.write_text(SERVICE.format(python=sys.executable, then=then))
        script.chmod(0o700)
        with monkeypatch.context() as patch:
            patch.setattr(sys, "executable", str(script))
            started.append(child := Child("decoder", {}))
        eventually(child.has_started_ray, 60)
        return child

    yield start
    for child in started:
        child.process.kill()
        child.process.wait()
        child.lifeline_socket.close()


def test_a_service_stops_when_its_launcher_dies_with_a_report_unread(service):
    child = service("time.sleep(600)")
    child.lifeline_socket.close()
    assert child.process.wait(20) == -signal.SIGTERM


@pytest.mark.parametrize(
    ("then", "reason"),
    [("lifeline.fail('No memory.')", "No memory."), ("exit(3)", "The decoder exited with status 3.")],
)
def test_the_report_that_ray_is_up_is_no_part_of_the_reason_for_an_exit(service, then, reason):
    child = service(then)
    child.process.wait(20)
    assert child.exit_reason() == reason
