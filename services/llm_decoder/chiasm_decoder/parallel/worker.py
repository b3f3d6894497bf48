"""One worker of a replica. All run each step together, and pass tensors through torch.distributed."""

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

from chiasm_core.compute.metadata import AttentionMetadata
from chiasm_core.loader import open_checkpoint
from chiasm_core.settings import DecoderSettings
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.model.architecture import read_architecture
from chiasm_decoder.parallel.partition import Partition
from chiasm_decoder.parallel.sizes import check_divides
from chiasm_decoder.runner.batch import Batch
from chiasm_decoder.runner.runner import upload_adapter_ids
from chiasm_decoder.startup.loading import checked_runner, load_model, open_weights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BatchMetadata:
    """A batch without its rows: what the driver, which is the first worker, tells the others."""

    positions: np.ndarray
    views: list[AttentionMetadata]
    wanted: np.ndarray
    tokens: np.ndarray
    adapter_ids: np.ndarray
    state_in: np.ndarray
    state_out: np.ndarray
    has_deepstack: bool

    @classmethod
    def of(cls, batch: Batch) -> "BatchMetadata":
        arrays = batch.wanted, np.asarray(batch.tokens), batch.adapter_ids, batch.state_in, batch.state_out
        return cls(batch.positions.cpu().numpy(), batch.views, *arrays, batch.deepstack is not None)


class Worker:
    def load(self, settings: DecoderSettings, rank: int, share: float) -> Capacity:
        """What this worker has room for. It waits for no other, so a refusal here leaves none hanging."""
        checkpoint = open_checkpoint(settings)
        sizes = settings.tensor_parallel_size, settings.pipeline_parallel_size
        check_divides(checkpoint.config.text_config, *sizes)
        self.partition = Partition(read_architecture(checkpoint.config), *sizes, rank)
        weights = open_weights(checkpoint, settings, self.partition.shard)
        weights.skip(*self.partition.others_layers)
        self.model, capacity = load_model(self.partition.shape, weights, settings, share)
        return capacity

    def identity(self) -> tuple[str, list[str]]:
        return self.model.fingerprint, self.model.adapters

    def join(self, meeting: str, capacity: Capacity) -> None:
        """`meeting` is a file through which the workers find each other. They share a machine."""
        partition, backend = self.partition, self.model.backend
        backend.claim_thread()
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        on_gpu = backend.device.type == "cuda"
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            init_method=f"file://{meeting}",
            rank=partition.rank,
            world_size=partition.world_size,
            device_id=backend.device if on_gpu else None,
        )
        all_reduce = None
        if partition.tensor_size > 1:
            stage, _ = dist.new_subgroups(partition.tensor_size)
            all_reduce = partial(dist.all_reduce, group=stage)
        self.runner = checked_runner(self.model, capacity, all_reduce)

    def progress(self) -> int:
        return self.model.backend.progress()

    def drive(self, metadata: BatchMetadata, batch: Batch) -> Tensor:
        """A step on the driver, which brings the tiles' rows and gets the logits."""
        logits = self._step(metadata, batch)
        assert logits is not None
        return logits

    def follow(self, metadata: BatchMetadata) -> None:
        """A step on any other worker."""
        try:
            self._step(deepcopy(metadata), None)  # Ray's arrays are read-only, which torch warns of
        except BaseException:
            log.exception("A step failed, so this worker exits.")
            os._exit(1)  # the others are waiting for its tensors, and this is what ends their wait

    @torch.inference_mode()
    def _step(self, metadata: BatchMetadata, batch: Batch | None) -> Tensor | None:
        model, partition, backend = self.model, self.partition, self.model.backend
        backend.claim_thread()
        batch = batch or self._without_rows(metadata)
        dist.all_reduce(batch.embeddings)
        if batch.deepstack is not None:
            dist.broadcast(batch.deepstack, 0)
        if partition.stage:
            dist.recv(batch.embeddings, partition.rank - partition.tensor_size)
        last = partition.stage == partition.pipeline_size - 1
        if not last:
            batch = replace(batch, wanted=np.arange(len(batch.embeddings), dtype=np.int32))
        x = self.runner.run(batch).contiguous()
        if not last:
            dist.send(x, partition.rank + partition.tensor_size)
            x = x.new_empty(len(metadata.wanted), x.shape[1])
        if not len(x):
            return x.new_empty(0, model.shape.vocabulary)
        if partition.pipeline_size > 1:
            dist.broadcast(x, partition.world_size - 1)
        adapter_ids = upload_adapter_ids(model, metadata.adapter_ids[metadata.wanted])
        return self._gather(model.compute_logits(x, adapter_ids))

    def _without_rows(self, metadata: BatchMetadata) -> Batch:
        upload, sets = self.model.backend.upload, self.model.shape.deepstack
        embeddings = self.model.embed(upload(metadata.tokens))
        return Batch(
            embeddings=embeddings,
            deepstack=embeddings.new_empty(sets, *embeddings.shape) if metadata.has_deepstack else None,
            positions=upload(metadata.positions),
            views=metadata.views,
            wanted=metadata.wanted,
            tokens=metadata.tokens,
            adapter_ids=metadata.adapter_ids,
            state_in=metadata.state_in,
            state_out=metadata.state_out,
        )

    def _gather(self, logits: Tensor) -> Tensor | None:
        widths = [len(self.partition.tokens_of(rank)) for rank in range(self.partition.world_size)]
        mine = F.pad(logits, (0, max(widths) - logits.shape[1]))
        parts = None if self.partition.rank else [torch.empty_like(mine) for _ in widths]
        dist.gather(mine, parts, 0)
        return torch.cat([x[:, :width] for x, width in zip(parts, widths, strict=True)], 1) if parts else None
