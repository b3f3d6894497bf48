import asyncio
import hashlib
import json
import os
import random
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest
import s3fs

from chiasm_gateway.media.files import Files
from tests.support.requests import content, eventually, noise, saved, tiles, user
from tests.support.s3_server import s3_server
from tests.support.stack import served

PNG = saved(noise(40, 30))
KEYS = ["ann:a", "ann:a2", "bob:b", "eve:e"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


@pytest.fixture(scope="module")
def client(tiny_model, folder):
    with served(tiny_model, files_url=str(folder), api_key=KEYS, max_image_bytes=100_000) as client:
        client.http.headers["authorization"] = "Bearer a"
        yield client


@pytest.fixture
def s3_bucket(tmp_path, monkeypatch):
    with s3_server(tmp_path, "bucket") as variables:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield "s3://bucket/chiasm"


def files(client, key="a"):
    return openai.OpenAI(base_url=f"{client.url}/v1", api_key=key, max_retries=0).files


def upload(client, key="a", name="a.png", data=PNG, purpose="vision"):
    return files(client, key).create(file=(name, data), purpose=purpose)


def by_id(name):
    return user({"type": "file", "file": {"file_id": name}})


def test_a_file_can_be_read_back_until_it_is_deleted(client):
    file = upload(client, name="../東京.png")
    assert (file.filename, file.bytes, file.purpose) == ("../東京.png", len(PNG), "vision")
    assert files(client).retrieve(file.id) == file
    assert files(client).content(file.id).read() == PNG
    assert files(client).delete(file.id).deleted
    for action in (files(client).retrieve, files(client).content, files(client).delete):
        with pytest.raises(openai.NotFoundError):
            action(file.id)
    refusal = client.post(by_id(file.id))
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (404, "messages[0].content[0]")


def test_an_image_by_id_is_the_same_image_as_inline(client):
    inline, named = client.chat(user(noise(40, 30))), client.chat(by_id(upload(client).id))
    assert (content(named), tiles(named)) == (content(inline), (0, tiles(inline)[1]))


def test_a_file_belongs_to_its_tenant(client):
    file = upload(client)
    assert files(client, "a2").retrieve(file.id) == file
    assert files(client, "e").list().data == []
    for action in (files(client, "e").retrieve, files(client, "e").content, files(client, "e").delete):
        with pytest.raises(openai.NotFoundError):
            action(file.id)
    assert client.post(by_id(file.id), headers={"authorization": "Bearer e"}).status_code == 404


def test_every_route_needs_the_key(client):
    paths = client.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path] if path.startswith(("/v1", "/tok"))]
    assert {("post", "/tokenize"), ("post", "/v1/responses"), ("delete", "/v1/files/{file_id}")} <= set(
        routes
    )
    for method, path in routes:
        refusal = 403 if path.endswith("_lora_adapter") else 401  # these two are off for every key
        assert client.http.request(method, path, headers={"authorization": "no"}).status_code == refusal


def test_lists_come_in_pages_in_either_order(client):
    ids = [upload(client, "b", purpose="vision" if n % 2 else "user_data").id for n in range(5)]
    assert [file.id for file in files(client, "b").list(limit=2)] == ids[::-1]
    assert [file.id for file in files(client, "b").list(limit=1, order="asc", purpose="vision")] == ids[1::2]
    assert client.http.get("/v1/files?limit=none").json()["error"]["param"] == "limit"


def test_an_id_cannot_name_a_file_outside_its_tenants_folder(client, folder):
    name, tenant = upload(client).id, hashlib.sha256(b"ann").hexdigest()
    for path in (f"../{tenant}/{name}", f"{folder}/v1/{tenant}/{name}", "*", f"{name}\0"):
        assert client.post(by_id(path)).status_code == 404


def test_files_in_the_documented_format_are_read_by_any_gateway(client, folder):
    head = {"id": f"file-{'0' * 32}", "filename": "old.png", "purpose": "vision", "bytes": 3, "created_at": 1}
    own = folder / "v1" / hashlib.sha256(b"ann").hexdigest()
    fresh = upload(client)
    (own / head["id"]).write_bytes(json.dumps(head).encode() + b"\na\nb")
    other = client.stack.gateway()
    assert files(other).content(head["id"]).read() == b"a\nb"
    assert files(other).content(fresh.id).read() == PNG


def test_files_can_be_kept_in_an_object_store(client):
    other = client.stack.gateway(files_url="memory://bucket/files")
    file = upload(other)
    assert (files(other).list().data, files(other).content(file.id).read()) == ([file], PNG)
    assert files(other).delete(file.id).deleted and not files(other).list().data


def test_a_large_file_comes_back_whole_and_a_truncated_one_is_refused(client, folder, monkeypatch):
    monkeypatch.setattr("chiasm_gateway.media.files.PIECE_BYTES", 1000)
    data = random.Random(0).randbytes(10_001)
    file = upload(client, data=data)
    assert files(client).content(file.id).read() == data
    [path] = folder.rglob(file.id)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(openai.BadRequestError, match="damaged"):
        files(client).content(file.id)


def test_a_tenants_files_are_bounded_across_gateways_until_some_are_deleted(client, tmp_path):
    one, other = (client.stack.gateway(files_url=str(tmp_path), max_stored_bytes=100_000) for _ in range(2))

    def status(gateway, key="a"):
        headers = {"authorization": f"Bearer {key}"}
        return gateway.http.post("/v1/files", files={"file": bytes(40_000)}, headers=headers).status_code

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(status, [one] * 6)).count(200) in (1, 2)
    status(one)
    stored = files(one).list().data
    assert len(stored) == 2
    with pytest.raises(openai.APIStatusError, match="--max-stored-bytes") as refusal:
        upload(other, "a2", data=bytes(40_000))
    assert (refusal.value.status_code, refusal.value.code) == (413, "storage_quota_exceeded")
    assert status(other, "b") == 200
    files(one).delete(stored[0].id)
    assert status(other) == 200


