"""The state of batches, in the store of uploaded files. docs/batches.md describes the stored format.

An object store has no locks and no appends, so nothing here needs either. Every write replaces one whole
object, and the gateway that runs a batch is the one whose lease has the highest name.
"""

import hashlib
import os
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from chiasm_gateway.media.files import Files

T = TypeVar("T")
FORMAT = "batches/v1"
ID = re.compile(r"batch_[0-9a-f]{32}")  # the time, so that ids sort by age, then random digits

Outcome = Literal["completed", "cancelled", "expired", "failed"]


@dataclass(frozen=True)
class Progress:
    completed: int = 0
    failed: int = 0


@dataclass(frozen=True)
class Ending:
    status: Outcome
    at: int
    progress: Progress
    usage: dict[str, Any]
    output_file_id: str | None
    error_file_id: str | None
    cancelling_at: int | None
    error: dict[str, str] | None  # why the batch as a whole has failed


@dataclass(frozen=True)
class Batch:
    id: str
    owner: str  # see `owner_of`
    endpoint: str
    input_file_id: str
    created_at: int
    expires_at: int
    total: int  # of lines that are not blank
    default_model: str  # for the lines that name none
    fingerprints: dict[str, str]  # of the models that its lines name, by name
    metadata: dict[str, str] | None = None
    output_lifetime: int | None = None
    ending: Ending | None = None


@dataclass(frozen=True)
class Lease:
    """Its holder writes it again with a new `beat` every few seconds. No clocks are compared."""

    progress: Progress = Progress()
    is_released: bool = False
    beat: str = field(default_factory=lambda: secrets.token_hex(8))


@dataclass(frozen=True)
class Result:
    line: int
    succeeded: bool
    record: msgspec.Raw  # its line of the output or the error file


@dataclass(frozen=True)
class Activity:
    """The part of an unfinished batch's state that changes."""

    lease_name: str  # the highest, or empty if no gateway has taken the batch yet
    lease: Lease | None
    cancelling_at: int | None

    def next_lease_name(self) -> str:
        number = int(self.lease_name.split("-")[1]) + 1 if self.lease_name else 1
        return f"lease-{number:08}-{secrets.token_hex(8)}"


def owner_of(tenant: str) -> str:
    return hashlib.sha256(tenant.encode()).hexdigest()


def new_batch_id() -> str:
    return f"batch_{time.time_ns() // 1000:014x}{secrets.token_hex(9)}"


class BatchStore:
    """Its methods block, so call them through `Files.call`."""

    def __init__(self, files: Files) -> None:
        self.fs = files.fs
        self.is_local = files.is_local
        self.root = f"{files.root.rstrip('/')}/{FORMAT}"

    def create(self, batch: Batch) -> None:
        if self.is_local:
            Path(self.root).mkdir(0o700, parents=True, exist_ok=True)
        self._write(f"{self._folder(batch.owner, batch.id)}/batch", msgspec.json.encode(batch))

    def find(self, owner: str, batch_id: str) -> Batch | None:
        if not ID.fullmatch(batch_id):
            return None
        ended = f"{self.root}/ended/{owner}/{batch_id}"
        for path in (ended, f"{self._folder(owner, batch_id)}/batch", ended):  # it may end meanwhile
            if batch := self._read(path, Batch):
                return batch
        return None

    def active(self) -> list[tuple[str, str]]:
        """The owner and the id of each unfinished batch, oldest first."""
        names = [name.partition("-") for name in self._names(f"{self.root}/active")]
        return sorted(((owner, name) for owner, _, name in names if ID.fullmatch(name)), key=lambda x: x[1])

    def ids(self, owner: str) -> list[str]:
        """An owner's batches, newest first."""
        active = {batch_id for batch_owner, batch_id in self.active() if batch_owner == owner}
        return sorted(active.union(filter(ID.fullmatch, self._names(f"{self.root}/ended/{owner}"))))[::-1]

    def activity(self, batch: Batch) -> Activity:
        names = self._names(folder := self._folder(batch.owner, batch.id))
        lease_name = max((name for name in names if name.startswith("lease-")), default="")
        lease = self._read(f"{folder}/{lease_name}", Lease) if lease_name else None
        return Activity(lease_name, lease, self._read(f"{folder}/cancel", int) if "cancel" in names else None)

    def write_lease(self, batch: Batch, name: str, lease: Lease) -> None:
        self._write(f"{self._folder(batch.owner, batch.id)}/{name}", msgspec.json.encode(lease))

    def cancel(self, batch: Batch) -> None:
        self._write(f"{self._folder(batch.owner, batch.id)}/cancel", b"%d" % time.time())

    def add_results(self, batch: Batch, name: str, results: list[Result]) -> None:
        self._write(f"{self._folder(batch.owner, batch.id)}/results/{name}", msgspec.json.encode(results))

    def results(self, batch: Batch) -> Iterator[Result]:
        folder = f"{self._folder(batch.owner, batch.id)}/results"
        for name in sorted(self._names(folder)):
            yield from self._read(f"{folder}/{name}", list[Result]) or []

    def end(self, batch: Batch) -> None:
        self._write(f"{self.root}/ended/{batch.owner}/{batch.id}", msgspec.json.encode(batch))
        self.remove_work(batch)

    def remove_work(self, batch: Batch) -> None:
        with suppress(FileNotFoundError):  # another gateway has removed it
            self.fs.rm(self._folder(batch.owner, batch.id), recursive=True)

    def _folder(self, owner: str, batch_id: str) -> str:
        return f"{self.root}/active/{owner}-{batch_id}"

    def _names(self, folder: str) -> list[str]:
        try:
            paths = self.fs.ls(folder, detail=False)
        except FileNotFoundError:
            return []
        return [path.rstrip("/").rpartition("/")[2] for path in paths if not path.endswith(".partial")]

    def _read(self, path: str, kind: type[T]) -> T | None:
        try:
            return msgspec.json.decode(self.fs.cat_file(path), type=kind)
        except FileNotFoundError:
            return None

    def _write(self, path: str, data: bytes) -> None:
        """A reader sees all of `data` or none of it, which an object store ensures by itself."""
        if not self.is_local:
            self.fs.pipe_file(path, data)
            return
        partial = Path(f"{path}.{secrets.token_hex(4)}.partial")
        partial.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
