"""The text models of Gemma 4, Ministral 3, InternVL and GLM-OCR, served and compared with transformers."""

from dataclasses import replace
from functools import cache, partial

import pytest
import torch
import transformers

from chiasm_core.compute.quant.quantised import quantise
from chiasm_core.errors import SetupError
from chiasm_decoder.model.architecture import read_architecture
from chiasm_decoder.model.attention import Attention
from chiasm_decoder.model.gemma4_layer import Gemma4Layer, PerLayerGate
from chiasm_decoder.model.text import TextModel
from tests.support.lora import adapter
from tests.support.oracle import Oracle, conversation
from tests.support.requests import noise
from tests.support.stack import served
from tests.support.text_proofs import (
    changing_the_shape,
    check_disagrees,
    check_drafts,
    check_every_path,
    with_rope,
)
from tests.support.tiny_gemma4 import KINDS, gemma4
from tests.support.tiny_glm_ocr import glm_ocr
from tests.support.tiny_internvl import internvl
from tests.support.tiny_pixtral import PixtralOracle, ministral3

BUILDERS = {f"gemma4-{kind}": partial(gemma4, kind=kind) for kind in KINDS} | {
    "glm-ocr": glm_ocr,
    "ministral3": ministral3,
    "internvl3": partial(internvl, release="3"),
    "internvl3.5": partial(internvl, release="3.5"),
}
# These models cover every operation that the others use.
IN_PLAIN_TORCH = ["gemma4-small", "gemma4-experts", "glm-ocr", "ministral3"]


@pytest.fixture(scope="module")
def oracle_of(tmp_path_factory):
    @cache
    def make(name):
        folder = BUILDERS[name](tmp_path_factory.mktemp(name))
        return PixtralOracle(folder) if name == "ministral3" else Oracle(folder)

    return make


@pytest.mark.parametrize(
    ("name", "kernels"), [*((name, True) for name in BUILDERS), *((name, False) for name in IN_PLAIN_TORCH)]
)
def test_answers_match_transformers_cold_warm_chunked_forked_and_preempted(oracle_of, name, kernels):
    check_every_path(oracle_of(name), kernels)


def test_a_save_pretrained_checkpoint_with_shared_kv_matches_transformers_with_speculation(tmp_path):
    check_drafts(Oracle(gemma4(tmp_path, "small", published=False)))


def test_the_longest_image_gets_bidirectional_attention_with_head_dim_512(tmp_path):
    text = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    gemma4(tmp_path, text=text | {"global_head_dim": 512}, images={"max_soft_tokens": 1120})
    with served(tmp_path) as client:
        reply = Oracle(tmp_path).check(client, [("user", [noise(70, 40), "What?"])], {"max_tokens": 2})
    assert reply["usage"]["prompt_tokens"] > 1050


@pytest.mark.usefixtures("unrounded_activations")
def test_an_adapter_and_quantisation_reach_the_per_layer_inputs(oracle_of, tmp_path):
    base = oracle_of("gemma4-small").folder
    targets = r".*language_model.*(_proj|per_layer_input_gate|per_layer.*_projection)"
    oracle = adapter(base, tmp_path, targets)
    oracle.model.lm_head.weight = torch.nn.Parameter(oracle.model.lm_head.weight.clone(), requires_grad=False)
    for name, module in oracle.model.named_modules():
        if isinstance(module, torch.nn.Linear) and "language_model" in name and "lora_" not in name:
            module.weight.data = quantise(module.weight.data, "int8", torch.device("cpu")).dequantised()
    with served(base, lora=f"mine={tmp_path}", quantization="int8", quantize_tower=False) as client:
        oracle.check(client, conversation(), {"model": "mine"})


def test_shared_kv_layers_compute_only_a_prompts_last_token(oracle_of, monkeypatch):
    oracle, seen, attend = oracle_of("gemma4-small"), {True: [], False: []}, Attention.__call__

    def counting(layer, x, *rest):
        seen[layer.own.shared_kv].append(len(x))
        return attend(layer, x, *rest)

    with served(oracle.folder) as client:
        monkeypatch.setattr(Attention, "__call__", counting)
        oracle.check(client, conversation(), {"max_tokens": 1})
    assert max(seen[False]) > 50
    assert seen[True] == [1, 1]


