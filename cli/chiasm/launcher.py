"""`chiasm serve`: starts every service as a process on this machine, and restarts those that die."""

import contextlib
import http.client
import json
import random
import secrets
import shlex
import shutil
import signal
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import islice
from typing import Any

from chiasm.child import Child
from chiasm.flags import as_environment
from chiasm.image_bound import GPU_NOTICE, gpu_bound
from chiasm.reaper import Reaper
from chiasm_core.checkpoint import Checkpoint, text_config_of
from chiasm_core.checkpoint.adapters import open_adapters
from chiasm_core.errors import SetupError
from chiasm_core.families import family_of, load_geometry
from chiasm_core.families.cpu_bound import CPU_NOTICE, cpu_bound
from chiasm_core.loader import open_checkpoint
from chiasm_core.machine import usable_cores
from chiasm_core.served_models import each_model, naming_the_model
from chiasm_core.settings import DecoderSettings, EncoderSettings, GatewaySettings, ServeSettings
from chiasm_core.web.serving import listen
from chiasm_decoder.model.architecture import READERS, read_architecture
from chiasm_decoder.parallel.sizes import check_divides

LOOPBACK = "127.0.0.1"
PRIVATE_PORTS = range(20000, 32000)  # above Ray's worker ports, and below the ephemeral range
REQUIRED_PACKAGES = ("torch", "ray", "llguidance", "pypdfium2")  # from each service's extra
POLL_SECONDS = 0.1
STOP_SECONDS = 5

Prepared = tuple[ServeSettings, Checkpoint]


def say(words: str) -> None:
    print(words, file=sys.stderr, flush=True)


def free_ports(count: int, besides: int = 0) -> range:
    while True:
        first = random.choice(PRIVATE_PORTS)
        if besides in range(first, first + count):
            continue
        with contextlib.suppress(SetupError):
            for port in range(first, first + count):
                listen(LOOPBACK, port).close()
            return range(first, first + count)


def readiness(host: str, port: int) -> dict[str, Any] | None:
    with contextlib.closing(http.client.HTTPConnection(host, port, timeout=1)) as connection:
        try:
            connection.request("GET", "/ready")
            reply = connection.getresponse()
            return json.load(reply) if reply.status == 200 else None
        except (OSError, http.client.HTTPException):
            return None


def may_use_gpu(settings: ServeSettings) -> bool:
    """Look for NVIDIA's driver, because importing torch to ask would take seconds."""
    return settings.device != "cpu" and shutil.which("nvidia-smi") is not None


def welcome(url: str, models: Sequence[str], keyed: bool) -> str:
    body = {
        "model": models[0],
        "messages": [{"role": "user", "content": "What is a lighthouse?"}],
        "max_tokens": 40,
        "reasoning_effort": "none",  # or a reasoning model would spend all 40 tokens on thinking
    }
    key = ' -H "Authorization: Bearer $API_KEY"' if keyed else ""
    return (
        f"Chiasm is serving {', '.join(models)} at {url}/v1\n\nTry it:\n"
        f"  curl {url}/v1/chat/completions -H 'Content-Type: application/json'{key} \\\n"
        f"    -d {shlex.quote(json.dumps(body))}\n"
    )


@dataclass(frozen=True)
class Served:
    """One model, and the loopback ports of its replicas."""

    settings: ServeSettings
    entry: dict[str, Any]  # for the `models` setting of the gateways and decoders
    encoder_ports: list[int]
    decoder_ports: list[int]

    @property
    def name(self) -> str:
        return self.settings.model_names[0]


