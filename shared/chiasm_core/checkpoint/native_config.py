"""Translates the config.json of releases that transformers would misread, or read only with remote code."""

from collections.abc import Callable
from typing import Any

from chiasm_core.errors import SetupError

Json = dict[str, Any]

INTERNVL_CHAT = "InternVLChatModel"
INTERNVL_TEXT_MODELS = ("qwen2", "qwen3")
INTERNVL_IMAGE_TOKEN = "<IMG_CONTEXT>"
# Each setting's one supported value, and the value that the release's own code assumes if it is absent.
INTERNVL_SETTINGS = {
    "ps_version": ("v2", "v1"),
    "select_layer": (-1, -1),
    "use_thumbnail": (True, False),
    "pad2square": (False, False),
    "use_backbone_lora": (0, 0),
    "use_llm_lora": (0, 0),
}
INTERN_VIT_SIZES = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
INTERN_VIT_SIZES += ["image_size", "patch_size"]


def native_config(read: Callable[[str], Json]) -> Json:
    """config.json as transformers' own classes need it. `read` reads one of the checkpoint's JSON files."""
    config = read("config.json")
    if config.get("model_type") == "internvl_chat":
        try:
            return from_internvl_chat(config) | internvl_image_token(read)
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
    for name, (supported, default) in (INTERNVL_SETTINGS | {"force_image_size": (side, side)}).items():
        if (value := default if config.get(name) is None else config[name]) != supported:
            raise SetupError(f"The model sets {name} to {value!r}. Only {supported!r} is supported.")
    tower = {name: vision[name] for name in INTERN_VIT_SIZES} | {
        "model_type": "internvl_vision",
        "attention_bias": vision["qkv_bias"],
        "use_qk_norm": vision["qk_normalization"],
        "norm_type": vision.get("norm_type", "rms_norm"),
        "hidden_act": vision["hidden_act"],
        "layer_norm_eps": vision["layer_norm_eps"],
    }
    kept = ["downsample_ratio", "dtype", "torch_dtype", "quantization_config"]
    return {name: config[name] for name in kept if name in config} | {
        "model_type": "internvl",
        "architectures": [INTERNVL_CHAT],
        "text_config": text,
        "vision_config": tower,
        "tie_word_embeddings": text.get("tie_word_embeddings", False),
    }


def internvl_image_token(read: Callable[[str], Json]) -> Json:
    """The original releases give the placeholder's id only in their tokenizer's files."""
    listed = read("tokenizer_config.json").get("added_tokens_decoder", {})
    tokens = [token | {"id": int(number)} for number, token in listed.items()]
    tokens = tokens or read("tokenizer.json").get("added_tokens", [])
    ids = [token["id"] for token in tokens if token["content"] == INTERNVL_IMAGE_TOKEN]
    return {"image_token_id": ids[0]} if ids else {}
