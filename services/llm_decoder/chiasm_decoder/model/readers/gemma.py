"""Readers for Gemma 3 and Gemma 4."""

from dataclasses import replace
from typing import Any

from chiasm_core.errors import SetupError
from chiasm_decoder.model.readers import config_fields as fields
from chiasm_decoder.model.readers.config_fields import FULL, SLIDING
from chiasm_decoder.model.shapes import (
    Architecture,
    DenseShape,
    ExpertsShape,
    KVCacheGroup,
    LayerShape,
    PerLayerInputs,
)

POST_NORMS = ("post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm")
GEMMA4_LONGEST_IMAGE = 1120  # tokens


def read_gemma3(text: Any) -> Architecture:
    fields.require(vars(text), use_bidirectional_attention=None)
    windows = {FULL: None, SLIDING: text.sliding_window}
    layer_types = fields.layer_types(text, FULL, SLIDING)
    distinct = list(dict.fromkeys(layer_types))
    attention = fields.attention(
        text, qkv_bias=text.attention_bias, out_bias=text.attention_bias, qk_norm=True
    )
    attention = replace(attention, scale=text.query_pre_attn_scalar**-0.5)
    dense = DenseShape(text.intermediate_size, text.hidden_activation)
    return fields.assemble(
        text,
        [KVCacheGroup(windows[name], fields.rope(text, name)) for name in distinct],
        [LayerShape(replace(attention, group=distinct.index(name)), dense) for name in layer_types],
        tied=text.tie_word_embeddings,
        embedding_scale=text.hidden_size**0.5,
        norm_offset=1,
        post_norms=POST_NORMS,
        overflows_float16=True,
    )


def read_gemma4(text: Any) -> Architecture:
    fields.require(vars(text), use_bidirectional_attention="vision", hidden_activation="gelu_pytorch_tanh")
    layer_types = fields.layer_types(text, FULL, SLIDING)
    distinct = list(dict.fromkeys(layer_types))
    first_shared = len(layer_types) - text.num_kv_shared_layers
    is_assistant = not first_shared  # it reads the keys and values of the model that it drafts for
    if set(layer_types[:first_shared]) != set(layer_types) and not is_assistant:
        raise SetupError("The model's num_kv_shared_layers leaves some layers no keys and values to share.")
    layers = [
        read_gemma4_layer(text, name, distinct.index(name), shared_kv=number >= first_shared)
        for number, name in enumerate(layer_types)
    ]
    groups = [
        KVCacheGroup(
            window=text.sliding_window if name == SLIDING else None,
            rope=fields.rope(text.per_layer_config[name], name),
            always_causal=name == FULL,
        )
        for name in distinct
    ]
    per_layer_inputs = None
    if width := getattr(text, "hidden_size_per_layer_input", 0):
        fields.require(vars(text), vocab_size_per_layer_input=text.vocab_size)
        per_layer_inputs = PerLayerInputs(width, text.pad_token_id)
    shape = fields.assemble(
        text,
        groups,
        layers,
        embedding_scale=text.hidden_size**0.5,
        post_norms=POST_NORMS,
        layer_scalars=True,
        per_layer_inputs=per_layer_inputs,
        logit_softcap=text.final_logit_softcapping,
    )
    return replace(shape, longest_span=GEMMA4_LONGEST_IMAGE) if text.use_bidirectional_attention else shape


def read_gemma4_layer(text: Any, layer_type: str, group: int, shared_kv: bool) -> LayerShape:
    attention = fields.attention(
        text.per_layer_config[layer_type],
        qkv_bias=text.attention_bias,
        out_bias=text.attention_bias,
        qk_norm=True,
        value_norm=True,
        keys_as_values=text.attention_k_eq_v and layer_type == FULL,
        shared_kv=shared_kv,
    )
    inner_width = text.intermediate_size * (2 if shared_kv and text.use_double_wide_mlp else 1)
    experts = None
    if getattr(text, "enable_moe_block", False):
        sizes = text.num_experts, text.top_k_experts, text.moe_intermediate_size
        experts = ExpertsShape(*sizes, text.hidden_activation)
    dense = DenseShape(inner_width, text.hidden_activation)
    return LayerShape(replace(attention, group=group, scale=1), dense, experts)
