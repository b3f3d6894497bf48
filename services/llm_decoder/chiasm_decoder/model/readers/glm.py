"""Readers for the text models of GLM-OCR and GLM-4.6V."""

from dataclasses import replace
from typing import Any

from chiasm_decoder.model.readers import config_fields as fields
from chiasm_decoder.model.shapes import (
    Architecture,
    LayerShape,
)

POST_NORMS = ("post_self_attn_layernorm", "post_attention_layernorm", "post_mlp_layernorm")


def read_glm_ocr(text: Any) -> Architecture:
    fields.require(vars(text), attention_bias=False)
    return read_glm(text, qkv_bias=False)


def read_glm4v(text: Any) -> Architecture:
    return read_glm(text, qkv_bias=True)


def read_glm(text: Any, qkv_bias: bool) -> Architecture:
    layer = LayerShape(fields.attention(text, qkv_bias=qkv_bias), replace(fields.dense(text), stacked=True))
    rope = fields.contiguous_mrope(fields.rope(text, supported=("partial_rotary_factor",)), [8, 12, 12])
    # The checkpoint stores its multi-token prediction layers after the last ordinary layer.
    extra = range(getattr(text, "num_nextn_predict_layers", None) or 0)
    unused = tuple(f"text.layers.{text.num_hidden_layers + index}." for index in extra)
    rope = replace(rope, adjacent_pairs=True)
    return fields.uniform(text, layer, rope, post_norms=POST_NORMS, unused_weights=unused)
