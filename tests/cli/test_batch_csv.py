"""`chiasm batch --out x.csv`."""

import csv
import io
import json
import threading

import pytest

from tests.support.batches import asked, echo, line, records
from tests.support.requests import noise

SHOP = {"type": "object", "properties": {"name": {"type": "string"}, "city": {"type": "string"}}}
FIELDS = {"shop": {"$ref": "#/$defs/Shop"}, "total": {"type": "number"}, "items": {"type": "array"}}
RECEIPT = {"type": "object", "properties": FIELDS | {"file": {"type": "string"}}, "$defs": {"Shop": SHOP}}


def says(text, finish="stop"):
    return lambda _: (200, {"choices": [{"message": {"content": text}, "finish_reason": finish}]})


def read(path, delimiter=","):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=delimiter))


def written(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


@pytest.fixture
def sheet(tmp_path):
    return tmp_path / "answers.csv"


@pytest.fixture
def receipts(batch, folder, sheet, tmp_path):
    (schema := tmp_path / "schema.json").write_text(json.dumps(RECEIPT))
    flags = ["--prompt", "Read it.", "--json-schema", schema, "--out", sheet]
    return lambda *more: batch.run(*flags, *more, source=folder)


def test_each_field_of_the_schema_has_a_column(batch, receipts, sheet):
    shop = {"name": 'Café "Süd",\nBar', "city": None}
    batch.server.reply = says(json.dumps({"total": -1.5, "shop": shop, "items": ["é", 2], "file": "own"}))
    assert receipts()[0] == 0
    header, row = read(sheet)
    assert header == ["file", "shop.name", "shop.city", "total", "items", "answer.file", "result_id"]
    assert row[:-1] == ["a.png", shop["name"], "", "-1.5", '["é", 2]', "own"]
    assert sheet.read_bytes().startswith("\ufeff".encode())


def test_no_csv_cell_is_a_spreadsheet_formula(batch, sheet):
    formulas = ["=1+1", "+cmd", "-2+3", "@SUM(A1)", "\uff1dA1"]
    batch.input.write_text("".join(map(line, [*formulas, "-12.50", "a=b"])))
    assert [batch.run("--out", sheet)[0] for _ in range(2)] == [0, 0]
    cells = [*(f"'{formula}" for formula in formulas), "-12.50", "a=b"]
    assert [row[:2] for row in read(sheet)] == [["custom_id", "answer"], *([cell, cell] for cell in cells)]
    assert len(batch.server.seen) == 7


def test_rows_are_in_input_order_whatever_order_they_finish_in(batch, sheet):
    last_is_out = threading.Event()

    def reply(body):
        if asked(body) == "a":
            last_is_out.wait(60)
        if asked(body) == "c":  # it leaves only once b's row is written
            last_is_out.set()
        return echo(body)

    batch.server.reply = reply
    batch.run("--out", sheet, "--concurrency", 2)
    assert [row[0] for row in read(sheet)[1:]] == ["a", "b", "c"]


RESAVED = {
    "plain": written,
    "semicolons": lambda rows: written(rows, delimiter=";"),
    "tabs": lambda rows: written(rows, delimiter="\t", lineterminator="\n"),
    "no last line break": lambda rows: written(rows).rstrip(),
    "sorted": lambda rows: written([rows[0], *rows[:0:-1]]),
    "columns moved": lambda rows: written(row[::-1] for row in rows),
    "title and total": lambda rows: written([["March"], [], *rows, [], ["Total", "2"]]),
    "notes": lambda rows: written([*row, "my\nnote"] for row in rows),
    "headers retyped": lambda rows: written([["Custom ID", "Answer ", "Result ID"], *rows[1:]]),
    "007 as a number": lambda rows: written(rows).replace("007", "7"),
}


@pytest.mark.parametrize("how", RESAVED)
def test_a_sheet_that_was_edited_and_saved_again_resumes_and_loses_nothing(batch, sheet, how):
    batch.input.write_text(line("007") + line("b", 'two,\n"lines"; é'))
    batch.run("--out", sheet)
    delimiter = {"semicolons": ";", "tabs": "\t"}.get(how, ",")
    sheet.write_bytes(RESAVED[how](read(sheet)).encode())
    before = read(sheet, delimiter)
    batch.input.write_text(batch.input.read_text() + line("c", "new"))
    assert batch.run("--out", sheet)[0] == 0
    *kept, added = read(sheet, delimiter)
    assert (kept, len(batch.server.seen)) == (before, 3)
    header = next(row for row in kept if len(row) > 2)
    assert added[[name.strip().lower() for name in header].index("answer")] == "new"


def test_a_csv_truncated_at_any_byte_of_its_last_row_is_repaired(batch, sheet):
    batch.input.write_text(line("a") + line("b", 'é\n"x"'))
    batch.run("--out", sheet)
    whole, rows = sheet.read_bytes(), read(sheet)
    start = whole.index(b'"b"')
    for end in [*range(start, start + 20), *range(len(whole) - 5, len(whole))]:
        sheet.write_bytes(whole[:end])
        assert (batch.run("--out", sheet)[0], read(sheet)) == (0, rows), end
    assert [asked(body) for body in batch.server.seen].count("a") == 1


@pytest.mark.parametrize(
    ("message", "finish"),
    [({"content": "Half"}, "length"), ({"tool_calls": [{"function": {"name": "f"}}]}, "tool_calls")],
)
def test_a_row_truncated_after_its_result_id_loses_no_cell(batch, sheet, message, finish):
    batch.input.write_text(line("a"))
    batch.server.reply = lambda _: (200, {"choices": [{"message": message, "finish_reason": finish}]})
    batch.run("--out", sheet, "--allow-cut-off")
    whole, rows = sheet.read_bytes(), read(sheet)
    for end in range(whole.index(b"batch_req_") + 42, len(whole)):
        sheet.write_bytes(whole[:end])
        assert (batch.run("--out", sheet, "--allow-cut-off")[0], read(sheet)) == (0, rows), whole[:end]


def test_a_schema_field_named_cut_off_does_not_mark_a_row(batch, folder, sheet, tmp_path):
    (schema := tmp_path / "schema.json").write_text('{"properties": {"Cut off": {"type": "boolean"}}}')
    batch.server.reply = says('{"Cut off": true}')
    flags = ["--prompt", "What?", "--json-schema", schema, "--out", sheet]
    assert ([batch.run(*flags, source=folder)[0] for _ in range(2)], len(batch.server.seen)) == ([0, 0], 1)


def test_a_changed_request_is_rerun_only_with_redo_changed_and_its_old_row_is_kept(batch, sheet):
    batch.run("--out", sheet)
    batch.input.write_text(line("a") + line("b", "new") + line("c"))
    status, said = batch.run("--out", sheet)
    assert status == 2 and "'b'" in said
    assert batch.run("--out", sheet, "--redo-changed")[0] == 0
    assert [row[:2] for row in read(sheet)[1:]] == [["a", "a"], ["c", "c"], ["b", "new"]]
    assert [row[:2] for row in read(sheet.with_name("answers.old.csv"))[1:]] == [["b", "b"]]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"name,total\nmine,3\n", "has no result_id column"),
        ("café,result_id\n".encode("cp1252"), 'Save it as "CSV UTF-8"'),
        (b'a,result_id\n"x"y,batch_req_' + b"0" * 32 + b"\n", "stray quote in row 2"),
    ],
)
def test_a_sheet_that_cannot_be_resumed_is_left_alone(batch, sheet, content, words):
    sheet.write_bytes(content)
    status, said = batch.run("--out", sheet)
    assert (status, sheet.read_bytes(), batch.server.seen) == (2, content, []) and words in said


