"""Configs with the shapes of published checkpoints. Each can be cut to fewer layers."""

import json

BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}  # both families' has 27 blocks


def qwen(model_type, text, depth, **tower):
    tower = TOWER | {"depth": depth, "num_heads": 16, "out_hidden_size": text["hidden_size"]} | tower
    return {
        "model_type": model_type,
        "text_config": text,
        "vision_config": tower,
        "tie_word_embeddings": False,
    }


def text_model(layers, width, heads, kv_heads, head_dim, vocabulary):
    return {
        **{"num_hidden_layers": layers, "hidden_size": width, "vocab_size": vocabulary, "dtype": "bfloat16"},
        **{"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim},
        "max_position_embeddings": 262_144,
    }


def mrope(*sections, **more):
    rope = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": sections, "rope_theta": 5e6}
    return {"rope_parameters": rope | more}


DELTA_NETS = {
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 32, "full_attention_interval": 4},
    **{"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4},
    **mrope(11, 11, 10, partial_rotary_factor=0.25),
}


def qwen3_vl_8b(layers=36, depth=27):
    text = text_model(layers, 4096, 32, 8, 128, 151_936) | mrope(24, 20, 20) | {"intermediate_size": 12288}
    return qwen("qwen3_vl", text, depth, deepstack_visual_indexes=[8, 16, 24] if depth == 27 else [0])


def qwen3_5_9b(layers=32, depth=27):
    text = text_model(layers, 4096, 16, 4, 256, 248_320) | DELTA_NETS | {"intermediate_size": 12288}
    return qwen("qwen3_5", text, depth)


def qwen3_5_35b_a3b(layers=40, depth=27, experts=256):
    text = text_model(layers, 2048, 16, 2, 256, 248_320) | DELTA_NETS
    text |= {"num_experts": experts, "num_experts_per_tok": 8}
    return qwen(
        "qwen3_5_moe", text | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}, depth
    )


def qwen3_8_flash_next(layers=48, depth=27, experts=512):
    text = text_model(layers, 2560, 24, 2, 256, 248_320) | DELTA_NETS | {"linear_num_value_heads": 48}
    text |= {"num_experts": experts, "num_experts_per_tok": 10, "output_gate_type": "sigmoid"}
    text |= {"moe_intermediate_size": 640, "shared_expert_intermediate_size": 640}
    text |= {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128, "indexer_budget": 2048}
    text |= {"indexer_compress_ratio": 4, "ple_layer_ids": [2], "eos_token_id": 248_044}
    return qwen("qwen4_exp", text, depth)


def deepseek_ocr2(layers=12, depth=12, experts=64, width=1280, sam_width=768, encoder_width=896):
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


def gemma4_31b(layers=60, depth=27):
    text = text_model(layers, 5376, 32, 16, 256, 262_144) | {
        **{"intermediate_size": 21504, "sliding_window": 1024, "final_logit_softcapping": 30.0},
        **{"global_head_dim": 512, "num_global_key_value_heads": 4, "attention_k_eq_v": True},
        **{"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
    }
    tower = TOWER | {"num_hidden_layers": depth, "num_attention_heads": 16, "num_key_value_heads": 16}
    tower |= {"head_dim": 72, "standardize": True}
    return {"model_type": "gemma4", "text_config": text, "vision_config": tower, "audio_config": None}


def quantised(config, quantization_config):
    return config | {"quantization_config": quantization_config}


def save(config, folder):
    """A checkpoint for --load-format dummy. Its tokenizer is never read, and would be slow to generate."""
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text("{}")
    return str(folder)
