"""A CSV file of results, as a batch wrote it or as a spreadsheet has saved it again."""

import codecs
import csv
import io
import itertools
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from chiasm.batch.cells import RESULT_ID
from chiasm_core.errors import SetupError

Row = list[str]

ID = re.compile(r"batch_req_[0-9a-f]{32}")
DELIMITERS = ",;\t|"
TITLE_ROWS = 100  # above the header, at most
MARK = "\ufeff"  # without it, Excel does not take a file for UTF-8
csv.field_size_limit(2**31 - 1)


def loose(name: str) -> str:
    return name.strip().casefold().replace(" ", "_")


@dataclass
class Table:
    top: list[Row]  # the header, after any rows that the user put above it
    rows: list[Row]
    delimiter: str = ","
    torn: str = ""  # a last row that an interruption cut short

    @property
    def header(self) -> Row:
        return self.top[-1]

    def place(self, column: str) -> int | None:
        if column in self.header:
            return self.header.index(column)
        return next((i for i, name in enumerate(self.header) if loose(name) == loose(column)), None)

    def cell(self, row: Row, column: str) -> str:
        place = self.place(column)
        return row[place] if place is not None and place < len(row) else ""

    def id_of(self, row: Row) -> str:
        """Empty for a row that the user added."""
        return found[0] if (found := ID.search(self.cell(row, RESULT_ID).lower())) else ""

    def add_column(self, column: str) -> int:
        """Gives its place, which is the last, so that no cell moves."""
        width = max(map(len, [self.header, *self.rows]))
        self.header.extend([""] * (width - len(self.header)) + [column])
        for row in self.rows:
            row.extend([""] * (width + 1 - len(row)))
        return width

    def lines(self, rows: Iterable[Row]) -> bytes:
        # Every cell is quoted, since a spreadsheet may split at semicolons as well as at commas.
        csv.writer(text := io.StringIO(), delimiter=self.delimiter, quoting=csv.QUOTE_ALL).writerows(rows)
        return text.getvalue().encode(errors="backslashreplace")

    def whole(self) -> bytes:
        return MARK.encode() + self.lines([*self.top, *self.rows])


def find_header(text: str) -> tuple[str, int] | None:
    """The delimiter, and the header's place among the rows."""
    for delimiter in DELIMITERS:
        rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        for place, row in enumerate(itertools.islice(rows, TITLE_ROWS)):
            if RESULT_ID in map(loose, row):
                return delimiter, place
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
    return lacks_cells or row[-1] not in (found[0], "true", "")  # other cells may end inside a doubled quote


def split_rows(text: str, delimiter: str, place: int) -> tuple[list[Row], str]:
    """The whole rows, and the text after them. `place` is the header's."""
    lines = io.StringIO(text, newline="").readlines()
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows: list[Row] = []
    used = 0
    with suppress(csv.Error):  # such as a quote that never closes
        for row in reader:
            raw = "".join(lines[used : reader.line_num])
            if len(rows) > place and is_truncated(raw, row, len(rows[place]), delimiter):
                break
            rows.append(row)
            used = reader.line_num
    return rows, "".join(lines[used:])


def read_table(path: Path) -> Table | None:
    """None if there is nothing in the file."""

    def refused(fault: str, advice: str) -> SetupError:
        return SetupError(f"{path} {fault}, so it is left alone. {advice}, or give another --out.")

    try:
        # An incremental decoder holds back a last character that an interruption cut in two.
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(path.read_bytes())
    except FileNotFoundError:
        return None
    except UnicodeError:
        raise refused("is not UTF-8", 'Save it as "CSV UTF-8"') from None
    if not text.strip():
        return None
    if not (found := find_header(text)):
        raise refused(f"has no {RESULT_ID} column to tell what is done", "Put that column back")
    delimiter, place = found
    rows, rest = split_rows(text, delimiter, place)
    if len(rows) <= place or re.search(ID.pattern + r".*[\r\n]", rest):
        raise refused(f"has a stray quote in row {len(rows) + 1}", "Mend that row")
    return Table(rows[: place + 1], rows[place + 1 :], delimiter, rest)
