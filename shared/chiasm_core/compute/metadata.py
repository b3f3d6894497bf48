"""Tells the attention and delta-net kernels how a batch is laid out."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from chiasm_core.compute.cpu import native


@dataclass(frozen=True)
class AttentionMetadata:
    """Where a batch's tokens lie in the paged KV cache, and which keys each may see. All int32."""

    query_starts: np.ndarray  # [sequences + 1] each sequence's first token
    block_tables: np.ndarray  # [sequences, width] block numbers
    slot_mapping: np.ndarray  # [tokens] block * BLOCK_TOKENS + offset
    key_starts: np.ndarray  # [tokens] a token attends to positions [start, end) of its sequence
    key_ends: np.ndarray

    def sequence_indices(self) -> np.ndarray:
        """[tokens] the index of each token's sequence."""
        return np.arange(len(self.block_tables)).repeat(np.diff(self.query_starts))

    def select(self, tokens: np.ndarray) -> "AttentionMetadata":
        """The metadata of the given tokens alone, each as a sequence of its own."""
        block_tables = self.block_tables[self.sequence_indices()[tokens]]
        per_token = self.slot_mapping[tokens], self.key_starts[tokens], self.key_ends[tokens]
        return AttentionMetadata(np.arange(len(tokens) + 1, dtype=np.int32), block_tables, *per_token)

    def for_kernels(self) -> native.AttentionMetadata:
        arrays = (self.query_starts, self.block_tables, self.slot_mapping, self.key_starts, self.key_ends)
        return native.AttentionMetadata(*map(native.address, arrays), *self.block_tables.shape)


@dataclass(frozen=True, eq=False)
class KeySelection:
    """For sparse attention: the groups of consecutive keys that each of a batch's tokens attends to."""

    # int64 [tokens, groups], on the device. A token's last group is the unfinished one, of which it sees the
    # keys before its `key_ends`. A token with fewer groups than there are columns has 0, 1, 2 and so on.
    groups: Tensor
    group_size: int
    batch: AttentionMetadata

    def mask(self) -> Tensor:
        """bool [tokens, the groups of the longest sequence]: which groups are selected."""
        size = len(self.groups), int(self.batch.key_ends.max()) // self.group_size + 1
        return self.groups.new_zeros(size, dtype=torch.bool).scatter_(1, self.groups, True)

    def key_counts(self) -> np.ndarray:
        """How many keys each token attends to."""
        whole_groups, ends = self.group_size * (self.groups.shape[1] - 1), self.batch.key_ends
        counts: np.ndarray = np.minimum(ends, whole_groups + ends % self.group_size)
        return counts


@dataclass(frozen=True, eq=False)
class StateMetadata:
    """The recurrent state slot that each sequence reads and the one that it writes. int32, on the device."""

    query_starts: Tensor  # [sequences + 1] each sequence's first token
    state_in: Tensor  # [sequences] only read. Negative for a state of zeros.
    state_out: Tensor  # [sequences] gets the state after the last token. Negative to write nothing.
    some_empty: bool = False  # the sequences that pad a CUDA graph may have no tokens
    on_host: tuple[np.ndarray, ...] = ()  # the three arrays again, unless a CUDA graph will change them

    @classmethod
    def upload(cls, upload: Callable[[np.ndarray], Tensor], *arrays: np.ndarray) -> "StateMetadata":
        query_starts, state_in, state_out = map(upload, arrays)
        return cls(query_starts, state_in, state_out, on_host=arrays)
