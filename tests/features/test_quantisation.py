import json

import pytest
import torch
from pydantic import ValidationError

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.compute import quantised_matmul
from chiasm_core.compute.backend import Backend, choose_backend
from chiasm_core.compute.linear import Linear
from chiasm_core.compute.quant.quantised import quantise
from chiasm_core.compute.weights import Weights
from chiasm_core.errors import SetupError
from chiasm_core.families import family_of
from chiasm_core.settings import DecoderSettings
from chiasm_decoder.startup.loading import load_engine
from tests.support import tiny
from tests.support.compressed import compressed
from tests.support.oracle import Oracle, conversation
from tests.support.requests import noise, tiles, user
from tests.support.stack import Stack, served
from tests.support.tiny_gemma3 import gemma3

CPU = torch.device("cpu")
BFLOAT16 = Backend(CPU, torch.bfloat16)


@pytest.mark.parametrize(("format", "levels"), [("int8", 254), ("int4", 15)])
def test_quantisation_error_is_at_most_half_a_level(format, levels):
    weight = torch.randn(300, 192, generator=torch.Generator().manual_seed(0))
    weight[0], weight[1] = 0, 3
    error = (quantise(weight, format, CPU).dequantised() - weight).abs().amax(1)
    assert (error <= weight.abs().amax(1) / levels + 1e-6).all()


@pytest.mark.parametrize("format", ["int8", "int4", "fp8"])
def test_pytorchs_quantised_kernels_match_the_dequantised_weights(format, monkeypatch):
    monkeypatch.setattr(quantised_matmul, "has_float8", lambda backend: True)
    torch.manual_seed(0)
    weight, bias = quantise(torch.randn(64, 256), format, CPU), torch.randn(64)
    assert quantised_matmul.kernel_for(BFLOAT16, weight)
    layer = Linear(BFLOAT16, weight, bias)
    assert layer.weight.nbytes == 64 * 256 // (2 if format == "int4" else 1)
    for shape in [(0,), (1,), (40,), (2, 3)]:
        x = torch.randn(*shape, 256).bfloat16()
        expected = x.float() @ weight.dequantised().T + bias
        assert (layer(x) - expected).norm() <= (0.04 if format == "fp8" else 0.01) * expected.norm()


def test_a_wrong_pytorch_kernel_fails_the_startup_check(monkeypatch):
    monkeypatch.setattr(torch, "_weight_int8pack_mm", lambda x, levels, scales: x @ levels.T.to(x.dtype))
    with pytest.raises(SetupError, match="int8 kernel failed its check"):
        Linear(BFLOAT16, quantise(torch.randn(16, 32), "int8", CPU))


@pytest.mark.parametrize(("format", "kernels"), [("int8", True), ("int4", True), ("int4", False)])
@pytest.mark.usefixtures("unrounded_activations")
def test_a_quantised_model_answers_as_transformers_does_on_its_dequantised_weights(
    tiny_model, format, kernels
):
    oracle = Oracle(tiny_model)
    for name, module in oracle.model.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = quantise(
                module.weight.data, "int8" if name == "lm_head" else format, CPU
            ).dequantised()
    with served(tiny_model, quantization=format, kernels=kernels) as client:
        oracle.check(client, conversation())
        with pytest.raises(AssertionError):
            Oracle(tiny_model).check(client, conversation())


@pytest.mark.parametrize("format", [None, "int8", "int4"])
def test_the_memory_estimate_for_quantised_weights_equals_their_loaded_size(tmp_path, format):
    folder = tiny.idefics3(tmp_path, {"hidden_size": 256, "intermediate_size": 512}, dtype=torch.bfloat16)
    checkpoint = Checkpoint.open(str(folder))
    foretold = Weights(checkpoint, "text", choose_backend("cpu", threads=1), format).loaded_bytes()
    model = load_engine(checkpoint, DecoderSettings(device="cpu", threads=1, quantization=format)).model
    pairs = [(layer.mixer, layer.feed_forward) for layer in model.layers]
    layers = [x for mixer, dense in pairs for x in (mixer.qkv, mixer.out, dense.gate_up, dense.down)]
    parts = [part for x in [*layers, model.head, model.embedding] for part in (x.weight, x.scales)]
    assert sum(part.nbytes for part in parts if part is not None) == pytest.approx(foretold, rel=0.05)
    assert (
        foretold / (folder / "model.safetensors").stat().st_size
        < {None: 1, "int8": 0.55, "int4": 0.4}[format]
    )


