"""`chiasm ask`, `batch` and `bench` with videos, on a real server."""

import csv
import signal
import subprocess
import sys

import pytest

from chiasm.client import stream_chunks
from chiasm.terminal import printable
from tests.support.mock_server import chiasm
from tests.support.requests import content, user
from tests.support.stack import served
from tests.support.videos import film, scenes, video

SHORT = ["--max-tokens", 4, "--allow-cut-off", "--detail", "low"]


@pytest.fixture(scope="module")
def client(tiny_model, tmp_path_factory):
    with served(tiny_model, files_url=str(tmp_path_factory.mktemp("files"))) as client:
        yield client


@pytest.mark.parametrize("how", [[], ["--max-file-bytes", 100]], ids=["inline", "uploaded"])
def test_ask_sends_the_same_video_range_inline_and_uploaded(client, capsys, tmp_path, how):
    (file := tmp_path / "no suffix").write_bytes(clip := film(scenes(6), 1))
    part = video(clip, start=1, end=5, num_frames=2, detail="low")
    expected = content(client.chat(user(part, "What?"), max_tokens=4, ignore_eos=False))
    prompt = client.stack.sequences[-1].tokens
    flags = ["--video-start", 1, "--video-end", 5, "--num-frames", 2, *SHORT, *how]
    status, out, _ = chiasm(capsys, "ask", "What?", file, "--url", client.url, *flags)
    assert (status, out.strip()) == (0, printable(expected).strip())
    assert client.stack.sequences[-1].tokens == prompt
    assert client.http.get("/v1/files").json()["data"] == []


def test_a_folder_of_videos_resumes_whether_they_were_uploaded_or_not(batch, client, tmp_path):
    (folder := tmp_path / "clips").mkdir()
    (folder / "a.MOV").write_bytes(film(scenes(2), 1, "mov"))
    (folder / "b.mp4").write_text("no video")
    flags = ["--prompt", "What?", "--out", sheet := tmp_path / "clips.csv", *SHORT]
    status, said = batch.run(*flags, "--max-file-bytes", 100, source=folder, url=client.url)
    assert status == 1 and "b.mp4: HTTP 400" in said
    (folder / "b.mp4").unlink()
    sent = len(client.stack.sequences)
    assert (batch.run(*flags, source=folder, url=client.url)[0], len(client.stack.sequences)) == (0, sent)
    with sheet.open(encoding="utf-8-sig", newline="") as file:
        assert [row["file"] for row in csv.DictReader(file)] == ["a.MOV"]
    assert client.http.get("/v1/files").json()["data"] == []


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("command", ["ask", "batch"])
def test_a_killed_command_leaves_no_upload_for_ever(client, tmp_path, command, how):
    (file := tmp_path / "a.mp4").write_bytes(film(scenes(2), 1))
    # The command uploads to the real server, and then waits for an answer that never comes.
    program = (
        "import asyncio, aiohttp, chiasm.main\n"
        "send = aiohttp.ClientSession._request\n"
        "async def stall(session, method, url, **options):\n"
        "    if url.endswith('/completions'):\n"
        "        print(flush=True)\n"
        "        await asyncio.Event().wait()\n"
        "    return await send(session, method, url, **options)\n"
        "aiohttp.ClientSession._request = stall\n"
        "chiasm.main.main()"
    )
    words = ["What?", file] if command == "ask" else [file, "--prompt", "What?"]
    line = [sys.executable, "-c", program, command, *words, "--url", client.url, "--max-file-bytes", "100"]
    with subprocess.Popen(line, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(how)
    left = client.http.get("/v1/files").json()["data"]
    for upload in left:
        client.http.delete(f"/v1/files/{upload['id']}")
    if how == signal.SIGTERM:
        assert (process.returncode, left) == (143, [])
    else:
        assert [upload["expires_at"] - upload["created_at"] for upload in left] == [
            3600 if command == "ask" else 4800
        ]


@pytest.mark.parametrize(("workload", "form"), [("clip", "clip"), ("window", "frames"), ("window", "range")])
def test_the_workloads_encode_each_frame_once(client, capsys, tmp_path, monkeypatch, workload, form):
    monkeypatch.setattr("chiasm.bench.command.plot", lambda *_: None)
    monkeypatch.setattr("chiasm.bench.synthetic.FPS", 2)
    tiles = []

    async def counted(response):
        async for chunk in stream_chunks(response):
            if chunk["usage"]:
                tiles.append(chunk["usage"]["image_tiles"])
            yield chunk

    monkeypatch.setattr("chiasm.bench.targets.stream_chunks", counted)
    flags = ["--target", f"a={client.url}", "--target-fields", 'a={"max_tiles": 1}', "--rest-seconds", 0]
    flags += ["--workload", f"{workload}:1", "--video-form", f"a={form}", "--out", tmp_path / "out"]
    assert chiasm(capsys, "bench", *flags)[0] == 0
    later = 0 if workload == "clip" else 2
    assert tiles[-5:] == [{"encoded": count, "total": 16} for count in [16, *[later] * 4]]
