"""The part of the gateway that knows no HTTP. The FastAPI app and the in-process `LLM` both call it."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from chiasm_core.errors import NotFound, SetupError, Unavailable
from chiasm_core.served_models import each_model, naming_the_model
from chiasm_core.settings import Api
from chiasm_core.store import RedisStore
from chiasm_core.telemetry import current
from chiasm_gateway.access import files_url
from chiasm_gateway.admission import AdmissionControl, RequestContext
from chiasm_gateway.clients.connect import Clients
from chiasm_gateway.media.attachments import Attachments, FileReaders
from chiasm_gateway.media.files import Files
from chiasm_gateway.media.named import NamedMedia
from chiasm_gateway.media.preprocessing import DecodePool, Preprocessor
from chiasm_gateway.serving.adapters import AdapterManager
from chiasm_gateway.serving.model import Model, load_model
from chiasm_gateway.serving.pipeline import Pipeline
from chiasm_gateway.serving.response_store import ResponseStore


class Gateway:
    """Owns admission control, the uploaded files, and the pipeline behind each served model name."""

    def __init__(self, settings: Api) -> None:
        """Reads each model's config and tokenizer, so that a wrong setting fails before a port is opened."""
        self.settings = settings
        # These three are keyed by each model's first served name.
        self.model_settings = {own.model_names[0]: own for own in each_model(settings)}
        self.models: dict[str, Model] = {}
        self.clients: Mapping[str, Clients] = {}
        self.adapters: dict[str, AdapterManager] = {}  # only models with --allowed-lora-path have one
        if not settings.operator_key and any(own.allowed_lora_path for own in self.model_settings.values()):
            raise SetupError("--allowed-lora-path needs an --operator-key, with which to load adapters.")
        self.admission = AdmissionControl(settings, len(self.model_settings))
        self.files = Files(files_url(settings))
        self.responses = ResponseStore(settings, self.admission.keys.tenants)
        for name, own in self.model_settings.items():
            with naming_the_model(name, len(self.model_settings) > 1):
                self.models[name] = load_model(own)
        self.pipelines: dict[str, Pipeline] = {}  # by model or adapter name; the first is the default

    @asynccontextmanager
    async def running(self, clients: Mapping[str, Clients]) -> AsyncIterator[None]:
        """Serves requests through each model's encoders and decoders until the context is left."""
        settings = self.settings
        async with AsyncExitStack() as stack:
            store = RedisStore(settings.redis_url, settings.cache_seconds) if settings.redis_url else None
            if store:
                stack.push_async_callback(store.close)
            stack.push_async_callback(self.responses.close)
            readers = FileReaders(settings, self.files)
            stack.push_async_callback(readers.close)
            stack.callback(asyncio.create_task(self.files.sweep_hourly()).cancel)
            named, pool = NamedMedia(settings, store), DecodePool(settings)
            stack.callback(pool.threads.shutdown, wait=False)
            for name, model in self.models.items():
                own, encoders, decoders = (
                    self.model_settings[name],
                    clients[name].encoders,
                    clients[name].decoders,
                )
                attachments = Attachments(own, readers, model.embedding_width, model.video)
                preprocessor = Preprocessor(model.geometry, own, store, pool)
                pipeline = Pipeline(
                    model, own, named, attachments, preprocessor, encoders, decoders, self.responses
                )
                stack.push_async_callback(pipeline.prefetcher.close)
                self.pipelines |= dict.fromkeys([*own.model_names, *own.lora], pipeline)
            stack.callback(self.pipelines.clear)
            self.clients = clients
            stack.callback(setattr, self, "clients", {})  # in an `LLM`, they hold the model
            await self._manage_adapters(stack)
            yield

    async def _manage_adapters(self, stack: AsyncExitStack) -> None:
        """Adds the adapters that are loaded while serving to `pipelines`, until `stack` is closed."""
        fixed = dict(self.pipelines)

        def update() -> None:
            live = {
                name: own for manager in self.adapters.values() for name, own in manager.pipelines.items()
            }
            self.pipelines.clear()
            self.pipelines |= fixed | {name: own for name, own in live.items() if name not in fixed}

        for name, own in self.model_settings.items():
            if folder := own.allowed_lora_path:
                self.adapters[name] = AdapterManager(fixed[name], folder.resolve(), self.files, update)
                with suppress(Unavailable):  # before any request, such as a resumed batch's, can name one
                    await self.adapters[name].refresh()
                stack.callback(asyncio.create_task(self.adapters[name].keep_in_sync()).cancel)
        stack.callback(self.adapters.clear)

    async def look_for(self, name: str | None) -> None:
        """If `name` is unknown, checks whether another gateway has just loaded an adapter under it."""
        for manager in self.adapters.values() if name and name not in self.pipelines else ():
            with suppress(Unavailable):
                await manager.refresh()

    def admit_to_model(self, name: str | None, ctx: RequestContext, body_bytes: int) -> RequestContext:
        """Charges an admitted request to the model that it names, and notes that model for the log."""
        name, pipeline = self.resolve(name)
        if record := current.get():
            record.model = pipeline.name
            record.labels["model"] = name if name in pipeline.model.adapters else pipeline.name
        return self.admission.admit_to_model(pipeline.name, ctx, body_bytes)

    def resolve(self, name: str | None) -> tuple[str, Pipeline]:
        """The served name and the pipeline for a request's `model` field, which may be left out."""
        name = name or next(iter(self.pipelines))
        if name not in self.pipelines:
            known = ", ".join(self.pipelines)
            raise NotFound(
                f"{name[:200]!r} is not served here. This server has {known}.", "model", "model_not_found"
            )
        return name, self.pipelines[name]
