"""Starts a private Ray on loopback, which contacts no other host and runs no idle process."""

import contextlib
import logging
import os
import secrets
import site
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
from huggingface_hub.constants import HF_HOME

from chiasm_core.errors import SetupError
from chiasm_core.machine import cache_folder

log = logging.getLogger(__name__)

ATTEMPTS = 5
ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps every port on loopback
    "RAY_AUTH_MODE": "token",  # other users of the machine must not run code in it
    "RAY_worker_niceness": "0",  # or the decoder yields its cores to everything else
    "RAY_worker_register_timeout_seconds": "600",  # these two are for a busy machine
    "RAY_agent_register_timeout_ms": "600000",
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_DEDUP_LOGS": "0",
    "RAY_COLOR_PREFIX": "0",
    "PYTHONWARNINGS": "ignore::DeprecationWarning",
}


@contextlib.contextmanager
def local_ray(**options: Any) -> Iterator[Any]:
    """Starts a Ray on loopback, with `options` for `ray.init`, and yields the module `ray`.

    Ray reads its settings as it is imported, so that must not have happened yet.
    """
    set_environment()
    import ray

    leave_out_idle_processes(ray)
    # Not under TMPDIR, which can be too long for the sockets that Ray makes inside.
    with tempfile.TemporaryDirectory(prefix="chiasm-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        fixed = {"address": "local", "include_dashboard": False, "_temp_dir": folder}
        try:
            with home_in(folder):
                start(ray, {"logging_level": logging.ERROR} | options | fixed)
            yield ray
        finally:
            shut_down(ray, folder)


def set_environment() -> None:
    if ENVIRONMENT.items() <= os.environ.items() and "RAY_AUTH_TOKEN" in os.environ:
        return  # a second Ray in this process
    if "ray" in sys.modules:
        raise SetupError(
            "Ray was imported before `local_ray` could keep it on loopback. "
            "Remove `import ray`, and write `with local_ray() as ray:`."
        )
    os.environ.update(ENVIRONMENT, RAY_AUTH_TOKEN=secrets.token_hex(32))


@contextlib.contextmanager
def home_in(folder: str) -> Iterator[None]:
    """Makes `folder` the home directory of the processes that start inside the context.

    Ray asks cloud metadata addresses where it runs, even with usage statistics off, unless it
    finds ~/ray_bootstrap_config.yaml. So it gets a home of its own that holds one.
    """
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    own = str(Path.home())
    os.environ.update(
        HF_HOME=HF_HOME,
        XDG_CACHE_HOME=str(cache_folder().parent),
        PYTHONUSERBASE=site.getuserbase(),
        HOME=folder,
    )
    try:
        yield
    finally:
        os.environ["HOME"] = own


def leave_out_idle_processes(ray: Any) -> None:
    """With no dashboard and no autoscaler, Ray still starts a process for each, and waits for the first."""

    def no_dashboard(node: Any, **_: object) -> None:
        node._webui_url = None

    ray._private.node.Node.start_api_server = no_dashboard
    ray._private.node.Node.start_monitor = lambda _: None
    # As if the dashboard were not installed, so that each node's agent loads none of its modules.
    ray._private.utils.get_dashboard_dependency_error = ImportError


def start(ray: Any, options: dict[str, Any]) -> None:
    """Calls `ray.init` with retries, since a busy machine can miss Ray's fixed startup timeout."""
    for attempt in range(1, ATTEMPTS + 1):
        try:
            ray.init(**options)
            return
        except (TypeError, ValueError):  # the options are at fault
            raise
        except Exception as error:  # its timeouts have no class of their own
            reason = str(error).partition(". ")[0].strip()
        shut_down(ray, options["_temp_dir"])
        log.warning("Ray did not start, at attempt %d of %d: %s.", attempt, ATTEMPTS, reason)
    raise SetupError(f"Ray did not start in {ATTEMPTS} attempts: {reason}. Is the machine overloaded?")


def shut_down(ray: Any, folder: str) -> None:
    """Stops Ray, and kills the processes that `ray.shutdown` leaves after a failed or interrupted start."""
    before = processes_in(folder)  # agents are known by their parent, which may not outlive the next line
    ray.shutdown()
    for process in before | processes_in(folder):
        kill_tree(process)


def processes_in(folder: str) -> set[psutil.Process]:
    """The processes of the Ray in `folder`: each child whose command line names it, with its descendants."""
    found = set()
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if folder in " ".join(child.cmdline()):
                found |= {child, *child.children(recursive=True)}
    return found


def kill_tree(process: psutil.Process) -> None:
    with contextlib.suppress(psutil.Error):
        process.suspend()  # so that it starts no more
        for child in process.children():
            kill_tree(child)
        process.kill()
