"""The autotuner: times equivalent kernels on this GPU, and remembers the fastest correct one."""

import hashlib
import logging
import statistics
from collections.abc import Mapping
from functools import cache
from importlib.metadata import version
from pathlib import Path

import torch
from torch import Tensor

from chiasm_core.compute.backend import Backend
from chiasm_core.compute.gpu.graphs import Recorder, Work
from chiasm_core.compute.kernel_check import require_close
from chiasm_core.errors import SetupError
from chiasm_core.machine import cache_folder

log = logging.getLogger(__name__)

REPEATS = 9


def fastest(backend: Backend, task: str, candidates: Mapping[str, Work], expected: Tensor) -> str | None:
    """The name of the fastest candidate whose result is `expected`, or None if all are wrong.

    Later starts only check the remembered choice. Without a GPU, the first correct candidate wins.
    """

    def is_right(name: str) -> bool:
        return passes(backend, f"{name} for {task}", candidates[name], expected)

    if not can_time(backend):
        return next(filter(is_right, candidates), None)
    saved = choices_folder(backend) / hashlib.sha256(task.encode()).hexdigest()
    if saved.exists() and (kept := saved.read_text()) in candidates and is_right(kept):
        return kept
    if not (right := {name: candidates[name] for name in filter(is_right, candidates)}):
        return None
    try:
        times = microseconds(backend, right)
    except torch.OutOfMemoryError:
        log.warning("There is no memory to time the kernels for %s. Using the first.", task)
        return next(iter(right))
    if not times:
        return None
    chosen = min(times, key=times.__getitem__)
    message = "For %s, %s is the fastest of %d, at %.0f us."
    log.info(message, task, chosen, len(times), times[chosen], extra={"task": task, "microseconds": times})
    saved.write_text(chosen)
    return chosen


@torch.inference_mode()
def passes(backend: Backend, what: str, work: Work, expected: Tensor) -> bool:
    from triton.runtime.errors import OutOfResources  # CPU installs have no Triton

    try:
        require_close(work(), expected)
    except OutOfResources:
        log.info("Not using %s, which needs more shared memory than this GPU has.", what)
        return False
    except Exception as error:
        if backend.is_lost():
            raise SetupError(
                f"The GPU failed in {what}. --no-kernels selects plain torch. {error}"
            ) from error
        log.warning("Not using %s, which failed its check. %s: %s", what, type(error).__name__, error)
        return False
    return True


def can_time(backend: Backend) -> bool:
    return backend.device.type == "cuda"


def captured(recorder: Recorder, name: str, work: Work) -> Work | None:
    """None for a candidate that a CUDA graph cannot capture, such as a library's that waits for the GPU."""
    try:
        with torch.cuda.stream(torch.cuda.current_stream()):  # a failed capture leaves its own stream current
            return recorder.record(work)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        log.warning("Not using %s, which failed in a CUDA graph. %s", name, error)
        return None


def microseconds(backend: Backend, candidates: Mapping[str, Work]) -> dict[str, float]:
    """Each candidate's median time as a real step would run it: in a CUDA graph, with a cold L2 cache."""
    recorder = Recorder(backend)
    replays = {name: x for name, work in candidates.items() if (x := captured(recorder, name, work))}
    size = 2 * torch.cuda.get_device_properties(backend.device).L2_cache_size
    other_data = torch.zeros(size // 4, device=backend.device)
    events: dict[str, list[list[torch.cuda.Event]]] = {name: [] for name in replays}
    for _ in range(REPEATS):  # interleaved, so that a drifting clock speed favours none
        for name, replay in replays.items():
            events[name].append(pair := [torch.cuda.Event(enable_timing=True) for _ in range(2)])
            for _ in range(4):  # flushes L2, and keeps the GPU busy while the host launches the rest
                other_data.sum()
            pair[0].record()
            replay()
            pair[1].record()
    torch.cuda.synchronize(backend.device)
    return {name: 1e3 * statistics.median(a.elapsed_time(b) for a, b in events[name]) for name in events}


@cache
def choices_folder(backend: Backend) -> Path:
    """Where choices are remembered. It changes with the GPU, the libraries and the kernel sources."""
    facts = torch.cuda.get_device_name(backend.device), backend.dtype, torch.__version__, version("triton")
    digest = hashlib.sha256(repr(facts).encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    folder = cache_folder() / "tuning" / digest.hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@cache
def processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def noise(backend: Backend, *size: int) -> Tensor:
    generator = torch.Generator(backend.device).manual_seed(sum(size))
    return torch.randn(size, generator=generator, device=backend.device, dtype=backend.dtype)
