"""One worker of a replica. All run each forward pass together, through torch.distributed. Rank 0 drives."""

import logging
import os
import sys
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from chiasm_core.checkpoint import text_config_of
from chiasm_core.checkpoint.adapters import Adapter
from chiasm_core.compute.metadata import AttentionMetadata
from chiasm_core.errors import SetupError
from chiasm_core.loader import open_checkpoint
from chiasm_core.settings import DecoderSettings
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.model.architecture import read_architecture
from chiasm_decoder.parallel.partition import Partition
from chiasm_decoder.parallel.sizes import check_divides
from chiasm_decoder.runner.batch import Batch
from chiasm_decoder.runner.forward import upload_adapter_ids
from chiasm_decoder.startup.loading import checked_forward, load_model, open_weights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BatchMetadata:
    """The parts of a Batch that are on the host, which the driver sends to the other workers by RPC."""

    attention: list[AttentionMetadata]
    logits_indices: np.ndarray
    adapter_ids: np.ndarray
    state_in: np.ndarray
    state_out: np.ndarray
    has_deepstack: bool

    @classmethod
    def of(cls, batch: Batch) -> "BatchMetadata":
        arrays = batch.logits_indices, batch.adapter_ids, batch.state_in, batch.state_out
        return cls(batch.attention, *arrays, batch.deepstack is not None)


class Worker:
    def load(self, settings: DecoderSettings, rank: int) -> Capacity:
        """Loads this worker's shard. It waits for no other worker, so an error here leaves none hanging."""
        checkpoint = open_checkpoint(settings)
        sizes = settings.tensor_parallel_size, settings.pipeline_parallel_size
        check_divides(text_config_of(checkpoint.config), *sizes)
        self.partition = Partition(read_architecture(checkpoint.config), *sizes, rank)
        weights = open_weights(checkpoint, settings, self.partition.shard)
        weights.skip(*self.partition.other_stages_layers)
        is_shared = weights.backend.device.type == "cpu"  # each worker has a GPU of its own
        share = weights.backend.free_memory() // settings.workers if is_shared else None
        self.model, capacity = load_model(self.partition.shape, weights, settings, share)
        return capacity

    def identity(self) -> tuple[str, list[str | None]]:
        return self.model.fingerprint, self.model.adapters

    def join(self, rendezvous: str, capacity: Capacity) -> None:
        """Joins the process group through the file `rendezvous`. All the workers are on one machine."""
        partition, backend = self.partition, self.model.backend
        backend.claim_thread()
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        on_gpu = backend.device.type == "cuda"
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            init_method=f"file://{rendezvous}",
            rank=partition.rank,
            world_size=partition.world_size,
            device_id=backend.device if on_gpu else None,
        )
        all_reduce = None
        if partition.tensor_size > 1:
            stage, _ = dist.new_subgroups(partition.tensor_size)
            all_reduce = partial(dist.all_reduce, group=stage)
        self.forward = checked_forward(self.model, capacity, all_reduce)

    def load_adapter(self, spare_slot: int, adapter: Adapter) -> str:
        """Returns why the adapter was refused, or "". An exception would come back wrapped by Ray."""
        try:
            self.model.load_adapter(spare_slot, adapter)
        except SetupError as error:
            return str(error)
        return ""

    def progress(self) -> int:
        return self.model.backend.progress()

    def drive(self, metadata: BatchMetadata, batch: Batch) -> Tensor:
        """A forward pass on the driver, which has the image embeddings and gets the logits."""
        logits = self._step(metadata, batch)
        assert logits is not None
        return logits

    def follow(self, metadata: BatchMetadata) -> None:
        """A forward pass on a worker other than the driver."""
        try:
            self._step(deepcopy(metadata), None)  # Ray's arrays are read-only, which torch warns of
        except BaseException:
            log.exception("A step failed, so this worker exits.")
            os._exit(1)  # the others are waiting for its tensors, and this is what ends their wait

    @torch.inference_mode()
    def _step(self, metadata: BatchMetadata, batch: Batch | None) -> Tensor | None:
        model, partition, backend = self.model, self.partition, self.model.backend
        backend.claim_thread()
        if batch:  # these may depend on the step in flight, so reading them on the host would wait for it
            for tensor in (backend.upload(batch.tokens), batch.positions):
                dist.broadcast(tensor, 0)
        batch = batch or self._receive_batch(metadata)
        dist.all_reduce(batch.embeddings)
        if batch.deepstack is not None:
            dist.broadcast(batch.deepstack, 0)
        if partition.stage:
            dist.recv(batch.embeddings, partition.rank - partition.tensor_size)
        last = partition.stage == partition.pipeline_size - 1
        if not last:
            batch = replace(batch, logits_indices=np.arange(len(batch.embeddings), dtype=np.int32))
        x = self.forward.run(batch).contiguous()
        if not last:
            dist.send(x, partition.rank + partition.tensor_size)
            x = x.new_empty(len(metadata.logits_indices), x.shape[1])
        if not len(x):
            return x.new_empty(0, model.shape.vocabulary)
        if partition.pipeline_size > 1:
            dist.broadcast(x, partition.world_size - 1)
        adapter_ids = upload_adapter_ids(model, metadata.adapter_ids[metadata.logits_indices])
        logits = model.compute_logits(x, adapter_ids)
        return logits if model.pooling else self._gather(logits)

    def _receive_batch(self, metadata: BatchMetadata) -> Batch:
        """The driver's batch, with this worker's shard of the text embeddings and none of the images'."""
        shape, length = self.model.shape, len(metadata.adapter_ids)
        tokens = torch.empty(length, dtype=torch.int64, device=self.model.backend.device)
        positions = tokens.new_empty((length, 3) if shape.mrope else (length,), dtype=torch.int32)
        for tensor in (tokens, positions):
            dist.broadcast(tensor, 0)
        embeddings = self.model.embed(tokens)
        deepstack = (
            embeddings.new_empty(shape.deepstack, *embeddings.shape) if metadata.has_deepstack else None
        )
        on_host = {name: value for name, value in vars(metadata).items() if name != "has_deepstack"}
        return Batch(
            embeddings=embeddings, deepstack=deepstack, positions=positions, tokens=tokens, **on_host
        )

    def _gather(self, logits: Tensor) -> Tensor | None:
        widths = [len(self.partition.vocab_shard(rank)) for rank in range(self.partition.world_size)]
        mine = F.pad(logits, (0, max(widths) - logits.shape[1]))
        parts = None if self.partition.rank else [torch.empty_like(mine) for _ in widths]
        dist.gather(mine, parts, 0)
        return torch.cat([x[:, :width] for x, width in zip(parts, widths, strict=True)], 1) if parts else None
