"""The Batch API, through OpenAI's client."""

import json
import shutil
import threading
from pathlib import Path

import openai
import pytest
import s3fs
from openai.types import Batch

from chiasm_core.protocol.messages import Priority
from chiasm_gateway.api.batches import routes, run, worker
from chiasm_gateway.media import preprocessing
from tests.support.requests import content, eventually, noise, picture, user
from tests.support.s3_server import s3_server
from tests.support.stack import Stack

CHAT = "/v1/chat/completions"
STORED_V1 = Path(__file__).with_name("batches_v1")


@pytest.fixture(scope="module")
def stack(tiny_model):
    with pytest.MonkeyPatch.context() as patch, Stack(tiny_model, served_model_name=["tiny"]) as stack:
        patch.setattr(run, "BEAT_SECONDS", 0.05)
        patch.setattr(worker, "POLL_SECONDS", 0.05)
        patch.setattr(worker, "LEASE_SECONDS", 1)
        stack.encoder()
        stack.decoder()
        yield stack


@pytest.fixture(scope="module")
def client(stack, tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    return stack.gateway(files_url=str(folder), api_key=["a:A", "b:B"], enable_mm_embeds=True)


def api(client, key="A"):
    client.http.headers["authorization"] = f"Bearer {key}"
    return openai.OpenAI(base_url=f"{client.url}/v1", api_key=key, max_retries=0)


def line(name, body, url=CHAT):
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body})


def questions(client, count, **fields):
    return [line(f"q{n}", client.body(user(f"Question {n}."), **fields)) for n in range(count)]


def submit(api, lines, endpoint=CHAT, encoding="utf-8", **fields):
    file = api.files.create(file=("in.jsonl", "\r\n".join(lines).encode(encoding)), purpose="batch")
    return api.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h", **fields)


def results(api, batch):
    """The ended batch, and the lines of its output file and of its error file."""
    eventually(lambda: api.batches.retrieve(batch.id).status not in ("in_progress", "cancelling"), 60)
    batch = Batch.model_validate(api.batches.retrieve(batch.id).to_dict())
    files = batch.output_file_id, batch.error_file_id
    good, bad = ([*map(json.loads, api.files.content(x).content.splitlines())] if x else [] for x in files)
    assert (batch.request_counts.completed, batch.request_counts.failed) == (len(good), len(bad))
    return batch, good, bad


def names(records):
    return sorted(record["custom_id"] for record in records)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_good_lines_get_a_live_requests_answer_and_bad_lines_an_error_each(client, encoding):
    own, first = api(client), len(client.stack.sequences)
    asked = {"東京": user(noise(40, 40), "What?"), "text": user("Hi.")}
    lines = [line(name, client.body(message, stream=True)) for name, message in asked.items()]
    lines += ["", "{oops", line("text", {}), line("elsewhere", {}, "/v1/completions")]
    lines += [line("image", client.body(user(picture(b"none")))), line("model", client.body(model="other"))]
    timed = client.metric("gen_ai_server_time_to_first_token_seconds_count")
    batch, good, bad = results(own, submit(own, lines, encoding=encoding, metadata={"k": "v"}))
    assert {each.priority for each in client.stack.sequences[first:]} == {Priority.BATCH}
    assert client.metric("gen_ai_server_time_to_first_token_seconds_count") == timed
    assert (batch.status, batch.request_counts.total, batch.metadata) == ("completed", 7, {"k": "v"})
    live = {name: client.chat(message) for name, message in asked.items()}
    said = {record["custom_id"]: content(record["response"]["body"]) for record in good}
    assert said == {name: content(reply) for name, reply in live.items()}
    assert batch.usage.total_tokens == sum(reply["usage"]["total_tokens"] for reply in live.values())
    invalid = {record["error"]["message"][:6] for record in bad if record["error"]}
    assert invalid == {"line 4", "line 5", "line 6"}
    refused = {record["custom_id"]: record["response"]["status_code"] for record in bad if record["response"]}
    assert refused == {"image": 400, "model": 400}


