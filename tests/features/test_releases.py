import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.checkpoint.compression import read_compression
from chiasm_core.compute.backend import choose_backend
from chiasm_core.compute.quant.readers import read_layer
from chiasm_core.compute.weights import Weights
from chiasm_core.errors import SetupError
from chiasm_core.families import family_of
from tests.support import releases
from tests.support.oracle import Oracle, conversation
from tests.support.releases import release
from tests.support.stack import Stack, served

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [12, 24]}
STATIC = FP8 | {"activation_scheme": "static", "weight_block_size": None}
PER_TENSOR = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head"]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 24, "version": "gemm", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 24, "desc_act": False, "sym": True}


def read(parts, config):
    return read_layer(
        "x", {name.removeprefix("x."): x for name, x in parts.items()}, read_compression(config)
    )


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("sym", [True, False])
@pytest.mark.parametrize(("bits", "group"), [(4, 32), (4, -1), (8, 32)])
def test_gptq_layers_round_trip_in_each_format_symmetry_and_width(version, sym, bits, group):
    config = GPTQ | {"checkpoint_format": version, "sym": sym, "bits": bits, "group_size": group}
    weight = torch.randn(24, 96, generator=torch.Generator().manual_seed(0))
    weight[3] = weight[3].abs()  # whose zero point is 0, which the first version cannot lower
    parts, made = releases.gptq("x.weight", weight, config)
    torch.testing.assert_close(read(parts, config).dequantised(), made)


def test_an_fp8_layers_last_blocks_may_be_partial():
    parts, made = releases.fp8("x.weight", torch.randn(36, 72), FP8)
    parts["x.weight"] = parts["x.weight"][:30, :64]
    torch.testing.assert_close(read(parts, FP8).dequantised(), made[:30, :64])


@pytest.mark.parametrize(
    "config", [FP8, STATIC, PER_TENSOR, AWQ, GPTQ], ids=["blocks", "static", "per-tensor", "awq", "gptq"]
)
def test_a_quantised_checkpoint_answers_as_transformers_does_on_its_dequantised_weights(
    tiny_model, tmp_path, config
):
    pack = releases.per_tensor_fp8 if config is PER_TENSOR else None
    folder, oracle = release(tiny_model, tmp_path, config, pack)
    with served(folder) as client:
        oracle.check(client, conversation())
        with pytest.raises(AssertionError):
            Oracle(tiny_model).check(client, conversation())


@pytest.mark.parametrize("config", [FP8, AWQ, GPTQ], ids=lambda config: config["quant_method"])
def test_the_memory_estimate_for_a_quantised_checkpoint_equals_its_loaded_size(tiny_model, tmp_path, config):
    folder, _ = release(tiny_model, tmp_path, config)
    weights = Weights(Checkpoint.open(str(folder)), "text", choose_backend("cpu", kernels=False, threads=1))
    before, matrix = weights.loaded_bytes(), weights.matrix("text.layers.0.mlp.down_proj", (48, 72))
    assert (
        before - weights.loaded_bytes() == matrix.bytes.nbytes + matrix.scales.nbytes + matrix.offsets.nbytes
    )


def changed(folder, ending, value):
    weights = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    layer = min(name for name in weights if name.endswith("down_proj.qweight")).removesuffix("qweight")
    save_file(weights | {layer + ending: value}, folder / "model.safetensors")
    return folder


def test_an_extra_gptq_bias_is_ignored_only_if_it_is_zero(tiny_model, tmp_path):
    folder, _ = release(tiny_model, tmp_path, GPTQ)
    with Stack(changed(folder, "bias", torch.zeros(48))) as stack:
        assert stack.decoder().url
    with Stack(changed(folder, "bias", torch.ones(48))) as stack, pytest.raises(SetupError, match="bias"):
        stack.decoder()


def test_a_shuffled_g_idx_is_refused_even_if_the_config_denies_desc_act(tiny_model, tmp_path):
    folder, _ = release(tiny_model, tmp_path, GPTQ)
    changed(folder, "g_idx", torch.arange(72, dtype=torch.int32) % 3)
    with Stack(folder) as stack, pytest.raises(SetupError, match=r"down_proj.*desc_act"):
        stack.decoder()


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (GPTQ | {"desc_act": True}, "desc_act"),
        (GPTQ | {"dynamic": {"+:.*mlp.*": {"desc_act": True}}}, "desc_act"),
        (GPTQ | {"bits": 3}, "bits 3"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype"),
        (AWQ | {"version": "GEMV"}, "gemv"),
        (AWQ | {"bits": 8}, "bits 8"),
        (FP8 | {"fmt": "e5m2"}, "e5m2"),
        (FP8 | {"scale_fmt": "ue8m0"}, "ue8m0"),
        (FP8 | {"weight_block_size": [128]}, "weight_block_size"),
    ],
)
def test_an_unsupported_variant_is_refused_by_name_from_the_config_alone(tmp_path, config, name):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "quantization_config": config}))
    with pytest.raises(SetupError, match=f"{config['quant_method']} with .*{name}"):
        family_of(Checkpoint.open(str(tmp_path)))


@pytest.mark.parametrize("changes", [{"static_groups": True}, {"group_size": -1}])
def test_desc_act_is_read_where_it_leaves_the_groups_in_order(changes):
    assert read_compression(GPTQ | {"desc_act": True} | changes).format == "int4"
