"""Drafts from text that the model never sees: OpenAI's `prediction`, and a PDF's text layer."""

import base64
import json

import pypdfium2
import pytest

from chiasm_gateway.media.pdf.text_layer import pages_text
from chiasm_gateway.sandbox import JobFailed
from chiasm_gateway.sandbox.pool import Sandbox
from tests.api.test_pdf_pages import pdf
from tests.cluster.inside import before_each_step
from tests.support.mock_server import chiasm
from tests.support.requests import content, streamed_text, user
from tests.support.stack import served


class Crash(BaseException):
    """Ends the engine's thread."""


@pytest.fixture(scope="module")
def client(tiny_model):
    with served(tiny_model, decoders=2, pdf_dpi=72, max_tiles=1) as client:
        yield client


@pytest.fixture(scope="module")
def fields(client):
    """Sixty random letters, which no earlier text predicts."""
    letters = client.http.post("/tokenize", json={"prompt": "bcdfghjklm", "add_special_tokens": False})
    return {"max_tokens": 60, "temperature": 2, "seed": 1, "allowed_token_ids": letters.json()["tokens"]}


def counts(reply):
    details = reply["usage"]["completion_tokens_details"]
    return details["accepted_prediction_tokens"], details["rejected_prediction_tokens"]


def steps(client):
    return sum(decoder.engine.steps for decoder in client.stack.decoders)


def with_hidden_text(*lines):
    """A blank page, whatever its text layer says."""
    shown = " ".join(f"({line}) Tj 0 -4 Td" for line in lines)
    return pdf(f"BT /F 3 Tf 3 Tr 5 90 Td {shown} ET")


def part(data):
    return {"type": "file", "file": {"file_data": base64.b64encode(data).decode()}}


def test_a_prediction_changes_no_token_and_is_counted_in_usage(client, fields):
    plain = client.chat(user("Hi"), **fields)
    assert "completion_tokens_details" not in plain["usage"]
    answer = content(plain)
    edited = [{"type": "text", "text": text} for text in (answer[:30], "XY", answer[32:])]
    replies = [
        client.chat(user("Hi"), prediction={"type": "content", "content": guess}, **fields)
        for guess in (answer, edited, "Nothing like it.", "")
    ]
    assert {(content(reply), reply["usage"]["completion_tokens"]) for reply in replies} == {(answer, 60)}
    right, partly, wrong, empty = map(counts, replies)
    assert right[0] > 45 and right[1] == 0 and partly[0] > 35 and partly[1] > 0
    assert wrong[0] < 3 and empty == (0, 0)
    stream = {"prediction": {"content": answer}, "stream_options": {"include_usage": True}}
    assert counts(list(client.events(user("Hi"), **stream, **fields))[-2]) == right
    assert client.post(user("Hi"), prediction={"type": "audio", "content": "a"}).status_code == 400


def test_a_text_layer_has_one_line_for_each_paragraph():
    lines = ["Title", "A paragraph that goes on for a long", "while and has a word that is hyphen-", "ated."]
    text = pages_text(pypdfium2.PdfDocument(with_hidden_text(*lines, "The next one.")), [0])
    assert text == (
        "Title\nA paragraph that goes on for a long while and has a word that is hyphenated. The next one."
    )


def test_a_text_layer_that_cannot_be_read_fails_no_request(client, monkeypatch):
    run = Sandbox.run

    async def fail_on_text(sandbox, *arguments, function, **options):
        if function == "text":
            raise JobFailed
        return await run(sandbox, *arguments, function=function, **options)

    monkeypatch.setattr(Sandbox, "run", fail_on_text)
    client.chat(user(part(with_hidden_text("unread"))))
    assert client.stack.sequences[-1].request.hint == []


def test_pages_that_chiasm_batch_splits_carry_their_text(client, tmp_path, capsys):
    (source := tmp_path / "a.pdf").write_bytes(with_hidden_text("hidden words"))
    flags = ["--per-page", "--prompt", "Read.", "--max-tokens", 3, "--out", tmp_path / "out.jsonl"]
    chiasm(capsys, "batch", source, "--url", client.url, *flags)
    hint = client.stack.sequences[-1].request.hint
    assert json.loads(client.http.post("/detokenize", json={"tokens": hint}).text)["prompt"] == "hidden words"


def test_a_pdfs_text_layer_saves_steps_before_and_after_a_failover(client, fields):
    answer = content(client.chat(user(part(with_hidden_text("other"))), **fields))
    before, drafted = steps(client), []

    def crash_at_the_third_draft(batch):
        if len(batch.logits_indices) > 2:
            drafted.append(batch)
            if len(drafted) == 3:
                raise Crash

    for decoder in client.stack.decoders:
        before_each_step(decoder, crash_at_the_third_draft, drafts=True)
    assert streamed_text(client.events(user(part(with_hidden_text(answer))), **fields)) == answer
    replay = client.stack.sequences[-1].request
    assert replay.emitted and replay.hint
    assert steps(client) - before < 25
