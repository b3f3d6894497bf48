"""GLM-OCR's text model."""

from dataclasses import replace
from typing import Any

from chiasm_decoder.model.readers.settings import (
    assemble,
    contiguous_mrope,
    read_attention,
    read_dense,
    read_rope,
    require,
)
from chiasm_decoder.model.shapes import (
    Architecture,
    KVCacheGroup,
    LayerShape,
)


def read_glm_ocr(text: Any) -> Architecture:
    require(vars(text), attention_bias=False)
    depth = text.num_hidden_layers
    layer = LayerShape(read_attention(text), replace(read_dense(text), stacked=True))
    rope = contiguous_mrope(read_rope(text, heeds=("partial_rotary_factor",)), [8, 12, 12])
    drafting = range(depth, depth + (getattr(text, "num_nextn_predict_layers", None) or 0))
    return assemble(
        text,
        [KVCacheGroup(None, replace(rope, adjacent_pairs=True))],
        [layer] * depth,
        post_norms=("post_self_attn_layernorm", "post_attention_layernorm", "post_mlp_layernorm"),
        unused_weights=tuple(f"text.layers.{number}." for number in drafting),
    )
