"""Translates Mistral's own checkpoint format (params.json, consolidated.safetensors) into transformers'."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from chiasm_core.errors import SetupError

if TYPE_CHECKING:
    from torch import Tensor

DEFAULT_CONTEXT = 131072  # Pixtral's, which its params.json does not give

# From a setting's name in params.json to its name in config.json.
TEXT = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "norm_eps": "rms_norm_eps",
    "rope_theta": "rope_theta",
    "vocab_size": "vocab_size",
}
VISION = [
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_channels",
    "image_size",
    "patch_size",
    "rope_theta",
]
# Ignored in params.json, because mistral_common reads them from tekken.json.
TOKENIZER = ["image_token_id", "image_break_token_id", "image_end_token_id", "max_image_size"]

RENAMES = [
    (r"\.attention\.w([qkvo])\.", r".attention.\1_proj."),
    (r"\.w1\.", ".gate_proj."),
    (r"\.w2\.", ".down_proj."),
    (r"\.w3\.", ".up_proj."),
    (r"^(layers\.\d+)\.attention\.", r"\1.self_attn."),
    (r"^(layers\.\d+)\.feed_forward\.", r"\1.mlp."),
    (r"^(layers\.\d+)\.attention_norm\.", r"\1.input_layernorm."),
    (r"^(layers\.\d+)\.ffn_norm\.", r"\1.post_attention_layernorm."),
    (r"^tok_embeddings\.", "embed_tokens."),
    (r"^(embed_tokens|layers|norm)\.", r"model.language_model.\1."),
    (r"^output\.", "lm_head."),
    (r"^vision_encoder\.", "model.vision_tower."),
    (r"^vision_language_adapter\.w_in\.", "model.multi_modal_projector.linear_1."),
    (r"^vision_language_adapter\.w_out\.", "model.multi_modal_projector.linear_2."),
    (r"^pre_mm_projector_norm\.", "model.multi_modal_projector.norm."),
    (r"^patch_merger\.", "model.multi_modal_projector.patch_merger."),
]


def as_config(params: Mapping[str, Any]) -> dict[str, Any]:
    """Translates params.json into a config.json. An unknown setting may change the output and is refused."""
    text = dict(params)
    try:
        vision = {name: value for name, value in text.pop("vision_encoder").items() if name not in TOKENIZER}
        text_config = {theirs: text.pop(name) for name, theirs in TEXT.items()}
        vision_config = {name: vision.pop(name) for name in VISION}
    except (KeyError, AttributeError) as error:
        missing = error.args[0] if isinstance(error, KeyError) else "vision_encoder"
        raise SetupError(f"The model's params.json lacks {missing}.") from error
    lengths = [text.pop(name, None) for name in ("max_position_embeddings", "max_seq_len")]
    text_config |= {
        "model_type": "mistral",
        "max_position_embeddings": next(filter(None, lengths), DEFAULT_CONTEXT),
        "sliding_window": text.pop("sliding_window", None),
    }
    config = {
        "text_config": text_config,
        "vision_config": vision_config | {"model_type": "pixtral", "hidden_act": "silu"},
        "image_token_index": params["vision_encoder"].get("image_token_id", 10),
        "multimodal_projector_bias": vision.pop("adapter_bias", True),
        "tie_word_embeddings": text.pop("tied_embeddings", False),
        "vision_feature_layer": -1,
    }
    merge = vision.pop("spatial_merge_size", 1)
    if vision.get("mm_projector_id") == "patch_merge" and vision.get("add_pre_mm_projector_layer_norm"):
        del vision["mm_projector_id"], vision["add_pre_mm_projector_layer_norm"]
        config |= {"model_type": "mistral3", "spatial_merge_size": merge}
    else:
        config |= {"model_type": "llava", "vision_feature_select_strategy": "full"}
    if unknown := [name for name, value in (text | vision).items() if value]:
        raise SetupError(f"The model's params.json sets {', '.join(unknown)}, which is not supported.")
    return config


def transformers_name(name: str) -> str:
    for pattern, replacement in RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def transformers_weight(name: str, weight: "Tensor", config: Any) -> "Tensor":
    """Permutes query and key weights from Mistral's interleaved RoPE layout to transformers' half-split."""
    if not name.endswith((".wq.weight", ".wk.weight")):
        return weight
    dim = (config.vision_config if name.startswith("vision_encoder.") else config.text_config).head_dim
    if len(weight) % dim:
        raise SetupError(f"The weight {name} is {tuple(weight.shape)}, but a head has {dim} rows.")
    return weight.reshape(len(weight) // dim, dim // 2, 2, -1).transpose(1, 2).reshape(weight.shape)
