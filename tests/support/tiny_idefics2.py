"""A tiny Idefics2, and the SentencePiece vocabulary that it shares with other families."""

import string

import transformers

from tests.support.tiny import TEXT, VISION, save

TEMPLATE = (
    "{% for m in messages %}{{ m.role | title }}:{{ '' if m.content[0].type == 'image' else ' ' }}"
    "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}"
    "<end_of_utterance>\n{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
)


def pieces(controls):
    """A few words and the letters. Anything else falls back to bytes."""
    merges = [("▁", "t"), ("▁t", "h"), ("▁", "A"), ("▁", "C"), ("▁", "▁")]
    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    words = [*controls, *fallback, "▁", *string.ascii_letters, *map("".join, merges)]
    return {"vocab": {word: n for n, word in enumerate(words)}, "merges": merges}


def llama_tokenizer(controls, **options):
    tokenizer = transformers.LlamaTokenizer(
        **pieces(["<unk>", "<s>", "</s>"]), pad_token="<unk>", add_bos_token=True, **options
    )
    tokenizer.add_tokens(controls, special_tokens=True)
    return tokenizer


def idefics2(folder, text=None, images=None, **options):
    """Tiles of 12 to 40 pixels along an edge that give 6 tokens each, and a window of 40 tokens."""
    tokenizer = llama_tokenizer(["<fake_token_around_image>", "<image>", "<end_of_utterance>"])
    config = transformers.Idefics2Config(
        text_config={"model_type": "mistral", "vocab_size": len(tokenizer), "sliding_window": 40}
        | TEXT
        | (text or {}),
        vision_config={"image_size": 40, "patch_size": 4, **VISION},
        perceiver_config={
            "hidden_size": TEXT["hidden_size"],
            "resampler_n_latents": 6,
            "resampler_depth": 2,
            "resampler_n_heads": 4,
            "resampler_head_dim": 10,
            "num_key_value_heads": 2,
            "initializer_range": 0.2,
        },
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
    )
    cutting = {"size": {"shortest_edge": 12, "longest_edge": 40}} | (images or {})
    processor = transformers.Idefics2Processor(
        transformers.Idefics2ImageProcessorPil(**cutting), tokenizer, 6, chat_template=TEMPLATE
    )
    return save(folder, config, processor, **options)
