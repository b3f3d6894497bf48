"""A tiny LLaVA-NeXT, with the tokenizers and templates of its Mistral, Vicuna, Yi and Llama 3 releases."""

import transformers
from tokenizers import AddedToken, normalizers, processors

from tests.support.tiny import TEXT, VISION, byte_tokenizer, save
from tests.support.tiny_idefics2 import llama_tokenizer

# All of them write a turn's images before its texts.
BODY = (
    "{{ '<image>\n' * (m.content | selectattr('type', 'eq', 'image') | list | length) }}"
    "{{ m.content | selectattr('type', 'eq', 'text') | join('', 'text') }}"
)
TURNS = {
    "mistral": "{% if m.role == 'user' %}[INST] BODY [/INST]{% elif m.role == 'system' %}"
    "<<SYS>>{{ m.content[0].text }}<</SYS>>{% else %} {{ m.content[0].text }}</s> {% endif %}",
    "vicuna": "{{ m.role | upper ~ ': ' if m.role != 'system' }}BODY ",
    "yi": "<|im_start|>{{ m.role }}\nBODY<|im_end|>",
    "llama3": "<|start_header_id|>{{ m.role }}<|end_header_id|>\n\nBODY<|eot_id|>",
}
OPENINGS = {
    "mistral": "",
    "vicuna": "ASSISTANT:",
    "yi": "<|im_start|>assistant\n",
    "llama3": "<|start_header_id|>assistant<|end_header_id|>\n\n",
}
GRIDS = [(1, 2), (2, 1), (2, 2), (3, 1), (1, 3)]


def tokenizer_of(release):
    if release == "llama3":
        controls = ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", "<image>"]
        tokenizer = byte_tokenizer(controls, bos_token=controls[0], eos_token="<|eot_id|>")
        bos = (controls[0], tokenizer.bos_token_id)
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            f"{bos[0]} $A", special_tokens=[bos]
        )
        return tokenizer
    tokenizer = llama_tokenizer(["<image>"])
    if release == "vicuna":  # the older way, with a space before every stretch of text
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.backend_tokenizer.normalizer = normalizers.Sequence(steps)
        tokenizer.backend_tokenizer.pre_tokenizer = None
    if release == "yi":  # no BOS, and control tokens that are marked carelessly
        tokenizer.add_bos_token = False
        tokenizer.add_tokens([AddedToken("<|im_start|>", normalized=False, special=False)])
        tokenizer.add_tokens([AddedToken("<|im_end|>", normalized=True, special=True)])
    return tokenizer


def llava_next(folder, release="mistral", tower="clip", text=None, config=None, side=16, patch=4, **options):
    """Tiles of 16 pixels that give 16 tokens each, from a tower of three layers."""
    tokenizer, clip = tokenizer_of(release), tower == "clip"
    own = {"model_type": "mistral", "sliding_window": 40} if release == "mistral" else {"model_type": "llama"}
    pinpoints = [[side * down, side * across] for down, across in GRIDS]
    strategy = "default" if clip else "full"
    settings = {
        "text_config": {"vocab_size": len(tokenizer), **own, **TEXT, **(text or {})},
        "vision_config": VISION
        | {
            "model_type": f"{tower}_vision_model",
            "image_size": side,
            "patch_size": patch,
            "num_hidden_layers": 3,
        },
        "image_token_index": tokenizer.convert_tokens_to_ids("<image>"),
        "image_grid_pinpoints": pinpoints,
        "vision_feature_select_strategy": strategy,
        "initializer_range": 0.2,
    }
    square = {"height": side, "width": side}
    images = transformers.LlavaNextImageProcessorPil(
        size={"shortest_edge": side} if clip else square, crop_size=square, image_grid_pinpoints=pinpoints
    )
    template = "{% for m in messages %}" + TURNS[release].replace("BODY", BODY) + "{% endfor %}"
    template += "{{ '" + OPENINGS[release] + "' if add_generation_prompt }}"
    processor = transformers.LlavaNextProcessor(
        images, tokenizer, patch, strategy, template, num_additional_image_tokens=int(clip)
    )
    return save(folder, transformers.LlavaNextConfig(**settings | (config or {})), processor, **options)
