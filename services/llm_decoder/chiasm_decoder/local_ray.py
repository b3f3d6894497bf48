"""The environment in which a Ray on this machine contacts nothing and costs little."""

import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub.constants import HF_HOME

from chiasm_core.machine import cache_folder

ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # keeps every port on loopback
    "RAY_AUTH_MODE": "token",  # other users of the machine must not run code in it
    "RAY_worker_niceness": "0",  # or the decoder yields its cores to everything else
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_DEDUP_LOGS": "0",
    "RAY_COLOR_PREFIX": "0",
    "PYTHONWARNINGS": "ignore::DeprecationWarning",
}


@contextmanager
def private_home() -> Iterator[str]:
    """Sets this process up to start Ray, which must not have been imported yet. Yields a scratch folder.

    Ray asks cloud metadata addresses where it runs, even with usage statistics off, unless it
    finds ~/ray_bootstrap_config.yaml. So it gets a home of its own that holds one.
    """
    # Not under TMPDIR, which can be too long for the sockets that Ray makes inside.
    with tempfile.TemporaryDirectory(prefix="chiasm-", dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(
            ENVIRONMENT,
            HF_HOME=HF_HOME,
            XDG_CACHE_HOME=str(cache_folder().parent),
            PYTHONUSERBASE=site.getuserbase(),
            RAY_AUTH_TOKEN=secrets.token_hex(32),
            HOME=home,
        )
        yield home