def with_attention(shape, **changes):
    return replace(shape, layers=[replace(x, mixer=replace(x.mixer, **changes)) for x in shape.layers])


def with_kinds(shape, **changes):
    return replace(shape, kv_cache_groups=[replace(kind, **changes) for kind in shape.kv_cache_groups])


def changing_each_layer(**changes):
    def switch_off(patch):
        load = Gemma4Layer.__init__
        patch.setattr(
            Gemma4Layer, "__init__", lambda layer, *rest: load(layer, *rest) or vars(layer).update(changes)
        )

    return switch_off


def sharing_the_first_caches(patch):
    make = TextModel.new_caches

    def wrong(model, capacity):
        caches = make(model, capacity)
        return [*caches[:4], *caches[:2]]

    patch.setattr(TextModel, "new_caches", wrong)


def shape_with(function, **changes):
    return changing_the_shape(partial(function, **changes))


SWITCHES = {
    "growing-queries": ("ministral3", shape_with(with_rope, change=lambda rope: {"query_growth": None})),
    "adjacent-pairs": ("glm-ocr", shape_with(with_rope, change=lambda rope: {"adjacent_pairs": False})),
    "proportional-rope": ("gemma4-dense", shape_with(with_rope, change=lambda rope: {"type": "default"})),
    "normed-values": ("gemma4-dense", shape_with(with_attention, value_norm=False)),
    "causal-full-layers": ("gemma4-dense", shape_with(with_kinds, always_causal=False)),
    "bidirectional-sliding-layers": ("gemma4-dense", shape_with(with_kinds, always_causal=True)),
    "the-soft-cap": ("gemma4-dense", shape_with(replace, logit_softcap=None)),
    "layer-scalars": ("gemma4-dense", changing_each_layer(scalar=1)),
    "side-experts": ("gemma4-experts", changing_each_layer(side_experts=None)),
    "which-cache-is-shared": ("gemma4-small", sharing_the_first_caches),
    "per-layer-inputs": (
        "gemma4-small",
        lambda patch: patch.setattr(PerLayerGate, "__call__", lambda gate, x, *_: gate.out(gate.gate(x))),
    ),
    "the-pad-token-under-an-image": (
        "gemma4-small",
        changing_the_shape(lambda x: replace(x, per_layer_inputs=replace(x.per_layer_inputs, pad_token=9))),
    ),
}


@pytest.mark.parametrize("feature", SWITCHES)
def test_the_comparison_with_transformers_fails_when_a_feature_is_disabled(oracle_of, feature, monkeypatch):
    name, switch_off = SWITCHES[feature]
    switch_off(monkeypatch)
    check_disagrees(oracle_of(name))


@pytest.mark.parametrize("tied", [True, False])
def test_ministrals_top_level_config_decides_whether_its_head_is_tied(tied):
    text = {"model_type": "ministral3", "tie_word_embeddings": not tied}
    assert (
        read_architecture(transformers.Mistral3Config(text_config=text, tie_word_embeddings=tied)).tied
        == tied
    )


@pytest.mark.parametrize(
    ("config", "text", "name"),
    [
        ("Gemma4Config", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("Gemma4Config", {"num_kv_shared_layers": 28}, "num_kv_shared_layers"),
        ("Gemma4Config", {"vocab_size_per_layer_input": 1000}, "vocab_size_per_layer_input"),
        ("Gemma4Config", {"hidden_activation": "relu"}, "hidden_activation"),
        ("InternVLConfig", {"model_type": "qwen3", "use_sliding_window": True}, "use_sliding_window"),
        ("InternVLConfig", {"model_type": "qwen3_moe"}, "qwen3_moe"),
        ("GlmOcrConfig", {"attention_bias": True}, "attention_bias"),
    ],
)
def test_a_setting_that_would_change_the_output_is_refused_by_name(config, text, name):
    with pytest.raises(SetupError, match=name):
        read_architecture(getattr(transformers, config)(text_config=text))
