import asyncio
import base64
import io
import json
import random
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import av
import pytest
from PIL import Image, ImageChops, ImageStat

from chiasm.bench import trials
from chiasm.bench.command import bench
from chiasm.bench.report import Results, Run, Sample, table
from chiasm.bench.synthetic import Rng
from chiasm.bench.targets import Target, TargetClient, read_targets
from chiasm.bench.trials import Timing
from chiasm.bench.workloads import DEFAULT_WORKLOADS, WORKLOADS, Context, PromptSizer
from chiasm.client_settings import BenchSettings
from chiasm_core.errors import SetupError
from tests.support.mock_server import no_server
from tests.support.stack import served

SLIDING = {"workload": "sliding-images", "sliding_users": 2, "sliding_turns": 3, "sliding_width": 40}
SLIDING |= {"sliding_text_tokens": 50, "sliding_answer_tokens": 4}


def answer(body, extra_tokens=0):
    """A chunk with the role, one for each token, the finish, and usage that counts words."""
    prompt = json.dumps(body["messages"]).count(" ") + extra_tokens
    deltas = [{"role": "assistant", "content": ""}, *[{"content": "a"}] * body["max_tokens"]]
    return [
        *({"choices": [{"delta": delta}]} for delta in deltas),
        {"choices": [{"delta": {}, "finish_reason": "length"}]},
        {"choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": body["max_tokens"]}},
    ]


