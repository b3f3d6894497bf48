"""Tiny checkpoints of Gemma 4's four kinds."""

import math

import torch
import transformers
from tokenizers import AddedToken

from tests.support.tiny import random_model, save_described
from tests.support.tiny_idefics2 import pieces

NAMED = {
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "image_token": "<|image|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
    "audio_token": "<|audio|>",
}
MARKERS = ["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|think|>", '<|"|>', "<|tool>", "<tool|>"]
MARKERS += ["<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", "<|video|>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn>{{ m.role | replace('assistant', 'model') ~ '\n' }}"
    "{% if m.content is string %}{{ m.content | trim }}{% else %}{% for p in m.content %}"
    "{{ '<|image|>' if p.type == 'image' else p.text | trim }}{% endfor %}{% endif %}"
    "<turn|>{{ '\n' }}{% endfor %}{{ '<|turn>model\n' if add_generation_prompt }}"
)

PAIR = ["sliding_attention", "full_attention"]
TEXT = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "layer_types": PAIR * 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_global_key_value_heads": 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "attention_k_eq_v": True,
    "sliding_window": 24,  # shorter than an image
    "use_bidirectional_attention": "vision",
    "final_logit_softcapping": 6.0,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
OWN_TEXT = {
    "small": {  # E2B and E4B
        "num_hidden_layers": 6,
        "layer_types": PAIR * 3,
        "num_key_value_heads": 2,
        "num_global_key_value_heads": None,
        "attention_k_eq_v": False,
        "use_bidirectional_attention": None,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 16,
    },
    "dense": {"hidden_size_per_layer_input": 0},  # 31B
    "experts": {  # 26B-A4B
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 3,
        "moe_intermediate_size": 48,
    },
    "unified": {},  # 12B
}
KINDS = tuple(OWN_TEXT)

PATCHES = {"patch_size": 2, "pooling_kernel_size": 3}
VISION = PATCHES | {
    "hidden_size": 40,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 20,
    "position_embedding_size": 3 * 1120,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
    "initializer_range": 0.2,
}
NO_TOWER = PATCHES | {"mm_embed_dim": 40, "output_proj_dims": 40, "mm_posemb_size": 1120}
AUDIO = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}
AUDIO |= {"subsampling_conv_channels": [8, 4]}


def gemma4_tokenizer(template=TEMPLATE):
    tokenizer = transformers.GemmaTokenizer(
        **pieces(["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *MARKERS]),
        extra_special_tokens=NAMED,
        chat_template=template,
    )
    tokenizer.add_tokens(MARKERS, special_tokens=True)
    tokenizer.add_tokens([AddedToken(word, normalized=False) for word in ("\n", "\n\n", "<table>")])
    return tokenizer


def describe(kind, tokenizer, text, vision):
    token = tokenizer.convert_tokens_to_ids
    text = TEXT | {"vocab_size": len(tokenizer)} | OWN_TEXT[kind] | text
    if kind == "unified":
        own = {"model_type": "gemma4_unified", "vision_config": NO_TOWER | vision}
        own["audio_config"] = {"audio_embed_dim": 16}
    else:
        small = kind == "small"
        tower = VISION | {"use_clipped_linears": small, "standardize": not small} | vision
        own = {"model_type": "gemma4", "vision_config": tower, "audio_config": AUDIO if small else None}
        text["vocab_size_per_layer_input"] = text["vocab_size"]
    ids = {f"{name}_id": token(word) for name, word in NAMED.items()}
    ids |= {"video_token_id": token("<|video|>"), "eos_token_id": [token("<eos>"), token("<turn|>")]}
    return own | ids | {"text_config": text, "tie_word_embeddings": True, "initializer_range": 0.2}


@torch.no_grad()
def vary_buffers(model):
    """Randomises the buffers that transformers initialises to values with no effect."""
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "std_scale")):
            buffer.uniform_(0.5, 1.2)
        elif name.endswith("std_bias"):
            buffer.normal_(0, 3)
        elif name.endswith(("_min", "_max")):
            buffer.copy_(torch.empty(()).uniform_(1, 2.5) * math.copysign(1, buffer))


def with_unused_keys_and_values(model):
    """The releases hold projections even for layers that read another's keys and values."""
    weights, text = model.state_dict(), model.config.text_config
    if model.config.tie_word_embeddings:
        del weights["lm_head.weight"]
    for layer in range(text.num_hidden_layers - text.num_kv_shared_layers, text.num_hidden_layers):
        for part in ("k_proj", "v_proj", "k_norm"):
            name = f"model.language_model.layers.{{}}.self_attn.{part}.weight"
            like = weights[name.format(text.layer_types.index(text.layer_types[layer]))]
            weights[name.format(layer)] = torch.randn_like(like)
    return weights


def gemma4(
    folder,
    kind="dense",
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
    """A token for each 6 x 6 pixels, and up to 70 for an image. Arguments as in `tiny_qwen.qwen`."""
    tokenizer = gemma4_tokenizer(template)
    description = describe(kind, tokenizer, text or {}, vision or {}) | (config or {})
    model = random_model(description, seed)
    vary_buffers(model)
    model.to(dtype)
    ends = ["<eos>", "<turn|>", "<|tool_response>"]
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(ends)
    family = "Gemma4Unified" if kind == "unified" else "Gemma4"
    settings = {name: description["vision_config"][name] for name in PATCHES}
    settings |= {"max_soft_tokens": 70, "image_processor_type": f"{family}ImageProcessor"} | (images or {})
    processor = {
        "processor_class": f"{family}Processor",
        "image_processor": settings,
        "video_processor": {"video_processor_type": f"{family}VideoProcessor"},
    }
    if published:
        options["state_dict"] = with_unused_keys_and_values(model)
    files = {"processor_config.json": processor}
    return save_described(folder, model, tokenizer, description if published else None, files, **options)
