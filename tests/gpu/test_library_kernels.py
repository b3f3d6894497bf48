"""Other libraries' kernels as candidates. Without a GPU, stand-ins compute what the libraries document.

torch's meta functions check that each call has the shapes, strides and dtypes that its CUDA kernel demands.
"""

import logging
import sys
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from chiasm_core.checkpoint.compression import read_compression
from chiasm_core.compute.attention import attend_plainly, attend_within
from chiasm_core.compute.backend import Backend
from chiasm_core.compute.delta_net import delta_net
from chiasm_core.compute.delta_net_layout import DeltaNetShape
from chiasm_core.compute.experts import routed_experts
from chiasm_core.compute.kernel_check import require_close
from chiasm_core.compute.quant.packed import Packed
from chiasm_core.compute.quant.quantised import quantise
from chiasm_core.compute.quant.readers import read_layer
from tests.support.experts import random_experts


@pytest.fixture
def hopper(fast, narrow_floats, monkeypatch):
    """A backend in bfloat16 that is offered an H100's candidates."""
    if fast.device.type == "cuda":
        pytest.skip("a GPU checks the real kernels at startup")
    for module in ("triton_matmul", "fp8_matmul", "expert_tuning"):
        monkeypatch.setattr(f"chiasm_core.compute.gpu.{module}.capability", lambda _: (9, 0))
    return replace(fast, dtype=torch.bfloat16)


def stand_in(monkeypatch, owner, name, compute):
    real = getattr(owner, name)

    def on_meta(x):
        is_tensor = isinstance(x, torch.Tensor)
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") if is_tensor else x

    def call(*args, **named):
        like = real(*map(on_meta, args), **{key: on_meta(x) for key, x in named.items()})
        return compute(*args, **named).to(like.dtype).view(like.shape)

    monkeypatch.setattr(owner, name, call)


def by_expert(x, matrices, offs):
    return torch.cat(
        [rows @ own for rows, own in zip(x.tensor_split(offs[:-1].long()), matrices, strict=True)]
    )


def test_block_fp8_is_multiplied_in_fp8_by_triton_and_by_scaled_mm(hopper, monkeypatch):
    from chiasm_core.compute.gpu.matmul_tuning import MatmulTuner

    def scaled_mm(x, matrix, x_scales, _, scales, __, output_dtype):
        assert len(x) % 4 == 0
        whole = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(matrix)]
        return (x.float() * x_scales.repeat_interleave(128, 1)) @ (matrix.float() * whole)

    stand_in(monkeypatch, F, "scaled_mm", scaled_mm)
    torch.manual_seed(0)
    sizes = torch.tensor([[1.0, 3, 9], [5, 1, 2]]).repeat_interleave(128, 0).repeat_interleave(128, 1)
    weight = Packed.of(quantise(torch.randn(256, 384) * sizes, "fp8", hopper.device, 128), hopper.device)
    x = hopper.to_device(torch.randn(7, 384) * sizes[-1].flip(0))
    tuner = MatmulTuner(hopper)
    w8a8 = tuner.candidates(weight, 128).keys() - tuner.candidates(weight, 64).keys()
    w8a8 = [tuner.candidates(weight, 128)[name] for name in w8a8 if not name.startswith("Tile")]
    assert len(w8a8) == 3
    for kernel in w8a8:
        require_close(kernel(x, weight), x.float() @ weight.dequantised(torch.float32).T)
    assert replace(weight, scales=torch.rand_like(weight.scales)).block_scales is None


@pytest.mark.parametrize(
    ("format", "group", "winner"),
    [(torch.bfloat16, None, "grouped_mm"), ("fp8", None, "grouped_mm"), ("fp8", 128, "W8A8")],
    ids=str,
)
def test_each_candidate_for_experts_passes_its_check_and_the_fastest_runs(
    hopper, timed, monkeypatch, caplog, format, group, winner
):
    from chiasm_core.compute.gpu import expert_tuning

    def scaled(x, matrices, x_scales, scales, offs, out_dtype):
        return by_expert(x.float() * x_scales[:, None], matrices.float() * scales[:, None], offs)

    stand_in(monkeypatch, F, "grouped_mm", by_expert)
    stand_in(monkeypatch, torch, "_scaled_grouped_mm", scaled)
    for name, value in {"TOKENS": [3], "FOR_FEW": [expert_tuning.Tile(16, 128, 128, 4, 4)]}.items():
        monkeypatch.setattr(expert_tuning, name, value)
    monkeypatch.setattr(expert_tuning, "default_tile", lambda *_: expert_tuning.FOR_FEW[0])
    monkeypatch.setattr(expert_tuning, "can_time", lambda _: True)
    monkeypatch.setattr(expert_tuning, "chosen_kernels", lambda _, chosen={}: chosen)
    contests = timed(lambda name: winner not in name)
    experts = random_experts(3, 256, 128 if group else 32, format, group)
    layer, _ = (routed_experts(hopper, experts, 3, 2) for _ in range(2))
    assert len(contests) == 1 and winner in str(contests) and "Not using" not in caplog.text
    x, logits = hopper.to_device(torch.randn(5, 256)), hopper.to_device(torch.randn(5, 3))
    logits[:, 1] = -9  # an expert with no tokens
    if winner == "grouped_mm":
        monkeypatch.setattr("chiasm_core.compute.gpu.triton_experts.grouped_matmul_kernel", None)
    require_close(layer(x, logits, hopper), layer.in_plain_torch(x, logits))


