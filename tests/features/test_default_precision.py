"""What --dtype auto means on a CPU. The rest of the suite runs with CHIASM_DTYPE=float32."""

import json

import pytest
import torch

from chiasm.verify.command import dtype_to_verify
from chiasm_core.checkpoint import Checkpoint
from chiasm_core.compute.cpu import native
from chiasm_core.settings import DecoderSettings, ServeSettings
from chiasm_decoder.cache.capacity import Capacity
from chiasm_decoder.model.architecture import read_architecture
from chiasm_decoder.model.text import TextModel
from chiasm_decoder.runner.model_runner import new_forward
from chiasm_decoder.startup.loading import open_weights
from tests.support import tiny
from tests.support.compressed import compressed
from tests.support.requests import noise, user
from tests.support.stack import served
from tests.support.steps import logits
from tests.support.tiny_gemma3 import gemma3


def weights_of(folder, **settings):
    return open_weights(Checkpoint.open(str(folder)), DecoderSettings(device="cpu", threads=1, **settings))


@pytest.fixture(scope="module")
def bfloat16_model(tmp_path_factory):
    return tiny.idefics3(tmp_path_factory.mktemp("bfloat16"), dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("config", "dtype"),
    [
        ({"dtype": "bfloat16"}, "bfloat16"),
        ({"torch_dtype": "float32", "text_config": {"torch_dtype": "bfloat16"}}, "float32"),
        ({"dtype": None, "text_config": {"dtype": "bfloat16"}}, "bfloat16"),
        ({"model_type": "gemma3"}, None),
    ],
)
def test_a_checkpoints_dtype_is_read_from_either_level_of_its_config(tmp_path, config, dtype):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert Checkpoint.open(str(tmp_path)).dtype == dtype


@pytest.mark.parametrize("faster", [True, False])
def test_auto_is_bfloat16_only_for_a_bfloat16_checkpoint_on_a_cpu_where_that_is_faster(
    bfloat16_model, tiny_model, monkeypatch, faster
):
    monkeypatch.setattr("chiasm_core.compute.weights.check_native_kernels", lambda backend: None)
    monkeypatch.setattr(native.library(), "multiplies_bfloat16", lambda: True)
    monkeypatch.setattr(native.library(), "prefers_bfloat16", lambda: faster)
    weights = weights_of(bfloat16_model, dtype="auto")
    assert weights.backend.dtype_name == ("bfloat16" if faster else "float32")
    assert "--dtype bfloat16" not in weights.faster_settings
    verified = dtype_to_verify(weights.checkpoint, ServeSettings(device="cpu", dtype="auto"))
    assert (verified == "bfloat16") == faster
    assert weights_of(bfloat16_model, dtype="float32").precision == "float32"
    assert weights_of(bfloat16_model, dtype="auto", kernels=False).precision == "float32"
    assert weights_of(tiny_model, dtype="auto").precision == "float32"


def test_the_encoder_and_the_decoder_resolve_auto_alike_on_this_cpu(bfloat16_model):
    expected = "bfloat16" if native.library().prefers_bfloat16() else "float32"
    with served(bfloat16_model, dtype="auto") as client:
        assert client.chat(user(noise(40, 40)))["usage"]["completion_tokens"]
        for replica in (*client.stack.encoders, *client.stack.decoders):
            assert client.http.get(f"{replica.url}/ready").json()["dtype"].split("+")[0] == expected


def test_a_4_bit_checkpoint_has_int8_activations_and_an_int8_tied_head_unless_float32_is_given(tmp_path):
    if not native.library().multiplies_int8():
        pytest.skip("this processor has no int8 dot products")
    folder, found = tmp_path / "small", {}
    compressed(gemma3(tmp_path / "base"), folder, {"num_bits": 4, "strategy": "channel"})
    for dtype in ("float32", "auto"):
        weights = weights_of(folder, dtype=dtype)
        model = TextModel(read_architecture(weights.checkpoint.config), weights)
        assert model.head is model.embedding
        assert (model.head.scales is not None) == ("grouped-int8" in model.precision) == (dtype == "auto")
        capacity = Capacity(128, 128, 4, [8] * len(model.shape.kv_cache_groups))
        found[dtype] = torch.from_numpy(logits(model, new_forward(model, capacity)))
    exact, rounded = (x.log_softmax(-1) for x in found.values())
    assert 0 < (exact.exp() * (exact - rounded)).sum(-1).mean() < 0.01
    assert dtype_to_verify(weights.checkpoint, ServeSettings(device="cpu", dtype="auto")) == "float32"
