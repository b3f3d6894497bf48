import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file

from chiasm_core.checkpoint import Checkpoint, fingerprint, plain_name
from chiasm_core.compute.backend import Backend, choose_backend
from chiasm_core.compute.weights import Weights
from chiasm_core.errors import SetupError
from chiasm_core.families.gemma4_unified import RENAMES
from chiasm_gateway.prompt.tokenizer import Tokenizer
from tests.support import tiny_pixtral
from tests.support.oracle import conversation
from tests.support.stack import Stack, served
from tests.support.tiny_pixtral import PixtralOracle, change

OLD, NEW = "a" * 40, "b" * 40
# Prints where a name is pinned and which shards the parts have, or else the error.
FETCH = """
import json, sys, time
time.sleep = lambda _: None  # between huggingface_hub's retries
from chiasm_core.checkpoint import Checkpoint
from chiasm_core.families.gemma4_unified import RENAMES
from chiasm_core.errors import SetupError
name, revision, *parts = sys.argv[1:]
try:
    checkpoint = Checkpoint.open(name, revision or None)
    files = [file.name for part in parts for file in checkpoint.weight_files(part) if file.exists()]
    print(json.dumps({"commit": checkpoint.commit, "fingerprint": checkpoint.fingerprint, "files": files}))
except SetupError as error:
    print(json.dumps({"error": str(error)}))
"""


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(fingerprint, "cache_folder", lambda: tmp_path / "cache")


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return tiny_pixtral.pixtral(tmp_path_factory.mktemp("whole"))


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return tiny_pixtral.pixtral(tmp_path_factory.mktemp("sharded"), max_shard_size="60KB")


@pytest.fixture
def folder(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "model")


def shards(folder, part):
    index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    is_vision = {name: "vision_tower" in name or "projector" in name for name in index}
    return {file for name, file in index.items() if is_vision[name] == (part == "vision")}


def start(folder, service, **settings):
    with Stack(folder, **settings) as stack:
        return getattr(stack, service)().url


def rewrite(folder, ending, replace):
    """Replaces the first weight whose name has this ending with the weights that `replace` returns."""
    weights = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
    name = min(name for name in weights if name.endswith(ending))
    new = replace(name, weights.pop(name))
    save_file(weights | new, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("saved", "plain"),
    [
        ("model.layers.3.mlp.up_proj.weight", "text.layers.3.mlp.up_proj.weight"),
        ("model.embed_tokens.weight", "text.embed_tokens.weight"),
        ("model.norm.weight", "text.norm.weight"),
        ("model.language_model.norm.weight", "text.norm.weight"),
        ("model.language_model.language_model.norm.weight", "text.norm.weight"),
        ("language_model.model.norm.weight", "text.norm.weight"),
        ("language_model.lm_head.weight", "text.lm_head.weight"),
        ("visual.merger.ln_q.weight", "tower.merger.ln_q.weight"),
        ("model.visual.merger.norm.weight", "tower.merger.norm.weight"),
        ("model.embed_vision.patch_ln1.bias", "vision_embedder.patch_ln1.bias"),
        ("model.embed_vision.multimodal_embedder.x.weight", "embed_vision.x.weight"),
        ("model.language_model.visual.pos_embed.weight", "tower.pos_embed.weight"),
    ],
)
def test_every_spelling_of_a_weight_has_one_plain_name(saved, plain):
    assert plain_name(saved, RENAMES) == plain_name(plain, RENAMES) == plain


WEIGHTS = pytest.mark.parametrize(
    ("service", "layer"),
    [
        ("encoder", "layers.1.attention.k_proj"),
        ("encoder", "ln_pre"),
        ("encoder", "linear_2"),
        ("decoder", "layers.1.self_attn.k_proj"),
        ("decoder", "layers.0.input_layernorm"),
        ("decoder", "lm_head"),
    ],
)


@WEIGHTS
def test_a_missing_weight_is_named_in_the_error(folder, service, layer):
    rewrite(folder, f"{layer}.weight", lambda *_: {})
    with pytest.raises(SetupError, match=f"lacks the weight .*{layer}.weight"):
        start(folder, service)


@WEIGHTS
def test_a_left_over_weight_is_named_in_the_error(folder, service, layer):
    rewrite(folder, f"{layer}.weight", lambda name, weight: {name: weight, f"{name}_scale": torch.ones(1)})
    with pytest.raises(SetupError, match=f"{layer}.weight_scale, which the model does not use"):
        start(folder, service)