@pytest.fixture
def mock():
    """Starts a server and gives NAME=URL. `reply` turns a body into chunks, or into a status."""
    servers = []

    def start(name, reply=answer):
        class Handler(BaseHTTPRequestHandler):
            def send(self, status, text):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(text.encode())

            def do_GET(self):
                self.send(200, json.dumps({"data": [{"id": f"{name}-model"}]}))

            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                start.seen.append((name, body, self.headers["Authorization"]))
                if isinstance(chunks := reply(body), int):
                    self.send(chunks, "no room")
                else:
                    self.send(200, "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks))

            def log_message(self, *_):
                pass

        servers.append(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=servers[-1].serve_forever, args=[0.01], daemon=True).start()
        return f"{name}=http://127.0.0.1:{servers[-1].server_port}"

    start.seen = []
    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the command without its plot, which is slow, and gives the table."""
    monkeypatch.setattr("chiasm.bench.command.plot", lambda *_: None)
    salts = random.Random(0)  # a new one for each run, but the same ones whenever the test runs
    seeded = SimpleNamespace(token_hex=lambda size: salts.randbytes(size).hex())
    monkeypatch.setattr("chiasm.bench.command.secrets", seeded)

    def run(out="out", **settings):
        bench(BenchSettings(**{"repeats": 1, "rest_seconds": 0, "out": tmp_path / out} | settings))
        return (tmp_path / f"{out}.md").read_text()

    return run


def samples(path):
    return [sample for run in json.loads(path.read_text())["runs"] for sample in run["samples"]]


def trial(workload, salt="a", **settings):
    rngs = [Rng.of(0, salt, label) for label in "xy"]
    return WORKLOADS[workload](Context(BenchSettings(**settings), PromptSizer(0, 1), *rngs))


def files(request):
    parts = [p for m in request.messages if isinstance(m["content"], list) for p in m["content"]]
    return [base64.b64decode(p["image_url"]["url"].split(",")[1]) for p in parts if "image_url" in p]


def tabled(more_is_better=False, **values):
    row = {"workload": "w", "row": "work", "unit": "s", "prompt_tokens": 9, "completion_tokens": 1}
    found = [
        Sample(**row, more_is_better=more_is_better, target=target, repeat=n, value=value)
        for target, own in values.items()
        for n, value in enumerate(own)
    ]
    run = Run(started="", version="", seed=0, salt="", targets=list(values), samples=found)
    return table(Results(runs=[run])).splitlines()[2]


def test_every_workload_runs_on_chiasm_and_a_rerun_is_new_to_its_caches(tiny_model, run, tmp_path):
    with served(tiny_model) as client:
        target = f"chiasm={client.http.base_url}"
        run(target=target, answer_tokens=8, arrivals=5, arrival_rate=1000)
        run("again", target=target, workload="prompt tile photo screenshot")
        run("sliding", target=target, **SLIDING)
    assert [s["completion_tokens"] for s in samples(tmp_path / "sliding.json")] == [2 * 3 * 4] * 3
    first, again = samples(tmp_path / "out.json"), {s["row"]: s for s in samples(tmp_path / "again.json")}
    assert {s["workload"] for s in first if s["value"] is not None} == set(DEFAULT_WORKLOADS)
    chat = next(s for s in first if s["workload"] == "chat-8x1000")
    assert chat["completion_tokens"] == 64
    assert chat["prompt_tokens"] == pytest.approx(8000, rel=0.1)
    for new in ["a 1,000-token prompt", "a new photo, one tile", "a new photo, split", "a new screenshot"]:
        assert again[f"first token, {new}"]["cached_tokens"] <= 16  # the template's opening
    assert again["first token, a new question on a known photo"]["cached_tokens"] > 300


def test_the_command_prints_its_table_and_writes_json_and_a_plot(mock, tmp_path):
    flags = ["--target", mock("a"), mock("b"), "--workload", "prompt:2", "--rest-seconds", "0"]
    command = [sys.executable, "-m", "chiasm", "bench", *flags]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    data, text, plot = sorted(tmp_path.glob("bench-*"))
    assert printed.startswith("| Work | Unit | a | b | a against the best other |")
    assert printed.strip() == text.read_text().strip()
    assert len(samples(data)) == 4
    with Image.open(plot) as image:
        assert image.format == "PNG"


def test_targets_get_the_same_work_and_take_turns_to_go_first(mock, run):
    text = run(target=[mock("a"), mock("b")], workload="prompt:3")
    names, prompts = zip(*[(name, str(body["messages"])) for name, body, _ in mock.seen[-6:]], strict=True)
    assert "".join(names) == "abbaab"
    assert prompts[0::2] == prompts[1::2]
    assert len(set(prompts)) == 3
    assert "†" not in text


def test_a_target_gets_its_own_model_key_fields_and_server_for_one_tile(mock, run):
    run(
        target=[mock("a"), mock("b") + "/v1/"],
        low_target=mock("low").replace("low=", "b="),
        target_model="a=given",
        target_key="a=k=1",
        target_fields='b={"ignore_eos": null, "top_k": 1}',
        low_fields='b={"split": false}',
        workload="tile prompt",
    )
    sent = {
        (name, body["model"], key, *(body.get(field) for field in ["ignore_eos", "top_k", "split"]))
        for name, body, key in mock.seen
    }
    assert sent == {
        ("a", "given", "Bearer k=1", True, None, None),
        ("b", "b-model", None, None, 1, None),
        ("low", "low-model", None, None, 1, False),
    }


@pytest.mark.parametrize(
    ("reply", "note"),
    [
        (
            lambda body: answer(body, 64),
            "b counted 1,064 + 1 tokens (prompt + answer) where a counted 1,000 + 1",
        ),
        (lambda body: answer(body | {"max_tokens": 2}), "b counted 1,000 + 2 tokens"),
        (lambda body: answer(body)[:-1], "b reports no token counts"),
    ],
)
def test_unequal_token_counts_are_flagged_and_still_shown(mock, run, reply, note):
    text = run(target=[mock("a"), mock("b", reply)], workload="prompt")
    assert text.splitlines()[2].endswith("x † |")
    assert note in text


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda body: 503, "HTTP 503: no room"),
        (lambda body: answer(body)[:2], "the stream ended with no finish_reason"),
        (lambda body: [{"error": "died"}], "the stream broke off: died"),
        (lambda body: ["?"], "the answer is not in OpenAI's form"),
    ],
)
def test_a_failed_workload_is_reported_and_the_others_still_run(mock, run, tmp_path, fault, words):
    faulty = mock("b", lambda body: fault(body) if "image_url" in str(body) else answer(body))
    with pytest.raises(SystemExit, match="1"):
        run(target=[mock("a"), faulty], workload="tile:2 prompt")
    text = (tmp_path / "out.md").read_text()
    assert text.splitlines()[2].endswith("n=2) | failed | none |")
    assert text.splitlines()[3].count("n=1") == 2
    assert f"b failed: {words}" in text


def test_bench_gives_one_error_if_no_target_answers(run):
    with no_server() as url, pytest.raises(SetupError, match="No target answers"):
        run(target=f"a={url}")


def test_runs_on_different_targets_merge_into_one_table(mock, run, tmp_path):
    targets = [mock("a"), mock("b")]
    run("one", target=targets, workload="prompt:2@a chat-1x64@a")
    run("two", target=targets, workload="prompt")
    lines = run(merge=[str(tmp_path / f"{name}.json") for name in ["one", "two", "two"]]).splitlines()
    assert "n=3" in lines[2] and "n=1" in lines[2]
    assert lines[3].endswith("| not run | none |")


@pytest.mark.parametrize(
    "wrong",
    [
        {"target": "http://127.0.0.1:1"},
        {"target": "a=nowhere"},
        {"target_key": "stranger=k"},
        {"target_fields": "a=[1]"},
        {"video_form": "a=gif"},
        {"workload": "chats"},
        {"workload": "tile:0"},
        {"workload": "tile@stranger"},
        {"workload": "tile tile"},
        {"merge": "missing.json"},
        {"merge": __file__},
    ],
)
def test_a_wrong_flag_is_named_before_anything_is_sent(mock, run, wrong):
    with pytest.raises(SetupError, match="^--" + next(iter(wrong)).replace("_", "-")):
        run(**{"target": mock("a")} | wrong)
    assert not mock.seen


def test_the_default_target_is_a_local_chiasm_and_gets_no_key_meant_for_a_server(monkeypatch):
    monkeypatch.setenv("CHIASM_API_KEY", "secret")
    assert [(t.url, t.key) for t in read_targets(BenchSettings())] == [("http://127.0.0.1:8000/v1", None)]


def test_the_ratio_compares_medians_with_the_best_other_target():
    values = {"a": [1, 2, 9], "b": [8], "c": [4]}
    assert tabled(**values) == "| work | s | 2.00 (1.00 to 9.00, n=3) | 8.00 (n=1) | 4.00 (n=1) | 2.00x |"
    assert tabled(more_is_better=True, **values).endswith("| 0.25x |")


def test_decoding_speed_leaves_out_first_tokens_and_the_wait_for_them():
    assert trials.tokens_per_second([Timing(0, 5, 6, 9, 11), Timing(0, 6, 7, 9, 11)]) == 10


def test_serving_overhead_is_a_cached_ttft_less_one_decode_step():
    replies = [Timing(0, 9, 10, 9, 11), Timing(0, 0.25, 0.25, 9, 1)]
    assert trials.serving_overhead(replies) == pytest.approx(0.15)


def test_goodput_counts_only_answers_within_both_limits():
    good, late, slow = Timing(0, 1, 2, 9, 11), Timing(0, 3, 4, 9, 11), Timing(0, 1, 10, 9, 11)
    assert trials.goodput([good, late, slow], max_ttft=2, max_tpot=0.2) == pytest.approx(0.1)


def test_the_seed_fixes_the_arrivals_and_the_salt_changes_every_request():
    one, same, salted = (trial("mix", salt, arrivals=5).waves[-1] for salt in "aab")
    assert one == same
    assert [r.delay for r in one] == [r.delay for r in salted]
    assert all(a.messages != b.messages for a, b in zip(one, salted, strict=True))


def test_screenshots_share_no_tile_but_a_changed_spot_leaves_the_rest():
    first, changed, other = (
        Image.open(io.BytesIO(files(wave[0])[0]))
        for wave in [*trial("screenshot").waves, trial("screenshot", "b").waves[0]]
    )
    left, top, right, bottom = ImageChops.difference(first, changed).getbbox()
    assert max(right - left, bottom - top) <= 24
    boxes = [(x, y, x + 160, y + 120) for x in range(0, 1280, 160) for y in range(0, 720, 120)]
    assert len({image.crop(box).tobytes() for image in (first, other) for box in boxes}) == 2 * len(boxes)


def test_the_agent_keeps_its_last_three_screenshots():
    steps = [files(wave[0]) for wave in trial("agent").waves]
    shots = [step[-1] for step in steps]
    assert len(set(shots)) == 10
    assert steps == [shots[max(0, n - 2) : n + 1] for n in range(10)]


def test_a_target_with_keep_images_is_sent_all_of_the_agents_screenshots():
    [last] = trial("agent", agent_seconds=2).waves[-1]
    targets = (Target("", "", model="m", fields=fields) for fields in ({}, {"keep_images": 3}))

    async def encode(target):
        async with TargetClient(target, 1) as client:
            return await client._encode(last)

    assert [asyncio.run(encode(target)).count(b"base64,") for target in targets] == [3, 10]
    assert last.delay == 2


def test_sliding_users_run_together_and_each_sends_its_windows_in_turn(mock, run):
    both, running = threading.Barrier(2, timeout=20), []

    def reply(body):
        if len(content := body["messages"][0]["content"]) == 6:
            running.append(content)
            assert len(running) <= 2
            both.wait()
            running.remove(content)
        return answer(body)

    assert "2 users with sliding windows of 5 images | requests/s" in run(target=mock("a", reply), **SLIDING)
    contents = [body["messages"][0]["content"] for _, body, _ in mock.seen[-6:]]
    assert len({content[0]["text"] for content in contents}) == 6
    assert len({str(image) for content in contents for image in content[1:]}) == 2 * 7
    for turn in (2, 4):
        kept = sorted(str(content[2:]) for content in contents[turn - 2 : turn])
        assert kept == sorted(str(content[1:-1]) for content in contents[turn : turn + 2])


def test_the_cached_request_carries_two_megabytes():
    assert 2e6 <= len(files(trial("overhead").waves[0][0])[0]) < 2.2e6


def test_each_target_gets_the_same_windows_in_a_form_that_it_takes(mock, run, monkeypatch):
    monkeypatch.setattr("chiasm.bench.synthetic.FPS", 2)
    targets = [mock(name) for name in ("default", "clip", "images", "range")]
    forms = "clip=clip images=images range=range"
    run(target=targets, video_form=forms, low_fields='images={"split": false}', workload="window")
    sent = {}
    for name, body, _ in mock.seen[-20:]:
        sent.setdefault(name, []).append(body | {"parts": body["messages"][0]["content"][:-1]})

    lists = [body["parts"][0]["video_url"] for body in sent["default"]]
    assert all(list(video) == ["url"] for video in lists)
    frames = [video["url"].removeprefix("data:video/jpeg;base64,").split(",") for video in lists]
    recording = frames[0] + frames[-1][8:]
    assert len(set(recording)) == 24 and frames == [recording[n : n + 16] for n in (0, 2, 4, 6, 8)]

    assert [[p["image_url"]["url"].split(",")[1] for p in body["parts"]] for body in sent["images"]] == frames
    assert sent["images"][0]["split"] is False

    ranges = [body["parts"][0]["video_url"] for body in sent["range"]]
    assert [(video["start"], video["end"]) for video in ranges] == [(n, n + 16) for n in (0, 2, 4, 6, 8)]
    assert len({video["url"] for video in ranges}) == 1

    [(key, url)] = sent["clip"][1]["parts"][0]["video_url"].items()
    with av.open(io.BytesIO(base64.b64decode(url.split(",")[1]))) as clip:
        assert (key, clip.duration) == ("url", 16_000_000)
        first = next(clip.decode(video=0)).to_image()
    stills = [Image.open(io.BytesIO(base64.b64decode(frame))) for frame in recording]
    errors = [sum(ImageStat.Stat(ImageChops.difference(first, still)).mean) for still in stills]
    assert errors.index(min(errors)) == 2
