"""Presents a replica's workers to the engine as one forward pass. The driver is in the engine's process."""

import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.checkpoint.adapters import Adapter
from chiasm_core.errors import SetupError
from chiasm_core.machine import usable_cores
from chiasm_core.settings import DecoderSettings
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.engine.core import Engine
from chiasm_decoder.parallel.worker import BatchMetadata, Worker
from chiasm_decoder.runner.batch import Batch
from chiasm_decoder.runner.forward import Logits, WorkerLost
from chiasm_decoder.runner.sampling.grammar import Grammars

# (method, *arguments): calls a Worker in another process, which must take three calls at a time.
RemoteWorker = Callable[..., Future[Any]]


def common_capacity(offers: list[Capacity]) -> Capacity:
    """The capacity that all workers have. A stage with no recurrent layer sets no limit on the states."""
    return replace(
        offers[0],
        context=min(offer.context for offer in offers),
        step_tokens=min(offer.step_tokens for offer in offers),
        max_sequences=min(offer.max_sequences for offer in offers),
        pool_sizes=[min(sizes) for sizes in zip(*(offer.pool_sizes for offer in offers), strict=True)],
        state_slots=min((offer.state_slots for offer in offers if offer.state_slots), default=0),
        pages=min((offer.pages for offer in offers if offer.pages), key=lambda x: x.count, default=None),
        reserved_output=max(offer.reserved_output for offer in offers),
    )


class Executor:
    def __init__(self, remotes: Sequence[RemoteWorker]) -> None:
        self.driver = Worker()
        self.remotes = remotes
        self.remote_progress = 0

    def load_engine(
        self, checkpoint: Checkpoint, settings: DecoderSettings, devices: Sequence[str]
    ) -> Engine:
        # Stages take turns, so only the workers of one compete for the cores.
        threads = settings.threads or max(1, usable_cores() // settings.tensor_parallel_size)
        common = {"threads": threads, "revision": checkpoint.commit, "secret": None, "redis_url": None}
        own, *others = (settings.model_copy(update=common | {"device": device}) for device in devices)
        pairs = enumerate(zip(self.remotes, others, strict=True), 1)
        loading = [remote("load", theirs, rank) for rank, (remote, theirs) in pairs]
        capacity = common_capacity([self.driver.load(own, 0), *(future.result() for future in loading)])
        model = self.driver.model
        if any(found != (checkpoint.fingerprint, model.adapters) for found in self._everyone("identity")):
            raise SetupError("The model or an adapter changed while the workers were loading it.")
        self.folder = tempfile.TemporaryDirectory(prefix="workers-")
        self._everyone("join", str(Path(self.folder.name, "rendezvous")), capacity)
        return Engine(model, capacity, Grammars(checkpoint, model.shape.vocabulary), self)

    def __call__(self, batch: Batch) -> Logits:
        metadata = BatchMetadata.of(batch)
        try:
            following = [remote("follow", metadata) for remote in self.remotes]
            logits = self.driver.drive(metadata, batch)
            for future in following:
                future.result()
        except Exception as error:
            raise WorkerLost(str(error)) from error
        return logits if self.driver.model.backend.triton else logits.float().cpu().numpy()

    def load_adapter(self, spare_slot: int, adapter: Adapter) -> None:
        if refusal := next(filter(None, self._everyone("load_adapter", spare_slot, adapter)), ""):
            raise SetupError(refusal)

    def check_health(self) -> None:
        """Raises if a remote worker is dead, and hangs if it is frozen. Its progress counts as ours."""
        futures = [remote("progress") for remote in self.remotes]
        progress = sum(future.result() for future in futures)
        if progress != self.remote_progress:
            self.driver.model.backend.heartbeat.beat()
        self.remote_progress = progress

    def _everyone(self, method: str, *arguments: object) -> list[Any]:
        futures = [remote(method, *arguments) for remote in self.remotes]
        return [getattr(self.driver, method)(*arguments), *(future.result() for future in futures)]
