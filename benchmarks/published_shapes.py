"""Configs with the shapes of published checkpoints. Each can be cut to fewer layers.

gpu_report.py times three of them, and the tests start them on a simulated GPU.
"""

from typing import Any

Config = dict[str, Any]

BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}  # both families' has 27 blocks


def qwen(model_type: str, text: Config, depth: int, **tower: Any) -> Config:
    tower = TOWER | {"depth": depth, "num_heads": 16, "out_hidden_size": text["hidden_size"]} | tower
    return {
        "model_type": model_type,
        "text_config": text,
        "vision_config": tower,
        "tie_word_embeddings": False,
    }


def text_model(layers: int, width: int, heads: int, kv_heads: int, head_dim: int, vocabulary: int) -> Config:
    return {
        **{"num_hidden_layers": layers, "hidden_size": width, "vocab_size": vocabulary, "dtype": "bfloat16"},
        **{"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim},
        "max_position_embeddings": 262_144,
    }


def mrope(*sections: int, **more: Any) -> Config:
    rope = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": sections, "rope_theta": 5e6}
    return {"rope_parameters": rope | more}


DELTA_NETS = {
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 32, "full_attention_interval": 4},
    **{"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4},
    **mrope(11, 11, 10, partial_rotary_factor=0.25),
}


def qwen3_vl_8b(layers: int = 36, depth: int = 27) -> Config:
    text = text_model(layers, 4096, 32, 8, 128, 151_936) | mrope(24, 20, 20) | {"intermediate_size": 12288}
    return qwen("qwen3_vl", text, depth, deepstack_visual_indexes=[8, 16, 24] if depth == 27 else [0])


def qwen3_5_9b(layers: int = 32, depth: int = 27) -> Config:
    text = text_model(layers, 4096, 16, 4, 256, 248_320) | DELTA_NETS | {"intermediate_size": 12288}
    return qwen("qwen3_5", text, depth)


def qwen3_5_35b_a3b(layers: int = 40, depth: int = 27, experts: int = 256) -> Config:
    text = text_model(layers, 2048, 16, 2, 256, 248_320) | DELTA_NETS
    text |= {"num_experts": experts, "num_experts_per_tok": 8}
    return qwen(
        "qwen3_5_moe", text | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}, depth
    )


def qwen3_8_flash_next(layers: int = 48, depth: int = 27, experts: int = 512) -> Config:
    text = text_model(layers, 2560, 24, 2, 256, 248_320) | DELTA_NETS | {"linear_num_value_heads": 48}
    text |= {"num_experts": experts, "num_experts_per_tok": 10, "output_gate_type": "sigmoid"}
    text |= {"moe_intermediate_size": 640, "shared_expert_intermediate_size": 640}
    text |= {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128, "indexer_budget": 2048}
    text |= {"indexer_compress_ratio": 4, "ple_layer_ids": [2], "eos_token_id": 248_044}
    return qwen("qwen4_exp", text, depth)


def deepseek_ocr2(
    layers: int = 12,
    depth: int = 12,
    experts: int = 64,
    width: int = 1280,
    sam_width: int = 768,
    encoder_width: int = 896,
) -> Config:
    """As DeepSeek spells it, which transformers cannot read."""
    text = {"num_hidden_layers": layers, "hidden_size": width, "vocab_size": 129_280, "use_mla": False}
    text |= {"num_attention_heads": 10, "num_key_value_heads": 10, "max_position_embeddings": 8192}
    text |= {"intermediate_size": 6848, "first_k_dense_replace": 1, "moe_intermediate_size": 896}
    text |= {"n_routed_experts": experts, "n_shared_experts": 2, "num_experts_per_tok": 6}
    text |= {"bos_token_id": 0, "eos_token_id": 1, "topk_method": "greedy", "kv_lora_rank": None}
    sam = {"width": sam_width, "layers": depth, "heads": max(1, sam_width // 64)}
    sam |= {"global_attn_indexes": [2, 5, 8, 11], "downsample_channels": [512, 1024]}
    return text | {
        "model_type": "deepseek_vl_v2",
        "architectures": ["DeepseekOCR2ForCausalLM"],
        "auto_map": {"AutoConfig": "modeling_deepseekocr2.DeepseekOCR2Config"},
        "torch_dtype": "bfloat16",
        "transformers_version": "4.46.3",
        "language_config": text,
        "vision_config": {
            "model_type": "vision",
            "width": {"sam_vit_b": sam, "qwen2-0-5b": {"dim": encoder_width}},
        },
    }


def gemma4_31b(layers: int = 60, depth: int = 27) -> Config:
    text = text_model(layers, 5376, 32, 16, 256, 262_144) | {
        **{"intermediate_size": 21504, "sliding_window": 1024, "final_logit_softcapping": 30.0},
        **{"global_head_dim": 512, "num_global_key_value_heads": 4, "attention_k_eq_v": True},
        **{"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
    }
    tower = TOWER | {"num_hidden_layers": depth, "num_attention_heads": 16, "num_key_value_heads": 16}
    tower |= {"head_dim": 72, "standardize": True}
    return {"model_type": "gemma4", "text_config": text, "vision_config": tower, "audio_config": None}


def quantised(config: Config, quantization_config: Config) -> Config:
    return config | {"quantization_config": quantization_config}


MODELS = {
    "Qwen3-VL-8B": qwen3_vl_8b(),
    "Qwen3.5-9B": qwen3_5_9b(),
    "Qwen3.5-35B-A3B-FP8": quantised(qwen3_5_35b_a3b(), BLOCK_FP8),
}

TINY_TEXT = {
    **{"num_hidden_layers": 2, "full_attention_interval": 2, "hidden_size": 32, "intermediate_size": 32},
    **{"num_attention_heads": 1, "num_key_value_heads": 1, "vocab_size": 64},
    **{"linear_num_key_heads": 1, "linear_num_value_heads": 1},
    **{"linear_key_head_dim": 16, "linear_value_head_dim": 16},
    **{"num_experts": 2, "num_experts_per_tok": 1},
    **{"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
}
TINY_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 32}


def shrunk(config: Config) -> Config:
    """The same kinds of layers, small enough for a CPU."""
    text, tower = config["text_config"], config["vision_config"]
    deepstack = {"deepstack_visual_indexes": [0] * bool(tower.get("deepstack_visual_indexes"))}
    return config | {
        "text_config": {name: TINY_TEXT.get(name, value) for name, value in text.items()},
        "vision_config": tower | TINY_TOWER | deepstack,
    }