@pytest.mark.parametrize(
    ("url", "body", "field"),
    [
        ("/v1/completions", {"prompt": "Go.", "temperature": 0}, "choices"),
        ("/v1/responses", {"input": "Go.", "max_output_tokens": 2, "temperature": 0}, "status"),
        ("/v1/messages", {"messages": [user("Go.")], "max_tokens": 2, "temperature": 0}, "content"),
        ("/v1/encode", {"input": [picture(noise(40, 40), "low")]}, "data"),
    ],
)
def test_every_route_can_be_batched(client, url, body, field):
    own = api(client)
    _, [record], _ = results(own, submit(own, [line("a", body, url)], url))
    assert record["response"]["body"][field] == client.http.post(url, json=body).json()[field]
    assert not record["response"]["body"].get("store")


@pytest.mark.parametrize(
    ("lines", "endpoint", "words"),
    [
        (["[", "{}]"], CHAT, "opens a JSON array"),
        (["", "words"], CHAT, "Line 2: not JSON"),
        ([line("a", {"model": "gpt"})], CHAT, "'gpt' is not served here"),
        ([line("a", {})], "/v1/responses", "url must be /v1/responses"),
        ([line("a", {})], "/v1/moderations", "must be one of"),
        (["x"] * 50_001, CHAT, "more than 50000"),
    ],
)
def test_a_file_that_cannot_be_run_is_refused_at_once(client, lines, endpoint, words):
    with pytest.raises(openai.BadRequestError, match=words):
        submit(api(client), lines, endpoint)


def test_batches_are_listed_newest_first_and_only_for_their_tenant(client):
    own, other = api(client, "B"), api(client, "A")
    made = [submit(own, questions(client, 1)) for _ in range(3)]
    assert [batch.id for batch in own.batches.list(limit=2)] == [batch.id for batch in reversed(made)]
    assert not {batch.id for batch in other.batches.list()} & {batch.id for batch in made}
    for attempt in (other.batches.retrieve, other.batches.cancel):
        with pytest.raises(openai.NotFoundError):
            attempt(made[0].id)
    with pytest.raises(openai.NotFoundError):
        other.batches.create(input_file_id=made[0].input_file_id, endpoint=CHAT, completion_window="24h")


def test_a_live_image_is_not_preprocessed_behind_a_batchs_images(client, monkeypatch):
    decode, widths, go_on = preprocessing.decode, [], threading.Event()

    def held_back(data, page, where):
        widths.append(page.width)
        assert page.width == 41 or go_on.wait(30)
        return decode(data, page, where)

    monkeypatch.setattr(preprocessing, "decode", held_back)
    own = api(client)
    batch = submit(own, [line(str(n), client.body(user(noise(42, 40, n)), max_tokens=1)) for n in range(12)])
    try:
        eventually(lambda: widths and client.metric("chiasm_gateway_requests") == 12)
        client.chat(user(noise(41, 40)))
    finally:
        go_on.set()
    assert len(results(own, batch)[1]) == 12


def test_cancelling_keeps_the_answers_so_far_and_reports_every_other_line(client):
    own = api(client)
    slow = [line(f"slow{n}", client.body(user("Go."), max_tokens=1000)) for n in range(200)]
    batch = submit(own, questions(client, 2, max_tokens=1) + slow)
    eventually(lambda: own.batches.retrieve(batch.id).request_counts.completed >= 2)
    assert own.batches.cancel(batch.id).status in ("cancelling", "cancelled")
    batch, good, bad = results(own, batch)
    assert batch.status == own.batches.cancel(batch.id).status == "cancelled"
    assert {"q0", "q1"} <= set(names(good)) and len(set(names(good + bad))) == len(good + bad) == 202
    assert {record["error"]["code"] for record in bad} == {"batch_cancelled"}
    eventually(lambda: not client.stack.decoders[0].engine.busy)