def test_a_cut_off_answer_has_a_row_only_with_allow_cut_off(batch, receipts, sheet):
    batch.server.reply = says('{"shop": {"name": "Ca', "length")
    status, said = receipts()
    [error] = records(sheet.with_name("answers.errors.jsonl"))
    assert (status, error["custom_id"]) == (1, "a.png") and "--allow-cut-off" in said
    assert receipts("--allow-cut-off")[0] == 0
    row = dict(zip(*read(sheet), strict=True))
    assert (row["answer"], row["cut_off"]) == ('{"shop": {"name": "Ca', "true")


def test_a_pdf_gets_a_row_for_each_page_from_a_real_server(batch, client, sheet, tmp_path):
    noise(30, 40).save(pdf := tmp_path / "paper.pdf", save_all=True, append_images=[noise(30, 40, 1)])
    fields = {"properties": {"kind": {"enum": ["=cat"]}}, "required": ["kind"], "additionalProperties": False}
    (schema := tmp_path / "schema.json").write_text(json.dumps({"type": "object"} | fields))
    flags = ["--prompt", "What?", "--json-schema", schema, "--per-page", "--max-tiles", 1, "--out", sheet]
    before = len(client.stack.sequences)
    assert [batch.run(*flags, source=pdf, url=client.url)[0] for _ in range(2)] == [0, 0]
    assert [row[:-1] for row in read(sheet)] == [
        ["file", "page", "kind"],
        ["paper.pdf", "1", "'=cat"],
        ["paper.pdf", "2", "'=cat"],
    ]
    assert len(client.stack.sequences) == before + 2


def test_an_xlsx_output_is_refused(batch, tmp_path):
    assert "Spreadsheets open" in batch.run("--out", tmp_path / "answers.xlsx")[1]
