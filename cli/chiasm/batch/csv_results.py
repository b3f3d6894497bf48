"""Results as a CSV file. A row is identified by its result_id, so users may sort, correct and annotate it."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from chiasm.batch.csv_table import BOM, CUT_OFF_MARK, RESULT_ID, Row, Table, read_table
from chiasm.batch.jobs import InvalidJob, Job, page_id
from chiasm.batch.results import ResultsFile, StoredResult, cut_off_reason, search_results
from chiasm.batch.schemas import field_paths
from chiasm.client import Json

ANSWER, TOOL_CALLS, CUT_OFF = "answer", "tool_calls", "cut_off"
RESERVED_COLUMNS = ("", "file", "page", "custom_id", TOOL_CALLS, CUT_OFF, RESULT_ID)
# Some spreadsheets skip leading spaces, and some also start a formula at the full-width signs.
FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
NEGATIVE_NUMBER = re.compile(r"-\d[\d.,]*")


def to_cell(value: Any) -> str:
    """Spell a value for a cell. A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value, ensure_ascii=False)
    return f"'{value}" if FORMULA.match(value) and not NEGATIVE_NUMBER.fullmatch(value) else value


def column_name(path: tuple[str, ...]) -> str:
    name = ".".join(path)
    return to_cell(f"{ANSWER}.{name}" if name.strip().casefold() in RESERVED_COLUMNS else name)


def answer_cells(text: str, schema: Json | None) -> dict[str, str]:
    """A cell for each of the schema's fields. Text that is not JSON, as when it is cut off, is one cell."""
    objects = {path[:end] for path in field_paths(schema) for end in range(len(path))}

    def cells(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, str]]:
        if isinstance(value, dict) and path in objects:
            for name, inner in value.items():
                yield from cells(inner, (*path, name))
        else:
            yield column_name(path) if path else ANSWER, to_cell(value)

    try:
        return dict(cells(text.strip() if schema is None else json.loads(text), ()))
    except (ValueError, RecursionError):
        return {ANSWER: to_cell(text.strip())}


def texts_and_calls(body: Json) -> tuple[list[str], list[Json]]:
    """The text of each choice, and the tool calls, of a completion or a Responses API response."""
    if (found := search_results(body)) is not None:
        return [json.dumps(found, ensure_ascii=False)], []
    if "choices" in body:
        messages = [choice.get("message") or {"content": choice.get("text")} for choice in body["choices"]]
        calls = [call.get("function") for message in messages for call in message.get("tool_calls") or []]
        return [message.get("content") or message.get("refusal") or "" for message in messages], calls
    items = body.get("output") or []
    parts = [part for item in items if item["type"] == "message" for part in item["content"]]
    calls = [item for item in items if item["type"].endswith("_call")]
    return ["".join(part.get("text") or part.get("refusal") or "" for part in parts)], calls


def result_cells(job: Job, record: Json) -> dict[str, str]:
    """The non-empty cells of a result's row, by column."""
    texts, calls = texts_and_calls(body := record["response"]["body"])
    cells = {name: to_cell(label) for name, label in job.labels.items()}
    cells |= answer_cells(texts[0], job.schema) if len(texts) == 1 else {ANSWER: to_cell(texts)}
    cells |= {TOOL_CALLS: to_cell(calls or None), CUT_OFF: CUT_OFF_MARK if cut_off_reason(body) else ""}
    return {name: cell for name, cell in cells.items() if cell} | {RESULT_ID: record["id"]}


class CsvResults(ResultsFile):
    def __init__(self, path: Path, suffix: str) -> None:
        super().__init__(path, suffix)
        self.columns: dict[str, None] = {}  # the label and answer columns that the jobs need, in order
        self.input_order: dict[str, int] = {}  # by custom_id
        self.added: dict[str, int] = {}  # the input order of this run's results, by result id
        self.table = Table([[]], [])
        self.written: tuple[int, int] | None = None  # the file's mtime and size after this run's last write

    def load(self, jobs: Iterable[Job | InvalidJob]) -> dict[str, StoredResult]:
        schema, fields = None, [ANSWER]
        for job in jobs:
            if isinstance(job, Job):
                if job.schema != schema:
                    schema, fields = job.schema, [*map(column_name, field_paths(job.schema))] or [ANSWER]
                self.columns |= dict.fromkeys([*job.labels, *fields])
                self.input_order[job.custom_id] = len(self.input_order)
        table = self._current_table()
        return {table.id_of(row): self._parse_row(row) for row in table.rows if table.id_of(row)}

    def add(self, job: Job, record: Json) -> None:
        table, cells = self._current_table(), result_cells(job, record)
        width, row = len(table.header), [""] * len(table.header)
        for column, cell in cells.items():
            index = table.column_index(column)
            if index is None or (table.header[index] != column and table.header[index] in cells):
                index = table.add_column(column)
                row += [""] * (index + 1 - len(row))
            row[index] = cell
        table.rows.append(row)
        self.added[record["id"]] = self.input_order.get(job.custom_id, 0)
        if self.written and len(row) == width:
            self._append(self.path, table.encode([row]))
            self.written = self._stat()
        else:
            self._save()

    def move_to_old(self, ids: Collection[str]) -> None:
        table = self._current_table()
        self._append_to_old([row for row in table.rows if table.id_of(row) in ids])
        table.rows = [row for row in table.rows if table.id_of(row) not in ids]
        self._save()

    def finish(self) -> None:
        """Sort this run's rows, which were appended as they finished, into the input's order."""
        table = self._current_table()
        ours = [row for row in table.rows if table.id_of(row) in self.added]
        ours.sort(key=lambda row: self.added[table.id_of(row)], reverse=True)
        rows = [ours.pop() if table.id_of(row) in self.added else row for row in table.rows]
        if rows != table.rows:
            table.rows = rows
            self._save()

    def _parse_row(self, row: Row) -> StoredResult:
        table = self.table
        name = table.cell(row, "custom_id") or table.cell(row, "file")
        name = name if name in self.input_order else name.removeprefix("'")
        paged = page_id(name, table.cell(row, "page").strip())
        index = table.column_index(CUT_OFF)
        is_own_column = index is not None and table.header[index] not in self.columns  # not a schema's field
        cut_off = is_own_column and table.cell(row, CUT_OFF).strip().lower() not in ("", "false")
        return StoredResult(paged if paged in self.input_order else name, cut_off)

    def _current_table(self) -> Table:
        """Read the file again unless it is as this run wrote it: a spreadsheet may save it at any time."""
        if not self.written or self.written != self._stat():
            self.table = read_table(self.path) or Table([[*self.columns, RESULT_ID]], [])
            self.written = None
        return self.table

    def _save(self) -> None:
        if self.table.truncated:
            self._append_to_old([[self.table.truncated]])
            self.table.truncated = ""
        self._replace([BOM, self.table.encode([*self.table.top, *self.table.rows])])
        self.written = self._stat()

    def _append_to_old(self, rows: list[Row]) -> None:
        start = b"" if self.old_path.exists() else BOM
        self._append(self.old_path, start + self.table.encode([self.table.header, *rows]))

    def _stat(self) -> tuple[int, int] | None:
        return ((info := self.path.stat()).st_mtime_ns, info.st_size) if self.path.exists() else None
