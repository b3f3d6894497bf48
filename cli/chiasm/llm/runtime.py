"""Runs the gateway, one encoder and one decoder on an event loop in a background thread."""

import asyncio
import queue
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from contextlib import AsyncExitStack, nullcontext
from typing import Any

from chiasm.llm.replies import Json
from chiasm_core.checkpoint import Checkpoint
from chiasm_core.errors import Overloaded, RequestError, Unavailable
from chiasm_core.settings import ServeSettings
from chiasm_decoder.server.service import DecoderService
from chiasm_decoder.startup.loading import load_engine
from chiasm_encoder.loading import load_towers
from chiasm_encoder.service import EncoderService
from chiasm_gateway.api.common.endpoint import Endpoint
from chiasm_gateway.api.openai.endpoints import CHAT_COMPLETIONS
from chiasm_gateway.api.search.embeddings import POOLING
from chiasm_gateway.api.search.scores import SCORE
from chiasm_gateway.clients.connect import local_clients
from chiasm_gateway.serving.gateway import Gateway

Result = Json | RequestError
ENDPOINTS: dict[str, Endpoint[Any]] = {"chat": CHAT_COMPLETIONS, "embed": POOLING, "score": SCORE}
RETRY_SECONDS = 0.5
CLOSED = "This LLM has been closed."


class Runtime:
    loop: asyncio.AbstractEventLoop

    def __init__(self, settings: ServeSettings, checkpoint: Checkpoint) -> None:
        """Loads the model in the caller's thread, where Ctrl-C can interrupt it."""
        self.settings = settings
        self.gateway = gateway = Gateway(settings)
        # On a GPU the KV cache takes the memory that is left, so the vision tower must be loaded first.
        [(name, model)] = gateway.models.items()
        towers = load_towers(settings) if model.takes_images else None
        engine = load_engine(checkpoint, settings)
        self.max_sequences = engine.capacity.max_sequences
        self.stopping: Future[None] = Future()
        self.requests: set[asyncio.Task[None]] = set()
        started: Future[None] = Future()

        async def run() -> None:
            self.loop = asyncio.get_running_loop()
            try:
                async with (
                    EncoderService(towers, settings) if towers else nullcontext() as encoder,
                    DecoderService(engine, checkpoint.fingerprint, settings, encoder) as decoder,
                    local_clients(settings, encoder, decoder, gateway.admission.resize) as clients,
                    gateway.running({name: clients}),
                ):
                    started.set_result(None)
                    await asyncio.wrap_future(self.stopping)
                    for request in self.requests:
                        request.cancel()
                    await asyncio.gather(*self.requests, return_exceptions=True)
            except Exception as error:
                if started.done():
                    raise
                started.set_exception(error)

        self.thread = threading.Thread(target=lambda: asyncio.run(run()), name="chiasm", daemon=True)
        self.thread.start()
        started.result()

    def stop(self) -> None:
        self.stopping.set_result(None)
        if threading.current_thread() is not self.thread:  # the garbage collector may call from any thread
            self.thread.join()

    def run_all(
        self, method: str, bodies: Iterable[bytes | RequestError]
    ) -> Generator[tuple[int, Result], None, None]:
        """Runs as many requests at a time as fill the decoder, and yields (index, result) as they come.

        Closing the generator cancels the requests that are running.
        """
        results: queue.SimpleQueue[tuple[int, Result | None]] = queue.SimpleQueue()  # None ends a request
        running: dict[int, tuple[Future[None], int]] = {}  # each request, with its body's size

        def start(index: int, body: bytes) -> None:
            if self.stopping.done():
                raise RuntimeError(CLOSED)
            request = self._serve(ENDPOINTS[method], body, lambda result: results.put((index, result)))
            running[index] = asyncio.run_coroutine_threadsafe(request, self.loop), len(body)
            running[index][0].add_done_callback(lambda _: results.put((index, None)))

        def take() -> Generator[tuple[int, Result], None, None]:
            index, result = results.get()
            if result is not None:
                yield index, result
            elif (future := running.pop(index)[0]).cancelled() or (
                future.exception() and self.stopping.done()
            ):
                raise RuntimeError(CLOSED)
            elif isinstance(error := future.exception(), RequestError):
                # Without its traceback, an error that the caller keeps does not keep the model in memory.
                yield index, type(error)(error.reason, error.param, error.code)
            elif error:
                yield index, Unavailable(f"The request failed: {error!r}")

        def is_full() -> bool:
            held = sum(size for _, size in running.values())
            return len(running) >= self.max_sequences or held >= self.settings.max_queued_bytes // 4

        try:
            for index, body in enumerate(bodies):
                if isinstance(body, RequestError):
                    yield index, body
                else:
                    start(index, body)
                while is_full() or not results.empty():
                    yield from take()
            while running:
                yield from take()
        finally:
            for future, _ in running.values():
                future.cancel()

    async def _serve(self, endpoint: Endpoint[Any], raw: bytes, emit: Callable[[Json], None]) -> None:
        """Emits the reply, or each chunk of a stream. Where a server would answer 429, it waits."""
        task = asyncio.current_task()
        assert task
        self.requests.add(task)
        task.add_done_callback(self.requests.discard)
        while True:
            async with AsyncExitStack() as stack:
                try:
                    ctx = await stack.enter_async_context(self.gateway.admission.admit(tenant=""))
                    ctx.charge(len(raw))
                    body = await endpoint.parse(self.gateway, raw, ctx)
                    reply = await endpoint.handle(self.gateway, body, ctx)
                except Overloaded:
                    pass
                else:
                    if isinstance(reply, dict):
                        return emit(reply)
                    if not body.stream:
                        return emit(await reply.whole())
                    async for chunks in reply.chunks():
                        for chunk in chunks:
                            emit(chunk)
                    return None
            await asyncio.sleep(RETRY_SECONDS)
