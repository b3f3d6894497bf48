import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from chiasm.reaper import kill_session, session_pids
from chiasm_core.errors import SetupError
from chiasm_decoder import local_ray
from tests.support.processes import alive
from tests.support.requests import eventually

TIMED_OUT = "The current node timed out during startup. This could happen because…"


def slow_ray(failures, shutdown_kills=False):
    """Like Ray, it leaves the processes of a start that has failed, and an agent does not name the folder."""
    started, agents = [], []

    def init(_temp_dir):
        command = ["sh", "-c", "sleep 600 & read line; kill $!", _temp_dir]
        started.append(subprocess.Popen(command, stdin=subprocess.PIPE))
        agents.extend(eventually(psutil.Process(started[-1].pid).children))
        eventually(lambda: agents[-1].name() == "sleep")
        if len(started) <= failures:
            raise Exception(TIMED_OUT)

    def shutdown():
        if shutdown_kills:
            started[-1].kill()
            started[-1].wait()

    return SimpleNamespace(init=init, shutdown=shutdown, started=started, agents=agents)


def test_a_ray_start_that_times_out_is_cleaned_up_and_retried(tmp_path):
    ray = slow_ray(failures=2)
    local_ray.start(ray, {"_temp_dir": str(tmp_path)})
    assert eventually(lambda: list(map(alive, ray.agents)) == [False, False, True])
    for process in ray.started:
        process.communicate(b"\n")
    assert [process.returncode for process in ray.started] == [-9, -9, 0]


def test_shutdown_kills_its_orphaned_ray_agents_and_no_other_rays(tmp_path):
    ray, other = slow_ray(failures=0, shutdown_kills=True), slow_ray(failures=0)
    ray.init(str(tmp_path / "one"))
    other.init(str(tmp_path / "other"))
    local_ray.shut_down(ray, str(tmp_path / "one"))
    other.started[0].communicate(b"\n", timeout=30)
    assert eventually(lambda: not alive(ray.agents[0])) and other.started[0].returncode == 0


def test_a_real_ray_that_is_stopped_while_starting_leaves_no_agent():
    script = "import time, chiasm\nwith chiasm.local_ray(num_cpus=0): time.sleep(600)"
    program = subprocess.Popen([sys.executable, "-c", script], start_new_session=True)
    try:
        own = psutil.Process(program.pid)
        eventually(lambda: len(own.children(recursive=True)) > len(own.children()) + 1, 120)
        program.terminate()
        program.wait(120)
        assert eventually(lambda: not session_pids(program.pid))
    finally:
        kill_session(program.pid)


def test_a_ray_that_never_starts_is_reported_in_one_line(tmp_path):
    with pytest.raises(SetupError, match=r"in 5 attempts: The current node timed out during startup\. Is"):
        local_ray.start(slow_ray(failures=5), {"_temp_dir": str(tmp_path)})


def test_a_ray_that_was_imported_too_early_is_not_started(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace())
    with pytest.raises(SetupError, match="Remove `import ray`"), local_ray.local_ray():
        pass
