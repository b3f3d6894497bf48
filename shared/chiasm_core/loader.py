"""For --load-format dummy: a tokenizer, a template and image settings for a model that is only a config."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.checkpoint.hub import DESCRIPTIONS
from chiasm_core.errors import SetupError
from chiasm_core.machine import cache_folder
from chiasm_core.protocol.keys import digest
from chiasm_core.settings import Common

TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
TEMPLATE = """\
{%- for message in messages -%}
  {{- START + message.role + '\\n' -}}
  {%- if message.content is string -%}
    {{- message.content -}}
  {%- else -%}
    {%- for part in message.content -%}{{- part.text if part.type == 'text' else IMAGE -}}{%- endfor -%}
  {%- endif -%}
  {{- END + '\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- START + 'assistant\\n' -}}{%- endif -%}
"""


@dataclass(frozen=True)
class Defaults:
    start: str  # of a turn
    end: str
    image: str  # what the template writes for one
    controls: dict[str, int | None]  # with their ids, where the config gives them
    image_settings: dict[str, Any]
    words: tuple[str, ...] = ()  # single tokens that are not controls


def plain(config: Any, controls: list[str], **image_settings: Any) -> Defaults:
    ids = {"<image>": config.image_token_id, **dict.fromkeys(controls)}
    return Defaults("<|start|>", "<|end|>", "<image>", ids, image_settings)


def idefics2(config: Any) -> Defaults:
    side = config.vision_config.image_size
    size = {"shortest_edge": min(378, side), "longest_edge": side}
    return plain(config, ["<fake_token_around_image>"], size=size)


def idefics3(config: Any) -> Defaults:
    side = config.vision_config.image_size
    grid = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    controls = ["<fake_token_around_image>", "<global-img>", *grid]
    return plain(config, controls, size={"longest_edge": 4 * side}, max_image_size={"longest_edge": side})


def llava_next(config: Any) -> Defaults:
    side, grids = config.vision_config.image_size, config.image_grid_pinpoints
    square = {"height": side, "width": side}
    return plain(config, [], size={"shortest_edge": side}, crop_size=square, image_grid_pinpoints=grids)


def pixtral(config: Any) -> Defaults:
    vision = config.vision_config
    controls = {"[IMG]": config.image_token_id, "[IMG_BREAK]": None, "[IMG_END]": None}
    controls |= dict.fromkeys(["[/INST]", "[TOOL_CALLS]", "[ARGS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"])
    settings = {"size": {"longest_edge": vision.image_size}, "patch_size": vision.patch_size}
    return Defaults("[INST]", "</s>", "[IMG]", controls, settings)


def gemma3(config: Any) -> Defaults:
    side = config.vision_config.image_size
    controls = {
        "<start_of_image>": config.boi_token_id,
        "<image_soft_token>": config.image_token_id,
        "<end_of_image>": config.eoi_token_id,
    }
    settings = {"size": {"height": side, "width": side}}
    return Defaults("<start_of_turn>", "<end_of_turn>", "<start_of_image>", controls, settings)


def gemma4(config: Any) -> Defaults:
    vision = config.vision_config
    controls = {
        "<|image>": config.boi_token_id,
        "<|image|>": config.image_token_id,
        "<image|>": config.eoi_token_id,
        **dict.fromkeys(["<|channel>", "<channel|>", "<|think|>", "<|tool_call>", "<tool_call|>", '<|"|>']),
        **dict.fromkeys(["<|tool>", "<tool|>", "<|tool_response>", "<tool_response|>"]),
    }
    settings = {"patch_size": vision.patch_size, "pooling_kernel_size": vision.pooling_kernel_size}
    return Defaults("<|turn>", "<turn|>", "<|image|>", controls, settings)


def internvl(config: Any) -> Defaults:
    height, width = config.vision_config.image_size
    controls = {"<IMG_CONTEXT>": config.image_token_id, "<img>": None, "</img>": None}
    settings = {
        "size": {"height": height, "width": width},
        "image_mean": [0.485, 0.456, 0.406],
        "image_std": [0.229, 0.224, 0.225],
    }
    return Defaults("<|im_start|>", "<|im_end|>", "<IMG_CONTEXT>\n", controls, settings)


def glm_ocr(config: Any) -> Defaults:
    controls = {
        "<|begin_of_image|>": config.image_start_token_id,
        "<|image|>": config.image_token_id,
        "<|end_of_image|>": config.image_end_token_id,
    }
    settings = merged_patches(config) | {"size": {"shortest_edge": 12544, "longest_edge": 9633792}}
    return Defaults("<|start|>", "<|end|>", "".join(controls), controls, settings)


def merged_patches(config: Any) -> dict[str, Any]:
    vision = config.vision_config
    return {
        "patch_size": vision.patch_size,
        "temporal_patch_size": vision.temporal_patch_size,
        "merge_size": vision.spatial_merge_size,
    }


def qwen(config: Any) -> Defaults:
    controls = {
        "<|vision_start|>": config.vision_start_token_id,
        "<|vision_end|>": config.vision_end_token_id,
        "<|image_pad|>": config.image_token_id,
        "<|video_pad|>": config.video_token_id,
    }
    settings = merged_patches(config)
    if config.model_type == "qwen2_5_vl":  # its mean and deviation are transformers' defaults
        settings["size"] = {"shortest_edge": 3136, "longest_edge": 12845056}
    else:
        settings["size"] = {"shortest_edge": 65536, "longest_edge": 16777216}
        settings["image_mean"] = settings["image_std"] = [0.5, 0.5, 0.5]
    image = "<|vision_start|><|image_pad|><|vision_end|>"
    words = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>")
    return Defaults("<|im_start|>", "<|im_end|>", image, controls, settings, words)


# By config.json's model_type. A model of any other type brings its own files.
DEFAULTS: dict[str, Callable[[Any], Defaults]] = {
    "idefics2": idefics2,
    "idefics3": idefics3,
    "smolvlm": idefics3,
    "llava_next": llava_next,
    "llava": pixtral,
    "mistral3": pixtral,
    "gemma3": gemma3,
    "gemma4": gemma4,
    "gemma4_unified": gemma4,
    "internvl": internvl,
    "glm_ocr": glm_ocr,
    "qwen2_5_vl": qwen,
    "qwen3_vl": qwen,
    "qwen3_vl_moe": qwen,
    "qwen3_5": qwen,
    "qwen3_5_moe": qwen,
}


def open_checkpoint(settings: Common) -> Checkpoint:
    checkpoint = Checkpoint.open(settings.model, settings.revision, dummy=settings.load_format == "dummy")
    return with_stand_ins(checkpoint) if checkpoint.dummy else checkpoint


def with_stand_ins(checkpoint: Checkpoint) -> Checkpoint:
    folder = completed_folder(checkpoint)
    return replace(checkpoint, folder=folder, fingerprint=digest(["dummy", folder.name]), dummy=True)


def completed_folder(checkpoint: "Checkpoint") -> Path:
    """A copy of the model's small files, and stand-ins for those that it lacks, named for its content."""
    paths = [path for pattern in DESCRIPTIONS for path in checkpoint.folder.glob(pattern)]
    files = {path.name: path.read_bytes() for path in paths}
    if missing := missing_parts(checkpoint):
        files |= {name: text.encode() for name, text in stand_ins(checkpoint, missing).items()}
    folder = cache_folder() / "dummy" / digest({name: data.hex() for name, data in files.items()})
    with FileLock(folder.with_suffix(".lock")):  # services start together
        if not folder.exists():
            unfinished = folder.with_suffix(".part")
            unfinished.mkdir(exist_ok=True)
            for name, data in files.items():
                (unfinished / name).write_bytes(data)
            unfinished.rename(folder)
    return folder


def missing_parts(checkpoint: "Checkpoint") -> list[str]:
    """What the model lacks that there is a stand-in for."""
    if checkpoint.model_type not in DEFAULTS or checkpoint.mistral_prompts:
        return []
    has, nested = checkpoint.has, "image_processor" in checkpoint.read("processor_config.json")
    present = {
        "tokenizer": any(map(has, TOKENIZERS)),
        "chat template": has("chat_template.jinja")
        or has("chat_template.json")
        or inline_template(checkpoint),
        "image settings": has("preprocessor_config.json") or nested,
    }
    return [part for part, found in present.items() if not found]


def inline_template(checkpoint: "Checkpoint") -> Any:
    files = ("processor_config.json", "tokenizer_config.json")
    return next(filter(None, (checkpoint.read(file).get("chat_template") for file in files)), None)


def stand_ins(checkpoint: "Checkpoint", missing: list[str]) -> dict[str, str]:
    defaults, files = DEFAULTS[checkpoint.model_type](checkpoint.config), {}
    if "image settings" in missing:
        files["preprocessor_config.json"] = json.dumps(defaults.image_settings)
    if "chat template" in missing:
        names = {"START": defaults.start, "END": defaults.end, "IMAGE": defaults.image}
        variables = "".join(f"{{%- set {name} = {text!r} -%}}\n" for name, text in names.items())
        files["chat_template.jinja"] = variables + TEMPLATE
    if "tokenizer" in missing:
        files["tokenizer.json"] = byte_tokenizer(checkpoint, defaults).to_str()
        settings = {"tokenizer_class": "TokenizersBackend", "bos_token": "", "eos_token": defaults.end}
        template = checkpoint.read("tokenizer_config.json").get("chat_template")
        files["tokenizer_config.json"] = json.dumps(settings | {"chat_template": template})
        files |= dict.fromkeys(["special_tokens_map.json", "added_tokens.json"], "{}")
    return files


def byte_tokenizer(checkpoint: "Checkpoint", defaults: Defaults) -> Tokenizer:
    """Text is read a byte at a time. Every other id spells a word, so that a random answer can be seen."""
    text = checkpoint.config.text_config
    end = text.eos_token_id[-1] if isinstance(text.eos_token_id, list) else text.eos_token_id
    listed = checkpoint.read("tokenizer_config.json").get("added_tokens_decoder", {})
    controls = {**defaults.controls, defaults.end: end, defaults.start: None}
    wanted = {
        **dict.fromkeys(sorted(pre_tokenizers.ByteLevel.alphabet())),
        **dict.fromkeys(defaults.words),
        **controls,
        **{token["content"]: int(number) for number, token in listed.items()},
    }
    if len(wanted) > text.vocab_size:
        raise SetupError(
            f"The model {checkpoint.name} has no tokenizer, and a byte tokenizer needs a vocab_size of "
            f"{len(wanted)}, where its config has {text.vocab_size}."
        )
    pieces: dict[int, str] = {}
    for piece, number in wanted.items():
        if number is not None and number < text.vocab_size:
            pieces.setdefault(number, piece)
    placed = set(pieces.values())
    waiting = (piece for piece in wanted if piece not in placed)
    vocabulary = {pieces.get(n) or next(waiting, f"Ġw{n}"): n for n in range(text.vocab_size)}  # Ġ is a space

    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = dict.fromkeys(defaults.words, False) | dict.fromkeys(controls, True)
    special |= {token["content"]: token.get("special", False) for token in listed.values()}
    tokenizer.add_tokens([AddedToken(word, special=flag, normalized=False) for word, flag in special.items()])
    return tokenizer
