"""Llama, Mistral and Ministral 3."""

from typing import Any

from chiasm_decoder.model.readers.settings import (
    assemble,
    read_attention,
    read_dense,
    read_rope,
    require,
)
from chiasm_decoder.model.shapes import (
    Architecture,
    DenseShape,
    KVCacheGroup,
    LayerShape,
)


def read_llama(text: Any) -> Architecture:
    require(vars(text), layer_types=None)
    attention = read_attention(text, qkv_bias=text.attention_bias, out_bias=text.attention_bias)
    layer = LayerShape(attention, DenseShape(text.intermediate_size, text.hidden_act, text.mlp_bias))
    kinds = [KVCacheGroup(None, read_rope(text))]
    return assemble(text, kinds, [layer] * text.num_hidden_layers, tied=text.tie_word_embeddings)


def read_mistral(text: Any) -> Architecture:
    require(vars(text), layer_types=None)
    layer = LayerShape(read_attention(text), read_dense(text))
    kinds = [KVCacheGroup(text.sliding_window, read_rope(text))]
    return assemble(text, kinds, [layer] * text.num_hidden_layers, tied=text.tie_word_embeddings)


def read_ministral3(text: Any) -> Architecture:
    """Only the whole model's config says whether its head is tied."""
    require(vars(text), layer_types=None)
    layer = LayerShape(read_attention(text), read_dense(text))
    kinds = [KVCacheGroup(text.sliding_window, read_rope(text, heeds=("llama_4_scaling_beta",)))]
    return assemble(text, kinds, [layer] * text.num_hidden_layers)
