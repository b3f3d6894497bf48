"""Results as a spreadsheet. A row is known by its result_id, so users may sort, correct and annotate it."""

from collections.abc import Collection, Iterable
from pathlib import Path

from chiasm.batch.cells import CUT_OFF, columns_for, row_for
from chiasm.batch.jobs import Flaw, Job, page_id
from chiasm.batch.ledger import Ledger, append, rewrite
from chiasm.batch.tables import MARK, Row, Table, read_table
from chiasm.client import Json


class Sheet(Ledger):
    def __init__(self, results: Path) -> None:
        super().__init__(results, results.suffix)
        self.columns: list[str] = []  # of a new file
        self.ranks: dict[str, int] = {}  # a custom_id: its place in the input
        self.added: dict[str, int] = {}  # the id of a result of this run: its rank
        self.table = Table([[]], [])
        self.written: tuple[int, int] | None = None  # the file's time and size when this run last wrote it

    def finish(self) -> None:
        """Puts this run's rows, which came as they were ready, in the order of the input."""
        table = self._current()
        places = [place for place, row in enumerate(table.rows) if table.id_of(row) in self.added]
        rows = sorted((table.rows[place] for place in places), key=lambda row: self.added[table.id_of(row)])
        if rows != [table.rows[place] for place in places]:
            for place, row in zip(places, rows, strict=True):
                table.rows[place] = row
            self._save()

    def _recover(self, jobs: Iterable[Job | Flaw]) -> None:
        def ranked() -> Iterable[Job]:
            for job in jobs:
                if isinstance(job, Job):
                    self.ranks[job.custom_id] = len(self.ranks)
                    yield job

        self.columns = columns_for(ranked())
        table = self._current()
        self.done = {table.id_of(row): self._name_of(row) for row in table.rows if table.id_of(row)}
        column = table.place(CUT_OFF)
        if column is not None and table.header[column] not in self.columns:  # not a field named "cut off"
            marks = {table.id_of(row): table.cell(row, CUT_OFF).strip().lower() for row in table.rows}
            self.cut_off = {result for result, mark in marks.items() if mark not in ("", "false")}

    def _keep(self, job: Job, record: Json) -> None:
        table, cells = self._current(), row_for(job, record)
        width, row = len(table.header), [""] * len(table.header)
        for column, cell in cells.items():
            place = table.place(column)
            if place is None or (table.header[place] != column and table.header[place] in cells):
                place = table.add_column(column)
                row += [""] * (place + 1 - len(row))
            row[place] = cell
        table.rows.append(row)
        self.added[record["id"]] = self.ranks.get(job.custom_id, 0)
        if self.written and len(row) == width:
            append(self.results, table.lines([row]))
            self.written = self._stamp()
        else:
            self._save()

    def _move(self, ids: Collection[str]) -> None:
        table = self._current()
        self._put_aside(table.lines(row for row in table.rows if table.id_of(row) in ids))
        table.rows = [row for row in table.rows if table.id_of(row) not in ids]
        self._save()

    def _name_of(self, row: Row) -> str:
        name = self.table.cell(row, "custom_id") or self.table.cell(row, "file")
        name = name if name in self.ranks else name.removeprefix("'")
        paged = page_id(name, self.table.cell(row, "page").strip())
        return paged if paged in self.ranks else name

    def _current(self) -> Table:
        """Reads the file, unless it is as this run wrote it: a spreadsheet may save it at any time."""
        if not self.written or self.written != self._stamp():
            self.table = read_table(self.results) or Table([self.columns.copy()], [])
            self.written = None
        return self.table

    def _save(self) -> None:
        if self.table.torn:
            self._put_aside(self.table.lines([[self.table.torn]]))
            self.table.torn = ""
        rewrite(self.results, [self.table.whole()])
        self.written = self._stamp()

    def _put_aside(self, lines: bytes) -> None:
        mark = b"" if self.old.exists() else MARK.encode()
        append(self.old, mark + self.table.lines([self.table.header]) + lines, self.mode)

    def _stamp(self) -> tuple[int, int] | None:
        if not self.results.exists():
            return None
        facts = self.results.stat()
        return facts.st_mtime_ns, facts.st_size
