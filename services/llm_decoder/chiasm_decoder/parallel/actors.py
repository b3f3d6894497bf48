"""A replica's workers as Ray's actors, in the placement group that Serve has made for it."""

from collections.abc import Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from chiasm_core.compute.backend import choose_device
from chiasm_core.errors import SetupError
from chiasm_core.settings import DecoderSettings
from chiasm_core.telemetry import start_logging
from chiasm_decoder.parallel.worker import Worker


class RayWorker:
    """The actor of each of a replica's workers but the first, which is the replica itself."""

    def __init__(self, log_level: str) -> None:
        start_logging("decoder", log_level)
        self.worker = Worker()

    def call(self, method: str, *arguments: object) -> Any:
        return getattr(self.worker, method)(*arguments)


def start_workers(settings: DecoderSettings) -> list[Callable[..., Any]]:
    """Starts the workers after the driver. This process owns them, so Ray ends them when it ends."""
    group = ray.util.get_current_placement_group()
    if len(bundles := group.bundle_specs if group else []) != settings.workers:
        raise SetupError("Ray's head and its workers must have the same CHIASM_*_PARALLEL_SIZE variables.")

    def start(rank: int) -> Callable[..., Any]:
        actor = (
            ray.remote(RayWorker)
            .options(
                num_cpus=0,
                num_gpus=bundles[rank].get("GPU", 0),
                max_concurrency=3,  # a step, a question about its progress, and an adapter's load
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, rank),
            )
            .remote(settings.log_level)
        )
        return lambda *call: actor.call.remote(*call).future()

    return [start(rank) for rank in range(1, settings.workers)]


def worker_devices(settings: DecoderSettings) -> list[str]:
    if choose_device(settings.device).type == "cpu":
        return ["cpu"] * settings.workers
    # Where Ray hands out the GPUs, a worker sees only its own. In a pod, each sees all of the pod's.
    return [f"cuda:{0 if ray.get_gpu_ids() else rank}" for rank in range(settings.workers)]
