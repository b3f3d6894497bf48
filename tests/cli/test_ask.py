import json
import subprocess
import sys

import pytest

from chiasm.terminal import printable
from tests.support.mock_server import chiasm, mock_server, no_server
from tests.support.requests import content, noise, picture, saved, user
from tests.support.stack import served


def stream(*texts, finish="stop", then=()):
    chunks = [{"choices": [{"delta": {"content": text}}]} for text in texts]
    chunks += [{"choices": [{"delta": {}, "finish_reason": finish}]}] * bool(finish)
    return lambda _: (200, "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in [*chunks, *then]))


@pytest.fixture
def ask(capsys):
    return lambda server, *words, **options: chiasm(capsys, "ask", *words, "--url", server.url, **options)


def test_ask_prints_the_servers_answer_about_an_image_and_a_pdf(client, ask, tmp_path):
    noise(60, 40).save(photo := tmp_path / "my photo.PNG")
    noise(30, 40, 1).save(pdf := tmp_path / "paper", "PDF")
    _, out, _ = ask(client, "What?", photo, "--max-tokens", 8, "--detail", "low")
    expected = content(client.chat(user(picture(noise(60, 40), "low"), "What?"), ignore_eos=False))
    assert out.strip() == printable(expected).strip()
    alone = client.stack.sequences[-1].prompt_length
    ask(client, "What?", photo, "--max-tokens", 1, "--detail", "low", pdf)
    assert client.stack.sequences[-1].prompt_length > alone + 16


def test_a_question_needs_no_picture(ask):
    with mock_server(stream(" Par", "is.")) as server:
        assert ask(server, "Capital?") == (0, "Paris.\n", "")
    assert server.seen[0]["messages"] == [user("Capital?")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_piped_text_comes_before_the_question(ask, encoding):
    with mock_server(stream("ok")) as server:
        assert ask(server, "Why?", stdin="  é\r\nsays %PDF-\r\n".encode(encoding))[0] == 0
    assert server.seen[0]["messages"] == [user("  é\nsays %PDF-\n\nWhy?")]


@pytest.mark.parametrize("kind", ["PNG", "PDF"])
def test_a_piped_file_is_sent_like_a_named_one(ask, tmp_path, kind):
    (file := tmp_path / "file").write_bytes(saved(noise(9, 9), kind))
    with mock_server(stream("ok")) as server:
        ask(server, "What?", file), ask(server, "What?", stdin=file.read_bytes())
    assert server.seen[0] == server.seen[1]


def test_piped_input_that_cannot_be_used_is_refused(ask):
    with mock_server(stream("ok")) as server:
        assert "not UTF-8" in ask(server, "What?", stdin="café au lait".encode("cp1252"))[2]
        assert "--max-file-bytes" in ask(server, "What?", "--max-file-bytes", 3, stdin=b"four")[2]
    assert server.seen == []


def test_reasoning_effort_is_sent_only_if_it_is_given(ask):
    with mock_server(stream("Paris.")) as server:
        ask(server, "Capital?"), ask(server, "Capital?", "--reasoning-effort", "none")
    assert ["reasoning_effort" in server.seen[0], server.seen[1]["reasoning_effort"]] == [False, "none"]


def test_urls_are_left_for_the_server_to_fetch(ask):
    with mock_server(stream("ok")) as server:
        ask(server, "What?", f"{server.url}/a.JPG?size=2", f"{server.url}/paper/7", "--detail", "high")
    image, file, _ = server.seen[0]["messages"][0]["content"]
    assert image["image_url"] == {"url": f"{server.url}/a.JPG?size=2", "detail": "high"}
    assert file["file"] == {"file_url": f"{server.url}/paper/7", "detail": "high"}


@pytest.mark.parametrize(
    ("reply", "out", "words"),
    [
        (stream("Half", finish="length"), "Half\n", "cut off by --max-tokens"),
        (stream("Half", finish=None), "Half\n", "no finish_reason"),
        (stream("Half", finish=None, then=[{"error": {"message": "died"}}]), "Half\n", "broke off: died"),
        (lambda _: (429, {"error": {"message": "Too busy."}}), "", "HTTP 429: Too busy."),
        (lambda _: (502, "<html>\n\x1b[2JBad gateway"), "", r"HTTP 502: <html> \x1b[2JBad gateway"),
        (lambda _: None, "", "the connection broke off"),
    ],
)
def test_an_incomplete_answer_fails_with_one_line(ask, reply, out, words):
    with mock_server(reply) as server:
        status, printed, errors = ask(server, "Go on")
    assert (status, printed, errors.count("\n")) == (1, out, 1)
    assert words in errors


def test_control_characters_in_an_answer_are_escaped(ask):
    with mock_server(stream("a\x1b", "]0;title\x07\x9b2J\r\x08\u202e\ud83d\té\n")) as server:
        _, out, _ = ask(server, "Hi")
    assert out == r"a\x1b]0;title\x07\x9b2J\x08\u202e\ud83d" + "\té\n"


def test_an_error_about_a_file_names_that_file(client, ask, tmp_path):
    (notes := tmp_path / "notes.jpg").write_text("<html></html>")
    assert f"{notes}: this is an HTML or XML page" in ask(client, "What?", notes)[2]
    assert "gone.jpg: No such file" in ask(client, "What?", tmp_path / "gone.jpg")[2]
    assert "--max-file-bytes" in ask(client, "What?", notes, "--max-file-bytes", 3)[2]
    assert "the question comes first" in ask(client, notes)[2]


def test_the_api_key_is_sent_and_a_401_names_its_flag(tiny_model, ask):
    with served(tiny_model, api_key=["secret"]) as client:
        assert "--api-key" in ask(client, "Hi")[2]
        assert not client.stack.sequences
        ask(client, "Hi", "--api-key", "secret", "--max-tokens", 1)
        assert client.stack.sequences


def test_ask_and_batch_import_no_optional_dependency():
    program = (
        "import sys; sys.modules.update(dict.fromkeys("
        "'aiodns fsspec jinja2 llguidance matplotlib pillow_heif pybase64 pypdfium2 ray torch'.split()));"
        "import chiasm.batch.command, chiasm.main; chiasm.main.main()"
    )
    with no_server() as url:
        command = [sys.executable, "-c", program, "ask", "Hi", "--url", url]
        done = subprocess.run(command, capture_output=True, text=True, input="")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert f"no server answers at {url.removeprefix('http://')}" in done.stderr


def test_allow_cut_off_accepts_an_answer_that_ends_at_max_tokens(ask):
    with mock_server(stream("Half", finish="length")) as server:
        assert ask(server, "Go on", "--allow-cut-off") == (0, "Half\n", "")