def test_only_an_unquantised_tower_shares_cached_tiles_with_the_base_model(tiny_model, redis_server):
    encoded = []
    for settings in [{}, {"quantization": "int8"}, {"quantization": "int4", "quantize_tower": False}]:
        with served(tiny_model, redis_url=redis_server.url, **settings) as client:
            encoded.append(tiles(client.chat(user(noise(40, 40))))[0])
    assert encoded == [10, 10, 0]


def test_new_answers_use_one_precision_and_never_fail_over_to_another(tiny_model, caplog):
    with Stack(tiny_model, failover_seconds=1) as stack:
        stack.encoder()
        other = stack.decoder(quantization="int4")
        stack.gateway().chat(user("Hello. " * 9))  # so that routing by prefix would choose this decoder
        first = stack.decoder()  # float32 wins a tie with float32+int4
        both = stack.gateway()
        assert caplog.text.count(f"compute in float32, and none to {other.url} (float32+int4)") == 1
        run = first.engine.runner.forward

        def failing(batch):
            if batch.positions[-1] > 110:
                raise torch.AcceleratorError
            return run(batch)

        first.engine.runner.forward = failing
        *_, last = both.events(user("Hello. " * 9), max_tokens=100)
        assert "No decoder" in last["error"]["message"]
        assert both.chat(user("Hello. " * 9))["usage"]["completion_tokens"] == 8


SCHEMES = {
    "w4a16": {"weights": {"num_bits": 4, "strategy": "group", "group_size": 24}},
    "w4a16-asymmetric": {
        "weights": {"num_bits": 4, "strategy": "group", "group_size": 8, "symmetric": False}
    },
    "w8a16-everywhere": {"weights": {"num_bits": 8, "strategy": "channel"}, "targets": ["Linear"]},
    "w8a8": {"weights": {"strategy": "channel"}, "activations": {"strategy": "token", "dynamic": True}},
    "fp8-static": {"weights": {"type": "float"}, "activations": {"type": "float"}},
    "fp8-blocks": {
        "weights": {"type": "float", "strategy": "block", "block_structure": [32, 24]},
        "activations": {"type": "float", "strategy": "group", "group_size": 24, "dynamic": True},
    },
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_compressed_tensors_checkpoint_answers_as_its_dequantised_weights_do(tiny_model, tmp_path, scheme):
    oracle = compressed(tiny_model, tmp_path, **SCHEMES[scheme])
    assert (tmp_path / "model.safetensors").stat().st_size < (tiny_model / "model.safetensors").stat().st_size
    with served(tmp_path, kernels=scheme != "w8a8") as client:
        oracle.check(client, conversation())


def test_a_compressed_tensors_gemma_with_a_tied_head_answers_correctly(tmp_path):
    oracle = compressed(gemma3(tmp_path / "base"), tmp_path / "small", {"num_bits": 4, "strategy": "channel"})
    with served(tmp_path / "small") as client:
        oracle.check(client, conversation())


def group(format="pack-quantized", **weights):
    return {"format": format, "config_groups": {"all": {"weights": weights or {"num_bits": 4}}}}


@pytest.mark.parametrize(
    ("config", "name"),
    [
        *(({"quant_method": method}, method) for method in ("gptq", "bitsandbytes", "fbgemm_fp8")),
        (group("nvfp4-pack-quantized"), "nvfp4"),
        (group(num_bits=3), "int3"),
        (group(actorder="group"), "actorder"),
        (group(strategy="tensor_group"), "tensor_group"),
        (group() | {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        (group() | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (group() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
    ],
)
def test_an_unsupported_format_is_refused_by_name_from_the_config_alone(tmp_path, config, name):
    described = {
        "model_type": "gemma3",
        "quantization_config": {"quant_method": "compressed-tensors"} | config,
    }
    (tmp_path / "config.json").write_text(json.dumps(described))
    with pytest.raises(SetupError, match=name):
        family_of(Checkpoint.open(str(tmp_path)))


def test_the_quantization_flag_refuses_awq_and_on_a_cpu_fp8(tiny_model):
    with pytest.raises(ValidationError, match="awq is not supported"):
        DecoderSettings(quantization="awq")
    with pytest.raises(SetupError, match=r"fp8 needs .* GPU"):
        load_engine(Checkpoint.open(str(tiny_model)), DecoderSettings(device="cpu", quantization="fp8"))