def test_an_expired_batch_reports_its_lines(client, monkeypatch):
    monkeypatch.setattr(routes, "WINDOW_SECONDS", 0)
    batch, _, bad = results(own := api(client), submit(own, questions(client, 2)))
    assert batch.status == "expired" and [record["error"]["code"] for record in bad] == ["batch_expired"] * 2


def test_results_beyond_the_storage_quota_fail_the_batch_and_are_kept(stack, tmp_path):
    client = stack.gateway(files_url=str(tmp_path), max_stored_bytes=20_000, max_requests=8)
    own = api(client)
    batch, good, bad = results(own, submit(own, questions(client, 40, logprobs=True, top_logprobs=20)))
    assert (batch.status, batch.errors.data[0].code) == ("failed", "storage_quota_exceeded")
    assert good and len(good + bad) == 40


@pytest.fixture(params=["folder", "s3"])
def files_url(request, tmp_path, monkeypatch):
    if request.param == "folder":
        yield str(tmp_path)
        return
    with s3_server(tmp_path, "bucket") as variables:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()  # a cached one would talk to an earlier test's server
        yield "s3://bucket/chiasm"
        s3fs.S3FileSystem.clear_instance_cache()


def test_each_line_is_answered_once_although_gateways_freeze_wake_and_stop(stack, files_url, tmp_path):
    with Stack(stack.settings["model"], files_url=files_url, max_requests=16) as own:
        own.settings, own.encoders, own.decoders = (
            stack.settings | own.settings,
            stack.encoders,
            stack.decoders,
        )
        first, thaw = own.gateway(), threading.Event()
        own.callback(thaw.set)
        batch = submit(api(first), questions(first, 40, max_tokens=20))

        def progress_through(client):
            reader = api(client)
            before = reader.batches.retrieve(batch.id).request_counts.completed
            eventually(lambda: reader.batches.retrieve(batch.id).request_counts.completed > before, 60)

        progress_through(first)
        first.service.loop.call_soon_threadsafe(thaw.wait)
        second = own.gateway()
        progress_through(second)
        thaw.set()
        second.service.stop()
        batch, good, bad = results(api(first), batch)
        assert (batch.status, names(good), bad) == ("completed", sorted(f"q{n}" for n in range(40)), [])
        assert len(api(first).files.list(purpose="batch_output").data) == 1
        eventually(lambda: not [path for path in tmp_path.glob("**/active/**/*") if path.is_file()])


def test_a_server_of_other_weights_leaves_a_batch_alone(stack, tmp_path, monkeypatch):
    client, before = stack.gateway(files_url=str(tmp_path)), len(stack.sequences)
    own, considered = api(client), []
    with monkeypatch.context() as patch:
        patch.setattr(
            worker.BatchWorker, "_is_free", lambda *_: considered.append(1) or len(considered) > 1e9
        )
        batch = submit(own, questions(client, 1))
        [stored] = tmp_path.glob("batches/v1/active/*/batch")
        (draft := tmp_path / "draft").write_text(
            json.dumps(json.loads(stored.read_text()) | {"fingerprints": {"tiny": "other"}})
        )
        draft.replace(stored)
        seen = len(considered)
        eventually(lambda: len(considered) > seen + 1)
    client.chat(user("Some polls pass while this is answered."), max_tokens=200)
    own.batches.cancel(batch.id)
    assert results(own, batch)[0].status == "cancelled" and len(stack.sequences) == before + 1


def test_a_batch_that_version_1_left_unfinished_ends_with_the_results_that_it_had(stack, tmp_path):
    shutil.copytree(STORED_V1, tmp_path, dirs_exist_ok=True)
    own = api(stack.gateway(files_url=str(tmp_path)))
    unfinished, ended = own.batches.list().data
    assert names(results(own, ended)[1]) == ["q0", "q1"]
    batch, good, bad = results(own, unfinished)
    assert (batch.status, names(good), names(bad)) == ("cancelled", ["q0"], ["q1"])
