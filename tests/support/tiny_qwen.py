"""Tiny checkpoints of the Qwen families, spelt as they are published or as `save_pretrained` writes them."""

import json

import torch
import transformers
from tokenizers import AddedToken, pre_tokenizers

from tests.support.tiny import random_model

MODEL_TYPES = ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|box_start|>", "<|box_end|>"]
SPECIAL += ["<|vision_start|>", "<|vision_end|>", "<|vision_pad|>", "<|image_pad|>", "<|video_pad|>"]
ADDED = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role ~ '\n' }}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if p.type == 'image' else p.text }}"
    "{% endfor %}{% endif %}<|im_end|>{{ '\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)

PATCH, UNIT = 4, 8  # pixels along a patch, and along a token
MIN_PIXELS, MAX_PIXELS = 24 * 24, 96 * 96
THETA = 50.0  # low, so that even the slowest frequency turns across a small image

TEXT = {
    "vocab_size": 288,  # padded past the tokenizer's, as the published ones are
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,  # wide, or an image would hardly move the logits
}
QWEN2_5 = {
    "rope_theta": THETA,
    "rope_scaling": {"type": "mrope", "mrope_section": [1, 3, 4]},
    "use_sliding_window": False,
    "sliding_window": 24,  # published too, and not in force
    "max_window_layers": 2,
}
QWEN3 = {
    "head_dim": 32,
    "attention_bias": False,
    "rope_theta": THETA,
    "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [7, 5, 4]},
}
QWEN3_5 = {
    "head_dim": 64,
    "attention_bias": False,
    "attn_output_gate": True,
    "full_attention_interval": 2,  # so each of two stages has a delta-net and then attention
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "mamba_ssm_dtype": "float32",
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": THETA,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [4, 3, 1],
    },
}
# No expert's matrix is square, so its shape tells whether it is transposed.
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 48}
OWN_TEXT = {
    "qwen2_5_vl": QWEN2_5,
    "qwen3_vl": QWEN3,
    "qwen3_vl_moe": QWEN3 | EXPERTS | {"decoder_sparse_step": 1, "norm_topk_prob": True},
    "qwen3_5": QWEN3_5,
    "qwen3_5_moe": QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 96},
}

VISION = {
    "depth": 4,
    "hidden_size": 40,
    "intermediate_size": 56,
    "num_heads": 2,
    "patch_size": PATCH,
    "spatial_merge_size": UNIT // PATCH,
    "temporal_patch_size": 2,
    "initializer_range": 0.2,
}
WINDOWED = {"hidden_act": "silu", "in_chans": 3, "window_size": 3 * UNIT, "fullatt_block_indexes": [1, 3]}
TABLED = {"hidden_act": "gelu_pytorch_tanh", "in_channels": 3, "num_position_embeddings": 7 * 7}


