"""The part of the gateway that knows no HTTP. The FastAPI app and the in-process `LLM` both call it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from chiasm_core.errors import NotFound
from chiasm_core.settings import Api
from chiasm_core.store import RedisStore
from chiasm_gateway.access import files_url
from chiasm_gateway.admission import AdmissionControl
from chiasm_gateway.clients.decoders import Decoders
from chiasm_gateway.clients.encoders import Encoders
from chiasm_gateway.media.attachments import Attachments
from chiasm_gateway.media.files import Files
from chiasm_gateway.media.named import NamedMedia
from chiasm_gateway.media.preprocessing import Preprocessor
from chiasm_gateway.serving.model import load_model
from chiasm_gateway.serving.pipeline import Pipeline


class Gateway:
    """Owns admission control, the uploaded files, and the pipeline behind each served model name."""

    def __init__(self, settings: Api) -> None:
        """Reads the model's config and tokenizer, so that a wrong setting fails before a port is opened."""
        self.settings = settings
        self.admission = AdmissionControl(settings)
        self.files = Files(files_url(settings))
        self.model = load_model(settings)
        self.pipelines: dict[str, Pipeline] = {}  # by model or adapter name; the first is the default

    @asynccontextmanager
    async def running(self, encoders: Encoders, decoders: Decoders) -> AsyncIterator[None]:
        """Serves requests through these encoders and decoders until the context is left."""
        settings, model = self.settings, self.model
        async with AsyncExitStack() as stack:
            store = RedisStore(settings.redis_url, settings.cache_seconds) if settings.redis_url else None
            if store:
                stack.push_async_callback(store.close)
            attachments = Attachments(settings, self.files, model.embedding_width, model.video)
            stack.push_async_callback(attachments.close)
            stack.callback(asyncio.create_task(self.files.sweep_hourly()).cancel)
            named = NamedMedia(settings, store)
            preprocessor = Preprocessor(model.geometry, settings, store)
            stack.callback(preprocessor.threads.shutdown, wait=False)
            pipeline = Pipeline(model, settings, named, attachments, preprocessor, encoders, decoders)
            self.pipelines = dict.fromkeys([*settings.model_names, *settings.lora], pipeline)
            stack.callback(self.pipelines.clear)
            yield

    def resolve(self, name: str | None) -> tuple[str, Pipeline]:
        """The served name and the pipeline for a request's `model` field, which may be left out."""
        name = name or next(iter(self.pipelines))
        if name not in self.pipelines:
            known = ", ".join(self.pipelines)
            raise NotFound(
                f"{name[:200]!r} is not served here. This server has {known}.", "model", "model_not_found"
            )
        return name, self.pipelines[name]