@pytest.mark.parametrize("right", [True, False])
def test_varlen_attention_takes_even_a_lone_tile_but_only_if_it_is_right(
    hopper, timed, monkeypatch, caplog, right
):
    from torch.nn.attention import varlen

    from chiasm_core.compute.gpu import tower_attention

    def varlen_attn(q, k, v, starts, key_starts, longest, most_keys):
        assert starts.dtype == torch.int32 and longest == most_keys == starts.diff().max()
        calls.append(starts.diff().tolist())
        return attend_plainly(hopper, torch.stack([q, k, v], 1), calls[-1] if right else [len(q)])

    calls = []
    stand_in(monkeypatch, varlen, "varlen_attn", varlen_attn)
    monkeypatch.setattr(tower_attention, "LENGTHS", (9, 1, 3))
    monkeypatch.setattr(tower_attention, "prefill_tiles", lambda default: [default])
    monkeypatch.setattr(tower_attention, "can_time", lambda _: True)
    monkeypatch.setattr(tower_attention, "kernel_for", tower_attention.kernel_for.__wrapped__)
    timed(lambda name: "varlen" not in name)
    qkv = hopper.to_device(torch.randn(11, 3, 1, 72))
    require_close(attend_within(hopper, qkv, [11]), attend_plainly(hopper, qkv, [11]))
    assert (calls[-1] == [11]) == right
    assert ("Not using PyTorch's varlen_attn" in caplog.text) != right


@pytest.mark.parametrize("fla", ["right", "forgets its state", "missing"])
def test_fla_runs_prefills_only_if_it_is_installed_and_right(hopper, timed, monkeypatch, caplog, fla):
    from chiasm_core.compute.gpu import delta_net_tuning

    def chunk_gated_delta_rule(
        q, k, v, g, beta, initial_state, output_final_state, cu_seqlens, chunk_indices
    ):
        assert chunk_indices.tolist() == [[0, 0], [0, 1], [1, 0]]
        inputs = q.repeat_interleave(2, 2), k.repeat_interleave(2, 2), v, g, beta
        results = [
            torch_recurrent_gated_delta_rule(
                *(x[:, start:end] for x in inputs),
                initial_state=state[None] * (fla == "right"),
                output_final_state=output_final_state,
            )
            for (start, end), state in zip(pairwise(cu_seqlens), initial_state, strict=True)
        ]
        return torch.cat([out for out, _ in results], 1), torch.cat([state for _, state in results])

    module = SimpleNamespace(chunk_gated_delta_rule=chunk_gated_delta_rule)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", module)
    monkeypatch.setattr(delta_net_tuning, "fla_version", lambda: "0" if fla == "missing" else "0.6.2")
    monkeypatch.setattr(delta_net_tuning, "LENGTHS", [66, 1, 9])
    caplog.set_level(logging.INFO)
    timed(lambda name: "fla" not in name)
    chosen = delta_net_tuning.prefers_fla.__wrapped__(hopper, DeltaNetShape(1, 2, 16, 32, 4), delta_net)
    assert chosen == (fla == "right") and "Not using Triton" not in caplog.text
    assert {"right": "fla-core 0.6.2 is the fastest", "missing": "Not trying fla-core"}.get(
        fla, "Not using fla-core 0.6.2"
    ) in caplog.text


@pytest.mark.parametrize(("method", "words"), [("awq", (128, 2)), ("gptq", (16, 16))])
def test_packed_integers_are_unpacked_on_the_device(method, words):
    parts = {
        "qweight": torch.zeros(words).int(),
        "qzeros": torch.zeros(1, 2).int(),
        "scales": torch.ones(1, 16),
    }
    compression = read_compression({"quant_method": method, "bits": 4})
    weight = read_layer("x", parts, compression, torch.device("meta"))
    assert weight.shape == (16, 128) and weight.levels.is_meta and weight.dequantised().is_meta


def test_a_candidate_that_a_graph_cannot_capture_is_dropped_by_name(fast):
    from chiasm_core.compute.gpu import tuning
    from tests.gpu.simulated import H100, simulated

    def waits():
        if gpu.capturing:
            raise RuntimeError("operation not permitted when stream is capturing")
        return x

    with pytest.raises(AssertionError, match="Not using waits"), simulated(H100) as gpu:
        backend = Backend(torch.device("cuda", 0), torch.bfloat16, triton=True)
        x = tuning.noise(backend, 2, 8)
        chosen = tuning.fastest(backend, "a test", {"waits": waits, "right": x.clone}, x)
    assert chosen == "right"
