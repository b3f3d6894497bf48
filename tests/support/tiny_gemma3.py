"""A tiny Gemma 3."""

import transformers
from tokenizers import AddedToken

from tests.support.tiny import TEXT, VISION, save
from tests.support.tiny_idefics2 import pieces

# Like Gemma's: its own BOS, trimmed texts, strict turns, and the system's first part inside the first turn.
TEMPLATE = (
    "{{ bos_token }}{% set briefed = messages[0].role == 'system' %}"
    "{% for m in (messages[1:] if briefed else messages) %}"
    "{% if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('Take turns.') }}{% endif %}"
    "<start_of_turn>{{ m.role | replace('assistant', 'model') ~ '\n' }}"
    "{{ messages[0].content[0].text ~ '\n\n' if briefed and loop.first }}"
    "{% for p in m.content %}{{ '<start_of_image>' if p.type == 'image' else p.text | trim }}{% endfor %}"
    "<end_of_turn>\n{% endfor %}{{ '<start_of_turn>model\n' if add_generation_prompt }}"
)
PAN_AND_SCAN = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}


def gemma3(folder, text=None, vision=None, images=None, **options):
    """Tiles of 32 pixels that give 16 tokens each. Two layers with a window of 24 lie around a global one."""
    named = {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    }
    turns = ["<start_of_turn>", "<end_of_turn>"]
    tokenizer = transformers.GemmaTokenizer(
        **pieces(["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *turns]),
        add_bos_token=True,
        extra_special_tokens=named,
    )
    tokenizer.add_tokens(turns, special_tokens=True)
    tokenizer.add_tokens([AddedToken(word, normalized=False) for word in ("\n", "\n\n", "\n\n\n", "<table>")])
    own = {
        "vocab_size": len(tokenizer),
        "num_hidden_layers": 3,
        "head_dim": 16,
        "query_pre_attn_scalar": 20,
        "sliding_window": 24,
        "sliding_window_pattern": 2,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    }
    config = transformers.Gemma3Config(
        text_config=TEXT | own | (text or {}),
        vision_config={"image_size": 32, "patch_size": 4, "vision_use_head": False} | VISION | (vision or {}),
        mm_tokens_per_image=16,
        initializer_range=0.2,
        **{f"{name}_index": tokenizer.convert_tokens_to_ids(word) for name, word in named.items()},
    )
    cutting = {"size": {"height": 32, "width": 32}} | (images or {})
    processor = transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessorPil(**cutting), tokenizer, TEMPLATE, image_seq_length=16
    )
    return save(folder, config, processor, **options)
