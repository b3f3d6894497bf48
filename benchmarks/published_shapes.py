"""The config.json of three published checkpoints, cut to what decides their shapes, for gpu_report.py."""

from typing import Any

Config = dict[str, Any]

TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "patch_size": 16}
ROPE = {"rope_type": "default", "mrope_interleaved": True}
QWEN3_5 = {
    **{"num_attention_heads": 16, "head_dim": 256, "vocab_size": 248_320, "full_attention_interval": 4},
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4},
    **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "rope_parameters": ROPE
    | {"rope_theta": 1e7, "mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25},
}


def qwen(model_type: str, text: Config, deepstack: list[int], **more: Any) -> Config:
    return {
        "model_type": model_type,
        "tie_word_embeddings": False,
        "text_config": text | {"dtype": "bfloat16", "max_position_embeddings": 262_144},
        "vision_config": TOWER
        | {"out_hidden_size": text["hidden_size"], "deepstack_visual_indexes": deepstack},
        **more,
    }


MODELS = {
    "Qwen3-VL-8B": qwen(
        "qwen3_vl",
        {
            **{"num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12288},
            **{"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151_936},
            "rope_parameters": ROPE | {"rope_theta": 5e6, "mrope_section": [24, 20, 20]},
        },
        [8, 16, 24],
    ),
    "Qwen3.5-9B": qwen(
        "qwen3_5",
        {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 12288, "num_key_value_heads": 4}
        | QWEN3_5,
        [],
    ),
    "Qwen3.5-35B-A3B-FP8": qwen(
        "qwen3_5_moe",
        {"num_hidden_layers": 40, "hidden_size": 2048, "num_key_value_heads": 2, "num_experts": 256}
        | {"num_experts_per_tok": 8, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
        | QWEN3_5,
        [],
        quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]},
    ),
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
    deepstack = {"deepstack_visual_indexes": [0] * bool(tower["deepstack_visual_indexes"])}
    return config | {
        "text_config": {name: TINY_TEXT.get(name, value) for name, value in text.items()},
        "vision_config": tower | TINY_TOWER | deepstack,
    }
