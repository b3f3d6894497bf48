import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from pydantic import ValidationError

from chiasm.flags import as_environment
from chiasm_core.checkpoint.adapters import CONFIG, WEIGHTS, open_adapters
from chiasm_core.errors import SetupError
from chiasm_core.protocol.messages import GenerateRequest, SamplingParams
from chiasm_core.settings import DecoderSettings, ServeSettings
from chiasm_decoder.engine.core import Engine
from chiasm_decoder.scheduling.sequence import Sequence
from tests.decoder.test_engine import run
from tests.support import tiny
from tests.support.lora import adapter
from tests.support.oracle import Oracle, conversation
from tests.support.requests import cached_tokens, content, noise, tiles, user
from tests.support.stack import Stack, served
from tests.support.tiny_gemma3 import gemma3
from tests.support.tiny_idefics2 import idefics2
from tests.support.tiny_llava_next import llava_next
from tests.support.tiny_pixtral import PixtralOracle, pixtral
from tests.support.tiny_qwen import qwen

OPTIONS = {
    "words": {},
    "patterns": {
        "targets": r".*text_model.*(q|v|up)_proj",
        "use_rslora": True,
        "rank_pattern": {"v_proj": 35},
        "alpha_pattern": {r"layers\.1\.mlp\.up_proj": 20},
    },
    "eyes": {"targets": ["fc1", "patch_embedding", "modality_projection.proj"]},
    "both": {"targets": ["k_proj"], "modules_to_save": ["connector", "post_layernorm"]},
}


@pytest.fixture(scope="module")
def made(tiny_model, tmp_path_factory):
    """The adapters' folders and oracles."""
    folders = {name: str(tmp_path_factory.mktemp("an adapter")) for name in OPTIONS}
    oracles = {name: adapter(tiny_model, folders[name], **options) for name, options in OPTIONS.items()}
    return folders, oracles | {"base": Oracle(tiny_model)}


@pytest.fixture(scope="module", params=[True, False], ids=["kernels", "plain"])
def client(tiny_model, made, request):
    settings = {"served_model_name": "base", "kernels": request.param, "max_batch_tiles": 4}
    with served(tiny_model, lora=made[0], **settings) as client:
        yield client


@pytest.mark.parametrize("name", ["base", *OPTIONS])
def test_an_adapter_answers_as_it_does_in_peft(client, made, name):
    assert made[1][name].check(client, conversation(), {"model": name})["model"] == name


@pytest.mark.parametrize("build", [idefics2, llava_next, pixtral, gemma3], ids=lambda build: build.__name__)
def test_every_linear_layer_of_every_family_can_be_adapted(tmp_path, build):
    base = build(tmp_path / "base")
    oracle = adapter(base, tmp_path / "all", "all-linear")
    if build is pixtral:
        oracle = PixtralOracle(base, oracle.model)
    with served(base, lora=f"all={tmp_path / 'all'}") as client:
        oracle.check(client, conversation(), {"model": "all"})


def test_a_qwen_adapter_loads_with_the_layer_names_of_any_transformers_version(tmp_path):
    base = qwen(tmp_path / "base", "qwen2_5_vl")
    oracle = adapter(base, tmp_path / "new", "all-linear")
    old = shutil.copytree(tmp_path / "new", tmp_path / "old")
    saved = safetensors.torch.load_file(tmp_path / "new" / WEIGHTS)
    renamed = {
        name.replace("model.visual.", "visual.").replace("language_model.", ""): x
        for name, x in saved.items()
    }
    assert not set(saved) & set(renamed)
    safetensors.torch.save_file(renamed, old / WEIGHTS)
    with served(base, lora={name: str(tmp_path / name) for name in ("new", "old")}) as client:
        for name in ("new", "old"):
            oracle.check(client, conversation(), {"model": name})


def test_adapters_are_listed_as_models(client):
    listed = client.http.get("/v1/models").json()["data"]
    assert {m["id"]: m["parent"] for m in listed} == {"base": None} | dict.fromkeys(OPTIONS, "base")
    assert "base, words" in client.post(user("Hello"), model="other").json()["error"]["message"]


def test_an_adapter_shares_the_cached_tiles_and_kv_that_it_does_not_affect(client):
    def cost(name, *parts):
        reply = client.chat(user(*parts), model=name, cache_salt="sharing")
        return tiles(reply)[0], cached_tokens(reply) > 0

    names, text = ["base", "words", "eyes", "both", "words", "both"], "Many words. " * 5
    assert [cost(name, noise(40, 40)) for name in names[:4]] == [
        (10, False),
        (0, False),
        (10, False),
        (10, False),
    ]
    assert [cost(name, noise(40, 40)) for name in names[4:]] == [(0, True)] * 2
    assert [cost(name, text)[1] for name in names[:4]] == [False, False, True, False]


def test_different_adapters_run_in_one_batch(client, monkeypatch):
    serving = client.stack.decoders[0].engine
    engine = Engine(serving.model, serving.capacity)

    def sequence(key):
        return Sequence(
            GenerateRequest("batch", [5, 6, 7], [], SamplingParams(6, top_logprobs=0), adapter=key)
        )

    alone = [run(engine, [sequence(key)])[0] for key in engine.model.adapters]
    batches, compute_logits = [], engine.model.compute_logits
    monkeypatch.setattr(
        engine.model, "compute_logits", lambda x, ids: batches.append(ids) or compute_logits(x, ids)
    )
    together = run(engine, [sequence(key) for key in engine.model.adapters])
    assert set(batches[-1].tolist()) == {0, 1, 2, 3}
    assert len({answer[0].logprob for answer in alone}) == 4
    assert [[(t.id, t.logprob) for t in answer] for answer in together] == [
        [(t.id, pytest.approx(t.logprob, abs=1e-4)) for t in answer] for answer in alone
    ]


