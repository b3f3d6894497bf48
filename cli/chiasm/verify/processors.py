"""transformers' own processor for a checkpoint, with only the parts that need no torchvision."""

import inspect
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import transformers

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.checkpoint.tokenizer import load_tokenizer
from chiasm_core.families import family_of

LEFT_OUT = {"video_processor": None, "feature_extractor": None}


def load_image_processor(folder: Path, config: Any) -> Any:
    """The image processor that resizes with Pillow. torchvision's pixels differ slightly."""
    if config.model_type == "gemma4_unified":
        # This model has no Pillow processor. Gemma 4's is equivalent if each pooled square is one patch.
        side = config.vision_config.model_patch_size
        pillow_class = transformers.Gemma4ImageProcessorPil
        return pillow_class.from_pretrained(folder, patch_size=side, pooling_kernel_size=1)
    if config.model_type == "deepseek_ocr2" and not Checkpoint.open(str(folder)).image_settings:
        return transformers.DeepseekOcr2ImageProcessorPil()  # DeepSeek's release leaves these to its code
    return transformers.AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)


def load_processor(folder: Path, config: Any) -> Any:
    # GLM-OCR has no processor of its own, and borrows GLM-4.6V's.
    owner = transformers.Glm46VConfig if config.model_type == "glm_ocr" else type(config)
    base: Any = transformers.PROCESSOR_MAPPING[owner]

    class ForImages(base):  # type: ignore[misc]
        apply_chat_template = transformers.ProcessorMixin.apply_chat_template  # SmolVLM's own is for video

        def check_argument_for_proper_class(self, name: str, argument: Any) -> None:
            pass

    settings, _ = base.get_processor_dict(folder)
    tokenizer = load_tokenizer(folder)
    settings |= LEFT_OUT | {"image_processor": load_image_processor(folder, config), "tokenizer": tokenizer}
    settings["chat_template"] = (
        settings.get("chat_template")
        or tokenizer.chat_template
        or family_of(Checkpoint.open(str(folder))).chat_template
    )
    taken = inspect.signature(base).parameters
    # SmolVLM's processor requires num2words, although only its video prompts use it.
    with patch(f"{base.__module__}.num2words") if config.model_type == "smolvlm" else nullcontext():
        return ForImages(**{name: value for name, value in settings.items() if name in taken})
