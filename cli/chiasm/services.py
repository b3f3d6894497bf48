"""`chiasm gateway`, `encoder` and `decoder`. Each imports its own dependencies only when it runs."""

import gc
import os
import signal
import sys
import time

from chiasm import lifeline
from chiasm_core.collector import gc_paused
from chiasm_core.served_models import each_model
from chiasm_core.settings import DecoderSettings, EncoderSettings, GatewaySettings
from chiasm_core.telemetry import start_tracing
from chiasm_core.transformers_import import import_config_validators
from chiasm_core.web.serving import listen, new_server


def gateway(settings: GatewaySettings) -> None:
    shared = settings.own_port is not None
    listen(settings.host, settings.port, shared).close()  # report a busy port before loading anything
    # transformers imports torch wherever it is installed: seconds and 230 MB that a gateway has no use for.
    sys.modules["torch"] = None  # type: ignore[assignment]
    with gc_paused():
        from chiasm_gateway.app import create_app

        gc.freeze()
        start_tracing("gateway")
        app = create_app(settings)
    sockets = [listen(settings.host, settings.port, shared)]
    if settings.own_port:
        sockets.append(listen("127.0.0.1", settings.own_port))
    new_server(app, settings).run(sockets)


def encoder(settings: EncoderSettings) -> None:
    listen(settings.host, settings.port).close()
    with gc_paused():
        import_config_validators()
        from chiasm_core.compute.cpu.memory import keep_freed_memory
        from chiasm_encoder.app import create_app

        gc.freeze()
        start_tracing("encoder")
        app = create_app(settings)
    keep_freed_memory()
    new_server(app, settings).run([listen(settings.host, settings.port)])


def decoder(settings: DecoderSettings) -> None:
    replicas = sum(own.decoders for own in each_model(settings))
    for port in range(settings.port, settings.port + replicas):
        listen(settings.host, port).close()
    from chiasm_decoder import lean_imports
    from chiasm_decoder.local_ray import local_ray

    os.environ["RAY_preload_python_modules"] = f"{lean_imports.__name__},ray.serve"  # noqa: SIM112
    settings.model = os.path.expanduser(settings.model)  # noqa: PTH111 - Ray's processes have another home
    for entry in settings.models:
        entry["model"] = os.path.expanduser(entry["model"])  # noqa: PTH111
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that Ray's folder is removed
    # Ray starts a worker for each CPU at once. These become Serve's controller and the replicas.
    with local_ray(num_cpus=1 + replicas, object_store_memory=80 * 2**20):
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray has replaced the handler
        from chiasm_decoder.deployment import ray_is_running, running_locally

        lifeline.report_ray_is_up()
        with running_locally(settings):
            try:
                while ray_is_running():
                    time.sleep(1)
            except KeyboardInterrupt:
                return
            sys.exit("chiasm: a process of Ray's has died, so the decoders exit.")
