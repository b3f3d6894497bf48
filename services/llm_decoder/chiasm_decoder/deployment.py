"""The decoder as a Ray Serve deployment.

Serve places the replicas, checks their health and replaces them. Tokens do not pass through its
proxy: each replica listens on a port of its own, so a gateway can choose the one that holds a prefix.
"""

import asyncio
import contextlib
import logging
import math
import re
import socket
import time
from collections.abc import Iterator
from typing import Any

import ray
from ray import serve

from chiasm_core.collector import gc_paused
from chiasm_core.errors import SetupError
from chiasm_core.loader import open_checkpoint
from chiasm_core.settings import DecoderSettings
from chiasm_core.telemetry import start_logging, start_tracing
from chiasm_core.web.serving import listen, new_server
from chiasm_decoder import autoscaling, drain

PORT_PATIENCE = 30  # seconds for a replica that is being replaced to let go of its port


def first_free_port(settings: DecoderSettings) -> socket.socket:
    deadline = time.monotonic() + PORT_PATIENCE
    while time.monotonic() < deadline:
        for port in range(settings.port, settings.port + settings.decoders):
            with contextlib.suppress(SetupError):
                return listen(settings.host, port)
        time.sleep(0.2)
    return listen(settings.host, settings.port)


def keep_serve_on_loopback() -> None:
    """Serve opens a port in each replica, on every interface, for calls between deployments.

    That port accepts pickles, no setting closes it, and Chiasm does not use it, so bind it to loopback.
    """
    from ray.serve._private import replica

    add_port = replica.add_port_to_grpc_server
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, "127.0.0.1:0")


class DecoderReplica:
    async def __init__(self, settings: DecoderSettings, share: float) -> None:  # type: ignore[misc]
        with gc_paused():
            self._load(settings, share)
        self.server = new_server(self.app, settings)
        self.serving = asyncio.create_task(self.server.serve([first_free_port(settings)]))

    def _load(self, settings: DecoderSettings, share: float) -> None:
        """The imports are here because only replicas need torch, and the driver imports this module too."""
        from chiasm_core.compute.cpu.memory import keep_freed_memory
        from chiasm_decoder.parallel.actors import start_workers, worker_devices
        from chiasm_decoder.parallel.executor import Executor
        from chiasm_decoder.server.app import create_app
        from chiasm_decoder.server.service import DecoderService
        from chiasm_decoder.startup.loading import load_engine

        start_logging("decoder", settings.log_level)
        start_tracing("decoder")
        keep_serve_on_loopback()
        checkpoint = open_checkpoint(settings)
        self.executor = Executor(start_workers(settings)) if settings.workers > 1 else None
        if self.executor:
            engine = self.executor.load_engine(checkpoint, settings, *worker_devices(settings, share))
        else:
            engine = load_engine(checkpoint, settings, share)
        keep_freed_memory()
        self.decoder = DecoderService(engine, checkpoint.fingerprint, settings)
        self.app = create_app(self.decoder)

    async def check_health(self) -> None:
        if self.executor:
            try:
                await asyncio.to_thread(self.executor.check_health)
            except ray.exceptions.RayError:
                self.decoder.engine_thread.stop()
        if not self.decoder.engine_thread.healthy or self.serving.done():
            raise RuntimeError("The engine has died or stalled.")

    async def finish_streams(self) -> None:
        self.server.should_exit = True
        await self.serving

    async def __del__(self) -> None:
        """Serve awaits this before it ends the replica."""
        if hasattr(self, "serving"):
            await self.finish_streams()


class PodReplica(DecoderReplica):
    """The one replica of a worker pod. It reads that pod's variables, so no secret enters Ray's store."""

    async def __init__(self) -> None:  # type: ignore[misc]
        await super().__init__(DecoderSettings(), 1)
        self.drainer = await drain.when_asked(self.finish_streams)

    async def check_health(self) -> None:
        if not self.server.should_exit:  # or Serve would start another replica in the pod that is leaving
            await super().check_health()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return autoscaling.load(self.decoder.engine_thread)


def deployment(replica: type, settings: DecoderSettings, cpus: int, gpus: float, **options: Any) -> Any:
    """A Serve deployment in which a replica reserves `cpus`, and each of its workers reserves `gpus`."""
    if settings.workers > 1:
        bundle = {"GPU": gpus} if gpus else {"memory": 2**20}  # Ray refuses an empty bundle
        first = bundle | ({"CPU": cpus} if cpus else {})
        options["placement_group_bundles"] = [first, *[bundle] * (settings.workers - 1)]
        options["placement_group_strategy"] = "STRICT_PACK"
    return serve.deployment(
        name="decoder",
        ray_actor_options={"num_cpus": cpus, "num_gpus": gpus},
        health_check_period_s=1,
        health_check_timeout_s=settings.stall_seconds / 3,  # Serve acts on the third miss
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=settings.drain_seconds + 5,
        logging_config={"log_level": "WARNING", "enable_access_log": False},
        **options,
    )(replica)


def application(settings: DecoderSettings, gpus: float) -> Any:
    """The Serve application for one machine. `gpus` is each worker's fraction of a GPU."""
    options = {"num_replicas": settings.decoders, "max_constructor_retry_count": 1}
    return deployment(DecoderReplica, settings, 0, gpus, **options).bind(settings, gpus or 1)


def gpus_each(settings: DecoderSettings, devices: int) -> float:
    """The fraction of a GPU that Ray gives each worker, on a machine with `devices` GPUs."""
    if settings.workers == 1:
        if not devices or ":" in settings.device:  # a device named by number is not Ray's to hand out
            return 0
        return math.floor(1000 / math.ceil(settings.decoders / devices)) / 1000
    if ":" in settings.device:
        raise SetupError(
            f"Workers cannot share {settings.device}. Choose their GPUs with CUDA_VISIBLE_DEVICES."
        )
    if (devices or settings.device == "cuda") and devices < (needed := settings.decoders * settings.workers):
        raise SetupError(f"The decoders' {needed} workers need a GPU each, but this machine has {devices}.")
    return min(devices, 1)


def cluster_application(arguments: dict[str, Any]) -> Any:
    """The Serve application that a RayService imports. A replica takes a whole pod's one Ray CPU."""
    if arguments:
        raise SetupError("The decoder takes no `args`. Set CHIASM_* variables on the pods.")
    return deployment(PodReplica, DecoderSettings(), 1, 0).bind()


@contextlib.contextmanager
def running_locally(settings: DecoderSettings) -> Iterator[None]:
    """Runs the decoder replicas on the local Ray. Import this module only inside `local_ray`."""
    devices = 0 if settings.device == "cpu" else int(ray.cluster_resources().get("GPU", 0))
    app = application(settings, gpus_each(settings, devices))
    logging.getLogger("ray.serve").disabled = True
    serve.start(proxy_location="Disabled", logging_config={"log_level": "CRITICAL"})
    try:
        serve.run(app, route_prefix=None)
    except RuntimeError as error:  # Serve keeps only the text of a constructor's traceback
        failure = serve.status().applications["default"].deployments["decoder"].message
        if found := re.search(r"SetupError: (.*)", failure):
            raise SetupError(found[1]) from error
        raise RuntimeError(failure) from error
    yield
    serve.delete("default")  # waits for the replicas to drain


def ray_is_running() -> bool:
    """Whether the local Ray could still replace a replica."""
    dead = ray._private.worker._global_node.dead_processes()
    return not any(kind in ("gcs_server", "raylet") for kind, _ in dead)
