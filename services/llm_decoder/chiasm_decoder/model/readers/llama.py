"""Readers for Llama, Mistral and Ministral 3."""

from dataclasses import replace
from typing import Any

from chiasm_decoder.model.readers import config_fields as fields
from chiasm_decoder.model.shapes import (
    Architecture,
    LayerShape,
    Rope,
)


def read_llama(text: Any) -> Architecture:
    fields.require(vars(text), layer_types=None)
    attention = fields.attention(text, qkv_bias=text.attention_bias, out_bias=text.attention_bias)
    layer = LayerShape(attention, replace(fields.dense(text), bias=text.mlp_bias))
    return fields.uniform(text, layer, fields.rope(text), tied=text.tie_word_embeddings)


def read_mistral(text: Any) -> Architecture:
    return read_with_window(text, fields.rope(text), tied=text.tie_word_embeddings)


def read_ministral3(text: Any) -> Architecture:
    """Ministral 3's text config does not decide whether the LM head is tied. The top-level config does."""
    return read_with_window(text, fields.rope(text, supported=("llama_4_scaling_beta",)), tied=False)


def read_with_window(text: Any, rope: Rope, tied: bool) -> Architecture:
    fields.require(vars(text), layer_types=None)
    layer = LayerShape(fields.attention(text), fields.dense(text))
    return fields.uniform(text, layer, rope, text.sliding_window, tied=tied)
