"""Qwen's text models, served by all three services and compared with transformers."""

from dataclasses import replace
from functools import cache

import pytest
import torch
import transformers

from chiasm_core.compute.quant.quantised import quantise
from chiasm_core.errors import SetupError
from chiasm_decoder.cache.blocks import NO_STATE
from chiasm_decoder.model.architecture import read_architecture
from chiasm_decoder.model.operations.native import NativeOperations
from chiasm_decoder.model.shapes import DenseShape, ExpertsShape
from chiasm_decoder.scheduling.embeddings import PromptEmbeddings
from tests.support.lora import adapter
from tests.support.oracle import Oracle, conversation
from tests.support.stack import served
from tests.support.text_proofs import (
    changing_the_batch,
    changing_the_shape,
    check_disagrees,
    check_drafts,
    check_every_path,
    with_rope,
)
from tests.support.tiny_qwen import MODEL_TYPES, describe, qwen, qwen_tokenizer


@pytest.fixture(scope="module")
def oracle_of(tmp_path_factory):
    return cache(lambda model_type: Oracle(qwen(tmp_path_factory.mktemp(model_type), model_type)))


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_answers_match_transformers_cold_warm_chunked_forked_and_preempted(oracle_of, model_type, kernels):
    check_every_path(oracle_of(model_type), kernels)


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_5_moe"])
def test_a_save_pretrained_checkpoint_matches_transformers_with_speculation(tmp_path, model_type):
    check_drafts(Oracle(qwen(tmp_path, model_type, published=False)))


@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3_5"])
def test_an_adapter_gives_pefts_answers_and_leaves_the_base_alone(oracle_of, model_type, tmp_path):
    base = oracle_of(model_type)
    adapted = adapter(base.folder, tmp_path, r".*language_model.*_proj(_qkv|_z|_a|_b)?")
    with served(base.folder, lora=f"mine={tmp_path}") as client:
        adapted.check(client, conversation(), {"model": "mine"})
        base.check(client, conversation())


@pytest.mark.usefixtures("unrounded_activations")
def test_a_delta_net_quantised_at_load_gives_transformers_answers_on_the_rounded_weights(oracle_of):
    oracle = Oracle(oracle_of("qwen3_5").folder)
    for name, module in oracle.model.named_modules():
        if isinstance(module, torch.nn.Linear) and "visual" not in name:
            module.weight.data = quantise(module.weight.data, "int8", torch.device("cpu")).dequantised()
    with served(oracle.folder, quantization="int8", quantize_tower=False) as client:
        oracle.check(client, conversation())


def without_head_norms(patch):
    attend = NativeOperations.attend
    patch.setattr(
        NativeOperations, "attend", lambda ops, own, x, _, *more: attend(ops, own, x, (None, None), *more)
    )


SWITCHES = {
    "positions-in-a-grid": ("qwen2_5_vl", changing_the_batch(positions=lambda x: x[:, :1].repeat(1, 3))),
    "the-lag-after-the-prompt": (
        "qwen2_5_vl",
        lambda patch: patch.setattr(PromptEmbeddings, "mrope_lag", lambda *_: 0),
    ),
    "contiguous-sections": (
        "qwen2_5_vl",
        changing_the_shape(lambda x: with_rope(x, lambda rope: {"axes": (0, 1, 2, 1, 2, 1, 2, 2)})),
    ),
    "interleaved-sections": (
        "qwen3_vl",
        changing_the_shape(lambda x: with_rope(x, lambda rope: {"axes": tuple(sorted(rope.axes))})),
    ),
    "deepstack": ("qwen3_vl", changing_the_batch(deepstack=lambda x: None)),
    "the-order-of-deepstack": (
        "qwen3_vl",
        changing_the_batch(deepstack=lambda x: x if x is None else x.flip(0)),
    ),
    "partial-rotation": (
        "qwen3_5",
        changing_the_shape(
            lambda x: with_rope(x, lambda rope: {"dims": 4 * rope.dims, "axes": 4 * rope.axes})
        ),
    ),
    "the-norms-offset": ("qwen3_5", changing_the_shape(lambda x: replace(x, norm_offset=0))),
    "query-and-key-norms": ("qwen3_5", without_head_norms),
    "the-output-gate": (
        "qwen3_5",
        lambda patch: patch.setattr(NativeOperations, "sigmoid_gate", lambda ops, x, gate: x / 2),
    ),
    "recurrent-state": ("qwen3_5", changing_the_batch(state_in=lambda x: 0 * x + NO_STATE)),
}


@pytest.mark.parametrize("feature", SWITCHES)
def test_the_comparison_with_transformers_fails_when_a_feature_is_disabled(oracle_of, feature, monkeypatch):
    model_type, switch_off = SWITCHES[feature]
    switch_off(monkeypatch)
    check_disagrees(oracle_of(model_type))


def config_of(model_type, **text):
    return transformers.AutoConfig.for_model(**describe(model_type, qwen_tokenizer(), text, {}))


def rope(**settings):
    return {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [1, 3, 4]} | settings


@pytest.mark.parametrize(
    ("model_type", "text", "name"),
    [
        ("qwen2_5_vl", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen2_5_vl", {"rope_scaling": rope(mrope_section=[1, 2, 3])}, "mrope_section"),
        ("qwen2_5_vl", {"rope_scaling": rope(mrope_interleaved=True)}, "mrope_interleaved"),
        ("qwen3_vl", {"rope_scaling": rope(mrope_interleaved=False)}, "mrope_interleaved"),
        ("qwen3_vl", {"rope_scaling": rope(mrope_section=[8, 8])}, "mrope_section"),
        ("qwen3_vl", {"rope_scaling": rope(partial_rotary_factor=0.5)}, "partial_rotary_factor"),
        ("qwen3_vl_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_5", {"hidden_act": "gelu"}, "hidden_act"),
        ("qwen3_5", {"layer_types": ["sliding_attention"] * 4}, "sliding_attention"),
        ("qwen3_5_moe", {"mlp_only_layers": [1]}, "mlp_only_layers"),
    ],
)
def test_a_setting_that_would_change_the_output_is_refused_by_name(model_type, text, name):
    with pytest.raises(SetupError, match=name):
        read_architecture(config_of(model_type, **text))


def test_dense_layers_among_experts_yarn_and_a_tied_head_give_transformers_answers(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    text = {"decoder_sparse_step": 2, "mlp_only_layers": [3], "rope_scaling": rope(**yarn)}
    oracle = Oracle(
        qwen(tmp_path, "qwen3_vl_moe", published=False, text=text, config={"tie_word_embeddings": True})
    )
    with served(tmp_path) as client:
        oracle.check(client, conversation())
        layers = client.stack.decoders[0].engine.model.shape.layers
    assert [type(x.feed_forward) for x in layers] == [DenseShape, ExpertsShape, DenseShape, DenseShape]
