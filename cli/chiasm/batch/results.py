"""A batch's results file, which is the only record of what is done, and its JSONL format."""

import json
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout

from chiasm.batch.jobs import InvalidJob, Job
from chiasm.client import Json
from chiasm_core.errors import SetupError

COMPLETE_REASONS = ("stop", "tool_calls", "function_call", "completed")
RECORD_START = b'{"id": "batch_req_'


class StoredResult(NamedTuple):
    custom_id: str
    cut_off: bool


def search_results(body: Json) -> Any:
    """The vectors or the scores in a reply, or None if it is generated text."""
    return next((body[key] for key in ("data", "results", "embeddings") if key in body), None)


def cut_off_reason(body: Json) -> str | None:
    """Why a completion or a Responses API response ended early, or None if it is complete."""
    if search_results(body) is not None:
        return None
    if "choices" in body:
        reasons = [choice["finish_reason"] for choice in body["choices"]] or ["no choices"]
    else:
        reasons = [(body.get("incomplete_details") or {}).get("reason") or body["status"]]
    return next((str(reason) for reason in reasons if reason not in COMPLETE_REASONS), None)


class ResultsFile(ABC):
    """Successes go to `path`, failures to `errors_path`, and results that are redone to `old_path`."""

    def __init__(self, path: Path, suffix: str) -> None:
        self.path, stem = path, path.name.removesuffix(suffix)
        self.errors_path = path.with_name(f"{stem}.errors.jsonl")
        self.old_path = path.with_name(f"{stem}.old{suffix}")
        self.mode = 0o666  # for new files, which must not be more readable than those of an earlier run
        for existing in filter(Path.exists, (path, self.errors_path)):
            self.mode &= existing.stat().st_mode

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            with FileLock(f"{self.path}.lock", blocking=False):
                yield
        except Timeout:
            raise SetupError(f"Another `chiasm batch` is writing {self.path}.") from None
        except OSError as error:
            path = error.filename or self.path
            raise SetupError(f"--out: cannot write {path}: {error.strerror}.") from None

    @abstractmethod
    def load(self, jobs: Iterable[Job | InvalidJob]) -> dict[str, StoredResult]:
        """Read the stored results, by id. A last record that a crash truncated does not count."""

    @abstractmethod
    def add(self, job: Job, record: Json) -> None: ...

    @abstractmethod
    def move_to_old(self, ids: Collection[str]) -> None:
        """Write the old file first, so that a crash may duplicate a result but never loses one."""

    def finish(self) -> None:  # noqa: B027
        """Called when every job has been tried."""

    def append_record(self, path: Path, record: Json) -> None:
        self._append(path, json.dumps(record).encode() + b"\n")

    def _append(self, path: Path, data: bytes) -> None:
        with open(path, "ab", opener=lambda name, flags: os.open(name, flags, self.mode)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    def _replace(self, chunks: Iterable[bytes]) -> None:
        """Replace the results atomically, and keep the file's mode and group."""
        path = self.path.resolve()
        draft, old = path.with_name(f"{path.name}.part"), path.stat() if path.exists() else None
        draft.unlink(missing_ok=True)
        draft.touch(0o600 if old else self.mode)
        with draft.open("wb") as file:
            if old:
                with suppress(PermissionError):  # if the group cannot be kept, the file stays private
                    os.fchown(file.fileno(), -1, old.st_gid)
                    os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def parse_record(line: bytes) -> dict[str, StoredResult]:
    """The successful result on a JSONL line, by its id, or nothing."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        record = json.loads(line)
        if record["response"]["status_code"] == 200 and not record["error"]:
            cut_off = bool((body := record["response"].get("body")) and cut_off_reason(body))
            return {str(record["id"]): StoredResult(str(record["custom_id"]), cut_off)}
    return {}


def holds_jsonl_results(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(RECORD_START)) == RECORD_START
    return False


class JsonlResults(ResultsFile):
    """Results in OpenAI's batch output format, in the order in which they finished."""

    def load(self, jobs: Iterable[Job | InvalidJob]) -> dict[str, StoredResult]:
        stored: dict[str, StoredResult] = {}
        with self.path.open("a+b") as file:
            file.seek(0)
            for number, line in enumerate(file, 1):
                stored |= (result := parse_record(line))
                unterminated, start = not line.endswith(b"\n"), line.rstrip(b"\0")[: len(RECORD_START)]
                if unterminated and not result and RECORD_START.startswith(start):
                    file.truncate(file.tell() - len(line))
                elif line.strip() and not result:
                    raise SetupError(
                        f"Line {number} of {self.path} is not a result of `chiasm batch`, so the file is "
                        "left alone. Remove that line, or give another --out."
                    )
                elif unterminated:
                    file.write(b"\n")
        return stored

    def add(self, job: Job, record: Json) -> None:
        self.append_record(self.path, record)

    def move_to_old(self, ids: Collection[str]) -> None:
        def lines(moved: bool) -> Iterator[bytes]:
            with self.path.open("rb") as file:
                yield from (line for line in file if any(key in ids for key in parse_record(line)) == moved)

        self._append(self.old_path, b"".join(lines(moved=True)))
        self._replace(lines(moved=False))
