import pytest
import torch
from safetensors.torch import save_file

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.compute.backend import choose_backend
from chiasm_core.compute.expert_weights import read_experts
from chiasm_core.compute.experts import routed_experts
from chiasm_core.compute.quant.quantised import quantise
from chiasm_core.compute.weights import Shard, Weights
from chiasm_core.errors import SetupError
from tests.support.experts import gemmas_mix, random_experts, transformers_mix

NAME = "text.layers.0.mlp.experts"
FORMATS = [torch.float32, torch.bfloat16, torch.float16, "int8", "int4", "fp8"]


@pytest.fixture(params=["kernels", "plain"])
def backend(request):
    return choose_backend("cpu", kernels=request.param == "kernels", threads=2)


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_experts_give_transformers_result_in_every_format(backend, format):
    experts = random_experts(12, 72, 40, format)
    mix, router = routed_experts(backend, experts, 12, 3), torch.randn(12, 72) / 4
    for tokens in (1, 5, 150):
        x = torch.randn(tokens, 72)
        expected = transformers_mix(experts, router, 3, x)
        torch.testing.assert_close(mix(x, x @ router.T, backend), expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_the_c_experts_are_batch_invariant(format):
    backend = choose_backend("cpu", threads=2)
    mix = routed_experts(backend, random_experts(16, 72, 40, format), 16, 4)
    x, logits = torch.randn(200, 72), torch.randn(200, 16)
    together = mix(x, logits, backend)
    for size in (1, 7, 33):
        apart = [mix(*part, backend) for part in zip(x.split(size), logits.split(size), strict=True)]
        assert torch.equal(torch.cat(apart), together)


def test_only_the_top_k_experts_are_read_and_ties_go_to_the_first(backend):
    experts = random_experts(8, 32, 16)
    for number in (0, 2, 4, 6, 7):
        for matrix in experts[number]:
            matrix.fill_(torch.nan)
    x, logits = torch.randn(3, 32), torch.tensor([[0.0, 1, 0, 1, 0, 2, 1, 1]] * 3)
    assert routed_experts(backend, experts, 8, 3)(x, logits, backend).isfinite().all()


def test_a_token_that_is_not_finite_harms_no_other(backend):
    mix = routed_experts(backend, random_experts(8, 32, 16), 8, 3)
    x, logits = torch.randn(4, 32), torch.randn(4, 8)
    expected = mix(x, logits, backend)
    x[1], logits[1] = torch.nan, torch.nan
    torch.testing.assert_close(mix(x, logits, backend)[[0, 2, 3]], expected[[0, 2, 3]])


def test_experts_support_gelu_and_per_expert_scales(backend):
    experts, x, logits, scales = (
        random_experts(8, 32, 16),
        torch.randn(9, 32),
        torch.randn(9, 8),
        torch.rand(8),
    )
    mix = routed_experts(backend, experts, 8, 3, "gelu_pytorch_tanh", scales)
    torch.testing.assert_close(mix(x, logits, backend), gemmas_mix(experts, scales, 3, x, logits))


def test_experts_that_are_stored_in_different_ways_are_refused(backend):
    experts = [*random_experts(1, 32, 16), *random_experts(1, 32, 16, "int8")]
    with pytest.raises(SetupError, match="number 1 in int8"):
        routed_experts(backend, experts, 2, 1)


def saved(folder, experts, spelling):
    prefix = "model.language_model.layers.0.mlp.experts"
    gate_up, down = (torch.stack(matrices) for matrices in zip(*experts, strict=True))
    if spelling == "single":
        parts = dict(zip(("gate", "up", "down"), (*gate_up.chunk(2, 1), down), strict=True))
        weights = {f"{n}.{key}_proj.weight": x[n] for key, x in parts.items() for n in range(len(down))}
    else:
        weights = {"gate_up_proj": gate_up, "down_proj": down}
        weights = {name: x.mT if spelling == "swapped" else x for name, x in weights.items()}
    copies = {
        f"{prefix}.{name}": x.clone(memory_format=torch.contiguous_format) for name, x in weights.items()
    }
    save_file(copies, folder / "model.safetensors")
    (folder / "config.json").write_text('{"model_type": "qwen3_vl_moe"}')
    return Checkpoint.open(str(folder))


SPELLINGS = pytest.mark.parametrize("spelling", ["single", "fused", "swapped"])


@SPELLINGS
@pytest.mark.parametrize("inner", [24, 16, 32], ids=["oblong", "square gate_up", "square down"])
def test_separate_fused_and_transposed_experts_load_the_same_weights(tmp_path, spelling, inner):
    experts = random_experts(3, 32, inner)
    weights = Weights(saved(tmp_path, experts, spelling), "text", choose_backend("cpu", threads=1))
    torch.testing.assert_close(list(read_experts(weights, NAME, 3, 32, inner)), experts, atol=0, rtol=0)
    weights.finish()


@SPELLINGS
def test_experts_of_another_shape_are_refused_by_name(tmp_path, spelling):
    checkpoint = saved(tmp_path, random_experts(3, 32, 24), spelling)
    with pytest.raises(SetupError, match=r"mlp\.experts.* but the config implies"):
        list(read_experts(Weights(checkpoint, "text", choose_backend("cpu", threads=1)), NAME, 3, 32, 16))


@SPELLINGS
def test_tensor_parallel_shards_of_quantised_experts_sum_to_the_whole(tmp_path, backend, spelling):
    experts = random_experts(4, 64, 192)  # two workers cut a group of 64 in half
    checkpoint, x, router = saved(tmp_path, experts, spelling), torch.randn(9, 64), torch.randn(4, 64)

    def worker(index):
        weights = Weights(checkpoint, "text", backend, "int4", lambda name: Shard("down" in name, index, 2))
        return routed_experts(backend, read_experts(weights, NAME, 4, 64, 96), 4, 2)(x, x @ router.T, backend)

    rounded = [[quantise(matrix, "int4", backend.device) for matrix in expert] for expert in experts]
    expected = transformers_mix(rounded, router, 2, x)
    torch.testing.assert_close(worker(0) + worker(1), expected, atol=2e-5, rtol=1e-4)


@SPELLINGS
@pytest.mark.parametrize("format", [None, "int8", "int4"])
def test_the_memory_estimate_for_experts_equals_their_loaded_size(tmp_path, spelling, format):
    backend = choose_backend("cpu", threads=1)
    checkpoint = saved(tmp_path, random_experts(3, 256, 128, torch.bfloat16), spelling)
    weights = Weights(checkpoint, "text", backend, format)
    foretold = weights.loaded_bytes()
    mix = routed_experts(backend, read_experts(weights, NAME, 3, 256, 128), 3, 2)
    parts = [part for panels in (mix.gate_up, mix.down) for part in (panels.weights, panels.scales)]
    assert sum(part.nbytes for part in parts if part is not None) == pytest.approx(foretold, rel=0.02)
