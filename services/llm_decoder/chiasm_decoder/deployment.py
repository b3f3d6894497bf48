"""The decoder as a Ray Serve deployment.

Serve places the replicas, checks their health and replaces them. Tokens do not pass through its
proxy: each replica listens on a port of its own, so a gateway can choose the one that holds a prefix.
"""

import asyncio
import contextlib
import gc
import itertools
import logging
import math
import re
import socket
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ray
from ray import serve

from chiasm_core.collector import gc_paused
from chiasm_core.errors import SetupError
from chiasm_core.loader import open_checkpoint
from chiasm_core.served_models import each_model, naming_the_model, only_model
from chiasm_core.settings import DecoderSettings
from chiasm_core.telemetry import start_logging, start_tracing
from chiasm_core.transformers_import import import_config_validators
from chiasm_core.web.serving import listen, new_server
from chiasm_decoder import autoscaling, drain

PORT_PATIENCE = 30  # seconds for a replica that is being replaced to let go of its port


Sharing = tuple[int, Path]  # how many replicas share each GPU, and a folder that they all see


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
    async def __init__(self, settings: DecoderSettings, sharing: Sharing | None) -> None:  # type: ignore[misc]
        with gc_paused():
            self._load(settings, sharing)
        self.server = new_server(self.app, settings)
        self.serving = asyncio.create_task(self.server.serve([first_free_port(settings)]))

    def _load(self, settings: DecoderSettings, sharing: Sharing | None) -> None:
        """The imports are here because only replicas need torch, and the driver imports this module too."""
        import_config_validators()
        from chiasm_core.compute.cpu.memory import keep_freed_memory
        from chiasm_decoder.parallel.actors import start_workers, worker_devices
        from chiasm_decoder.parallel.executor import Executor
        from chiasm_decoder.server.app import create_app
        from chiasm_decoder.server.service import DecoderService
        from chiasm_decoder.startup.loading import load_engine
        from chiasm_decoder.startup.memory_share import lasting_share

        gc.freeze()
        start_logging("decoder", settings.log_level)
        start_tracing("decoder")
        keep_serve_on_loopback()
        checkpoint = open_checkpoint(settings)
        self.executor = Executor(start_workers(settings)) if settings.workers > 1 else None
        if self.executor:
            engine = self.executor.load_engine(checkpoint, settings, worker_devices(settings))
        else:
            engine = load_engine(checkpoint, settings, sharing and lasting_share(settings.device, *sharing))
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


def pod_settings() -> DecoderSettings:
    settings = only_model(DecoderSettings(), "A RayService")
    if settings.config:
        raise SetupError("A RayService does not read CHIASM_CONFIG. Set CHIASM_* variables on its pods.")
    return settings


class PodReplica(DecoderReplica):
    """The one replica of a worker pod. It reads that pod's variables, so no secret enters Ray's store."""

    async def __init__(self) -> None:  # type: ignore[misc]
        await super().__init__(pod_settings(), None)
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


def application(settings: DecoderSettings, devices: int, folder: Path) -> Any:
    """The Serve application for one machine with `devices` GPUs. `folder` must outlast its replicas."""
    options = {"num_replicas": settings.decoders, "max_constructor_retry_count": 1}
    on_each = settings.decoders if ":" in settings.device else math.ceil(settings.decoders / (devices or 1))
    sharing = (on_each, folder) if devices and on_each > 1 and settings.workers == 1 else None
    return deployment(DecoderReplica, settings, 0, gpus_each(settings, devices), **options).bind(
        settings, sharing
    )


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
    return deployment(PodReplica, pod_settings(), 1, 0).bind()


def with_own_ports(settings: DecoderSettings) -> list[DecoderSettings]:
    """Each model's settings. Their replicas take consecutive ports from --port, in the models' order."""
    models = each_model(settings)
    ports = itertools.accumulate((own.decoders for own in models), initial=settings.port)
    return [own.model_copy(update={"port": port}) for own, port in zip(models, ports, strict=False)]


def plan_in_task(*arguments: Any) -> list[DecoderSettings] | SetupError:
    """Returns its error, which Ray would otherwise wrap in a traceback. Only this task imports torch."""
    import_config_validators()
    from chiasm_decoder.startup.sharing import plan_replicas

    try:
        return plan_replicas(*arguments)
    except SetupError as error:
        return error


def run_applications(
    models: Sequence[DecoderSettings], devices: int, folder: Path, is_one_of_several: bool
) -> None:
    """Runs a Serve application for each of these settings, and waits until all are ready."""
    names = {f"decoder-{own.port}": own for own in models}
    targets = [
        serve.RunTarget(application(own, 0 if own.device == "cpu" else devices, folder), name, None)
        for name, own in names.items()
    ]
    try:
        serve.run_many(targets)
    except RuntimeError as error:  # Serve keeps only the text of a constructor's traceback
        statuses = serve.status().applications
        name = next((name for name in names if statuses[name].status == "DEPLOY_FAILED"), None)
        if name is None:
            raise
        failure = statuses[name].deployments["decoder"].message
        if found := re.search(r"SetupError: (.*)", failure):
            with naming_the_model(names[name].model, is_one_of_several):
                raise SetupError(found[1]) from error
        raise RuntimeError(failure) from error


def run_several(settings: DecoderSettings, devices: int, folder: Path) -> None:
    """Runs several models. Those sharded over GPUs go first, and the others divide the memory left."""
    models = with_own_ports(settings)
    sharded = [own for own in models if devices and own.device != "cpu" and own.workers > 1]
    if (needed := sum(own.decoders * own.workers for own in sharded)) > devices:
        raise SetupError(f"The decoders' {needed} workers need a GPU each, but this machine has {devices}.")
    if sharded:
        run_applications(sharded, devices, folder, True)
    rest = [(own, entry) for own, entry in zip(models, settings.models, strict=True) if own not in sharded]
    if rest:
        arguments = [own for own, _ in rest], [bool(entry.get("memory_fraction")) for _, entry in rest]
        task = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(plan_in_task)
        if isinstance(replicas := ray.get(task.remote(*arguments, settings.memory_fraction)), SetupError):
            raise replicas
        run_applications(replicas, devices, folder, True)


@contextlib.contextmanager
def running_locally(settings: DecoderSettings) -> Iterator[None]:
    """Runs every model's decoder replicas on the local Ray. Import this module only inside `local_ray`."""
    devices = int(ray.cluster_resources().get("GPU", 0))
    logging.getLogger("ray.serve").disabled = True
    serve.start(proxy_location="Disabled", logging_config={"log_level": "CRITICAL"})
    with tempfile.TemporaryDirectory(prefix="gpu-memory-") as folder:
        if len(settings.models) > 1:
            run_several(settings, devices, Path(folder))
        else:
            run_applications(each_model(settings), devices, Path(folder), False)
        yield
    names = list(serve.status().applications)
    for blocking in (False, True):  # all drain at once, and then each is waited for
        for name in names:
            serve.delete(name, _blocking=blocking)


def ray_is_running() -> bool:
    """Whether the local Ray could still replace a replica."""
    dead = ray._private.worker._global_node.dead_processes()
    return not any(kind in ("gcs_server", "raylet") for kind, _ in dead)
