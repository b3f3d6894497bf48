"""Translates the config.json of releases that transformers would misread, or read only with remote code."""

from collections.abc import Callable
from typing import Any

from chiasm_core.errors import SetupError

Json = dict[str, Any]
# Each setting's one supported value, and the value that the release's own code assumes if it is absent.
Settings = dict[str, tuple[object, object]]

INTERNVL_CHAT = "InternVLChatModel"
INTERNVL_TEXT_MODELS = ("qwen2", "qwen3")
INTERNVL_IMAGE_TOKEN = "<IMG_CONTEXT>"
INTERNVL_SETTINGS: Settings = {
    "ps_version": ("v2", "v1"),
    "select_layer": (-1, -1),
    "use_thumbnail": (True, False),
    "pad2square": (False, False),
    "use_backbone_lora": (0, 0),
    "use_llm_lora": (0, 0),
}
INTERN_VIT_SIZES = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
INTERN_VIT_SIZES += ["image_size", "patch_size"]
KEPT = ["dtype", "torch_dtype", "quantization_config"]

DEEPSEEK_OCR2 = "DeepseekOCR2ForCausalLM"
DEEPSEEK_SETTINGS: Settings = {
    "use_mla": (False, True),
    "norm_topk_prob": (False, False),
    "moe_layer_freq": (1, 1),
    "scoring_func": ("softmax", "softmax"),
}
# The sizes of its query encoder, a Qwen2-0.5B, are in the release's code and not in its config.
DEEPSEEK_QUERY_ENCODER = {
    **{"num_hidden_layers": 24, "num_attention_heads": 14, "num_key_value_heads": 2},
    **{"intermediate_size": 4864, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
}


def native_config(read: Callable[[str], Json]) -> Json:
    """config.json as transformers' own classes need it. `read` reads one of the checkpoint's JSON files."""
    config = read("config.json")
    try:
        if config.get("model_type") == "internvl_chat":
            return from_internvl_chat(config) | image_token(read, INTERNVL_IMAGE_TOKEN)
        if config.get("model_type") == "deepseek_vl_v2" and DEEPSEEK_OCR2 in config.get("architectures", ()):
            return from_deepseek_ocr2(config) | image_token(read, "<image>")
    except KeyError as error:
        raise SetupError(f"The model's config.json lacks {error}.") from error
    return config | {"model_type": "lighton_ocr"} if is_lighton_ocr(config) else config


def is_lighton_ocr(config: Json) -> bool:
    """LightOnOCR calls itself mistral3, whose weight names, tokenizer and image tokens are different."""
    return any(name.lower().startswith("lightonocr") for name in config.get("architectures") or ())


def from_internvl_chat(config: Json) -> Json:
    """The config of an original InternVL release, as its `-hf` release spells it."""
    text, vision = config["llm_config"], config["vision_config"]
    if text.get("model_type") not in INTERNVL_TEXT_MODELS:
        raise SetupError(
            f"This InternVL has the text model {text.get('model_type')!r}, which is not supported. "
            f"Supported: {', '.join(INTERNVL_TEXT_MODELS)}."
        )
    side = vision["image_size"]
    check_settings(config, INTERNVL_SETTINGS | {"force_image_size": (side, side)})
    tower = {name: vision[name] for name in INTERN_VIT_SIZES} | {
        "model_type": "internvl_vision",
        "attention_bias": vision["qkv_bias"],
        "use_qk_norm": vision["qk_normalization"],
        "norm_type": vision.get("norm_type", "rms_norm"),
        "hidden_act": vision["hidden_act"],
        "layer_norm_eps": vision["layer_norm_eps"],
    }
    return {name: config[name] for name in ("downsample_ratio", *KEPT) if name in config} | {
        "model_type": "internvl",
        "architectures": [INTERNVL_CHAT],
        "text_config": text,
        "vision_config": tower,
        "tie_word_embeddings": text.get("tie_word_embeddings", False),
    }


def from_deepseek_ocr2(config: Json) -> Json:
    """The config of DeepSeek-OCR 2 as DeepSeek publishes it, in the spelling of transformers' conversion."""
    text, towers = config["language_config"], config["vision_config"]["width"]
    check_settings(text, DEEPSEEK_SETTINGS)
    sam, width = towers["sam_vit_b"], towers["qwen2-0-5b"]["dim"]
    sam_config = {
        **{
            "hidden_size": sam["width"],
            "num_hidden_layers": sam["layers"],
            "num_attention_heads": sam["heads"],
        },
        "global_attn_indexes": sam["global_attn_indexes"],
        "downsample_channels": [512, width],  # the release's code ignores those in its config
    }
    dense_layers = text.get("first_k_dense_replace", 0)
    kinds = ["dense" if layer < dense_layers else "sparse" for layer in range(text["num_hidden_layers"])]
    own = {
        name: value for name, value in text.items() if name not in ("architectures", "auto_map", "model_type")
    }
    return {name: config[name] for name in KEPT if name in config} | {
        "model_type": "deepseek_ocr2",
        "architectures": [DEEPSEEK_OCR2],
        "text_config": own | {"mlp_layer_types": kinds},
        "vision_config": {
            "sam_config": sam_config,
            "encoder_config": DEEPSEEK_QUERY_ENCODER | {"hidden_size": width},
        },
    }


def check_settings(config: Json, settings: Settings) -> None:
    for name, (supported, default) in settings.items():
        if (value := default if config.get(name) is None else config[name]) != supported:
            raise SetupError(f"The model sets {name} to {value!r}. Only {supported!r} is supported.")


def image_token(read: Callable[[str], Json], placeholder: str) -> Json:
    """The original releases give the placeholder's id only in their tokenizer's files."""
    listed = read("tokenizer_config.json").get("added_tokens_decoder", {})
    tokens = [token | {"id": int(number)} for number, token in listed.items()]
    tokens = tokens or read("tokenizer.json").get("added_tokens", [])
    ids = [token["id"] for token in tokens if token["content"] == placeholder]
    return {"image_token_id": ids[0]} if ids else {}
