"""The in-process `LLM` gives the same answers as a server."""

import asyncio
import gc
import io
import json
import socket
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from PIL import Image

from chiasm import LLM, RequestError, SetupError
from chiasm_decoder.engine.core import Engine
from chiasm_encoder.batcher import Batcher
from tests.support.requests import content, eventually, noise, picture, saved, user
from tests.support.videos import film, scenes, video

GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
SCORED = GREEDY | {"logprobs": True, "max_tokens": 2}


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, threads=1, device="cpu", max_num_seqs=4) as llm:
        yield llm


def asking(*parts):
    return [{"role": "user", "content": list(parts)}]


def scores(completion):
    return completion["choices"][0]["logprobs"]


def test_an_answer_equals_the_servers_and_a_follow_up_reuses_its_tiles(llm, client):
    messages = asking(noise(70, 50), "What is it?")
    reply, served = llm.chat(messages, **GREEDY), client.chat(user(noise(70, 50), "What is it?"))
    assert (str(reply), reply.finish_reason, reply.usage) == (content(served), "length", served["usage"])
    later = llm.chat([*messages, reply.message, *asking("And?")], **GREEDY)
    assert later.usage["image_tiles"] == reply.usage["image_tiles"] | {"encoded": 0}
    assert llm.chat("Hello", **GREEDY).text == content(client.chat(user("Hello")))


def test_every_way_to_give_an_image_means_the_same(llm, client, tmp_path):
    image, path = noise(60, 40, 1), tmp_path / "a photo.png"
    image.save(path)
    parts = [
        *(image, path, path.read_bytes(), np.asarray(image), Image.open(path), picture(image)),
        {"type": "image", "image": image},
        {"type": "image", "path": str(path)},
        {"type": "image", "url": picture(image)["image_url"]["url"]},
        {"type": "image_pil", "image_pil": image},
        {"type": "image_url", "image_url": {"url": path}},
    ]
    replies = llm.chat([asking(part, "Why?") for part in parts], **SCORED)
    expected = scores(client.chat(user(image, "Why?"), **SCORED))
    assert [scores(reply.raw) for reply in replies] == [expected] * len(parts)
    low = llm.chat(asking({"type": "image", "image": image, "detail": "low"}), **GREEDY)
    assert low.usage["image_tiles"]["total"] == 1


def test_a_pillow_image_reads_as_its_file_does(llm):
    image, exif = noise(60, 40, 2), Image.Exif()
    exif[0x0112] = 6  # stored on its side
    translucent = image.convert("RGBA")
    translucent.putalpha(noise(60, 40, 3).convert("L"))
    files = [
        saved(image, "JPEG", exif=exif),
        saved(image.convert("CMYK"), "JPEG"),
        saved(translucent),
        saved(image.quantize(8), transparency=0),
        saved(Image.fromarray(np.asarray(image.convert("L")).astype(np.uint16) * 257)),
    ]
    opened = llm.chat([asking(Image.open(io.BytesIO(file))) for file in files], **SCORED)
    assert [scores(r.raw) for r in opened] == [scores(r.raw) for r in llm.chat(map(asking, files), **SCORED)]


def test_a_pdf_is_read_by_its_path(llm, tmp_path):
    noise(60, 40).save(path := tmp_path / "two.pdf", save_all=True, append_images=[noise(60, 40, 1)])
    reply = llm.chat(asking({"type": "image", "path": path, "detail": "low"}), **GREEDY)
    assert reply.usage["image_tiles"]["total"] == 2


def test_a_video_is_read_by_its_path(llm, client, tmp_path):
    (path := tmp_path / "clip.mp4").write_bytes(film(scenes(6)))
    reply = llm.chat(asking({"type": "video", "video": str(path), "num_frames": 2}), **SCORED)
    assert scores(reply.raw) == scores(client.chat(user(video(path.read_bytes(), num_frames=2)), **SCORED))


def test_many_conversations_come_back_in_order_and_stream_to_the_same_texts(llm):
    conversations = [asking(noise(40, 40, n), "Say " * n) for n in range(9)] + ["Only words"]
    alone = [llm.chat(conversation, **GREEDY).text for conversation in conversations]
    assert len(set(alone)) > 1 and [reply.text for reply in llm.chat(conversations, **GREEDY)] == alone
    deltas = list(llm.chat(iter(conversations), stream=True, **GREEDY))
    assert ["".join(d.text for d in deltas if d.index == n) for n in range(10)] == alone
    assert [delta.usage["completion_tokens"] for delta in deltas if delta.usage] == [8] * 10
    assert llm.chat([]) == []