def assign_ports(settings: ServeSettings, models: Sequence[Prepared]) -> tuple[list[int], list[Served]]:
    """The gateways' own ports, and each model's. All decoders' ports are consecutive, as they expect."""
    encoders = [own.encoders if family_of(checkpoint).tower else 0 for own, checkpoint in models]
    counts = [settings.gateways, *encoders, *(own.decoders for own, _ in models)]
    ports = iter(free_ports(sum(counts), besides=settings.port))
    gateway_ports, *groups = (list(islice(ports, count)) for count in counts)
    served = []
    for index, (own, checkpoint) in enumerate(models):
        encoder_ports, decoder_ports = groups[index], groups[len(models) + index]
        entry = (settings.models[index] if settings.models else {"model": own.model}) | {
            "revision": checkpoint.commit,  # pinned, so that a restarted replica loads the same weights
            "mm_processor_kwargs": own.mm_processor_kwargs,
            "encoder_urls": [f"http://{LOOPBACK}:{port}" for port in encoder_ports],
            "decoder_urls": [f"http://{LOOPBACK}:{port}" for port in decoder_ports],
        }
        served.append(Served(own, entry, encoder_ports, decoder_ports))
    return gateway_ports, served


class Launcher:
    def __init__(self, settings: ServeSettings, models: Sequence[Prepared]) -> None:
        self.settings = settings
        self.gateway_ports, self.models = assign_ports(settings, models)
        self.encoder_ports = [port for model in self.models for port in model.encoder_ports]
        self.secret = settings.secret or secrets.token_urlsafe(32)
        self.host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(settings.host, settings.host)
        self.children: list[Child] = []
        self.reaper = Reaper(settings.drain_seconds + STOP_SECONDS)
        self.signals = 0

    def run(self) -> None:
        def count(*_: object) -> None:
            self.signals += 1

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if (
                number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN
            ):  # under nohup, ignore it
                signal.signal(number, count)
        gateway_seconds: float = STOP_SECONDS
        try:
            if self._start():
                self._supervise()
                say("Stopping once running requests have finished. Press Ctrl-C again to stop now.")
                gateway_seconds = self.settings.drain_seconds + 2
        finally:
            self._stop(gateway_seconds)

    def _spawn(self, command: str, kind: Any, model: Served | None = None, **changes: Any) -> None:
        """Start a service for one `model`, or by default for all."""
        entries = [served.entry for served in ([model] if model else self.models)]
        environment = as_environment(self.settings, kind, secret=self.secret, models=entries, **changes)
        name = model.name if model and len(self.models) > 1 else ""
        self.children.append(Child(command, environment, self.reaper, name))

    def _spawn_gateways(self) -> list[tuple[str, int]]:
        """Start the gateways, and return for each an address that reaches only that gateway."""
        spawn = partial(self._spawn, "gateway", GatewaySettings, replica_metrics=True)
        if self.settings.gateways == 1:
            spawn()
            return [(self.host, self.settings.port)]
        for port in self.gateway_ports:
            spawn(own_port=port, sibling_ports=self.gateway_ports)
        return [(LOOPBACK, port) for port in self.gateway_ports]

    def _spawn_encoders(self) -> None:
        for model in self.models:
            for port in model.encoder_ports:
                self._spawn("encoder", EncoderSettings, model, host=LOOPBACK, port=port)

    def _spawn_decoders(self) -> None:
        self._spawn("decoder", DecoderSettings, host=LOOPBACK, port=self.models[0].decoder_ports[0])

    def _is_ready(self, gateway: tuple[str, int]) -> bool:
        decoders = sum(len(model.decoder_ports) for model in self.models)
        counts = readiness(*gateway) or {}
        return (counts.get("encoders"), counts.get("decoders")) == (len(self.encoder_ports), decoders)

    def _start(self) -> bool:
        settings, started = self.settings, time.monotonic()
        gateways = self._spawn_gateways()
        # The KV pool takes what memory is left on a GPU, so the encoders take theirs first.
        if any(may_use_gpu(model.settings) for model in self.models):
            self._spawn_encoders()
            self._wait_until(lambda: all(readiness(LOOPBACK, port) for port in self.encoder_ports))
            self._spawn_decoders()
        else:
            self._spawn_decoders()
            if usable_cores() <= 2:  # Ray's start needs both cores, and the decoders' then only one
                self._wait_until(self.children[-1].has_started_ray)
            self._spawn_encoders()
        if not self._wait_until(lambda: all(map(self._is_ready, gateways))):
            return False
        say(f"Ready after {time.monotonic() - started:.0f} s.\n")
        host = f"[{self.host}]" if ":" in self.host else self.host
        print(
            welcome(
                f"http://{host}:{settings.port}",
                [model.name for model in self.models],
                bool(settings.api_key),
            ),
            flush=True,
        )
        return True

    def _wait_until(self, ready: Callable[[], bool]) -> bool:
        """Wait for `ready`, and return False if a signal comes first. Raise if a service dies."""
        reminder = time.monotonic() + 30
        while not (self.signals or ready()):
            for child in self.children:
                if not child.running:
                    raise SetupError(child.exit_reason())
            if time.monotonic() > reminder:
                say("Still loading.")
                reminder += 30
            time.sleep(POLL_SECONDS)
        return not self.signals

    def _supervise(self) -> None:
        while not self.signals:
            for child in self.children:
                if cause := child.restart_if_dead():
                    say(f"{cause} Restarting the {child.name}.")
            time.sleep(POLL_SECONDS)

    def _stop(self, gateway_seconds: float) -> None:
        """Stop the gateways first, so that the replicas finish their streams and none is reported lost."""
        self._terminate(self.children[: self.settings.gateways], gateway_seconds)
        self._terminate(self.children, STOP_SECONDS)
        for child in self.children:
            child.kill()
        self.reaper.close()

    def _terminate(self, children: list[Child], seconds: float) -> None:
        for child in children:
            child.terminate()
        deadline = time.monotonic() + seconds
        while any(child.running for child in children) and time.monotonic() < deadline and self.signals < 2:
            time.sleep(POLL_SECONDS)


