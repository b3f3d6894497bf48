"""Tiny Qwen4 checkpoints, spelt as Qwen3.8-Flash-Next, the one release of that design, is published."""

import torch

from tests.support import tiny_qwen
from tests.support.tiny import random_model
from tests.support.tiny_ocr import publish

MODEL_TYPES = ("qwen4", "qwen4_moe", "qwen4_exp")
TEXT = {
    "layer_types": ["linear_attention", "full_attention"] * 2,  # the releases' name for indexed attention
    "hc_count": 4,
    "hc_lowrank": 24,
    # With few heads many scores are exactly 0, and transformers leaves ties in any order.
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 24,
    "indexer_compress_ratio": 4,
    "initializer_range": 0.1,
}
NGRAMS = {"ple_embed_dim": 48, "heads_per_ngram": 2, "ngram_vocab_size_base": 50, "split_ngram_parts": 4}
OWN_TEXT = {
    "qwen4": {},
    "qwen4_moe": {"output_gate_type": "silu"},
    "qwen4_exp": NGRAMS | {"output_gate_type": "sigmoid", "ple_layer_ids": [3]},
}
TABLE = ".ngram_embedding"


def describe(model_type, tokenizer, text=None):
    like = "qwen3_5" if model_type == "qwen4" else "qwen3_5_moe"
    config = tiny_qwen.describe(like, tokenizer, TEXT | OWN_TEXT[model_type] | (text or {}), {"depth": 2})
    config["text_config"]["model_type"] = f"{model_type}_text"
    config["vision_config"]["model_type"] = config["model_type"] = model_type
    return config


def qwen4(folder, model_type="qwen4_exp", text=None, fp8_scale=None):
    """With `fp8_scale`, the n-gram table is stored in FP8, and transformers cannot read it."""
    tokenizer = tiny_qwen.qwen_tokenizer()
    config = describe(model_type, tokenizer, text)
    weights = random_model(config, 0).state_dict()
    for name in [name for name in weights if name.endswith(f"{TABLE}.weight")]:
        table, name = (8 * weights.pop(name)).to(torch.float8_e4m3fn), name.removesuffix(".weight")
        if fp8_scale:
            weights[f"{name}.weight_scale"] = torch.tensor([fp8_scale], dtype=torch.bfloat16)
        shards = (table if fp8_scale else table.float() / 8).chunk(NGRAMS["split_ngram_parts"])
        weights |= {f"{name}.shard_{number}.weight": shard for number, shard in enumerate(shards)}
    images = tiny_qwen.describe_images(model_type, config["vision_config"])
    return publish(folder, weights, tokenizer, config=config, preprocessor_config=images)
