"""Tiny DeepSeek-OCR 2 checkpoints, in transformers' form and as DeepSeek publishes the model."""

import json

import torch
import transformers
from tokenizers import processors

from benchmarks import published_shapes as published
from chiasm_core.checkpoint.native_config import from_deepseek_ocr2
from tests.support.tiny import TEXT, VISION, byte_tokenizer, random_model

BOS, EOS = "<bos>", "<eos>"
CONTROLS = [BOS, EOS, "<image>", "<|grounding|>", "<|ref|>", "<|/ref|>", "<|det|>", "<|/det|>", "<|User|>"]
EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "vocab_size": 288}


def save_tokenizer(folder):
    tokenizer = byte_tokenizer([*CONTROLS, "<td>", "</td>"], bos_token=BOS, eos_token=EOS)
    first = processors.TemplateProcessing(f"{BOS} $A", special_tokens=[(BOS, tokenizer.bos_token_id)])
    tokenizer.backend_tokenizer.post_processor = first
    tokenizer.save_pretrained(folder)
    return tokenizer


def deepseek_ocr2(folder, **options):
    """Patches of 2 pixels, so that a crop is 96 pixels and the overview 128. Windows do not divide either."""
    tokenizer = save_tokenizer(folder)
    sam = VISION | {"image_size": 128, "patch_size": 2, "window_size": 5, "global_attn_indexes": [1]}
    sam |= {
        "hidden_size": 16,
        "num_attention_heads": 1,
        "output_channels": 12,
        "downsample_channels": [20, 40],
    }
    text = TEXT | EXPERTS | {"mlp_layer_types": ["dense", "sparse"], "eos_token_id": tokenizer.eos_token_id}
    config = {
        "model_type": "deepseek_ocr2",
        "image_token_id": tokenizer.convert_tokens_to_ids("<image>"),
        "text_config": text,
        "vision_config": {
            "sam_config": sam,
            "encoder_config": VISION | {"num_attention_heads": 4, "num_key_value_heads": 2},
        },
    }
    random_model(config, 0).save_pretrained(folder, **options)
    images = transformers.DeepseekOcr2ImageProcessorPil(size={"height": 128, "width": 128}, tile_size=96)
    transformers.DeepseekOcr2Processor(images, tokenizer, patch_size=2).save_pretrained(folder)
    return folder


def as_published(folder, converted):
    """Saves one model twice: in `folder` with DeepSeek's config and files, and in transformers' form."""
    config = published.deepseek_ocr2(layers=2, depth=1, width=40, sam_width=16, encoder_width=56)
    tokenizer = save_tokenizer(folder)
    config["language_config"] |= EXPERTS | {"intermediate_size": 72, "eos_token_id": tokenizer.eos_token_id}
    config["language_config"]["initializer_range"] = 0.2
    model = random_model(
        from_deepseek_ocr2(config) | {"image_token_id": tokenizer.convert_tokens_to_ids("<image>")}, 0
    )
    for each in (folder, converted):
        model.to(torch.bfloat16).save_pretrained(each)  # which writes DeepSeek's names for the weights
    transformers.DeepseekOcr2Processor(
        transformers.DeepseekOcr2ImageProcessorPil(), tokenizer
    ).save_pretrained(converted)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "processor_config.json").write_text(json.dumps({"processor_class": "DeepseekVLV2Processor"}))
    # The release names Llama's tokenizer, whose own pre-tokenizer is not the byte-level one in the file.
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tokenizer_class": "LlamaTokenizerFast"}))
    return folder