def qwen_tokenizer(template=TEMPLATE, named=None):
    """One token for each byte, one for two newlines, and Qwen's added tokens."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ", *SPECIAL]
    tokenizer = transformers.Qwen2Tokenizer(
        vocab={piece: n for n, piece in enumerate(pieces)},
        merges=[("Ċ", "Ċ")],
        unk_token=None,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        extra_special_tokens=SPECIAL[1:],
        chat_template=template,
        **named or {},
    )
    tokenizer.add_tokens([AddedToken(word, normalized=False, special=False) for word in ADDED])
    return tokenizer


def describe(model_type, tokenizer, text, vision):
    """config.json as it is published."""
    token = tokenizer.convert_tokens_to_ids
    # Qwen3.5's config does not name the token that ends a turn.
    end = "<|endoftext|>" if model_type.startswith("qwen3_5") else "<|im_end|>"
    ids = {"bos_token_id": token("<|endoftext|>"), "eos_token_id": token(end)}
    text = TEXT | OWN_TEXT[model_type] | ids | text
    tower = VISION | {"out_hidden_size": text["hidden_size"]}
    common = {
        "model_type": model_type,
        "tie_word_embeddings": False,
        "image_token_id": token("<|image_pad|>"),
        "video_token_id": token("<|video_pad|>"),
        "vision_start_token_id": token("<|vision_start|>"),
        "vision_end_token_id": token("<|vision_end|>"),
    }
    if model_type == "qwen2_5_vl":
        return common | text | {"vision_config": tower | WINDOWED | vision}
    # With two stages of two layers, the third set is added in the second stage.
    deepstack = [0, 1, 2] if model_type.startswith("qwen3_vl") else []
    tower |= TABLED | {"model_type": model_type, "deepstack_visual_indexes": deepstack}
    return common | {
        "text_config": {"model_type": f"{model_type}_text"} | text,
        "vision_config": tower | vision,
    }


def describe_images(model_type, vision):
    """preprocessor_config.json as it is published."""
    settings = {"patch_size": vision["patch_size"], "temporal_patch_size": 2, "merge_size": 2}
    if model_type == "qwen2_5_vl":
        return settings | {
            "min_pixels": MIN_PIXELS,
            "max_pixels": MAX_PIXELS,
            "image_mean": transformers.image_utils.OPENAI_CLIP_MEAN,
            "image_std": transformers.image_utils.OPENAI_CLIP_STD,
            "image_processor_type": "Qwen2VLImageProcessor",
            "processor_class": "Qwen2_5_VLProcessor",
        }
    return settings | {
        "size": {"shortest_edge": MIN_PIXELS, "longest_edge": MAX_PIXELS},
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "image_processor_type": "Qwen2VLImageProcessorFast",
        "processor_class": "Qwen3VLProcessor",
    }


def published_weights(model):
    model_type, weights = model.config.model_type, {}
    for name, weight in model.state_dict().items():
        if model_type == "qwen2_5_vl":
            name = name.replace("model.visual.", "visual.").replace("model.language_model.", "model.")
        if model_type == "qwen3_vl_moe" and ".experts." in name:
            weight = weight.transpose(1, 2).contiguous()
        weights[name] = weight
    if model_type.startswith("qwen3_5"):  # the draft head, which neither transformers nor Chiasm runs
        width = model.config.text_config.hidden_size
        last = f"model.language_model.layers.{model.config.text_config.num_hidden_layers - 1}."
        layer = {name.removeprefix(last): x for name, x in weights.items() if name.startswith(last)}
        weights |= {f"mtp.layers.0.{name}": x.clone() for name, x in layer.items()}
        weights["mtp.fc.weight"] = torch.randn(width, 2 * width, dtype=model.dtype)
        for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            weights[f"mtp.{norm}.weight"] = torch.randn(width, dtype=model.dtype)
    return weights


def qwen(
    folder,
    model_type="qwen3_vl",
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
    """Four layers in each stack, and a token for each 8 x 8 pixels of an image of 24² to 96² pixels.

    `text`, `vision`, `config` and `images` change those settings, in their published spellings.
    `options` are `save_pretrained`'s. Both spellings of one seed hold the same model.
    """
    tokenizer = qwen_tokenizer(template)
    description = describe(model_type, tokenizer, text or {}, vision or {}) | (config or {})
    images = describe_images(model_type, description["vision_config"]) | (images or {})
    model = random_model(description, seed).to(dtype)
    model.generation_config.eos_token_id = [tokenizer.eos_token_id, tokenizer.pad_token_id]
    if published:
        model.save_pretrained(
            folder, state_dict=published_weights(model), save_original_format=False, **options
        )
        description["architectures"] = [type(model).__name__]
        (folder / "config.json").write_text(json.dumps(description))
        (folder / "preprocessor_config.json").write_text(json.dumps(images))
    else:
        model.save_pretrained(folder, **options)
        # A whole processor keeps its image settings inside its own file.
        processor = transformers.Qwen2VLImageProcessorPil.from_dict(images)
        nested = {"image_processor": json.loads(processor.to_json_string())}
        nested["video_processor"] = {"video_processor_type": "Qwen2VLVideoProcessor"}
        nested["processor_class"] = images["processor_class"]
        (folder / "processor_config.json").write_text(json.dumps(nested))
    tokenizer.save_pretrained(folder)
    return folder
