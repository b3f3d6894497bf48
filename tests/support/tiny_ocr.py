"""Tiny Qwen2-VL, LightOnOCR, PaddleOCR-VL and GLM-4.6V checkpoints, spelt as they are published."""

import re

import torch
from safetensors.torch import save_file
from tokenizers import AddedToken

from tests.support import tiny_glm_ocr, tiny_qwen
from tests.support.tiny import VISION, byte_tokenizer, random_model
from tests.support.tiny_pixtral import write
from tests.support.tiny_qwen import MAX_PIXELS, MIN_PIXELS, PATCH, TEXT, THETA

QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
FLAT_NAMES = [(r"^model\.visual\.", "visual."), (r"^model\.language_model\.", "model.")]


def renamed(weights, renames):
    for pattern, replacement in renames:
        weights = {re.sub(pattern, replacement, name): weight for name, weight in weights.items()}
    return weights


def publish(folder, weights, tokenizer, **files):
    """`files` are JSON files, by their names without the suffix."""
    tokenizer.save_pretrained(folder)
    weights = {name: weight.clone().contiguous() for name, weight in weights.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    for name, content in files.items():
        write(folder, f"{name}.json", content)
    return folder


def qwen2_vl(folder):
    """A flat config with a tied head, a sliding window that is off, and no activation named for the tower."""
    tokenizer = tiny_qwen.qwen_tokenizer()
    tower = {"depth": 2, "embed_dim": 40, "mlp_ratio": 2, "num_heads": 2, "in_chans": 3, "patch_size": PATCH}
    tower |= {"hidden_size": TEXT["hidden_size"], "initializer_range": 0.2}
    config = tiny_qwen.describe("qwen2_5_vl", tokenizer, {}, {})
    config |= {"model_type": "qwen2_vl", "tie_word_embeddings": True, "vision_config": tower}
    weights = renamed(random_model(config, 0).state_dict(), FLAT_NAMES)
    del weights["lm_head.weight"]
    images = tiny_qwen.describe_images("qwen2_5_vl", tower) | {"processor_class": "Qwen2VLProcessor"}
    return publish(folder, weights, tokenizer, config=config, preprocessor_config=images)


def lighton_ocr(folder):
    """It calls itself mistral3, with a PixtralProcessor. Patches are 4 pixels, and the longest edge 60."""
    named = {"image_token": "<|image_pad|>", "image_break_token": "<|vision_pad|>"}
    named["image_end_token"] = "<|vision_end|>"
    tokenizer = tiny_qwen.qwen_tokenizer(tiny_qwen.TEMPLATE.replace(QWEN_IMAGE, "<|image_pad|>"), named)
    rope = {"rope_parameters": {"rope_theta": THETA, "rope_type": "default"}}
    tower = {"model_type": "pixtral", "image_size": 60, "patch_size": PATCH, "hidden_act": "silu"}
    config = {
        "architectures": ["LightOnOCRForConditionalGeneration"],
        "model_type": "mistral3",
        "transformers_version": "5.0.0.dev0",
        "eos_token_id": tokenizer.eos_token_id,
        "image_token_id": tokenizer.image_token_id,
        "multimodal_projector_bias": False,
        "spatial_merge_size": 2,
        "text_config": TEXT | rope | {"model_type": "qwen3", "head_dim": 32, "tie_word_embeddings": True},
        "vision_config": VISION | rope | tower | {"head_dim": 20},
    }
    weights = random_model(config | {"model_type": "lighton_ocr"}, 0).state_dict()
    del weights["lm_head.weight"]
    images = {"image_processor_type": "PixtralImageProcessorFast", "size": {"longest_edge": 60}}
    processor = named | {"processor_class": "PixtralProcessor", "patch_size": PATCH, "spatial_merge_size": 2}
    processor["image_processor"] = images | {"patch_size": PATCH}
    return publish(folder, weights, tokenizer, config=config, processor_config=processor)


def paddleocr_vl(folder):
    """A flat config with its own head_dim, a head that transformers calls tied, and unused weights."""
    marks = ["<|IMAGE_START|>", "<|IMAGE_PLACEHOLDER|>", "<|IMAGE_END|>"]
    template = tiny_qwen.TEMPLATE.replace(QWEN_IMAGE, "".join(marks))
    controls = ["<|im_start|>", "<|im_end|>", *marks]
    tokenizer = byte_tokenizer(controls, eos_token="<|im_end|>", image_token=marks[1], chat_template=template)
    names = ["vision_start_token_id", "image_token_id", "vision_end_token_id"]
    tower = {"model_type": "paddleocr_vl", "image_size": 30, "patch_size": PATCH, "temporal_patch_size": 2}
    config = TEXT | dict(zip(names, tokenizer.convert_tokens_to_ids(marks), strict=True))
    config |= {
        "model_type": "paddleocr_vl",
        "auto_map": {"AutoConfig": "configuration_paddleocr_vl.PaddleOCRVLConfig"},
        "head_dim": 32,
        "rope_scaling": {"mrope_section": [3, 6, 7], "rope_type": "default", "type": "default"},
        "rope_theta": THETA,
        "tie_word_embeddings": False,
        "use_bias": False,
        "vision_config": VISION | tower,
    }
    weights = renamed(random_model(config, 0).state_dict(), [*FLAT_NAMES, (r"^model\.projector", "mlp_AR")])
    weights["lm_head.weight"] = 0.2 * torch.randn_like(weights["lm_head.weight"])
    for unused in ("embeddings.packing_position_embedding.weight", "head.probe"):
        weights[f"visual.vision_model.{unused}"] = torch.randn(3, VISION["hidden_size"])
    images = {"image_processor_type": "PaddleOCRVLImageProcessor", "patch_size": PATCH}
    images |= {"min_pixels": MIN_PIXELS, "max_pixels": MAX_PIXELS, "temporal_patch_size": 1}
    images |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    return publish(folder, weights, tokenizer, config=config, preprocessor_config=images)


def glm4v(folder):
    """Q, K and V have biases, and half of each head rotates."""
    controls = [*tiny_glm_ocr.CONTROLS, "<|begin_of_box|>", "<|end_of_box|>"]
    template = tiny_glm_ocr.TEMPLATE.replace(
        "{% else %}", "{% else %}{{ '<think></think>' if m.role == 'assistant' }}"
    )
    tokenizer = byte_tokenizer(controls, eos_token=controls[0], pad_token=controls[0], chat_template=template)
    words = [*tiny_qwen.ADDED, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
    tokenizer.add_tokens([AddedToken(word, normalized=False, special=False) for word in words])
    token = tokenizer.convert_tokens_to_ids
    rope = {"rope_type": "default", "rope_theta": THETA, "partial_rotary_factor": 0.5}
    text = TEXT | {"model_type": "glm4v_text", "attention_bias": True, "hidden_size": 128}
    text |= {"num_hidden_layers": 2, "rope_parameters": rope | {"mrope_section": [2, 3, 3]}}
    tower = {"model_type": "glm4v_vision", "attention_bias": False, "image_size": 28, "out_hidden_size": 128}
    config = {name: token(word) for name, word in tiny_glm_ocr.IDS.items()} | {
        "model_type": "glm4v",
        "text_config": text | {"eos_token_id": token(["<|endoftext|>", "<|user|>"])},
        "vision_config": tiny_qwen.VISION | tower | {"depth": 2},
    }
    images = {"image_processor_type": "Glm46VImageProcessor", "patch_size": PATCH}
    images["size"] = {"shortest_edge": 2 * MIN_PIXELS, "longest_edge": 2 * MAX_PIXELS}
    weights = random_model(config, 0).state_dict()
    return publish(folder, weights, tokenizer, config=config, preprocessor_config=images)