def test_requests_for_different_tower_adapters_each_get_their_own(client):
    def ask(name, salt):
        return content(client.chat(user(noise(96, 96)), model=name, cache_salt=salt))

    names = ["base", "eyes", "both"]
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(ask, names, ["together"] * 3)) == [ask(name, "apart") for name in names]


def test_a_replica_without_the_adapter_is_skipped(tiny_model, made):
    folders, oracles = made
    with Stack(tiny_model, lora={"mine": folders["both"]}) as stack:
        for start in (stack.encoder, stack.decoder):
            start(), start(lora={"mine": folders["eyes"], "other": folders["words"]})
        client = stack.gateway()
        for seed in range(3):
            oracles["both"].check(client, conversation(seed=3 * seed), {"model": "mine"})
        assert stack.decoders[1].engine.scheduler.computed_tokens == 0


@pytest.fixture
def folder(made, tmp_path):
    return shutil.copytree(made[0]["words"], tmp_path / "copy")


def configure(folder, encoding="utf-8", **changes):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_bytes()) | changes), encoding)


def rewrite(folder, change):
    weights = safetensors.torch.load((folder / WEIGHTS).read_bytes())
    change(weights, min(weights))
    safetensors.torch.save_file(weights, folder / WEIGHTS)


def test_an_adapters_fingerprint_depends_on_its_effect(folder, made):
    def fingerprint(place):
        return open_adapters({"a": str(place)})[0].fingerprint

    configure(folder, "utf-8-sig", lora_dropout=0.5)
    assert fingerprint(folder) == fingerprint(folder / WEIGHTS) == fingerprint(made[0]["words"])
    configure(folder, lora_alpha=7)
    assert fingerprint(folder) != fingerprint(made[0]["words"])


@pytest.mark.parametrize(
    "change",
    [
        {"use_dora": True},
        {"bias": "all"},
        {"peft_type": "IA3"},
        {"init_lora_weights": "pissa"},
        {"alora_invocation_tokens": [1]},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"later_variant_config": {"on": True}, "peft_version": "1.0.0"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_variant_of_lora_is_refused_by_name(folder, change):
    configure(folder, **change)
    with pytest.raises(SetupError, match=f"adapter a .* {next(iter(change))}"):
        open_adapters({"a": str(folder)})


@pytest.mark.parametrize(
    "change",
    [
        {"unsloth_training_method": "qlora"},
        {"unsloth_training_method": "qlora", "use_rslora": False, "peft_version": "1.0.0"},
        {"use_gradient_checkpointing": "unsloth", "peft_version": "0.17.1"},
        {"loftq_config": {"loftq_bits": 4}, "fan_in_fan_out": True},
    ],
)
def test_a_key_that_peft_ignores_is_ignored(folder, change):
    configure(folder, use_rslora=False)
    [before] = open_adapters({"a": str(folder)})
    configure(folder, **change)
    assert open_adapters({"a": str(folder)}) == [before]


@pytest.mark.parametrize("change", [{"r": "4"}, {"lora_alpha": None}, {"alpha_pattern": {"q_proj": "6"}}])
def test_an_adapter_setting_that_is_not_a_number_is_refused_by_name(folder, change):
    configure(folder, **change)
    with pytest.raises(SetupError, match=r"gives (r|lora_alpha) as .* not a number"):
        open_adapters({"a": str(folder)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w, first: w[first].fill_(torch.inf), "not finite"),
        (lambda w, first: w.update({first: w[first][:, 1:].clone()}), "for another model"),
        (lambda w, first: w.update({first: w[first][1:].clone()}), "rank, 4"),
        (lambda w, first: w.update({x.replace("layers.0", "layers.9"): w.pop(x) for x in [*w]}), "layers.9"),
        (lambda w, _: w.update({"base_model.model.lm_head.weight": torch.ones(1)}), "head cannot be adapted"),
        (lambda w, _: w.update({"base_model.model.model.text_model.norm.weight": torch.ones(1)}), "replaces"),
    ],
)
def test_unsupported_adapter_weights_are_refused(tiny_model, folder, change, message):
    rewrite(folder, change)
    with pytest.raises(SetupError, match=message), Stack(tiny_model, lora=f"a={folder}") as stack:
        stack.decoder()


def test_a_missing_adapter_is_named():
    with pytest.raises(SetupError, match=r"--lora a: .* \./nowhere is neither a folder"):
        open_adapters({"a": "./nowhere"})


def test_an_adapter_of_a_narrower_model_is_refused_by_the_tower(tmp_path, made):
    with Stack(tiny.idefics3(tmp_path, {"hidden_size": 64})) as stack:
        for name in ("eyes", "both"):
            with pytest.raises(SetupError, match="for another model"):
                stack.encoder(lora={name: made[0][name]})


def test_the_lora_flag_accepts_its_common_spellings(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    places = {"a": "/my adapters/one, new", "b/c": "/home/me/two", "d": "org/name"}
    settings = ServeSettings(lora=["a=/my adapters/one, new", "b/c=~/two, d=org/name"])
    assert settings.lora == places
    monkeypatch.setenv("CHIASM_LORA", as_environment(settings, DecoderSettings)["CHIASM_LORA"])
    assert DecoderSettings().lora == places
    for wrong, message in [
        ("./one", "NAME=PATH"),
        ("a=x a=y", "of its own"),
        (f"{settings.model}=x", "names both"),
    ]:
        with pytest.raises(ValidationError, match=message):
            ServeSettings(lora=wrong)