@WEIGHTS
def test_a_misshapen_weight_is_named_in_the_error(folder, service, layer):
    rewrite(folder, f"{layer}.weight", lambda name, weight: {name: weight[..., 1:].clone()})
    with pytest.raises(SetupError, match=layer):
        start(folder, service)


def test_a_bias_of_another_length_is_named_in_the_error(folder):
    rewrite(folder, "linear_1.bias", lambda name, bias: {name: bias[1:].clone()})
    with pytest.raises(SetupError, match=r"linear_1.bias is \(47,\)"):
        start(folder, "encoder")


def test_a_weight_of_integers_is_named_in_the_error(folder):
    rewrite(folder, "lm_head.weight", lambda name, weight: {name: weight.to(torch.int8)})
    with pytest.raises(SetupError, match=r"lm_head\.weight is stored as I8"):
        start(folder, "decoder")


@pytest.mark.parametrize("kept", [0, 100, -1])
def test_a_damaged_file_is_named_in_the_error(folder, kept):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(SetupError, match=r"model\.safetensors is damaged"):
        start(folder, "decoder")


@pytest.mark.parametrize("text", ["{", "[1]"])
def test_a_damaged_config_is_named_in_the_error(folder, text):
    (folder / "config.json").write_text(text)
    with pytest.raises(SetupError, match=r"config\.json is not valid"):
        Checkpoint.open(str(folder))


def test_sharded_weights_give_transformers_answers(sharded):
    with served(sharded) as client:
        PixtralOracle(sharded).check(client, conversation())
    assert len(shards(sharded, "text")) > 1 < len(shards(sharded, "vision"))


@pytest.mark.parametrize(("service", "part"), [("encoder", "vision"), ("decoder", "text")])
def test_a_service_reads_only_its_own_shards(sharded, tmp_path, service, part):
    folder = shutil.copytree(sharded, tmp_path / "model")
    others = [file for file in folder.glob("*.safetensors") if file.name not in shards(folder, part)]
    for file in others:
        file.write_text("not weights")
    assert others
    assert start(folder, service)
    (folder / (lost := min(shards(folder, part)))).unlink()
    with pytest.raises(SetupError, match=f"has no {lost}"):
        start(folder, service)


@pytest.mark.parametrize("service", ["encoder", "decoder"])
def test_weights_that_cannot_fit_fail_with_the_numbers(whole, monkeypatch, service):
    monkeypatch.setattr(Backend, "free_memory", lambda _: 2**17)
    with pytest.raises(SetupError, match=r"need 0\.[1-3] MiB, but only 0\.1 MiB .* --memory-fraction"):
        start(whole, service)


def test_a_context_that_cannot_fit_fails_with_the_numbers(folder, monkeypatch):
    monkeypatch.setattr(Backend, "free_memory", lambda _: 2**30)
    change(folder, "config.json", "text_config", max_position_embeddings=2**22)
    with pytest.raises(SetupError, match=r"4194304 tokens needs 2\.00 GiB .* enough for \d+ tokens"):
        start(folder, "decoder", max_model_len=2**22)


