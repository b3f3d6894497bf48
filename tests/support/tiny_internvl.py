"""Tiny InternVL 3 and 3.5 checkpoints."""

import torch

from tests.support import tiny_qwen
from tests.support.tiny import VISION, random_model, save_described

TEMPLATE = tiny_qwen.TEMPLATE.replace("<|vision_start|><|image_pad|><|vision_end|>", "<IMG_CONTEXT>\n")
NAMED = {
    "start_image_token": "<img>",
    "end_image_token": "</img>",
    "context_image_token": "<IMG_CONTEXT>",
    "video_token": "<video>",
}
SIDE, ROWS = 24, 9
OWN_TEXT = {
    "3": {
        "model_type": "qwen2",
        "rope_theta": 1000.0,
        "rope_scaling": {"factor": 2.0, "rope_type": "dynamic", "type": "dynamic"},
        "sliding_window": None,
        "use_sliding_window": False,
    },
    "3.5": {"model_type": "qwen3", "head_dim": 32, "rope_theta": 1000.0, "attention_bias": False},
}
RELEASES = tuple(OWN_TEXT)
# The tower of the largest models, as `vision`.
LARGE_TOWER = {"norm_type": "rms_norm", "use_qk_norm": True, "attention_bias": False}


def internvl(
    folder,
    release="3",
    *,
    published=True,
    template=TEMPLATE,
    text=None,
    vision=None,
    config=None,
    images=None,
    seed=0,
    dtype=torch.float32,
    **options,
):
    """Up to six tiles of 24 pixels and an overview, 9 tokens each. Arguments as in `tiny_qwen.qwen`."""
    tokenizer = tiny_qwen.qwen_tokenizer(template, NAMED)
    ids = {"bos_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    tower = {"image_size": [SIDE, SIDE], "patch_size": [4, 4], "attention_bias": True}
    description = {
        "model_type": "internvl",
        "image_token_id": tokenizer.context_image_token_id,
        "image_seq_length": ROWS,
        "text_config": tiny_qwen.TEXT | OWN_TEXT[release] | ids | (text or {}),
        "vision_config": VISION | tower | {"layer_scale_init_value": 0.7} | (vision or {}),
    } | (config or {})
    # The releases have a head of their own, though their configs leave it tied by default.
    model = random_model({"tie_word_embeddings": False} | description, seed).to(dtype)
    settings = {
        "image_processor_type": "GotOcr2ImageProcessorFast",
        "crop_to_patches": False,  # as published; the processor splits images anyway
        "size": {"height": SIDE, "width": SIDE},
        "min_patches": 1,
        "max_patches": 6,
        "image_mean": [0.485, 0.456, 0.406],
        "image_std": [0.229, 0.224, 0.225],
    }
    files = {
        "preprocessor_config.json": settings | (images or {}),
        "processor_config.json": {"processor_class": "InternVLProcessor", "image_seq_length": ROWS},
    }
    return save_described(folder, model, tokenizer, description if published else None, files, **options)
