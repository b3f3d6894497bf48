"""The files that a batch writes. The results are the only record of what is done."""

import json
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from chiasm.batch.jobs import Flaw, Job
from chiasm.client import Json
from chiasm_core.errors import SetupError


def append(path: Path, data: bytes, mode: int = 0o666) -> None:
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def rewrite(path: Path, pieces: Iterable[bytes]) -> None:
    """Replace a file atomically, and keep its mode and group."""
    path = path.resolve()
    draft, old = path.with_name(f"{path.name}.part"), path.stat() if path.exists() else None
    draft.unlink(missing_ok=True)
    draft.touch(0o600 if old else 0o666)
    with draft.open("wb") as file:
        if old:
            with suppress(PermissionError):  # if the group cannot be kept, the file stays private
                os.fchown(file.fileno(), -1, old.st_gid)
                os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def json_line(record: Json) -> bytes:
    return json.dumps(record).encode() + b"\n"


class Ledger(ABC):
    def __init__(self, results: Path, suffix: str) -> None:
        self.results = results
        stem = results.name.removesuffix(suffix)
        self.errors = results.with_name(f"{stem}.errors.jsonl")
        self.old = results.with_name(f"{stem}.old{suffix}")
        self.done: dict[str, str] = {}  # a result's id: its custom_id
        self.cut_off: set[str] = set()  # the ids of the results whose answers are incomplete
        self.mode = 0o666  # for the errors and old files, which are no more readable than the results
        for path in filter(Path.exists, (results, self.errors)):
            self.mode &= path.stat().st_mode

    @contextmanager
    def opened(self, jobs: Iterable[Job | Flaw]) -> Iterator[None]:
        try:
            with FileLock(f"{self.results}.lock", blocking=False):
                self._recover(jobs)
                yield
        except Timeout:
            raise SetupError(f"Another `chiasm batch` is writing {self.results}.") from None
        except OSError as error:
            raise SetupError(
                f"--out: cannot write {error.filename or self.results}: {error.strerror}."
            ) from None

    def add(self, job: Job | Flaw, record: Json) -> None:
        if isinstance(job, Flaw) or record["error"]:
            append(self.errors, json_line(record), self.mode)
        else:
            self._keep(job, record)

    def move_aside(self, ids: Collection[str]) -> None:
        self._move(ids)
        self.done = {result: name for result, name in self.done.items() if result not in ids}

    def finish(self) -> None:  # noqa: B027
        """Every job has been tried."""

    @abstractmethod
    def _recover(self, jobs: Iterable[Job | Flaw]) -> None:
        """Reads what is done, and mends an end that an interruption tore."""

    @abstractmethod
    def _keep(self, job: Job, record: Json) -> None: ...

    @abstractmethod
    def _move(self, ids: Collection[str]) -> None:
        """Writes the old file first, so that a crash may copy a result but never loses one."""
