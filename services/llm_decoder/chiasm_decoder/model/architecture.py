"""Reads transformers' config into an Architecture, with one reader for each text model.

The launcher imports this, so it must not import torch.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from chiasm_core.checkpoint import deepstack_sets, text_config_of
from chiasm_core.errors import SetupError
from chiasm_decoder.model.readers import deepseek, ernie, gemma, glm, llama, qwen
from chiasm_decoder.model.readers.config_fields import require
from chiasm_decoder.model.shapes import Architecture

# By the text config's `model_type`.
READERS: dict[str, Callable[[Any], Architecture]] = {
    "llama": llama.read_llama,
    "mistral": llama.read_mistral,
    "ministral3": llama.read_ministral3,
    "gemma3_text": gemma.read_gemma3,
    "gemma4_text": gemma.read_gemma4,
    "gemma4_unified_text": gemma.read_gemma4,
    "glm_ocr_text": glm.read_glm_ocr,
    "glm4v_text": glm.read_glm4v,
    "deepseek_ocr2_text": deepseek.read_deepseek_ocr2,
    "paddleocr_vl_text": ernie.read_paddleocr_vl,
    "qwen2_vl_text": qwen.read_qwen2_5_vl,
    "qwen2": qwen.read_qwen2,
    "qwen3": qwen.read_qwen3,
    "qwen2_5_vl_text": qwen.read_qwen2_5_vl,
    "qwen3_vl_text": qwen.read_qwen3_vl,
    "qwen3_vl_moe_text": qwen.read_qwen3_vl_moe,
    "qwen3_5_text": qwen.read_qwen3_5,
    "qwen3_5_moe_text": qwen.read_qwen3_5,
    "qwen4_text": qwen.read_qwen4,
    "qwen4_moe_text": qwen.read_qwen4,
    "qwen4_exp_text": qwen.read_qwen4,
}


def read_architecture(config: Any) -> Architecture:
    """The architecture of the text model in a checkpoint's top-level config."""
    shape = replace(read_text_model(text_config_of(config)), deepstack=deepstack_sets(config))
    return replace(shape, tied=bool(shape.tied or getattr(config, "tie_word_embeddings", False)))


def read_text_model(text: Any) -> Architecture:
    if text.model_type not in READERS:
        raise SetupError(f"The text model {text.model_type!r} is not one of {', '.join(READERS)}.")
    shape = READERS[text.model_type](text)
    require(vars(text), attn_logit_softcapping=None, final_logit_softcapping=shape.logit_softcap)
    return shape
