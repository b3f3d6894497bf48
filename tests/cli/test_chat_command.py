"""`chiasm chat`, and the --system and --extra-body flags of the client commands."""

import json
import signal

import pytest

from tests.support.mock_server import chiasm, mock_server
from tests.support.requests import noise, user


@pytest.fixture(autouse=True)
def keep_signal_handlers(monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)


def counting(body):
    delta = {"content": f"Saw {len(body['messages'])}.", "reasoning": "Hm."}
    return 200, f"data: {json.dumps({'choices': [{'delta': delta, 'finish_reason': 'stop'}]})}\n\n"


def test_a_chat_sends_its_history_until_it_is_cleared(capsys):
    with mock_server(counting) as server:
        lines = b"One\n\n/etc/hosts is what?\n/help\n/clear\nThree\n/exit\nNever\n"
        status, out, _ = chiasm(capsys, "chat", "--url", server.url, "--system", "Be brief.", stdin=lines)
    assert (status, out) == (0, "Saw 2.\nSaw 4.\nSaw 2.\n")
    assert server.seen[1]["messages"] == [
        {"role": "system", "content": "Be brief."},
        user("One"),
        {"role": "assistant", "content": "Saw 2.", "reasoning_content": "Hm."},
        user("/etc/hosts is what?"),
    ]


def test_files_are_added_along_the_way_and_a_bad_one_costs_only_its_turn(client, capsys, tmp_path):
    noise(60, 40).save(first := tmp_path / "first.png")
    noise(60, 40, 1).save(second := tmp_path / "it's second.png")
    (bad := tmp_path / "bad.png").write_text("Not a picture.")
    lines = f"What?\n/file '{bad}'\nAnd?\n/file {tmp_path}/gone.png\n/file {second}\nAnd?\n".encode()
    flags = "--url", client.url, "--max-tokens", 2, "--detail", "low"
    status, _, errors = chiasm(capsys, "chat", first, *flags, stdin=lines)
    assert status == 1 and f"{bad}: " in errors and "gone.png: No such file" in errors
    assert len({span.tile for span in client.stack.sequences[-1].request.spans}) == 2


def test_ask_sends_the_system_prompt_and_the_extra_fields(capsys):
    extra = "--extra-body", '{"top_k": 5, "max_tokens": 9}'
    with mock_server(counting) as server:
        assert chiasm(capsys, "ask", "Why?", "--url", server.url, "--system", "Be brief.", *extra)[0] == 0
        status, _, errors = chiasm(
            capsys, "ask", "Why?", "--url", server.url, "--extra-body", '{"stream": 0}'
        )
    [body] = server.seen
    assert (body["messages"][0]["content"], body["top_k"], body["max_tokens"]) == ("Be brief.", 5, 9)
    assert status == 2 and "`stream`" in errors


def test_batch_adds_the_extra_fields_to_every_line(batch, capsys):
    chiasm(capsys, "batch", batch.input, "--url", batch.server.url, "--extra-body", '{"top_k": 5}')
    assert [body["top_k"] for body in batch.server.seen] == [5, 5, 5]