def check_config(checkpoint: Checkpoint, settings: ServeSettings) -> None:
    """Refuse an unsupported model from its config files, before its weights are downloaded."""
    family_of(checkpoint)
    text_type = (checkpoint.description.get("text_config") or checkpoint.description).get("model_type")
    is_downloaded = text_type in READERS and any(checkpoint.folder.glob("*.safetensors"))
    if is_downloaded and settings.workers == 1:
        return  # reading the config takes seconds, and the services will check it anyway
    read_architecture(checkpoint.config)
    checkpoint.context(settings.max_model_len)
    load_geometry(checkpoint, settings.mm_processor_kwargs)
    check_divides(
        text_config_of(checkpoint.config), settings.tensor_parallel_size, settings.pipeline_parallel_size
    )


def prepare(settings: ServeSettings) -> Prepared:
    """Download the model, and lower its image resolution if it will run on a CPU or barely fits a GPU."""
    checkpoint = open_checkpoint(settings)
    check_config(checkpoint, settings)
    open_adapters(settings.lora)
    checkpoint.weight_files("vision")
    checkpoint.weight_files("text")
    on_gpu = may_use_gpu(settings)
    if (
        bound := gpu_bound(checkpoint, settings)
        if on_gpu
        else cpu_bound(checkpoint, settings.mm_processor_kwargs)
    ):
        say(GPU_NOTICE.format(**bound) if on_gpu else CPU_NOTICE)
        settings = settings.model_copy(update={"mm_processor_kwargs": settings.mm_processor_kwargs | bound})
    return settings, checkpoint


def serve(settings: ServeSettings) -> None:
    if absent := [
        name for name in REQUIRED_PACKAGES if not find_spec(name)
    ]:  # before a download of gigabytes
        raise ModuleNotFoundError(name=absent[0])
    listen(settings.host, settings.port).close()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    models = []
    for own in each_model(settings):
        with naming_the_model(own.model, len(settings.models) > 1):
            models.append(prepare(own))
    say(f"Loading {', '.join(own.model for own, _ in models)}.")
    Launcher(settings, models).run()