@pytest.mark.parametrize("remembered", [True, False])
def test_the_fingerprint_changes_with_any_byte_even_if_size_and_mtime_do_not(folder, monkeypatch, remembered):
    file = folder / "model.safetensors"
    before = file.stat()
    monkeypatch.setattr(fingerprint, "CLOCK_TICK", 0 if remembered else 3600)
    seen = {Checkpoint.open(str(folder)).fingerprint}
    for place in (20, before.st_size // 2, before.st_size - 1):
        data, changed = bytearray(file.read_bytes()), file.stat().st_ctime_ns
        data[place] ^= 1
        file.write_bytes(data)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        while remembered and file.stat().st_ctime_ns == changed:
            os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
        seen.add(Checkpoint.open(str(folder)).fingerprint)
    assert len(seen) == 4


def test_a_copy_has_the_same_fingerprint_until_a_setting_changes(whole, folder):
    original = Checkpoint.open(str(whole)).fingerprint
    assert Checkpoint.open(str(folder)).fingerprint == original
    change(folder, "preprocessor_config.json", resample=2)
    assert Checkpoint.open(str(folder)).fingerprint != original


def test_weights_that_change_while_loading_are_refused(folder):
    weights = Weights(Checkpoint.open(str(folder)), "text", choose_backend("cpu", threads=1))
    weights.skip("text.")
    rewrite(folder, "lm_head.weight", lambda name, weight: {name: -weight})
    with pytest.raises(SetupError, match="changed while"):
        weights.finish()


class HubHandler(BaseHTTPRequestHandler):
    """A mock of the Hub's three download routes. It serves acme/open, and acme/gated with a token."""

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        _, model, *rest = path.removeprefix("/api/models").strip("/").split("/", 4)
        call, revision, name = [*rest, *[None, "main", None][len(rest) :]]
        commit = revision if revision in (OLD, NEW) else hub.branches.get(revision)
        if model not in ("open", "gated"):
            return self.reply(401, b"{}", {"X-Error-Code": "RepoNotFound"})
        if not commit:
            return self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        etags = {name: hashlib.sha1(data).hexdigest() for name, data in hub.files.items()}
        if call == "tree":
            tree = [{"type": "file", "path": n, "size": len(hub.files[n]), "oid": etags[n]} for n in etags]
            return self.reply(200, json.dumps(tree).encode())
        if call != "resolve":
            return self.reply(200, json.dumps({"id": f"acme/{model}", "sha": commit}).encode())
        if model == "gated" and self.headers["Authorization"] != "Bearer hf_made_up":
            return self.reply(401, b"{}", {"X-Error-Code": "GatedRepo"})
        hub.fetched.add((commit, name))
        if self.command == "GET" and hub.broken and name.endswith(hub.broken):
            return self.reply(200, b"", {"Content-Length": len(hub.files[name])})
        return self.reply(200, hub.files[name], {"X-Repo-Commit": commit, "ETag": f'"{etags[name]}"'})

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, folder, home):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.branches = {"main": NEW, "v1": OLD}
        self.broken = None  # the connection closes early for files with this suffix
        self.requests, self.fetched, self.home = [], set(), home
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def fetch(self, *parts, name="acme/open", revision="", **environment):
        """Opens a checkpoint in a subprocess, since huggingface_hub reads its settings on import."""
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "HF_HOME": str(self.home)}
        environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HOME": str(self.home)}
        environment |= {"PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-c", FETCH, name, revision, *parts]
        return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)

    def weights_fetched(self):
        return {name for _, name in self.fetched if name.endswith(".safetensors")}

    def stop(self):
        self.shutdown()
        self.server_close()


@pytest.fixture
def hub(sharded, tmp_path):
    hub = Hub(sharded, tmp_path / "home")
    yield hub
    hub.stop()


@pytest.mark.parametrize("part", ["text", "vision"])
def test_a_service_downloads_only_its_own_shards(hub, sharded, part):
    assert set(hub.fetch(part)["files"]) == hub.weights_fetched() == shards(sharded, part)


@pytest.mark.parametrize("suffix", ["tokenizer.json", ".safetensors"])
def test_a_broken_download_is_explained_and_the_next_start_completes_it(hub, sharded, suffix):
    hub.broken = suffix
    assert "could not be downloaded" in hub.fetch("text")["error"]
    hub.broken = None
    assert set(hub.fetch("text")["files"]) == shards(sharded, "text")
    assert list(hub.home.glob("hub/*/snapshots/*/tokenizer.json"))


def test_a_single_file_outranks_a_stale_shard_index(hub, sharded, folder):
    shutil.copy(sharded / "model.safetensors.index.json", folder)
    assert Checkpoint.open(str(folder)).weight_files("text") == [folder / "model.safetensors"]
    hub.files["model.safetensors"] = (folder / "model.safetensors").read_bytes()
    assert set(hub.fetch("text")["files"]) == hub.weights_fetched() == {"model.safetensors"}


def test_the_weight_file_that_the_config_names_outranks_the_default(folder):
    shutil.copy(folder / "model.safetensors", folder / "tuned.safetensors")
    change(folder, "config.json", transformers_weights="tuned.safetensors")
    assert Checkpoint.open(str(folder)).weight_files("text") == [folder / "tuned.safetensors"]
    change(folder, "config.json", transformers_weights="../tuned.safetensors")
    with pytest.raises(SetupError, match="transformers_weights"):
        Checkpoint.open(str(folder)).weight_files("text")


def test_a_cache_that_holds_only_the_config_is_completed_at_its_commit(hub):
    cached = hub.home / "hub" / "models--acme--open"
    for name, data in {
        "refs/main": OLD.encode(),
        f"snapshots/{OLD}/config.json": hub.files["config.json"],
    }.items():
        (cached / name).parent.mkdir(parents=True)
        (cached / name).write_bytes(data)
    assert hub.fetch()["commit"] == OLD
    assert (cached / "snapshots" / OLD / "tokenizer.json").exists()
    shutil.rmtree(cached / "trees")
    hub.stop()
    assert hub.fetch()["commit"] == OLD


