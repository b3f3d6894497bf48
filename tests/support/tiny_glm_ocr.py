"""A tiny GLM-OCR."""

import torch

from tests.support import tiny_qwen
from tests.support.tiny import byte_tokenizer, random_model, save_described

IDS = {
    "image_token_id": "<|image|>",
    "video_token_id": "<|video|>",
    "image_start_token_id": "<|begin_of_image|>",
    "image_end_token_id": "<|end_of_image|>",
    "video_start_token_id": "<|begin_of_video|>",
    "video_end_token_id": "<|end_of_video|>",
}
CONTROLS = ["<|endoftext|>", "[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", *IDS.values()]
# No token ends a turn: the next one's role does.
TEMPLATE = (
    "[gMASK]<sop>{% for m in messages %}<|{{ m.role }}|>{{ '\n' }}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '<|begin_of_image|><|image|><|end_of_image|>' if p.type == 'image' else p.text }}"
    "{% endfor %}{% endif %}{% endfor %}{{ '<|assistant|>\n' if add_generation_prompt }}"
)
TEXT = tiny_qwen.TEXT | {
    "model_type": "glm_ocr_text",
    "head_dim": 32,
    "attention_bias": False,
    "num_nextn_predict_layers": 1,
    "tie_word_embeddings": False,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": tiny_qwen.THETA,
        "partial_rotary_factor": 1.0,
        "mrope_section": [3, 6, 7],
    },
}


def with_draft_layer(model):
    """The release has one more layer than its config counts, which predicts a second token."""
    weights, text = model.state_dict(), model.config.text_config
    first, draft = (f"model.language_model.layers.{n}." for n in (0, text.num_hidden_layers))
    weights |= {
        name.replace(first, draft): x.clone() for name, x in weights.items() if name.startswith(first)
    }
    width, table = text.hidden_size, (text.vocab_size, text.hidden_size)
    shapes = {"eh_proj": (width, 2 * width), "embed_tokens": table, "shared_head.head": table}
    shapes |= dict.fromkeys(["enorm", "hnorm", "shared_head.norm"], (width,))
    return weights | {f"{draft}{x}.weight": torch.randn(shape).to(model.dtype) for x, shape in shapes.items()}


def glm_ocr(
    folder,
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
    """A token for each 8 x 8 pixels of an image of 24² to 96² pixels. Arguments as in `tiny_qwen.qwen`."""
    tokenizer = byte_tokenizer(CONTROLS, eos_token=CONTROLS[0], pad_token=CONTROLS[0], chat_template=template)
    token = tokenizer.convert_tokens_to_ids
    ends = {"pad_token_id": token("<|endoftext|>"), "eos_token_id": token(["<|endoftext|>", "<|user|>"])}
    text = TEXT | ends | (text or {})
    tower = tiny_qwen.VISION | {"depth": 2, "out_hidden_size": text["hidden_size"]} | (vision or {})
    description = {"model_type": "glm_ocr", "text_config": text, "vision_config": tower}
    description |= {name: token(word) for name, word in IDS.items()} | (config or {})
    model = random_model(description, seed).to(dtype)
    settings = {
        "image_processor_type": "Glm46VImageProcessor",
        "processor_class": "Glm46VProcessor",
        "patch_size": tower["patch_size"],
        # GLM's `size` counts each pixel twice, for two frames.
        "size": {"shortest_edge": 2 * tiny_qwen.MIN_PIXELS, "longest_edge": 2 * tiny_qwen.MAX_PIXELS},
    }
    if published:
        options["state_dict"] = with_draft_layer(model)
    files = {"preprocessor_config.json": settings | (images or {})}
    return save_described(folder, model, tokenizer, description if published else None, files, **options)
