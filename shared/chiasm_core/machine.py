"""The cores, memory and cache folder that this process may use, within its container's cgroup limits."""

import math
import os
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")


def cache_folder() -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "chiasm"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def cgroup(name: str) -> list[str]:
    path = CGROUP / name
    return path.read_text().split() if path.exists() else ["max"]


def usable_cores() -> int:
    import psutil  # imported late, so that the GPU engines need only torch and transformers

    cores = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    quota = cgroup("cpu.max")
    return cores if quota[0] == "max" else min(cores, math.ceil(int(quota[0]) / int(quota[1])))


def memory_limit() -> int | None:
    [limit] = cgroup("memory.max")
    return None if limit == "max" else int(limit)


def container_budgets() -> dict[str, int]:
    """The most that these settings default to, within the container's memory limit. Empty if it has none."""
    if not (limit := memory_limit()):
        return {}
    return {
        "max_queued_bytes": limit // 8,
        "cache_bytes": limit // 16,
        "named_media_bytes": limit // 32,
        # These two limit address space, much of which a process needs just to load its libraries.
        "pdf_bytes": max(2**30, limit // 4),
        "video_bytes": max(2**30, limit * 3 // 8),
    }


def free_host_memory() -> int:
    import psutil

    free: int = psutil.virtual_memory().available
    if not (limit := memory_limit()):
        return free
    stat = cgroup("memory.stat")
    return min(free, limit - int(stat[stat.index("anon") + 1]))


def show_bytes(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if abs(count) >= 2**30 else f"{count / 2**20:.1f} MiB"