def test_a_bad_conversation_raises_when_read_and_the_others_are_answered(llm, tmp_path):
    cut_short = Image.open(io.BytesIO(saved(noise(60, 40))[:200]))
    bad = [
        asking(tmp_path / "gone.png"),
        asking(b"words"),
        asking(cut_short),
        asking(object()),
        [noise(9, 9)],
    ]
    *failed, good = llm.chat([*bad, "Hello"], **GREEDY)
    assert good.error is None and good.text == llm.chat("Hello", **GREEDY).text
    causes = ["No such file", "not an image", "Pillow cannot", "not JSON serializable", "a message is a dict"]
    for reply, cause in zip(failed, causes, strict=True):
        with pytest.raises(RequestError, match=cause):
            reply.text  # noqa: B018
    with pytest.raises(RequestError) as refusal:
        llm.chat("Hello", temperature=-1)
    assert refusal.value.param == "temperature" and str(refusal.value).count("temperature:") == 1


def test_a_string_in_image_url_never_names_a_local_file(llm, tmp_path):
    noise(9, 9).save(path := tmp_path / "private.png")
    for url in (str(path), path.as_uri()):
        with pytest.raises(RequestError):
            llm.chat(asking({"type": "image_url", "image_url": {"url": url}}))


def test_an_answer_follows_a_schema(llm):
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": ["yes", "no"]}}}
    assert json.loads(llm.chat("Well?", response_format=form).text) in ("yes", "no")


def test_leaving_a_stream_ends_its_sequence(llm, monkeypatch):
    steps, step = threading.Semaphore(3), Engine.step
    monkeypatch.setattr(Engine, "step", lambda engine: step(engine) if steps.acquire(timeout=0.01) else [])
    stream = llm.chat("Hello", stream=True, ignore_eos=True)
    next(stream)
    stream.close()
    eventually(lambda: not llm._runtime.requests)


def test_llm_opens_no_socket_waits_out_full_queues_and_frees_the_model(tiny_model, monkeypatch):
    for name in ("bind", "connect", "connect_ex"):
        monkeypatch.setattr(socket.socket, name, None)
    monkeypatch.setenv("CHIASM_API_KEY", "meant-for-a-server")
    known = {id(thing) for thing in gc.get_objects() if type(thing).__name__ in ("Engine", "Towers")}
    with pytest.warns(UserWarning, match="--trust-remote-code is not needed"):
        llm = LLM(tiny_model, threads=1, max_requests=1, trust_remote_code=True)
    parts = [thing for thing in gc.get_objects() if type(thing).__name__ in ("Engine", "Towers")]
    parts = [weakref.ref(part) for part in parts if id(part) not in known]
    assert [r.finish_reason for r in llm.chat([asking(noise(9, 9))] * 2, **GREEDY)] == ["length"] * 2
    llm.close()
    with pytest.raises(RuntimeError, match="closed"):
        llm.chat("Hello")
    assert len(parts) == 2
    eventually(lambda: (gc.collect(), not any(part() for part in parts))[1])


def test_a_tower_that_stops_fails_its_requests_and_not_the_process(tiny_model, monkeypatch):
    async def broken(batcher):
        while not batcher.jobs:
            await asyncio.sleep(0.01)
        raise RuntimeError("The device is lost.")

    monkeypatch.setattr(Batcher, "run", broken)
    with LLM(tiny_model, threads=1, failover_seconds=1) as llm, pytest.raises(RequestError) as failure:
        llm.chat(asking(noise(9, 9)))
    assert failure.value.status == 503


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"max_modle_len": 9}, "Did you mean max_model_len"), ({"tensor_parallel_size": 2}, "one process")],
)
def test_a_setting_that_cannot_be_followed_is_named(settings, words):
    with pytest.raises(SetupError, match=words):
        LLM(**settings)


def test_ray_data_takes_a_folder_of_pictures_to_parquet(llm, tiny_model, tmp_path):
    (folder := tmp_path / "my pictures").mkdir()
    for n in range(3):
        noise(50, 40, n).save(folder / f"{n}.PNG")
    (folder / "3.jpg").write_text("<html>")
    (folder / "notes.txt").write_text("Not a picture.")
    example = Path(__file__).parents[2] / "examples/caption_folder.py"
    subprocess.run([sys.executable, example, folder, tmp_path / "out", tiny_model], check=True, timeout=400)
    *rows, broken = pyarrow.parquet.read_table(tmp_path / "out").sort_by("path").to_pylist()
    assert len(rows) == 3 and "HTML" in broken["error"] and broken["finish_reason"] == "error"
    for row in rows:
        question = asking(
            {"type": "image", "path": row["path"], "detail": "low"}, "Describe this picture in one sentence."
        )
        assert (row["answer"], row["error"]) == (llm.chat(question, max_tokens=60, temperature=0).text, "")
