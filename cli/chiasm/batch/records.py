"""Results as JSONL, in OpenAI's batch output format."""

import json
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from chiasm.batch.answers import cut_off
from chiasm.batch.jobs import CHAT, RESPONSES, Flaw, Job
from chiasm.batch.ledger import Ledger, append, json_line, rewrite
from chiasm.client import Json
from chiasm_core.errors import SetupError

OPENING = b'{"id": "batch_req_'


def result_in(line: bytes) -> tuple[str, str, bool] | None:
    """Its id, its custom_id, and whether its answer was cut off."""
    try:
        record = json.loads(line)
        succeeded = record["response"]["status_code"] == 200 and not record["error"]
        body = record["response"].get("body")
        incomplete = bool(body and cut_off(CHAT if "choices" in body else RESPONSES, body))
        return (str(record["id"]), str(record["custom_id"]), incomplete) if succeeded else None
    except (ValueError, LookupError, TypeError, AttributeError):
        return None


def holds_records(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(OPENING)) == OPENING
    except OSError:
        return False


class Records(Ledger):
    def __init__(self, results: Path) -> None:
        super().__init__(results, ".jsonl")

    def _keep(self, job: Job, record: Json) -> None:
        append(self.results, json_line(record))

    def _move(self, ids: Collection[str]) -> None:
        def lines(moved: bool) -> Iterator[bytes]:
            with self.results.open("rb") as file:
                yield from (line for line in file if ((result_in(line) or [""])[0] in ids) == moved)

        append(self.old, b"".join(lines(moved=True)), self.mode)
        rewrite(self.results, lines(moved=False))

    def _recover(self, jobs: Iterable[Job | Flaw]) -> None:
        with self.results.open("a+b") as file:
            file.seek(0)
            line = b"\n"
            for number, line in enumerate(file, 1):
                if result := result_in(line):
                    self.done[result[0]] = result[1]
                    if result[2]:
                        self.cut_off.add(result[0])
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
