"""A AttentionMetadata as the GPU's kernels read it: one array, so that one copy takes it to the device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from chiasm_core.compute.backend import Backend
from chiasm_core.compute.metadata import AttentionMetadata
from chiasm_core.protocol.keys import BLOCK_TOKENS

ALIGN = 4  # Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes


@dataclass(frozen=True)
class WholeRun:
    """A sequence's new tokens that a library's kernel takes in one call, and that are in no job."""

    tokens: slice
    slots: Tensor  # of all the keys that they see, in order


@dataclass(frozen=True)
class DeviceMetadata:
    """A job is tokens of one sequence that attend together: (its table's offset, first token, end).

    A graph's spare jobs are zeros.
    """

    decodes: Tensor  # [jobs * 3] sequences with one new token
    prefills: Tensor  # [jobs * 3] the others, in pieces
    slot_mapping: Tensor  # [tokens] negative for padding
    key_starts: Tensor
    key_ends: Tensor
    block_tables: Tensor  # end to end
    whole: Sequence[WholeRun] = ()
    expected_decodes: int | None = None  # if many of them may be spare

    @classmethod
    def over(cls, packed: Tensor, sizes: list[int]) -> "DeviceMetadata":
        """The tables come last, so the other parts stay where they are when the tables grow."""
        parts, start = [], 0
        for size in sizes:
            parts.append(packed[start : start + size])
            start += size + -size % ALIGN
        decodes, runs, slots, first, last = parts
        return cls(decodes, runs, slots, first, last, packed[start:])


def pack(
    view: AttentionMetadata, job_tokens: int, jobs: tuple[int, int] | None = None, without: Sequence[int] = ()
) -> tuple[np.ndarray, list[int]]:
    """The array, and the sizes that `DeviceMetadata.over` needs to cut it up.

    Spare jobs bring the decodes and the runs up to `jobs`. The sequences in `without` get none.
    """
    starts, ends = view.query_starts[:-1], view.query_starts[1:]
    whole = np.stack([np.arange(len(starts)) * view.block_tables.shape[1], starts, ends], 1)
    whole = np.delete(whole, without, 0) if without else whole
    single = whole[:, 2] - whole[:, 1] == 1
    runs = [
        (table, token, min(token + job_tokens, end))
        for table, start, end in whole[~single].tolist()
        for token in reversed(range(start, end, job_tokens))  # the longest first, so that all end together
    ]
    lists = [whole[single].ravel(), np.ravel(runs)]
    if jobs:
        lists = [np.append(some, np.zeros(3 * n - len(some))) for some, n in zip(lists, jobs, strict=True)]
    parts = [*lists, view.slot_mapping, view.key_starts, view.key_ends]
    spaced = [piece for part in parts for piece in (part, np.zeros(-len(part) % ALIGN))]
    packed = np.concatenate([*spaced, view.block_tables.ravel()], dtype=np.int32, casting="unsafe")
    return packed, [len(part) for part in parts]


def upload_metadata(
    backend: Backend, view: AttentionMetadata, job_tokens: int, whole: Sequence[int] = ()
) -> DeviceMetadata:
    """`whole` are the sequences to leave to a library's kernel."""
    packed, sizes = pack(view, job_tokens, without=whole)
    runs = []
    for sequence in whole:
        start, end = view.query_starts[sequence : sequence + 2].tolist()
        places = np.arange(view.key_starts[start], view.key_ends[end - 1])
        slots = view.block_tables[sequence, places // BLOCK_TOKENS] * BLOCK_TOKENS + places % BLOCK_TOKENS
        runs.append(WholeRun(slice(start, end), backend.upload(slots)))
    return replace(DeviceMetadata.over(backend.upload(packed), sizes), whole=runs)


def causal_runs(view: AttentionMetadata, shortest: int) -> list[int]:
    """The sequences of at least `shortest` new tokens, each of which sees just one more key than the last."""
    found = []
    for sequence in np.flatnonzero(np.diff(view.query_starts) >= shortest).tolist():
        own = slice(*view.query_starts[sequence : sequence + 2])
        if not np.diff(view.key_starts[own]).any() and (np.diff(view.key_ends[own]) == 1).all():
            found.append(sequence)
    return found


def one_by_one(view: AttentionMetadata) -> AttentionMetadata:
    """Makes each token a sequence of its own, which shares the table of the one that it came from."""
    starts = np.arange(len(view.slot_mapping) + 1, dtype=np.int32)
    return replace(
        view, query_starts=starts, block_tables=view.block_tables.repeat(np.diff(view.query_starts), 0)
    )


def padded(view: AttentionMetadata, sequences: int) -> AttentionMetadata:
    """Adds one-token sequences that write no slot and see no key, and so need no table."""
    spare = np.zeros(sequences - len(view.block_tables), np.int32)
    return AttentionMetadata(
        np.concatenate(
            [view.query_starts, view.query_starts[-1] + np.arange(1, len(spare) + 1, dtype=np.int32)]
        ),
        view.block_tables,
        np.concatenate([view.slot_mapping, spare - 1]),
        np.concatenate([view.key_starts, spare]),
        np.concatenate([view.key_ends, spare]),
    )
