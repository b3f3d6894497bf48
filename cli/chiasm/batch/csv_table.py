"""Parses a CSV file of results, as a batch wrote it or as a spreadsheet saved it again."""

import codecs
import csv
import io
import itertools
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from chiasm_core.errors import SetupError

Row = list[str]

RESULT_ID, CUT_OFF_MARK = "result_id", "true"
ID = re.compile(r"batch_req_[0-9a-f]{32}")
DELIMITERS = ",;\t|"
MAX_TITLE_ROWS = 100  # rows that a user may add above the header
BOM = codecs.BOM_UTF8  # without it, Excel does not read a file as UTF-8
csv.field_size_limit(2**31 - 1)


def normalize(name: str) -> str:
    return name.strip().casefold().replace(" ", "_")


@dataclass
class Table:
    top: list[Row]  # the header, after any rows that the user put above it
    rows: list[Row]
    delimiter: str = ","
    truncated: str = ""  # the text of a last row that a crash cut short

    @property
    def header(self) -> Row:
        return self.top[-1]

    def column_index(self, column: str) -> int | None:
        if column in self.header:
            return self.header.index(column)
        return next((i for i, name in enumerate(self.header) if normalize(name) == normalize(column)), None)

    def cell(self, row: Row, column: str) -> str:
        index = self.column_index(column)
        return row[index] if index is not None and index < len(row) else ""

    def id_of(self, row: Row) -> str:
        """The row's result id, or "" for a row that the user added."""
        return found[0] if (found := ID.search(self.cell(row, RESULT_ID).lower())) else ""

    def add_column(self, column: str) -> int:
        """Add a column after all others, so that no cell moves, and return its index."""
        width = max(map(len, [self.header, *self.rows]))
        self.header.extend([""] * (width - len(self.header)) + [column])
        for row in self.rows:
            row.extend([""] * (width + 1 - len(row)))
        return width

    def encode(self, rows: Iterable[Row]) -> bytes:
        # Every cell is quoted, since a spreadsheet may split at semicolons as well as at commas.
        csv.writer(text := io.StringIO(), delimiter=self.delimiter, quoting=csv.QUOTE_ALL).writerows(rows)
        return text.getvalue().encode(errors="backslashreplace")


def find_header(text: str) -> tuple[str, int] | None:
    """Find the row with a result_id column, and return the delimiter and that row's index."""
    for delimiter in DELIMITERS:
        rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        for index, row in enumerate(itertools.islice(rows, MAX_TITLE_ROWS)):
            if RESULT_ID in map(normalize, row):
                return delimiter, index
    return None


def is_truncated(raw: str, row: Row, width: int, delimiter: str) -> bool:
    """Whether a crash cut this row short. Some spreadsheets also save the last row with no line break."""
    if raw.endswith(("\r", "\n")):
        return False
    lacks_cells = len(row) < width or raw.endswith(f'"{delimiter}')
    if not (found := ID.search(raw)):
        return lacks_cells
    if f'"{found[0]}"' not in raw:  # a batch quotes every cell, so a spreadsheet saved this row
        return False
    return lacks_cells or row[-1] not in (found[0], CUT_OFF_MARK, "")  # others may end in half of a ""


def split_rows(text: str, delimiter: str, index: int) -> tuple[list[Row], str]:
    """Return the complete rows, and the text after them. `index` is that of the header row."""
    lines = io.StringIO(text, newline="").readlines()
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows: list[Row] = []
    used = 0
    with suppress(csv.Error):  # such as a quote that never closes
        for row in reader:
            raw = "".join(lines[used : reader.line_num])
            if len(rows) > index and is_truncated(raw, row, len(rows[index]), delimiter):
                break
            rows.append(row)
            used = reader.line_num
    return rows, "".join(lines[used:])


def read_table(path: Path) -> Table | None:
    """Parse a results file. Return None if it is missing or empty."""

    def unusable(fault: str, advice: str) -> SetupError:
        return SetupError(f"{path} {fault}, so it is left alone. {advice}, or give another --out.")

    try:
        # An incremental decoder holds back a last character that an interruption cut in two.
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(path.read_bytes())
    except FileNotFoundError:
        return None
    except UnicodeError:
        raise unusable("is not UTF-8", 'Save it as "CSV UTF-8"') from None
    if not text.strip():
        return None
    if not (found := find_header(text)):
        raise unusable(f"has no {RESULT_ID} column to tell what is done", "Put that column back")
    delimiter, index = found
    rows, rest = split_rows(text, delimiter, index)
    if len(rows) <= index or re.search(ID.pattern + r".*[\r\n]", rest):
        raise unusable(f"has a stray quote in row {len(rows) + 1}", "Correct that row")
    return Table(rows[: index + 1], rows[index + 1 :], delimiter, rest)
