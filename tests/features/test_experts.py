import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from chiasm_core.checkpoint.adapters import open_adapters
from chiasm_core.compute.quant.quantised import quantise
from chiasm_core.errors import SetupError
from tests.support.lora import adapter
from tests.support.oracle import Oracle, conversation
from tests.support.releases import release
from tests.support.stack import served
from tests.support.tiny_gemma4 import gemma4
from tests.support.tiny_qwen import qwen

FP8 = {"quant_method": "fp8", "weight_block_size": [16, 16]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 16}


@pytest.fixture(scope="module")
def fused(tmp_path_factory):
    return qwen(tmp_path_factory.mktemp("fused"), "qwen3_vl_moe", vision={"deepstack_visual_indexes": []})


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    return qwen(
        tmp_path_factory.mktemp("single"), "qwen3_5_moe", published=False, text={"full_attention_interval": 1}
    )


def test_experts_are_quantised_as_they_load_and_their_routers_are_not(single):
    def rounded(weight, format="int4"):
        return quantise(weight, format, torch.device("cpu")).dequantised()

    oracle = Oracle(single)
    oracle.model.lm_head.weight.data = rounded(oracle.model.lm_head.weight.data, "int8")
    for name, weight in oracle.model.model.language_model.named_parameters():
        if "_proj" in name:
            weight.data = rounded(weight.data.flatten(0, -2)).view_as(weight)
    with served(single, quantization="int4", quantize_tower=False) as client:
        oracle.check(client, conversation())


@pytest.mark.parametrize(("base", "config"), [("fused", FP8), ("single", FP8), ("single", AWQ)])
def test_a_quantised_moe_checkpoint_answers_as_its_dequantised_weights_do(request, tmp_path, base, config):
    folder, oracle = release(request.getfixturevalue(base), tmp_path, config)
    assert any("experts" in name and "scale" in name for name in load_file(folder / "model.safetensors"))
    with served(folder) as client:
        oracle.check(client, conversation())


@pytest.mark.parametrize("kernels", [True, False])
def test_gemmas_experts_run_beside_its_dense_mlp(tmp_path, kernels):
    folder = gemma4(tmp_path, "experts")
    with served(folder, kernels=kernels) as client:
        Oracle(folder).check(client, conversation())


def test_the_shared_expert_and_its_gate_can_be_adapted(single, tmp_path):
    oracle = adapter(single, tmp_path, r".*language_model.*(shared_expert\.\w+_proj|shared_expert_gate)")
    with served(single, lora={"tuned": str(tmp_path)}) as client:
        oracle.check(client, conversation(), {"model": "tuned"})


def test_an_adapter_of_fused_experts_is_refused_by_name(fused, tmp_path):
    adapter(fused, tmp_path, [], target_parameters=["mlp.experts.down_proj"])
    with pytest.raises(SetupError, match=r"target_parameters .*experts\.down_proj"):
        open_adapters({"tuned": str(tmp_path)})


@pytest.mark.parametrize("layer", ["experts.0.up_proj", "gate"])
def test_an_adapter_of_a_single_expert_or_a_router_is_refused_by_name(tmp_path, layer):
    name = f"base_model.model.model.language_model.layers.0.mlp.{layer}"
    factors = {f"{name}.lora_A.weight": torch.ones(8, 64), f"{name}.lora_B.weight": torch.ones(48, 8)}
    save_file(factors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 8}))
    with pytest.raises(SetupError, match=f"{layer}.*Routed experts and their router cannot be adapted"):
        open_adapters({"tuned": str(tmp_path)})
