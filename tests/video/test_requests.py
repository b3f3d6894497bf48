"""Videos through the API: their parts and sources, the choice of frames, reuse and refusals."""

import base64
import io
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import av
import pytest

from chiasm_gateway.clients.dispatcher import TileDispatcher
from tests.support.requests import picture, saved, tiles, user
from tests.support.stack import served
from tests.support.videos import LOSSLESS, Pipe, animation, film, scenes, video, write_silence

FRAMES = scenes(24)
CLIP = film(FRAMES, rate=2, **LOSSLESS)  # 12 s
SHORT = film(FRAMES[:6], rate=2, **LOSSLESS)
IMAGE_LIMIT, VIDEO_LIMIT = 10_000, 2 * len(CLIP)
DECODED = "chiasm_video_frames_decoded_total"


def encoded(data):
    return base64.b64encode(data).decode()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("media")


@pytest.fixture(scope="module")
def site(folder):
    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *args):
            pass

        def send_header(self, name, value):
            if name != "Content-Length" or "unsized" not in self.path:
                super().send_header(name, value)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def client(tiny_model, folder, tmp_path_factory):
    settings = {
        "allowed_media_hosts": ["127.0.0.1"],
        "allowed_media_path": folder,
        "files_url": str(tmp_path_factory.mktemp("files")),
        "max_image_bytes": IMAGE_LIMIT,
        "max_video_bytes": VIDEO_LIMIT,
        "max_video_frames": 16,
        "max_pixels": 10_000,
    }
    with served(tiny_model, encoders=2, **settings) as client:
        yield client


def upload(client, data):
    return client.http.post("/v1/files", files={"file": ("clip", data)}, data={"purpose": "user_data"})


def ask(client, part, **fields):
    return client.chat(user(part, "What happens?"), max_tokens=1, tile_map=True, **fields)


def times(reply):
    return [frame["time"] for frame in reply["tile_map"][0]["frames"]]


def refusal(client, part, **fields):
    reply = client.post(user("Look", part), **fields)
    assert reply.status_code == 400, reply.text
    assert reply.json()["error"]["param"] == "messages[0].content[1]"
    return reply.json()["error"]["message"]


def test_every_kind_of_part_gives_the_same_frames(client, folder, site):
    assert len(SHORT) > IMAGE_LIMIT
    (folder / "short.mp4").write_bytes(SHORT)
    file_id, url = upload(client, SHORT).json()["id"], f"{site}/short.mp4"
    assert tiles(ask(client, video(SHORT), cache_salt="parts")) == (3, 3)
    for part in [
        video(url),
        video((folder / "short.mp4").as_uri()),
        video(f"data:video/mp4;codecs=avc1.42E01E,opus;base64,{encoded(SHORT)}"),
        {"type": "input_video", "input_video": {"data": encoded(SHORT)}},
        {"type": "file", "file": {"file_id": file_id}},
        {"type": "file", "file": {"file_url": url}},
        {"type": "file", "file": {"file_data": encoded(SHORT)}},
        video(SHORT) | {"uuid": "short"},
        {"type": "video_url", "video_url": None, "uuid": "short"},
    ]:
        assert tiles(ask(client, part, cache_salt="parts")) == (0, 3)
    expected = client.stack.sequences[-1].spans
    for part in [{"type": "input_video", "video_url": url}, {"type": "input_file", "file_id": file_id}]:
        body = {"input": [{"role": "user", "content": [part]}], "max_output_tokens": 1, "cache_salt": "parts"}
        assert client.http.post("/v1/responses", json=body).status_code == 200
        assert client.stack.sequences[-1].spans == expected


def test_an_upload_in_an_object_store_is_read_too(client):
    other = client.stack.gateway(files_url="memory://videos")
    part = {"type": "video_url", "video_url": {"file_id": upload(other, SHORT).json()["id"]}}
    assert tiles(ask(other, part, cache_salt="store")) == (3, 3)


def test_a_file_part_that_is_no_video_is_still_read_as_an_image(client, folder, site):
    (folder / "still.png").write_bytes(saved(FRAMES[0]))
    for url in (f"{site}/still.png", (folder / "still.png").as_uri()):
        assert "frames" not in ask(client, {"type": "file", "file": {"file_url": url}})["tile_map"][0]


def test_a_file_that_has_changed_is_read_anew(client, folder):
    part = video((folder / "live.mp4").as_uri(), num_frames=1)
    for frame in scenes(2, first=90):
        (folder / "live.mp4").write_bytes(film([frame], **LOSSLESS))
        assert tiles(ask(client, part)) == (1, 1)


def test_tokenize_reports_the_cost_and_decodes_none_of_the_frames(client):
    before, part = client.metric(DECODED), video(CLIP, num_frames=5)
    cost = client.http.post("/tokenize", json={"messages": [user(part, "What happens?")]}).json()
    assert client.metric(DECODED) == before
    [own] = cost["images"]
    assert (own["frames"], own["tokens"], own["duration"], own["width"]) == (5, 80, 12, 48)
    assert cost["count"] == ask(client, part)["usage"]["prompt_tokens"]


def test_frames_are_spread_over_the_encoders_and_a_second_question_costs_nothing(client, monkeypatch):
    async def counted(self, url, pixels):
        shares[url] += len(pixels)
        return await encode(self, url, pixels)

    before, shares, encode = client.metric(DECODED), Counter(), TileDispatcher._send
    monkeypatch.setattr(TileDispatcher, "_send", counted)
    assert tiles(ask(client, video(CLIP), cache_salt="again")) == (12, 12)
    assert client.metric(DECODED) == before + 12
    assert sorted(shares.values()) == [6, 6]
    assert tiles(client.chat(user("And now?", video(CLIP)), cache_salt="again", max_tokens=1)) == (0, 12)
    assert client.metric(DECODED) == before + 12


