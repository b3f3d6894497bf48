import asyncio
import base64
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from email.utils import formatdate
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock
from PIL import Image

from chiasm.batch import sender
from tests.support.batches import asked, echo, line, records
from tests.support.mock_server import no_server
from tests.support.requests import content, eventually, noise, saved, user

ALL = [("a", "a"), ("b", "b"), ("c", "c")]


def test_results_are_in_openais_format_for_both_apis(batch, client):
    fields = {"temperature": 0, "model": "another"}
    form = {"name": "n", "schema": {"enum": ["yes"]}}
    chat = {"messages": [user("Hi")], "response_format": {"type": "json_schema", "json_schema": form}}
    responses = {"input": "Hi", "text": {"format": {"type": "json_schema"} | form}}
    batch.input.write_text(
        line("chat", body=chat | fields | {"stream": True})
        + line("responses", body=responses | fields, url="/v1/responses")
        + line("cut", body=responses | fields | {"max_output_tokens": 1}, url="/v1/responses")
    )
    model = client.http.get("/v1/models").json()["data"][0]["id"]
    assert batch.run("--model", model, url=client.url)[0] == 1
    first, second = sorted(records(batch.out), key=lambda record: record["custom_id"])
    assert list(first) == ["id", "custom_id", "response", "error"]
    assert first["response"]["request_id"].startswith("req_")
    assert json.loads(content(first["response"]["body"])) == "yes"
    assert second["response"]["body"]["status"] == "completed"
    assert [error["code"] for error in batch.errors()] == ["cut_off"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r\n  \r\n"])
def test_jsonl_input_is_read_in_any_utf_encoding_and_line_ending(batch, encoding, ending):
    text = line("é", "猫\u2028😀") + line("b").rstrip()
    batch.input.write_bytes(text.replace("\n", ending).encode(encoding))
    assert batch.run()[0] == 0
    assert batch.answers() == [("b", "b"), ("é", "猫\u2028😀")]


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (b'{"custom_id": "x",\n', "not JSON"),
        (b"[1]\n", "not a JSON object"),
        (b"[" * 100_000 + b"\n", "nested too deeply"),
        (line("café").encode("cp1252"), "column 19 is not UTF-8"),
        (line("a", "other").encode(), "already that of line 1"),
        (line("x", custom_id=7).encode(), "custom_id must be a string, not 7"),
        (line("x", url="/v1/moderations").encode(), "url must be"),
        (line("x", body="Hi").encode(), "body must be"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_line_is_reported_and_the_other_lines_run(batch, bad, words):
    batch.input.write_bytes(line("a").encode() + bad + (line("b") + line("c")).encode())
    status, said = batch.run()
    [error] = batch.errors()
    assert (status, batch.answers()) == (1, ALL)
    assert error["message"].startswith("line 2: ") and words in error["message"] and words in said


def test_every_image_in_a_folder_is_run_and_hidden_or_system_files_are_not(batch, client, folder, tmp_path):
    good = ["B.JPG", "sub/a.png", "sub/it's 100% é\n.jpeg", "no suffix"]
    for name in [*good, ".hidden/a.png", "__MACOSX/a.png"]:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(saved(noise(40, 30), "JPEG"))
    for name in [".DS_Store", "._a.png", "Thumbs.db", "notes.txt", "broken.png"]:
        (folder / name).write_text("no picture")
    noise(30, 40).save(folder / "paper.PDF")
    (folder / "circle").symlink_to(folder)
    (folder / "dead.png").symlink_to("nowhere")
    os.mkfifo(folder / "pipe.png")
    (schema := tmp_path / "schema.json").write_text('{"name": "n", "schema": {"enum": ["cat"]}}', "utf-16")
    flags = ["--prompt", "What?", "--json-schema", schema, "--detail", "low"]
    status, said = batch.run(*flags, source=folder, url=client.url)
    assert status == 1 and "notes.txt" in said
    answers = {name: json.loads(text) for name, text in batch.answers()}
    assert answers == dict.fromkeys(["a.png", "paper.PDF", *good], "cat")
    assert sorted(error["message"].split(":")[0] for error in batch.errors()) == ["broken.png", "dead.png"]


def test_a_schema_that_the_server_refuses_stops_the_run(batch, client, folder, tmp_path):
    (schema := tmp_path / "schema.json").write_text('{"type": "Object"}')
    status, said = batch.run("--prompt", "What?", "--json-schema", schema, source=folder, url=client.url)
    assert (status, batch.errors()) == (1, []) and "chiasm: HTTP 400: response_format" in said


def test_a_cut_off_answer_fails_and_a_rerun_sends_only_that_request(batch):
    batch.server.reply = lambda body: echo(body, "length" if asked(body) == "b" else "stop")
    assert batch.run()[0] == 1
    assert [error["code"] for error in batch.errors()] == ["cut_off"]
    batch.server.reply = echo
    assert batch.run()[0] == 0
    assert (batch.answers(), batch.errors(), len(batch.server.seen)) == (ALL, [], 4)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_loses_and_repeats_nothing(batch, how):
    release = threading.Event()
    batch.server.reply = lambda body: (asked(body) == "a" or release.wait()) and echo(body)
    command = [sys.executable, "-m", "chiasm", "batch", batch.input, "--url", batch.server.url]
    with subprocess.Popen([*command, "--concurrency", "1"], stderr=subprocess.PIPE, text=True) as process:
        try:
            eventually(lambda: len(batch.server.seen) == 2, 120)
        finally:
            process.send_signal(how)
        assert "Traceback" not in process.stderr.read()
    release.set()
    assert process.returncode and batch.run()[0] == 0
    assert batch.answers() == ALL
    assert [asked(body) for body in batch.server.seen].count("a") == 1


@pytest.mark.parametrize(("end", "sent"), [(-1, 3), (-20, 4), (5, 6)])
def test_a_truncated_last_jsonl_result_is_repaired(batch, end, sent):
    batch.run()
    batch.out.write_bytes(batch.out.read_bytes()[:end])
    assert batch.run()[0] == 0
    assert (batch.answers(), len(batch.server.seen)) == (ALL, sent)
    assert batch.out.read_text().endswith("\n")


def test_a_changed_line_is_rerun_only_with_redo_changed_and_its_old_result_is_kept(batch):
    batch.run()
    batch.input.write_text(line("c") + line("b", "new") + line("a"))
    status, said = batch.run()
    assert (status, batch.answers()) == (2, ALL) and "'b'" in said
    assert batch.run("--redo-changed")[0] == 0
    assert (batch.answers(), len(batch.server.seen)) == ([("a", "a"), ("b", "new"), ("c", "c")], 4)
    [old] = records(batch.out.with_name("in.results.old.jsonl"))
    assert content(old["response"]["body"]) == "b"


@pytest.mark.parametrize("change", ["prompt", "picture", "model"])
def test_a_result_is_stale_after_the_prompt_image_or_model_changes(batch, folder, change):
    assert [batch.run("--prompt", "One", source=folder)[0] for _ in range(2)] == [0, 0]
    if change == "picture":
        noise(40, 30, 1).save(folder / "a.png")
    if change == "model":
        batch.server.model = "another"
    status, said = batch.run("--prompt", "Two" if change == "prompt" else "One", source=folder)
    assert (status, len(batch.server.seen)) == (2, 1) and "have changed" in said


def test_batch_does_not_overwrite_foreign_or_locked_files(batch, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("my notes")
    before = batch.input.read_text()
    assert "not a result" in batch.run("--out", notes)[1]
    assert "over the input" in batch.run("--out", batch.input)[1]
    with FileLock(f"{batch.out}.lock"):
        assert "Another `chiasm batch`" in batch.run()[1]
    assert (notes.read_text(), batch.input.read_text(), batch.server.seen) == ("my notes", before, [])


def test_requests_in_flight_do_not_exceed_concurrency(batch):
    pairs, out, most = threading.Barrier(2, timeout=60), [], []

    def reply(body):
        out.append(body)
        pairs.wait()
        most.append(len(out))
        out.remove(body)
        return echo(body)

    batch.server.reply = reply
    batch.input.write_text("".join(line(str(n)) for n in range(10)))
    assert batch.run("--concurrency", 2)[0] == 0
    assert max(most) == 2


@pytest.mark.parametrize(("status", "retries"), [(429, 0), (503, 2)])
def test_429_and_5xx_are_retried(batch, status, retries):
    refusals = [(status, "busy", {"Retry-After": "0.01"})] * 2
    batch.server.reply = lambda body: refusals.pop() if refusals else echo(body)
    assert batch.run("--retries", retries, "--concurrency", 1)[0] == 0
    assert (batch.answers(), len(batch.server.seen)) == (ALL, 5)


@pytest.mark.parametrize(("status", "flags"), [(503, ["--retries", 2]), (429, ["--busy-seconds", 0.025])])
def test_retries_stop_at_their_limit(batch, status, flags):
    batch.input.write_text(line("a"))
    batch.server.reply = lambda _: (status, "busy", {"Retry-After": "0.01"})
    assert (batch.run(*flags)[0], len(batch.server.seen)) == (1, 3)


def test_a_retry_after_beyond_busy_seconds_fails_at_once(batch):
    batch.input.write_text(line("a"))
    batch.server.reply = lambda _: (429, "busy", {"Retry-After": "3600"})
    assert batch.run()[0] == 1
    assert (batch.errors()[0]["code"], len(batch.server.seen)) == ("refused", 1)


def test_a_429_pauses_all_requests_for_its_retry_after(monkeypatch):
    now = [1000.0]

    async def sleep(seconds):
        now[0] += seconds

    async def leave(window):
        async with window.slot():
            return now[0]

    clock = type("Clock", (), dict.fromkeys(["time", "monotonic"], staticmethod(lambda: now[0])))
    monkeypatch.setattr(sender, "time", clock)
    # Not on asyncio itself, whose sleep the services on other threads are using.
    monkeypatch.setattr(sender, "asyncio", SimpleNamespace(**vars(asyncio) | {"sleep": sleep}))
    window = sender.ConcurrencyLimiter(8)
    window.back_off(sender.retry_after_seconds("7"))
    window.back_off(sender.retry_after_seconds(formatdate(1090, usegmt=True)))
    assert (window.window, asyncio.run(leave(window))) == (4, 1090)
    assert [sender.retry_after_seconds(header) for header in ("soon", "", "-1", "nan")] == [0] * 4


def test_a_broken_connection_fails_only_its_own_request(batch):
    batch.server.reply = lambda body: None if asked(body) == "b" else echo(body)
    assert batch.run("--retries", 0)[0] == 1
    assert (batch.answers(), batch.errors()[0]["code"]) == ([("a", "a"), ("c", "c")], "no_answer")


def test_an_error_that_would_fail_every_request_stops_the_run(batch, folder):
    with no_server() as url:
        assert "no server answers" in batch.run(url=url)[1]
    assert "--prompt is for a folder" in batch.run("--prompt", "Hi")[1]
    assert "needs --prompt" in batch.run(source=folder)[1]
    assert "is not JSON" in batch.run("--prompt", "Hi", "--json-schema", batch.input, source=folder)[1]
    batch.server.reply = lambda _: (401, "no")
    assert "--api-key" in batch.run("--concurrency", 1)[1]
    batch.input.write_text(json.dumps([json.loads(line("a"))], indent=1))
    assert "opens a JSON array" in batch.run()[1]
    assert len(batch.server.seen) == 1


def sent_pictures(batch):
    urls = [asked(body)[0]["image_url"]["url"] for body in batch.server.seen]
    return [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]


@pytest.mark.parametrize(("name", "part"), [("paper.pdf", "file"), ("photo.jpg", "image_url")])
def test_one_file_is_one_request(batch, tmp_path, name, part):
    noise(30, 40).save(file := tmp_path / name)
    assert "needs --prompt" in batch.run(source=file)[1]
    assert batch.run("--prompt", "What?", "--max-tiles", 3, source=file)[0] == 0
    [body], [result] = batch.server.seen, records(tmp_path / f"{name}.results.jsonl")
    assert (asked(body)[0]["type"], body["max_tiles"], result["custom_id"]) == (part, 3, name)


def test_per_page_sends_one_request_for_each_page(batch, folder):
    for name in ("b.pdf", "c.tiff"):
        first, *rest = (Image.new("RGB", (72, 144), colour) for colour in ("black", "white"))
        first.save(folder / name, save_all=True, append_images=rest)
    (folder / "d.pdf").write_bytes(b"%PDF-1.7 and no more")
    assert batch.run("--prompt", "What?", "--per-page", "--concurrency", 1, source=folder)[0] == 1
    names = ["a.png", "b.pdf#page=1", "b.pdf#page=2", "c.tiff#page=1", "c.tiff#page=2"]
    assert [record["custom_id"] for record in records(batch.out)] == names
    pages = [(page.width, page.convert("L").getpixel((9, 9))) for page in sent_pictures(batch)[1:]]
    assert pages == [(150, 0), (150, 255), (72, 0), (72, 255)]
    assert [error["message"] for error in batch.errors()] == ["d.pdf: this PDF is cut off or damaged."]


def test_an_input_that_is_neither_media_nor_jsonl_gives_one_error(batch):
    batch.input.write_bytes(b"PK\x03\x04" + b"\xff\x01\n" * 500)
    status, said = batch.run()
    assert (status, said.count("\n")) == (2, 1) and "is no picture, PDF or video" in said


@pytest.mark.parametrize(
    "example",
    [
        {"shop": "Aldi", "total": 3.5},
        {"type": "invoice", "title": "March", "items": [{"price": 1}]},
        {"shop": {"type": "string"}},
        {"name": "house", "properties": {"rooms": 3}},
    ],
)
def test_an_example_answer_is_refused_as_a_json_schema(batch, folder, tmp_path, example):
    (schema := tmp_path / "schema.json").write_text(json.dumps(example))
    status, said = batch.run("--prompt", "What?", "--json-schema", schema, source=folder)
    assert (status, batch.server.seen) == (2, []) and "looks like an example" in said


BOTH_FORMATS = pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_results_that_version_1_wrote_resume_with_nothing_sent(batch, tmp_path, suffix):
    """The files in results_v1/ are the unedited output of Chiasm 0.1.0, and must never be regenerated."""
    saved_run = shutil.copytree(Path(__file__).with_name("results_v1"), tmp_path / "v1")
    batch.server.model_fields = {"fingerprint": "weights"}
    runs = {
        "files": ["--prompt", "What?", "--json-schema", saved_run / "schema.json", "--per-page"],
        "requests.jsonl": ["--allow-cut-off"],
    }
    for source, flags in runs.items():
        out = saved_run / f"{Path(source).stem}.results{suffix}"
        before = out.read_bytes()
        assert batch.run("--out", out, *flags, source=saved_run / source)[0] == 0
        assert (out.read_bytes(), batch.server.seen) == (before, [])
    assert batch.run("--out", out, source=saved_run / source)[0] == 0
    assert [asked(body) for body in batch.server.seen] == ["cut"]


@BOTH_FORMATS
def test_results_from_other_weights_under_the_same_name_are_not_done(batch, tmp_path, name):
    out = ["--out", tmp_path / name]
    batch.server.model_fields = {"fingerprint": "first"}
    assert [batch.run(*out)[0] for _ in range(2)] == [0, 0]
    batch.server.model_fields = {"fingerprint": "second"}
    status, said = batch.run(*out)
    assert (status, len(batch.server.seen)) == (2, 3) and "its weights" in said
    assert (batch.run(*out, "--redo-changed")[0], batch.run(*out)[0], len(batch.server.seen)) == (0, 0, 6)


def test_a_server_that_restarts_with_other_weights_stops_the_run(batch):
    def restart_at_b(body):
        if asked(body) == "a":
            return echo(body)
        batch.server.model_fields = {"fingerprint": "second"}
        return 503, "restarting", {"Retry-After": "0.01"}

    batch.server.model_fields, batch.server.reply = {"fingerprint": "first"}, restart_at_b
    status, said = batch.run("--concurrency", 1)
    assert (status, batch.answers(), len(batch.server.seen)) == (
        2,
        [("a", "a")],
        2,
    ) and "other weights" in said


@BOTH_FORMATS
def test_a_cut_off_answer_is_done_only_with_allow_cut_off(batch, tmp_path, name):
    out = ["--out", tmp_path / name]
    batch.server.reply = lambda body: echo(body, "length" if asked(body) == "b" else "stop")
    assert [batch.run(*out, "--allow-cut-off")[0] for _ in range(2)] == [0, 0]
    assert batch.run(*out)[0] == 1
    batch.server.reply = echo
    assert [batch.run(*out)[0] for _ in range(2)] == [0, 0]
    assert [asked(body) for body in batch.server.seen[3:]] == ["b", "b"]
    files = [tmp_path / name, tmp_path / name.replace(".", ".old.")]
    assert [file.read_text().count("batch_req_") for file in files] == [3, 1]


@BOTH_FORMATS
@pytest.mark.parametrize("mode", [0o600, 0o640])
def test_resuming_makes_no_file_more_readable_than_the_results(batch, tmp_path, name, mode):
    batch.run("--out", out := tmp_path / name)
    out.chmod(mode)
    batch.input.write_text(line("a", "changed") + line("d") + "no request\n")
    assert batch.run("--out", out, "--redo-changed")[0] == 1
    files = [out, tmp_path / "out.errors.jsonl", tmp_path / name.replace(".", ".old.")]
    assert out.stat().st_mode & 0o777 == mode
    assert [file.stat().st_mode & 0o777 & ~mode for file in files] == [0, 0, 0]


def test_lines_for_completions_and_azures_route_are_run(batch, tmp_path):
    completion = 200, {"choices": [{"text": "continued", "finish_reason": "stop"}]}
    batch.server.reply = lambda body: completion if "prompt" in body else echo(body)
    batch.input.write_text(
        line("old", url="/v1/completions", body={"prompt": "Hi"}) + line("azure", url="/chat/completions")
    )
    assert batch.run("--out", sheet := tmp_path / "out.csv", "--concurrency", 1)[0] == 0
    assert batch.server.paths == ["/v1/completions", "/v1/chat/completions"]
    assert '"old","continued"' in sheet.read_text() and '"azure","azure"' in sheet.read_text()


def test_transport_streams_are_sent_as_videos_and_typescript_is_skipped(batch, tmp_path):
    (folder := tmp_path / "in").mkdir()
    (folder / "00001.MTS").write_bytes((bytes(4) + b"G" + bytes(187)) * 8)
    (folder / "capture.ts").write_bytes(((b"G" + bytes(187)) * 8)[50:])
    (folder / "index.ts").write_text("export {};")
    status, said = batch.run("--prompt", "What?", source=folder)
    assert status == 0 and "index.ts" in said
    assert [asked(body)[0]["type"] for body in batch.server.seen] == ["video_url"] * 2
