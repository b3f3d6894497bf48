"""Loads a service's weights one tensor at a time, sharded and quantised, and checks that all are used."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import safe_open
from torch import Tensor

from chiasm_core.checkpoint import Checkpoint, Part, mistral_format, part_of, plain_name
from chiasm_core.checkpoint.adapters import Adapter
from chiasm_core.checkpoint.compression import Format
from chiasm_core.checkpoint.pooling import PROJECTION
from chiasm_core.checkpoint.stored import Stored, contents
from chiasm_core.compute.backend import Backend
from chiasm_core.compute.cpu_kernel_check import check_native_kernels
from chiasm_core.compute.linear import Linear
from chiasm_core.compute.merged_lora import MergedLora
from chiasm_core.compute.quant.quantised import Matrix, bytes_per_weight, quantise, stacked
from chiasm_core.compute.quant.readers import READERS, read_layer
from chiasm_core.compute.quantised_matmul import has_float8
from chiasm_core.compute.random_weights import implied_weights, random_weight
from chiasm_core.errors import SetupError
from chiasm_core.machine import show_bytes

WIDTHS = {"F32": 4, "BF16": 2, "F16": 2}
QUANTISED_WIDTHS = {"I8": 1, "F8_E4M3": 1, "I32": 4, "I64": 8}
EMBEDDING, HEAD = "text.embed_tokens", "text.lm_head"
# Layers that choose experts or keys, or have a few outputs that gate a whole branch.
ROUTERS = (".mlp.gate", ".mlp.shared_expert_gate", ".router.proj", ".index_qk_proj", ".block_inject_weight")
NGRAM_TABLE = ".ple_embedding.ngram_embedding."  # Qwen4's, which is read from its files and never loaded
SCALES = tuple(name.removeprefix("weight") for reader in READERS.values() for name in reader.scales)

Sliceable = TypeVar("Sliceable", Tensor, Matrix)


@dataclass(frozen=True)
class Shard:
    """One worker's slice of a layer: of its outputs (axis 0) or its inputs (axis 1)."""

    axis: int = 0
    index: int = 0
    parts: int = 1
    sections: tuple[int, ...] = ()  # the sizes of a fused weight's parts, each of which is sharded separately

    def within(self, size: int) -> range:
        return range(size * self.index // self.parts, size * (self.index + 1) // self.parts)

    def of(self, whole: Sliceable, axis: int) -> Sliceable:
        if axis != self.axis or self.parts == 1:
            return whole
        pieces: list[Matrix] = []
        start = 0
        for size in self.sections or [whole.shape[axis]]:
            mine = self.within(size)
            pieces.append(whole.narrow(axis, start + mine.start, len(mine)))
            start += size
        if start != whole.shape[axis]:
            raise SetupError(f"A weight is {tuple(whole.shape)}, but the config implies {start} rows.")
        return stacked(pieces)  # type: ignore[return-value]  # tensors stack to a tensor


def whole(name: str) -> Shard:
    return Shard()


def open_file(path: Path) -> Any:
    """Opens a safetensors file. It is reopened for each tensor, so that mapped pages do not pile up."""
    return safe_open(path, "pt")


class Weights:
    """A checkpoint's tensors by their normalised names (`text.…`, `tower.…`). Each can be taken once."""

    adapters: Sequence[Adapter] = ()  # set by AdaptedWeights
    head = HEAD  # the layer that computes the logits, which is the embedding if the two are tied

    def __init__(
        self,
        checkpoint: Checkpoint,
        part: Part,
        backend: Backend,
        quantization: Format | None = None,
        shard: Callable[[str], Shard] = whole,
    ) -> None:
        if checkpoint.compression and quantization == checkpoint.compression.method:
            quantization = None  # --quantization fp8 asks for what the checkpoint is
        if quantization == "fp8" and not has_float8(backend):
            raise SetupError(
                "--quantization fp8 needs bfloat16 on a GPU of compute capability 8.9 or more, such as an L4 "
                f"or H100, and this is {backend.dtype_name} on {backend.device}. int8 runs anywhere."
            )
        self.checkpoint = checkpoint
        stored_format = checkpoint.compression.format if checkpoint.compression else None
        self.backend = backend.for_quantization(quantization, stored_format)
        self.arithmetic = self.backend.arithmetic(tower=part == "vision")
        if backend.kernels:
            check_native_kernels(self.backend)
        self.quantization = quantization
        self.shard = shard
        self.open: Callable[[Path], Any] = open_file
        # Each layer's outputs and inputs, before sharding.
        self.sizes: dict[str, tuple[int, int]] = {}
        in_files = [stored for path in checkpoint.weight_files(part) for stored in contents(path)]
        self.left = {  # the weights that have not been taken yet
            plain_name(usual, checkpoint.renames): stored
            for stored in (implied_weights(checkpoint) if checkpoint.dummy else in_files)
            if part_of(usual := checkpoint.transformers_name(stored.name)) == part
        }
        self.merged = MergedLora(checkpoint, part) if checkpoint.base and not checkpoint.dummy else None
        self.left |= self.merged.weights if self.merged else {}
        if not any(name.startswith(HEAD) for name in self.left):
            self.head = EMBEDDING

    @property
    def precision(self) -> str:
        """Names the dtype, quantisation and CPU arithmetic: whatever changes a checkpoint's results."""
        return "+".join(filter(None, [self.backend.dtype_name, self.quantization, *self.arithmetic]))

    def __str__(self) -> str:
        compression = self.checkpoint.compression
        integers = self.backend.int8_matmul or self.backend.grouped_matmul
        activations = "" if integers or self.backend.triton else " with unrounded activations"
        stored = compression and f"{compression.method} weights{activations}"
        parts = [self.backend, stored, self.quantization, *self.arithmetic]
        return ", ".join(map(str, filter(None, parts)))

    @property
    def faster_settings(self) -> list[str]:
        """The flags that would speed up an unquantised model on this CPU, fastest first."""
        kernels = self.backend.kernels
        quantised = self.quantization or self.checkpoint.compression
        if not kernels or quantised:
            return []
        offers = {
            "--quantization int8": kernels.multiplies_int8(),
            "--dtype bfloat16": kernels.prefers_bfloat16() and not self.backend.bfloat16_matmul,
        }
        return [flag for flag, offered in offers.items() if offered]

    def __contains__(self, name: str) -> bool:
        return name in self.left

    def loaded_bytes(self) -> int:
        """The memory that the weights not yet taken will need."""
        sizes = (
            math.prod(x.shape) * self._bytes_per_element(name, x) / self.shard(name).parts
            for name, x in self.left.items()
        )
        return int(sum(sizes))

    def _bytes_per_element(self, name: str, stored: Stored) -> float:
        """The bytes of memory that each element of a stored tensor will take once it is loaded."""
        if name.endswith((".g_idx", ".qzeros", ".weight_zero_point")) or NGRAM_TABLE in name:
            return 0
        if (compression := self.checkpoint.compression) and name.endswith(SCALES):
            rows = compression.block[0] if compression.block else 1
            return 8 * rows  # each row of a block gets a float32 scale and offset
        if stored.dtype not in WIDTHS:
            return QUANTISED_WIDTHS.get(stored.dtype, 4)
        axes = 2 if name.endswith(".weight") else 3 if ".experts." in name else None  # of a linear layer
        format, group = self._target_format(name.removesuffix(".weight"))
        if format and len(stored.shape) == axes:
            return bytes_per_weight(format, stored.shape[-1], group)
        if self.backend.bfloat16_matmul:
            return 2
        width = 4 if self.merged and name in self.merged.scales else WIDTHS[stored.dtype]
        return width if self.backend.kernels else self.backend.dtype.itemsize

    def check_fits(self, room: int) -> None:
        if self.loaded_bytes() > room:
            raise SetupError(
                f"The weights need {show_bytes(self.loaded_bytes())}, but only {show_bytes(room)} of "
                f"{self.backend.device} memory is free for them. See --quantization and --memory-fraction."
            )

    def raw(
        self, name: str, shape: tuple[int, ...] | None = None, dtypes: Collection[str] = WIDTHS
    ) -> Tensor:
        """Takes a tensor as it is stored. It maps the file, so keep only a copy of it."""
        if name not in self.left:
            raise SetupError(f"The checkpoint lacks the weight {name}.")
        stored = self.left.pop(name)
        if stored.dtype not in dtypes:
            raise SetupError(f"The weight {stored.name} is stored as {stored.dtype}, which is not supported.")
        if shape and stored.shape != shape:
            raise SetupError(f"The weight {stored.name} is {stored.shape}, but the config implies {shape}.")
        if stored.file is None:
            return random_weight(stored)
        tensor: Tensor = self.open(stored.file).get_tensor(stored.name)
        if self.checkpoint.mistral_weights:
            return mistral_format.transformers_weight(stored.name, tensor, self.checkpoint.config)
        return self.merged.merge(name, tensor, self.raw) if self.merged else tensor

    def tensor(self, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
        return self.backend.to_device(self.raw(name, shape))

    def linear(
        self,
        *names: str,
        activation: str | None = None,
        gated: bool = False,
        bias: bool | None = None,
        shape: tuple[int, ...] | None = None,
    ) -> Linear:
        """Takes the named layers, each of `shape`, fused into one. `bias` defaults to the checkpoint's."""
        biased = f"{names[0]}.bias" in self if bias is None else bias
        parts = {name: self.matrix(name, shape) for name in names}
        if any(len(x.shape) < 2 or x.shape[1:] != parts[names[0]].shape[1:] for x in parts.values()):
            shapes = ", ".join(f"{name}.weight {tuple(part.shape)}" for name, part in parts.items())
            raise SetupError(f"These weights do not make a layer: {shapes}.")
        self.sizes |= {name: (x.shape[0], math.prod(x.shape[1:])) for name, x in parts.items()}
        biases = [self._bias(name, parts[name].shape[0]) for name in names if biased]
        for name in names:
            self.drop_empty_bias(name)
        weight = stacked([self.prepared(name, parts.pop(name)) for name in names])
        return Linear(self.backend, weight, torch.cat(biases) if biased else None, activation, gated)

    def matrix(self, name: str, shape: tuple[int, ...] | None) -> Matrix:
        """Takes a layer's unsharded weight, which is quantised if the checkpoint's is."""
        compression = self.checkpoint.compression
        if not compression or all(f"{name}.{key}" not in self for key in READERS[compression.method].scales):
            return self.raw(f"{name}.weight", shape)
        found = {
            key: self.raw(f"{name}.{key}", None, WIDTHS | QUANTISED_WIDTHS)
            for key in READERS[compression.method].scales + READERS[compression.method].others
            if f"{name}.{key}" in self
        }
        weight = read_layer(name, found, compression, None if name == EMBEDDING else self.backend.device)
        if shape and weight.shape != shape:
            raise SetupError(f"The weight {name} is {tuple(weight.shape)}, but the config implies {shape}.")
        return weight.dequantised() if name == EMBEDDING else weight

    def drop_empty_bias(self, name: str) -> None:
        """AutoGPTQ saves a bias of zeros for a layer that has none."""
        compression = self.checkpoint.compression
        by_gptq = compression and compression.method == "gptq"
        if by_gptq and f"{name}.bias" in self and self.raw(f"{name}.bias").any():
            raise SetupError(f"The checkpoint has the weight {name}.bias, which the model does not use.")

    def _bias(self, name: str, outputs: int) -> Tensor:
        bias, shard = self.raw(f"{name}.bias", (outputs,)), self.shard(name)
        return bias * 0 if shard.axis and shard.index else shard.of(bias, 0)  # all-reduce must add it once

    def _target_format(self, name: str) -> tuple[Format | None, int | None]:
        """The format and group size that a layer is quantised to as it loads. A group of None is the default.

        Embeddings are only looked up, and a router's small errors would select other experts.
        In the LM head, four bits would cost much accuracy. But beside 4-bit layers a 16-bit head is up to
        half of the bytes that a token reads, so a CPU that multiplies them in int8 holds the head in int8.
        """
        if name == self.head and self.backend.grouped_matmul:
            return "int8", None
        if name.startswith(EMBEDDING) or name.endswith((*ROUTERS, PROJECTION)):
            return None, None
        compression = self.checkpoint.compression
        if self.checkpoint.dummy and compression and name.startswith("text.layers."):
            is_quantised = compression.quantises(name.removeprefix("text."))
            return (compression.format, compression.group) if is_quantised else (self.quantization, None)
        return "int8" if name == HEAD and self.quantization == "int4" else self.quantization, None

    def prepared(self, name: str, weight: Matrix) -> Matrix:
        """Shards and quantises a weight. Whole rows are quantised, so sharding changes no value."""
        weight = self.shard(name).of(weight, 0)
        format, group = self._target_format(name)
        if isinstance(weight, Tensor):
            if weight.dim() > 2:  # a patch convolution is a linear layer too
                weight = weight.flatten(1)
            elif format:
                weight = quantise(weight, format, self.backend.device, group)
        return self.shard(name).of(weight, 1)

    @contextmanager
    def keeping_files_open(self) -> Iterator[None]:
        """Caches open files, for reading thousands of small tensors without parsing a header for each."""
        self.open = cache(open_file)
        try:
            yield
        finally:
            self.open = open_file

    def skip(self, *prefixes: str) -> None:
        """Drops the weights with these name prefixes, which play no part in the output."""
        self.left = {name: stored for name, stored in self.left.items() if not name.startswith(prefixes)}

    def finish(self) -> None:
        if self.left:
            first, *others = self.left.values()
            more = f" and {len(others)} more" if others else ""
            source = first.file or "The config"
            raise SetupError(f"{source} has the weight {first.name}{more}, which the model does not use.")
        self.checkpoint.check_unchanged()
