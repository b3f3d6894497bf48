"""Tiny checkpoints with random weights, saved by transformers as real ones are."""

import json
import math
from copy import deepcopy

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

# Wide weights, or an image would hardly move the logits.
TEXT = {
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,
}
VISION = {
    "hidden_size": 40,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
}

IDEFICS3_TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role }}: {% for p in m.content %}"
    "{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}<end_of_utterance>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def byte_tokenizer(controls, **named):
    """One token for each byte, one for two newlines, and the control tokens."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    backend = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [("Ċ", "Ċ")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(controls)
    return transformers.TokenizersBackend(tokenizer_object=backend, **named)


def save(folder, config, processor, seed=0, dtype=torch.float32, **options):
    torch.manual_seed(seed)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for parameter in model.parameters():
        if parameter.std() == 0:  # norms and biases start constant, which would hide a mix-up
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, **options)
    processor.save_pretrained(folder)
    return folder


@torch.no_grad()
def random_model(description, seed):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(**deepcopy(description))
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # by default the state decays at once, which would hide a lost state
            parameter.uniform_(math.log(0.002), math.log(0.05))
        elif parameter.std() == 0:  # norms and biases start constant, which would hide a mix-up
            parameter += 0.2 * torch.randn_like(parameter)
    return model


def save_described(folder, model, tokenizer, description, files, **options):
    """With the config as `description` spells it and the weights under their published names.

    Without one, as transformers spells both. `files` are more JSON files, by name.
    """
    model.save_pretrained(folder, save_original_format=bool(description), **options)
    tokenizer.save_pretrained(folder)
    if description:
        files = files | {"config.json": description | {"architectures": [type(model).__name__]}}
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def save_config(config, folder):
    """A checkpoint for --load-format dummy. Its tokenizer is never read, and would be slow to generate."""
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text("{}")
    return str(folder)


def idefics3(folder, text=None, **options):
    """Tiles of 32 pixels that give 16 tokens each, up to three along an edge."""
    grid = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    controls = ["<s>", "<pad>", "<end_of_utterance>", "<fake_token_around_image>", "<image>", "<global-img>"]
    tokenizer = byte_tokenizer(
        [*controls, *grid], bos_token="<s>", eos_token="<end_of_utterance>", pad_token="<pad>"
    )
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    config = transformers.Idefics3Config(
        text_config={"model_type": "llama", "vocab_size": len(tokenizer), **TEXT, **ids, **(text or {})},
        vision_config={"image_size": 32, "patch_size": 4, **VISION},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
        scale_factor=2,
    )
    images = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 96}, max_image_size={"longest_edge": 32}
    )
    processor = transformers.Idefics3Processor(images, tokenizer, 16, chat_template=IDEFICS3_TEMPLATE)
    return save(folder, config, processor, **options)
