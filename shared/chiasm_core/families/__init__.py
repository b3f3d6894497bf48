"""Model families. Each is described by the `FAMILY` of one module here, which `FAMILIES` lists.

The launcher reads these descriptions, so the modules import transformers only inside functions.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

from chiasm_core.checkpoint import Checkpoint, Renames
from chiasm_core.errors import SetupError
from chiasm_core.protocol.messages import NgramBan

if TYPE_CHECKING:
    from chiasm_core.families.geometry import Geometry
    from chiasm_core.families.video import VideoForm

# Each family's module. A key is config.json's `model_type`. Where families share one, the key is instead
# an entry of `architectures`, or `model_type`+the vision config's `model_type`; these are looked up first.
FAMILIES = {
    "idefics3": "idefics3",
    "smolvlm": "smolvlm",
    "idefics2": "idefics2",
    "llava+clip_vision_model": "llava",
    "llava_next": "llava_next",
    "llava+pixtral": "pixtral",
    "mistral3": "pixtral",
    "gemma3": "gemma3",
    "gemma4": "gemma4",
    "gemma4_unified": "gemma4_unified",
    "internvl": "internvl",
    "InternVLChatModel": "internvl_chat",
    "glm_ocr": "glm_ocr",
    "glm4v": "glm4v",
    "deepseek_ocr2": "deepseek_ocr2",
    "lighton_ocr": "lighton_ocr",
    "paddleocr_vl": "paddleocr_vl",
    "qwen2_vl": "qwen2_vl",
    "qwen2_5_vl": "qwen2_5_vl",
    "qwen3_vl": "qwen3_vl",
    "qwen3_vl_moe": "qwen3_vl",
    "qwen3_5": "qwen3_vl",
    "qwen3_5_moe": "qwen3_vl",
    **dict.fromkeys(["qwen4", "qwen4_moe", "qwen4_exp"], "qwen3_vl"),
    **dict.fromkeys(["llama", "mistral", "ministral3", "gemma3_text", "gemma4_text"], "text_only"),
    **dict.fromkeys(["qwen2", "qwen3", "qwen3_5_text", "qwen3_5_moe_text"], "text_only"),
    **dict.fromkeys(["qwen4_text", "qwen4_moe_text", "qwen4_exp_text"], "text_only"),
}


@dataclass(frozen=True)
class StandIns:
    """What a tokenizer, a chat template and image settings are generated from, for --load-format dummy."""

    image_prompt: str  # what the chat template writes for an image
    special_tokens: dict[str, int | None]  # with their ids, where the config gives them
    image_settings: dict[str, Any]  # preprocessor_config.json
    turn_start: str = "<|start|>"
    turn_end: str = "<|end|>"
    added_tokens: tuple[str, ...] = ()  # single tokens that are not special


@dataclass(frozen=True)
class TowerBlock:
    """The sizes of a vision tower's transformer block, from which its memory on a GPU is estimated."""

    width: int
    mlp_width: int
    patch: int  # pixels along one token
    gated: bool = False  # its MLP has a gate


def plain_block(vision: Any) -> TowerBlock:
    patch = vision.patch_size if isinstance(vision.patch_size, int) else vision.patch_size[0]
    return TowerBlock(vision.hidden_size, vision.intermediate_size, patch)


def gated_block(vision: Any) -> TowerBlock:
    return replace(plain_block(vision), gated=True)


@dataclass(frozen=True)
class Family:
    """Everything that is particular to one family of vision-language models, apart from its text model."""

    geometry: Callable[[Checkpoint, Mapping[str, Any]], "Geometry"]  # takes --mm-processor-kwargs
    tower: str | None  # the module of chiasm_encoder.towers that holds its `Tower`; None if text-only
    video: Callable[[Checkpoint], "VideoForm"] | None = None  # by default, frames are sent as images
    stand_ins: Callable[[Any], StandIns] | None = None  # takes transformers' config
    renames: Renames = ()  # for weights whose plain names vary between checkpoints or adapters
    # If `max_pixels` bounds an image: how many times the processor's `size` counts each pixel.
    frames_in_size: int | None = None
    tower_block: Callable[[Any], TowerBlock] = plain_block  # takes transformers' vision config
    chat_template: str | None = None  # for releases that have none
    task_tokens: tuple[str, ...] = ()  # special tokens that a user may type, since they say what to do
    # For a model that loops without one: the default ban on repeated n-grams, and the tokens that it spares.
    ngram_ban: NgramBan | None = None
    repeatable_tokens: tuple[str, ...] = ()


def family_of(checkpoint: Checkpoint) -> Family:
    """The checkpoint's family. Refuses an unsupported architecture or quantisation, from the config alone."""
    config, model_type = checkpoint.description, checkpoint.model_type
    tower = (config.get("vision_config") or {}).get("model_type")
    keys = [*(config.get("architectures") or ()), f"{model_type}+{tower}", model_type]
    if not (module := next((FAMILIES[key] for key in keys if key in FAMILIES), None)):
        with_tower = f" with the vision tower {tower!r}" if tower else ""
        raise SetupError(
            f"The model {checkpoint.name} has the architecture {model_type!r}{with_tower}, which is not "
            f"supported. Supported: {', '.join(FAMILIES)}."
        )
    heads = list(config.get("architectures") or [])
    if module == "text_only" and any("For" in head and not head.endswith("ForCausalLM") for head in heads):
        raise SetupError(f"The model {checkpoint.name} is a {heads[0]}, which does not generate text.")
    checkpoint.compression  # noqa: B018 - reading it raises for an unsupported format
    family: Family = import_module(f"{__name__}.{module}").FAMILY
    return family


def load_geometry(checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> "Geometry":
    return family_of(checkpoint).geometry(checkpoint, overrides)
