import json
import shutil
from functools import partial

import pytest
import torch

from chiasm_core import loader
from chiasm_core.checkpoint import Checkpoint
from chiasm_core.checkpoint.stored import Stored
from chiasm_core.compute.backend import choose_backend
from chiasm_core.compute.random_weights import random_weight
from chiasm_core.compute.weights import Weights
from chiasm_core.errors import SetupError
from tests.support import (
    tiny,
    tiny_deepseek,
    tiny_gemma3,
    tiny_gemma4,
    tiny_glm_ocr,
    tiny_idefics2,
    tiny_internvl,
    tiny_llava_next,
    tiny_pixtral,
    tiny_qwen,
)
from tests.support.requests import noise, user
from tests.support.stack import served
from tests.support.tiny_pixtral import change

BUILDERS = {
    "idefics2": tiny_idefics2.idefics2,
    "idefics3": tiny.idefics3,
    "llava_next": tiny_llava_next.llava_next,
    "pixtral": tiny_pixtral.pixtral,
    "gemma3": tiny_gemma3.gemma3,
    "gemma4": partial(tiny_gemma4.gemma4, kind="small", text={"vocab_size": 400}),
    "gemma4_unified": partial(tiny_gemma4.gemma4, kind="unified"),
    "internvl": tiny_internvl.internvl,
    "deepseek_ocr2": tiny_deepseek.deepseek_ocr2,
    "glm_ocr": tiny_glm_ocr.glm_ocr,
    **{name: partial(tiny_qwen.qwen, model_type=name) for name in ("qwen2_5_vl", "qwen3_5_moe")},
}


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(loader, "cache_folder", lambda: tmp_path / "cache")


def open_dummy(folder):
    return loader.with_stand_ins(Checkpoint.open(str(folder), dummy=True))


def config_alone(model, folder, **text):
    config = json.loads((model / "config.json").read_text())
    config.get("text_config", config).update({"vocab_size": 400} | text)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("family", BUILDERS)
def test_a_dummy_model_with_only_a_config_serves_images_and_schemas(family, tmp_path):
    folder = config_alone(BUILDERS[family](tmp_path / "real"), tmp_path / "bare")
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": ["yes", "no"]}}}
    with served(folder, load_format="dummy") as client:
        replies = [client.chat(user(noise(70, 50, seed), "What?"), logprobs=True) for seed in (0, 1)]
        bound = client.chat(user("Well?"), response_format=schema, max_tokens=20)
    first, second = ([x["logprob"] for x in r["choices"][0]["logprobs"]["content"]] for r in replies)
    assert first != second
    assert all(-20 < logprob < 0 for logprob in first)
    assert json.loads(bound["choices"][0]["message"]["content"]) in ("yes", "no")
    assert [path.name for path in folder.iterdir()] == ["config.json"]


def test_a_models_own_small_files_are_kept_and_its_weights_are_not_read(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "model.safetensors").write_text("not weights")
    dummy = open_dummy(folder)
    small = {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix != ".safetensors"}
    assert {path.name: path.read_bytes() for path in dummy.folder.iterdir()} == small
    assert dummy.weight_files("text") == []
    assert dummy.fingerprint == open_dummy(tiny_model).fingerprint
    assert dummy.fingerprint != Checkpoint.open(str(tiny_model)).fingerprint


@pytest.mark.parametrize("part", ["text", "vision"])
def test_random_weights_have_the_names_shapes_and_dtype_of_saved_ones(tmp_path, part):
    folder, backend = str(tiny.idefics3(tmp_path, dtype=torch.bfloat16)), choose_backend("cpu", threads=1)
    real, dummy = (Weights(Checkpoint.open(folder, dummy=x), part, backend).left for x in (False, True))
    assert {n: (x.shape, x.dtype) for n, x in dummy.items()} == {
        n: (x.shape, x.dtype) for n, x in real.items()
    }


def test_a_random_matrix_depends_only_on_its_name_and_preserves_variance():
    first, again, other = (random_weight(Stored(None, f"{x}.weight", (2000, 512), "F32")) for x in "aab")
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert len(first.unique(dim=0)) == 2000
    assert (first @ torch.ones(512)).std() == pytest.approx(1, rel=0.15)


def test_a_quantised_dummy_model_takes_the_memory_of_its_format(tiny_model, tmp_path):
    folder = config_alone(tiny_model, tmp_path / "bare")
    change(folder, "config.json", quantization_config={"quant_method": "awq", "bits": 4, "group_size": 24})
    weights = Weights(open_dummy(folder), "text", choose_backend("cpu", threads=1))
    before, layer = weights.loaded_bytes(), weights.linear("text.layers.0.mlp.down_proj")
    assert (layer.weight.shape[1], layer.matrix.group) == (72 // 8, 24)
    assert before - weights.loaded_bytes() == pytest.approx(48 * 72 // 2 + 48 * 3 * 8, abs=1)


def test_a_vocabulary_too_small_for_bytes_is_refused(tiny_model, tmp_path):
    with pytest.raises(SetupError, match=r"needs a vocab_size of \d+, where its config has 100"):
        open_dummy(config_alone(tiny_model, tmp_path / "bare", vocab_size=100))