def test_gateways_see_each_others_files_in_s3(client, s3_bucket):
    one = client.stack.gateway(files_url=s3_bucket)
    s3fs.S3FileSystem.clear_instance_cache()  # or the two would share one client
    other = client.stack.gateway(files_url=s3_bucket)
    first = upload(one)
    assert files(other).list().data == [first]
    second = upload(one, name="東京.png")
    assert files(other).retrieve(second.id) == second
    assert files(other).content(second.id).read() == PNG
    assert other.post(by_id(second.id), headers={"authorization": "Bearer a"}).status_code == 200
    assert files(other).delete(second.id).deleted
    assert files(one).list().data == [first]
    with pytest.raises(openai.NotFoundError):
        files(one).delete(second.id)


def test_a_failed_write_leaves_nothing_behind(client, folder, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    before = {path for path in folder.rglob("*") if path.is_file()}
    monkeypatch.setattr("os.fsync", full)
    assert client.http.post("/v1/files", files={"file": PNG}).status_code == 503
    assert {path for path in folder.rglob("*") if path.is_file()} == before


def test_an_upload_past_the_limit_is_refused_even_in_chunks(client):
    assert upload(client, data=b"x" * 100_000).bytes == 100_000
    chunked = {"content": iter([OPENING + b"\r\n", *[b"x" * 50_000] * 4]), "headers": FORM}
    for request in ({"files": {"file": b"x" * 100_001}}, chunked):
        reply = client.http.post("/v1/files", **request)
        assert reply.status_code == 413 and "--max-image-bytes" in reply.text


FORM = {"content-type": "multipart/form-data; boundary=b"}
OPENING = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n'


@pytest.mark.parametrize(
    "request_",
    [
        {"json": {"file": "a"}},
        {"files": {"other": PNG}},
        {"files": {"file": b""}},
        {"files": [("file", PNG)] * 2},
        {"files": {"file": PNG}, "data": {"purpose": "fun"}},
        {"files": {"file": PNG}, "data": {"expires_after[seconds]": "60"}},
        {"files": {"file": PNG}, "data": {"expires_after": "3600"}},
        {"files": {"purpose": PNG}, "data": {"file": "a"}},
        {"files": {"file": PNG}, "data": {str(n): "" for n in range(20)}},
        {"content": b"nonsense", "headers": FORM},
        {"content": OPENING + b"\r\ncut off", "headers": FORM},
        {"content": b"--b\r\n\r\nx\r\n--b--\r\n", "headers": FORM},
        {"content": b"--b--", "headers": {"content-type": "multipart/form-data"}},
    ],
)
def test_a_bad_upload_is_a_400(client, request_):
    reply = client.http.post("/v1/files", **request_)
    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")


def test_an_upload_in_progress_has_no_name_on_disk_and_is_freed_when_broken_off(
    client, tmp_path, monkeypatch
):
    def spooled():
        descriptors = Path("/proc/self/fd").iterdir()
        return [fd for fd in descriptors if os.path.realpath(fd).startswith(str(tmp_path))]

    gateway = client.stack.gateway(max_image_bytes=2**24)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    head = "POST /v1/files HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer a\r\n"
    head += f"Content-Type: {FORM['content-type']}\r\nContent-Length: {2**23}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", gateway.http.base_url.port)) as connection:
        connection.sendall(head.encode() + OPENING + b"\r\n" + bytes(2**21))
        eventually(spooled)
        assert not list(tmp_path.iterdir())  # so a killed gateway leaves nothing either
    eventually(lambda: not spooled())


def test_a_full_temporary_disk_is_a_503_that_says_so(client, monkeypatch):
    gateway = client.stack.gateway(max_image_bytes=2**24)
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: Path("/dev/full").open("w+b"))  # noqa: SIM115
    reply = gateway.http.post("/v1/files", files={"file": bytes(2**21)}, headers=client.http.headers)
    assert reply.status_code == 503 and "No space left" in reply.json()["error"]["message"]


def test_expired_and_abandoned_files_are_removed_and_others_stay(client, tmp_path, monkeypatch):
    def stored():
        return {path.name for path in tmp_path.rglob("file-*")}

    async def sweep():
        sweeper = asyncio.create_task(Files(str(tmp_path)).sweep_hourly())
        await asyncio.to_thread(eventually, lambda: stored() == {lasting.id})
        sweeper.cancel()

    api, hour = (
        files(client.stack.gateway(files_url=str(tmp_path))),
        {"anchor": "created_at", "seconds": 3600},
    )
    lasting = api.create(file=PNG, purpose="vision")
    api.delete(api.create(file=PNG, purpose="vision", expires_after=hour).id)
    assert stored() == {lasting.id}
    brief = api.create(file=PNG, purpose="vision", expires_after=hour)
    assert (lasting.expires_at, brief.expires_at) == (None, brief.created_at + 3600)
    [path] = tmp_path.rglob(lasting.id)
    path.with_suffix(".partial").write_bytes(b"a killed gateway's")
    assert api.list().data == [brief, lasting] and len(stored()) == 4

    tomorrow = SimpleNamespace(time=lambda: time.time() + 86400)
    monkeypatch.setattr("chiasm_gateway.media.files.time", tomorrow)
    with pytest.raises(openai.NotFoundError):
        api.content(brief.id)
    asyncio.run(sweep())
    assert api.list().data == [lasting]