def test_a_gguf_repository_is_unsupported_and_not_missing(hub):
    hub.files = {"model-Q4_K_M.gguf": b"GGUF", "README.md": b""}
    for _ in ("online", "from the cache"):
        assert "in the GGUF format, which is not supported" in hub.fetch()["error"]
    assert not hub.fetched


def test_a_gguf_file_or_folder_is_unsupported_and_not_missing(tmp_path, folder):
    (tmp_path / "model.gguf").write_text("GGUF")
    for name in (tmp_path / "model.gguf", tmp_path, "acme/open-GGUF:Q4_K_M", "acme/open/model.gguf"):
        with pytest.raises(SetupError, match="in the GGUF format, which is not supported"):
            Checkpoint.open(str(name))
    (folder / "beside.gguf").write_text("GGUF")
    assert Checkpoint.open(str(folder)).weight_files("text")


@pytest.mark.parametrize(("model_type", "pieces"), [("mistral3", ["1", "2"]), ("idefics3", ["12"])])
def test_the_pre_tokenizer_regex_is_corrected_only_for_mistral(tmp_path, model_type, pieces):
    words = ["1", "2", "12", *(f"w{n}" for n in range(100_000))]  # transformers looks only at large ones
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({w: n for n, w in enumerate(words)}, [("1", "2")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.save(str(tmp_path / "tokenizer.json"))
    tiny_pixtral.write(tmp_path, "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"})
    tiny_pixtral.write(tmp_path, "config.json", {"model_type": model_type, "transformers_version": "4.50.0"})
    assert [words[token] for token in Tokenizer(tmp_path, ["<image>"]).encode("12")] == pieces


@pytest.mark.parametrize("unused", ["mtp.fc.weight", "model.audio_tower.output_proj.weight"])
def test_weights_for_drafts_and_for_audio_are_not_downloaded(hub, unused):
    index = json.loads(hub.files["model.safetensors.index.json"])
    index["weight_map"][unused] = "draft.safetensors"
    hub.files |= {"model.safetensors.index.json": json.dumps(index).encode(), "draft.safetensors": b""}
    assert set(hub.fetch("text", "vision")["files"]) == hub.weights_fetched()
    assert "draft.safetensors" not in hub.weights_fetched()


def test_only_one_copy_of_the_weights_is_downloaded(hub, sharded, tmp_path):
    hub.files |= {path.name: path.read_bytes() for path in tiny_pixtral.mistral(tmp_path / "own").iterdir()}
    hub.fetch("text", "vision")
    assert hub.weights_fetched() == {path.name for path in sharded.glob("*.safetensors")}


def test_a_model_in_mistrals_format_alone_is_downloaded(hub, tmp_path):
    hub.files = {path.name: path.read_bytes() for path in tiny_pixtral.mistral(tmp_path / "own").iterdir()}
    assert hub.fetch("text")["files"] == ["consolidated.safetensors"]


def test_a_name_stays_at_one_commit_when_its_branch_moves(hub):
    first = hub.fetch()
    assert not hub.weights_fetched()
    hub.branches["main"] = OLD
    assert hub.fetch("text")["fingerprint"] == first["fingerprint"]
    assert {commit for commit, _ in hub.fetched} == {NEW}


def test_a_revision_chooses_the_commit_and_so_the_fingerprint(hub):
    tagged, pinned = hub.fetch("vision", revision="v1"), hub.fetch(revision=NEW)
    assert (tagged["commit"], pinned["commit"]) == (OLD, NEW)
    assert tagged["fingerprint"] != pinned["fingerprint"]
    assert "has no revision 'v2'" in hub.fetch(revision="v2")["error"]


def test_a_gated_model_asks_for_a_token_and_takes_one(hub):
    error = hub.fetch(name="acme/gated")["error"]
    assert "is gated" in error
    assert "HF_TOKEN" in error
    assert hub.fetch("text", name="acme/gated", HF_TOKEN="hf_made_up")["files"]


@pytest.mark.parametrize("name", ["acme/unknown", "/no/such/folder"])
def test_an_unknown_model_is_named(hub, name):
    assert f"{name} is neither a folder nor" in hub.fetch(name=name)["error"]


def test_offline_a_cached_model_opens_and_an_uncached_one_explains_the_failure(hub):
    online = hub.fetch("text", "vision")
    hub.requests.clear()
    assert hub.fetch("text", "vision", revision=online["commit"]) == online
    assert not hub.requests
    hub.stop()
    assert hub.fetch("text", "vision") == online
    assert "is not on disk and could not be downloaded" in hub.fetch(name="acme/gated")["error"]
