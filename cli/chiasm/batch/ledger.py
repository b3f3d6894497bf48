"""The files that a batch writes. The results are the only record of what is done."""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from chiasm.client import Json
from chiasm_core.errors import SetupError

OPENING = b'{"id": "batch_req_'


def result_in(line: bytes) -> tuple[str, str] | None:
    """Its custom_id and id."""
    try:
        record = json.loads(line)
        succeeded = record["response"]["status_code"] == 200 and not record["error"]
        return (str(record["custom_id"]), record["id"]) if succeeded else None
    except (ValueError, LookupError, TypeError):
        return None


def append(path: Path, data: bytes) -> None:
    with path.open("ab") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


class Ledger:
    def __init__(self, results: Path) -> None:
        self.results = results
        stem = results.name.removesuffix(".jsonl")
        self.errors, self.old = (results.with_name(f"{stem}.{kind}.jsonl") for kind in ("errors", "old"))
        self.done: dict[str, str] = {}  # custom_id: the id of its result

    @contextmanager
    def opened(self) -> Iterator[None]:
        try:
            with FileLock(f"{self.results}.lock", blocking=False):
                self._recover()
                yield
        except Timeout:
            raise SetupError(f"Another `chiasm batch` is writing {self.results}.") from None
        except OSError as error:
            raise SetupError(
                f"--out: cannot write {error.filename or self.results}: {error.strerror}."
            ) from None

    def add(self, record: Json) -> None:
        append(self.errors if record["error"] else self.results, json.dumps(record).encode() + b"\n")

    def move_aside(self, names: Collection[str]) -> None:
        """The old file is written first, so that a crash may copy a result but never loses one."""
        draft = self.results.with_name(f"{self.results.name}.part")
        with self.results.open("rb") as lines, self.old.open("ab") as old, draft.open("wb") as kept:
            for line in lines:
                (old if (result := result_in(line)) and result[0] in names else kept).write(line)
            for file in (old, kept):
                file.flush()
                os.fsync(file.fileno())
        draft.replace(self.results)
        self.done = {name: result for name, result in self.done.items() if name not in names}

    def _recover(self) -> None:
        """Reads what is done, and drops a last line that an interruption tore."""
        with self.results.open("a+b") as file:
            file.seek(0)
            line = b"\n"
            for number, line in enumerate(file, 1):
                if result := result_in(line):
                    self.done[result[0]] = result[1]
                elif not line.endswith(b"\n") and OPENING.startswith(line.rstrip(b"\0")[: len(OPENING)]):
                    file.truncate(file.tell() - len(line))
                    return
                elif line.strip():
                    raise SetupError(
                        f"Line {number} of {self.results} is not a result of `chiasm batch`, so the file is "
                        "left alone. Remove that line, or give another --out."
                    )
            if not line.endswith(b"\n"):
                file.write(b"\n")
