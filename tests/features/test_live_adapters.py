"""Adapters that the operator loads and unloads while the server runs. PEFT is the oracle."""

import shutil

import pytest
import safetensors.torch

from chiasm_core.checkpoint.adapters import WEIGHTS
from chiasm_core.errors import SetupError
from tests.support.lora import adapter
from tests.support.oracle import Oracle, conversation
from tests.support.requests import eventually, streamed_text, user
from tests.support.stack import Stack, served

OPTIONS = {
    "words": {},
    "more": {"seed": 1, "targets": r".*text_model.*(v|up)_proj", "r": 7},
    "third": {"seed": 2, "targets": r".*text_model.*o_proj"},
    "both": {"targets": ["k_proj"], "modules_to_save": ["connector"]},
    "wide": {"r": 9},
}
OPERATOR = {"authorization": "Bearer key-o"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def oracles(tiny_model, folder):
    made = {name: adapter(tiny_model, folder / name, **options) for name, options in OPTIONS.items()}
    weights = safetensors.torch.load_file(folder / "words" / WEIGHTS)
    deeper = {name.replace("layers.0", "layers.9"): weight for name, weight in weights.items()}
    safetensors.torch.save_file(deeper, shutil.copytree(folder / "words", folder / "deeper") / WEIGHTS)
    (folder / "link").symlink_to(shutil.copytree(folder / "words", folder.parent / f"{folder.name}-outside"))
    return made | {"base": Oracle(tiny_model)}


@pytest.fixture(scope="module")
def settings(folder):
    live = {"allowed_lora_path": folder, "operator_key": "key-o", "max_loras": 2, "max_lora_rank": 8}
    return live | {"served_model_name": "base"}


@pytest.fixture(scope="module", params=[True, False], ids=["kernels", "plain"])
def server(tiny_model, folder, oracles, settings, tmp_path_factory, request):
    others = {"files_url": str(tmp_path_factory.mktemp("files")), "lora": f"fixed={folder / 'wide'}"}
    with served(tiny_model, **settings, **others, api_key="key-a", kernels=request.param) as client:
        client.http.headers["authorization"] = "Bearer key-a"
        yield client


@pytest.fixture
def client(server):
    yield server
    for name in listed(server)[2:]:
        unload(server, name)


def load(client, name, path=None, headers=OPERATOR, **fields):
    body = {"lora_name": name, "lora_path": str(path or name)} | fields
    return client.http.post("/v1/load_lora_adapter", json=body, headers=headers)


def unload(client, name, headers=OPERATOR):
    return client.http.post("/v1/unload_lora_adapter", json={"lora_name": name}, headers=headers)


def listed(client):
    return [entry["id"] for entry in client.http.get("/v1/models").json()["data"]]


def check(client, oracle, name, seed=0):
    oracle.check(client, conversation(seed=seed), {"model": name})


def test_adapters_take_turns_in_the_slots_and_each_answers_as_in_peft(client, oracles, folder):
    assert load(client, "kept", folder / "both").text == "Success: LoRA adapter 'kept' added successfully."
    for seed, name in enumerate(["words", "more", "third", "words"]):  # more than there are slots
        assert load(client, name).status_code == 200
        assert listed(client) == ["base", "fixed", "kept", name]
        check(client, oracles[name], name, seed)
        assert unload(client, name).status_code == 200
        assert client.post(user("Hello"), model=name).status_code == 404
    for name, oracle in {"kept": "both", "fixed": "wide", "base": "base"}.items():
        check(client, oracles[oracle], name)


def test_a_running_request_keeps_its_adapter_when_the_name_gets_another(client, oracles):
    load(client, "mine", "words")
    options = {"model": "mine", "max_tokens": 100}
    expected = streamed_text(client.events(user("Hello"), **options))
    events = client.events(user("Hello"), **options)
    first = next(events)
    assert load(client, "mine", "words").status_code == 200  # a repeated call changes nothing
    assert "load_inplace" in load(client, "mine", "more").json()["error"]["message"]
    assert load(client, "mine", "more", load_inplace=True).status_code == 200
    assert streamed_text([first, *events]) == expected
    check(client, oracles["more"], "mine")


def test_a_refused_load_changes_nothing(client, oracles, folder):
    load(client, "mine", "words")
    for name, path, words in [
        ("new", "wide", "rank 9, and the limit is 8 (--max-lora-rank)"),
        ("new", "missing", "has no adapter_config.json"),
        ("new", "link", "outside --allowed-lora-path"),
        ("new", f"../{folder.name}-outside", "outside --allowed-lora-path"),
        ("mine", "deeper", "is for another model"),
        ("base", "more", "already names a model"),
        ("fixed", "more", "already names a model"),
    ]:
        reply = load(client, name, path, load_inplace=True)
        assert reply.status_code == 400 and words in reply.json()["error"]["message"], reply.text
    assert load(client, "more").status_code == 200
    assert "--max-loras" in load(client, "third").json()["error"]["message"]
    assert unload(client, "fixed").status_code == unload(client, "new").status_code == 404
    assert listed(client) == ["base", "fixed", "mine", "more"]
    check(client, oracles["words"], "mine", seed=5)


def test_only_the_operators_key_loads_and_unloads(client):
    load(client, "words")
    for headers in ({"authorization": "Bearer key-a"}, {"authorization": ""}):
        assert load(client, "more", headers=headers).status_code == 401
        assert unload(client, "words", headers).status_code == 401
    assert listed(client) == ["base", "fixed", "words"]


def test_the_routes_are_off_without_the_folder_and_the_folder_needs_the_key(tiny_model, folder):
    with Stack(tiny_model) as stack:
        reply = load(stack.gateway(wait=False, operator_key="key-o"), "words")
        assert reply.status_code == 403 and "--allowed-lora-path" in reply.text
        with pytest.raises(SetupError, match="needs an --operator-key"):
            stack.gateway(allowed_lora_path=folder)


def test_every_replica_and_gateway_gets_an_adapter_and_so_do_restarted_ones(
    tiny_model, oracles, settings, tmp_path
):
    with served(tiny_model, decoders=2, **settings, files_url=str(tmp_path)) as first:
        stack = first.stack
        second = stack.gateway()
        assert load(first, "both").status_code == 200
        assert [len(service.decoder.info.adapters) for service in stack.decoders] == [1, 1]
        check(second, oracles["both"], "both")

        for service in [*stack.encoders, *stack.decoders]:
            service.stop()
        stack.encoders[:], stack.decoders[:] = [stack.encoder(port=stack.encoders[0].port)], [stack.decoder()]
        restarted = stack.gateway()
        check(restarted, oracles["both"], "both", seed=3)

        assert unload(restarted, "both").status_code == 200
        eventually(lambda: listed(first) == listed(second) == ["base"])
