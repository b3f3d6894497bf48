"""The reader for PaddleOCR-VL's text model, which is ERNIE 4.5 with M-RoPE."""

from typing import Any

from chiasm_decoder.model.readers import config_fields as fields
from chiasm_decoder.model.shapes import Architecture, LayerShape


def read_paddleocr_vl(text: Any) -> Architecture:
    fields.require(vars(text), use_bias=False)
    rope = fields.contiguous_mrope(fields.rope(text), [16, 24, 24])
    return fields.uniform(text, LayerShape(fields.attention(text), fields.dense(text)), rope)