def test_concurrent_requests_encode_each_frame_once(client):
    def question(number):
        return tiles(client.chat(user(str(number), video(SHORT)), cache_salt="together", max_tokens=1))[0]

    with ThreadPoolExecutor(3) as threads:
        assert sum(threads.map(question, range(3))) == 3


def test_a_sliding_window_decodes_and_encodes_only_its_new_frames(client):
    def window(start):
        before = client.metric(DECODED)
        reply = ask(client, video(CLIP, start=start, end=start + 6, fixed_times=True), cache_salt="window")
        marks = [tile["encoded"] for tile in reply["tile_map"][0]["tiles"]]
        return times(reply), marks, client.metric(DECODED) - before

    assert window(0) == ([0, 1, 2, 3, 4, 5], [True] * 6, 6)
    assert window(1.5) == ([2, 3, 4, 5, 6, 7], [False] * 4 + [True] * 2, 2)


def test_options_beside_the_url_override_the_requests_options(client):
    for_all = {"media_io_kwargs": {"video": {"num_frames": 2, "start": 4}}}
    assert times(ask(client, video(CLIP, start=8), **for_all)) == [9, 11]


def test_a_list_of_frames_is_taken_whole_with_its_own_times(client):
    def listed(*frames):
        return video("data:video/jpeg;base64," + ",".join(encoded(saved(f, "JPEG")) for f in frames))

    first, second, third = scenes(3, first=70)
    reply = ask(client, listed(first, first, second))
    assert (times(reply), tiles(reply)) == ([0, 1, 2], (2, 3))
    timing = {"media_io_kwargs": {"video": {"fps": 4, "frames_indices": [2, 30]}}}
    reply = ask(client, listed(second, third), **timing)
    assert (times(reply), tiles(reply)) == ([0.5, 7.5], (1, 2))
    assert "each of the 3 frames" in refusal(client, listed(first, second, third), **timing)
    endless = {"media_io_kwargs": {"video": {"fps": 1e-6, "frames_indices": [10**9]}}}
    assert "100 days" in refusal(client, listed(first), **endless)
    assert "--max-video-frames" in refusal(client, listed(*[first] * 17))
    assert "in frame 2" in refusal(client, video(listed(first)["video_url"]["url"] + ",AAAA"))


def test_a_browsers_recording_with_sound_is_read(client):
    data = film(FRAMES[:4], 30, "webm", "libvpx", milliseconds=[0, 1100, 1140, 2950], sound=3, file=Pipe())
    reply = ask(client, video(data, fixed_times=True))
    assert (times(reply), tiles(reply)) == ([0, 1, 2], (2, 3))


@pytest.mark.parametrize("image_format", ["GIF", "WEBP", "PNG", "AVIF"])
def test_an_animation_in_a_video_part_is_a_video(client, image_format):
    reply = ask(client, video(animation(scenes(2, first=50), image_format, 1000)), cache_salt=image_format)
    assert (times(reply), tiles(reply)) == ([0, 1], (2, 2))


def sound_alone():
    file = io.BytesIO()
    with av.open(file, "w", format="webm") as output:
        write_silence(output, 1)
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "options", "words"),
    [
        (b"", {}, "empty"),
        (b"plain words " * 99, {}, "not a video"),
        (saved(FRAMES[0]), {}, "PNG image"),
        (b"#EXTM3U\nother.ts\n", {}, "playlist"),
        (b"v=0\r\nc=IN IP4 127.0.0.1\r\nm=video 9 RTP/AVP 33\r\n", {}, "not a video in a known format"),
        (CLIP[: len(CLIP) // 2], {}, "cut off"),
        (CLIP[:32] + bytes(5000), {}, "damaged"),
        (sound_alone(), {}, "no picture"),
        (film(scenes(1, (128, 96))), {}, "--max-pixels"),
        (CLIP + bytes(VIDEO_LIMIT), {}, "--max-video-bytes"),
        (CLIP, {"fps": 2}, "24 frames, and the limit is 16 (--max-video-frames)"),
        (CLIP, {"start": 12}, "ends after 12 seconds"),
        (CLIP, {"start": 5, "end": 5}, "must be after"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_video_is_refused_with_its_cause(data, options, words, client):
    assert words in refusal(client, video(data, **options))


def test_a_video_has_its_own_limit_wherever_it_comes_from(client, folder, site):
    large = CLIP + bytes(VIDEO_LIMIT)
    (folder / "large.mp4").write_bytes(large)
    for url in (f"{site}/large.mp4", f"{site}/large.mp4?unsized", (folder / "large.mp4").as_uri()):
        assert "--max-video-bytes" in refusal(client, video(url))
    assert "--max-video-bytes" in upload(client, large).text
    assert "--max-image-bytes" in upload(client, bytes(len(CLIP))).text
    assert "`video_url`" in refusal(client, picture(SHORT[:5000]))


def test_a_video_that_takes_too_long_is_refused(client):
    assert "--video-seconds" in refusal(client.stack.gateway(video_seconds=0.01), video(SHORT))


def test_a_confined_job_can_open_no_file_and_no_socket(tmp_path):
    (tmp_path / "secret").write_text("secret")
    program = (
        "import contextlib, socket, sys\n"
        "from chiasm_gateway.sandbox.confinement import confine\n"
        "confine()\n"
        "for name, attempt in dict(file=lambda: open(sys.argv[1]), socket=socket.socket, end=int).items():\n"
        "    with contextlib.suppress(OSError):\n"
        "        attempt(), print(name)\n"
    )
    command = [sys.executable, "-c", program, tmp_path / "secret"]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "end\n"
