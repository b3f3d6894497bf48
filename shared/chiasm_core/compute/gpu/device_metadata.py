"""AttentionMetadata for the Triton kernels, packed into one array so that one copy uploads it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from chiasm_core.compute.backend import Backend
from chiasm_core.compute.metadata import AttentionMetadata
from chiasm_core.protocol.keys import BLOCK_TOKENS

ALIGN = 4  # int32s. Triton recompiles a kernel for a pointer that is not aligned to 16 bytes.
MOST_SPLITS = 64  # of one decode's keys
FEWEST_KEYS = 64  # that are worth a split of their own


@dataclass(frozen=True)
class FlashPrefill:
    """A prefill that goes to PyTorch's FlashAttention, and so has no job for the Triton kernel."""

    tokens: slice
    slots: Tensor  # the KV cache slots of all the keys that it sees, in order


@dataclass(frozen=True)
class DeviceMetadata:
    """The batch as jobs of the attention kernel. Those that pad a CUDA graph are zeros."""

    decodes: Tensor  # [jobs * 5] (block table offset, query token, end, split, splits), for lone query tokens
    merges: Tensor  # [merges * 3] (query token, its first job, splits), for each decode that is split
    prefills: Tensor  # [jobs * 3] (block table offset, first query token, end), in tiles of query tokens
    slot_mapping: Tensor  # [tokens] negative for padding
    key_starts: Tensor
    key_ends: Tensor
    block_tables: Tensor  # flattened
    flash: Sequence[FlashPrefill] = ()

    @classmethod
    def over(cls, packed: Tensor, sizes: list[int]) -> "DeviceMetadata":
        """Views of a packed array. Block tables come last, so that nothing moves when they grow."""
        parts, start = [], 0
        for size in sizes:
            parts.append(packed[start : start + size])
            start += size + -size % ALIGN
        decodes, merges, prefills, slots, first, last = parts
        return cls(decodes, merges, prefills, slots, first, last, packed[start:])


def split_decodes(decodes: np.ndarray, keys: np.ndarray, shares: int) -> tuple[np.ndarray, np.ndarray]:
    """The jobs and merges of decodes that see so many `keys`. No job gets over 1/`shares` of all the keys.

    So a long sequence is split however many short ones run beside it, and there are at most `shares` more
    jobs than decodes, and at most `shares` merges.
    """
    share = max(FEWEST_KEYS, -(-int(keys.sum()) // shares))
    order = np.argsort(-keys)  # the longest first, so that all end together
    decodes, splits = decodes[order], np.clip(-(-keys[order] // share), 1, MOST_SPLITS)
    first_jobs = splits.cumsum() - splits
    owner = np.arange(len(splits)).repeat(splits)
    jobs = np.column_stack([decodes[owner], np.arange(len(owner)) - first_jobs[owner], splits[owner]])
    return jobs, np.column_stack([decodes[:, 1], first_jobs, splits])[splits > 1]


def pack(
    metadata: AttentionMetadata,
    job_tokens: int,
    shares: int,
    most: tuple[int, int] | None = None,
    without: Sequence[int] = (),
) -> tuple[np.ndarray, list[int]]:
    """Returns the packed array, and the sizes that `DeviceMetadata.over` needs to split it.

    `most` are the decodes and prefill jobs to make room for. The sequences in `without` get no job.
    """
    starts, ends = metadata.query_starts[:-1], metadata.query_starts[1:]
    sequences = np.stack([np.arange(len(starts)) * metadata.block_tables.shape[1], starts, ends], 1)
    sequences = np.delete(sequences, without, 0) if without else sequences
    is_decode = sequences[:, 2] - sequences[:, 1] == 1
    prefills = [
        (table, token, min(token + job_tokens, end))
        for table, start, end in sequences[~is_decode].tolist()
        for token in reversed(range(start, end, job_tokens))  # the longest first, so that all end together
    ]
    decodes = sequences[is_decode]
    keys = metadata.key_ends[decodes[:, 1]] - metadata.key_starts[decodes[:, 1]]
    lists = [*map(np.ravel, split_decodes(decodes, keys, shares)), np.ravel(prefills)]
    if most:
        sizes = 5 * min(most[0] + shares, most[0] * MOST_SPLITS), 3 * min(most[0], shares), 3 * most[1]
        lists = [np.append(some, np.zeros(n - len(some))) for some, n in zip(lists, sizes, strict=True)]
    parts = [*lists, metadata.slot_mapping, metadata.key_starts, metadata.key_ends]
    spaced = [piece for part in parts for piece in (part, np.zeros(-len(part) % ALIGN))]
    packed = np.concatenate([*spaced, metadata.block_tables.ravel()], dtype=np.int32, casting="unsafe")
    return packed, [len(part) for part in parts]


def upload_metadata(
    backend: Backend, metadata: AttentionMetadata, job_tokens: int, shares: int = 1, flash: Sequence[int] = ()
) -> DeviceMetadata:
    """Packs and uploads the metadata. The sequences in `flash` are left to PyTorch's FlashAttention."""
    packed, sizes = pack(metadata, job_tokens, shares, without=flash)
    prefills = []
    for sequence in flash:
        start, end = metadata.query_starts[sequence : sequence + 2].tolist()
        positions = np.arange(metadata.key_starts[start], metadata.key_ends[end - 1])
        blocks = metadata.block_tables[sequence, positions // BLOCK_TOKENS]
        slots = blocks * BLOCK_TOKENS + positions % BLOCK_TOKENS
        prefills.append(FlashPrefill(slice(start, end), backend.upload(slots)))
    return replace(DeviceMetadata.over(backend.upload(packed), sizes), flash=prefills)


def causal_prefills(metadata: AttentionMetadata, shortest: int) -> list[int]:
    """The sequences with at least `shortest` query tokens and a plain causal mask."""
    found = []
    for sequence in np.flatnonzero(np.diff(metadata.query_starts) >= shortest).tolist():
        own = slice(*metadata.query_starts[sequence : sequence + 2])
        if not np.diff(metadata.key_starts[own]).any() and (np.diff(metadata.key_ends[own]) == 1).all():
            found.append(sequence)
    return found


def one_by_one(metadata: AttentionMetadata) -> AttentionMetadata:
    """Makes each query token a sequence of its own, with a copy of its sequence's block table."""
    starts = np.arange(len(metadata.slot_mapping) + 1, dtype=np.int32)
    tables = metadata.block_tables.repeat(np.diff(metadata.query_starts), 0)
    return replace(metadata, query_starts=starts, block_tables=tables)


def padded(metadata: AttentionMetadata, sequences: int) -> AttentionMetadata:
    """Pads with one-token sequences that write no slot and see no key, and so need no block table."""
    padding = np.zeros(sequences - len(metadata.block_tables), np.int32)
    ends = metadata.query_starts[-1] + np.arange(1, len(padding) + 1, dtype=np.int32)
    return AttentionMetadata(
        np.concatenate([metadata.query_starts, ends]),
        metadata.block_tables,
        np.concatenate([metadata.slot_mapping, padding - 1]),
        np.concatenate([metadata.key_starts, padding]),
        np.concatenate([metadata.key_ends, padding]),
    )
