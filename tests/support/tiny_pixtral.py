"""Tiny Pixtral and Mistral 3 checkpoints in both formats, and what each should answer."""

import base64
import json

import torch
import transformers
from safetensors.torch import save_file

from tests.support import tiny
from tests.support.oracle import Oracle

# In Mistral's order, which a tekken.json without a list of its own implies.
CONTROLS = {1: "<s>", 2: "</s>", 3: "[INST]", 4: "[/INST]", 10: "[IMG]", 12: "[IMG_BREAK]", 13: "[IMG_END]"}
CONTROLS |= {17: "[SYSTEM_PROMPT]", 18: "[/SYSTEM_PROMPT]"}
EDGE = 48

PARTS = "{% for p in m.content %}{{ '[IMG]' if p.type == 'image' else p.text }}{% endfor %}"
# Roles must alternate, only a user's content may be a list, and the system's words open the last turn.
PIXTRAL_TEMPLATE = (
    "{% set skip = 1 if messages[0].role == 'system' else 0 %}{{ bos_token }}{% for m in messages[skip:] %}"
    "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Take turns.') }}{% endif %}"
    "{% if m.role == 'assistant' %}{{ m.content + eos_token }}{% else %}[INST]"
    "{% if skip and loop.last %}{{ messages[0].content + '\n\n' }}{% endif %}"
    f"{PARTS}[/INST]{{% endif %}}{{% endfor %}}"
)
# There is always a system prompt, and of a list that is not a user's only the first part is read.
MISTRAL3_TEMPLATE = (
    "{% macro first(m) %}{{ m.content if m.content is string else m.content[0].text }}{% endmacro %}"
    "{% macro system(text) %}[SYSTEM_PROMPT]{{ text }}[/SYSTEM_PROMPT]{% endmacro %}{{ bos_token }}"
    "{% if messages[0].role != 'system' %}{{ system('It is ' + strftime_now('%Y')[:2] + 'xx.') }}{% endif %}"
    "{% for m in messages %}{% if m.role == 'system' %}{{ system(first(m)) }}"
    "{% elif m.role == 'assistant' %}{{ first(m) + eos_token }}"
    f"{{% else %}}[INST]{PARTS}[/INST]{{% endif %}}{{% endfor %}}"
)


def write(folder, name, content):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(json.dumps(content))


def change(folder, name, *path, **values):
    """Sets `values` at `path` in a JSON file."""
    content = inner = json.loads((folder / name).read_text())
    for key in path:
        inner = inner[key]
    inner.update(values)
    write(folder, name, content)


def pixtral(folder, merge=None, **options):
    """transformers' format, with patches of 4 pixels. With `merge`, Mistral 3."""
    tokenizer = tiny.byte_tokenizer(list(CONTROLS.values()), bos_token="<s>", eos_token="</s>")
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    text = {"model_type": "mistral", "vocab_size": 280, "head_dim": 16, "sliding_window": None}
    vision = {"model_type": "pixtral", "image_size": EDGE, "patch_size": 4, "hidden_act": "silu"}
    common = {
        "text_config": text | tiny.TEXT | ids,
        "vision_config": vision | tiny.VISION,
        "image_token_index": tokenizer.convert_tokens_to_ids("[IMG]"),
        "vision_feature_layer": -1,
        "tie_word_embeddings": False,
    }
    if merge:
        config = transformers.Mistral3Config(spatial_merge_size=merge, **common)
    else:
        config = transformers.LlavaConfig(vision_feature_select_strategy="full", **common)
    images = transformers.PixtralImageProcessorPil(size={"longest_edge": EDGE}, patch_size=4)
    tiny.save(folder, config, images, **options)
    tokenizer.save_pretrained(folder)
    write(folder, "chat_template.json", {"chat_template": MISTRAL3_TEMPLATE if merge else PIXTRAL_TEMPLATE})
    write(folder, "processor_config.json", {"patch_size": 4, "spatial_merge_size": merge or 1})
    return folder


def ministral3(folder, tied=False, *, published=True, text=None, seed=0, dtype=torch.float32, **options):
    """Mistral 3 on Ministral 3's text model, whose queries grow every 32 positions.

    Tied, it is spelt as the 3B is. Otherwise its text config says tied, and the top level overrules that.
    """
    controls = list(CONTROLS.values())
    template = options.pop("template", MISTRAL3_TEMPLATE)
    tokenizer = tiny.byte_tokenizer(controls, bos_token="<s>", eos_token="</s>", chat_template=template)
    rope = {"rope_type": "yarn", "type": "yarn", "rope_theta": 1000.0, "factor": 64.0}
    rope |= {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    rope |= {"original_max_position_embeddings": 32, "llama_4_scaling_beta": 0.3}
    own = {"model_type": "ministral3", "vocab_size": 280, "hidden_size": 64, "intermediate_size": 128}
    own |= {"head_dim": 32, "rope_parameters": rope, "tie_word_embeddings": True}
    own |= {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    vision = {"model_type": "pixtral", "image_size": EDGE, "patch_size": 4, "hidden_act": "silu"}
    vision |= {"rope_parameters": {"rope_theta": 10000.0, "rope_type": "default"}}
    description = {
        "model_type": "mistral3",
        "image_token_index": tokenizer.convert_tokens_to_ids("[IMG]"),
        "spatial_merge_size": 2,
        "text_config": tiny.TEXT | own | (text or {}),
        "vision_config": vision | tiny.VISION,
    } | ({} if tied else {"tie_word_embeddings": False})
    model = tiny.random_model(description, seed).to(dtype)
    images = {"image_processor_type": "PixtralImageProcessorFast", "do_center_crop": None}
    images |= {"size": {"longest_edge": EDGE}, "patch_size": 4}
    files = {"processor_config.json": {"image_processor": images, "patch_size": 4, "spatial_merge_size": 2}}
    return tiny.save_described(folder, model, tokenizer, description if published else None, files, **options)


class PixtralOracle(Oracle):
    """PixtralProcessor needs torchvision, so this joins its tokenizer and its Pillow image processor."""

    def inputs(self, turns, **options):
        def content(role, parts):
            if role != "user":
                return "".join(parts)
            return [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts]

        tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder, mistral_format=False)
        prompt = tokenizer.apply_chat_template(
            [{"role": role, "content": content(role, parts)} for role, parts in turns],
            chat_template=tokenizer.chat_template
            or json.loads((self.folder / "chat_template.json").read_text())["chat_template"],
            tokenize=False,
        )
        images = [part for _, parts in turns for part in parts if not isinstance(part, str)]
        step = 4 * getattr(self.model.config, "spatial_merge_size", 1)
        processor = transformers.PixtralImageProcessorPil.from_pretrained(self.folder)
        inputs = processor(images, patch_size=step, return_tensors="pt", **options)
        text, *rest = prompt.split("[IMG]")
        for (height, width), after in zip(inputs["image_sizes"].tolist(), rest, strict=True):
            rows = ("[IMG]" * (width // step) + "[IMG_BREAK]") * (height // step)
            text += rows.removesuffix("[IMG_BREAK]") + "[IMG_END]" + after
        return {**inputs, "input_ids": torch.tensor([tokenizer.encode(text)])}


def tekken(folder, merge=None, patch=4, edge=EDGE):
    """One token for each byte and one for two newlines, in the version that Pixtral or Mistral 3 has."""
    pieces = [*(bytes([byte]) for byte in range(256)), b"\n\n"]
    vocabulary = [
        {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
        for rank, piece in enumerate(pieces)
    ]
    config = {
        "pattern": r"\s+|\S+",
        "default_vocab_size": 277,
        "default_num_special_tokens": 20,
        "version": "v7" if merge else "v3",
    }
    images = {"image_patch_size": patch, "max_image_size": edge}
    images = {"image": images | {"spatial_merge_size": merge}} if merge else {"multimodal": images}
    write(folder, "tekken.json", {"config": config, "vocab": vocabulary} | images)


def describe_as_mistral(folder, merge=None, patch=4, edge=EDGE):
    vision = {"hidden_size": 40, "intermediate_size": 56, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision |= {"num_channels": 3, "image_size": edge, "patch_size": patch, "rope_theta": 100.0}
    vision |= {"image_token_id": 10}
    if merge:
        vision |= {"mm_projector_id": "patch_merge", "spatial_merge_size": merge, "max_image_size": edge}
        vision |= {"add_pre_mm_projector_layer_norm": True, "adapter_bias": False}
    text = {"dim": 48, "hidden_dim": 72, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "head_dim": 16}
    text |= {"norm_eps": 1e-5, "rope_theta": 1000.0, "vocab_size": 280}
    write(folder, "params.json", text | {"vision_encoder": vision})
    tekken(folder, merge, patch, edge)
    return folder


def mistral(folder, merge=None):
    """Mistral's format, with random weights under its own names."""

    def layers(prefix, width, inner, queries, keys):
        shapes = {"attention_norm": (width,), "attention.wq": (queries, width), "attention.wk": (keys, width)}
        shapes |= {"attention.wv": (keys, width), "attention.wo": (width, queries), "ffn_norm": (width,)}
        shapes |= {f"feed_forward.w{n}": (width, inner) if n == 2 else (inner, width) for n in (1, 2, 3)}
        return {f"{prefix}layers.{n}.{name}": shape for n in range(2) for name, shape in shapes.items()}

    shapes = layers("", 48, 72, 64, 32) | layers("vision_encoder.transformer.", 40, 56, 40, 40)
    shapes |= {"tok_embeddings": (280, 48), "norm": (48,), "output": (280, 48)}
    shapes |= {"vision_encoder.patch_conv": (40, 3, 4, 4), "vision_encoder.ln_pre": (40,)}
    shapes |= {"vision_language_adapter.w_in": (48, 40), "vision_language_adapter.w_out": (48, 48)}
    if merge:
        shapes |= {"pre_mm_projector_norm": (40,), "patch_merger.merging_layer": (40, 40 * merge**2)}
    torch.manual_seed(0)
    weights = {
        f"{name}.weight": 0.2 * torch.randn(shape) + (len(shape) == 1) for name, shape in shapes.items()
    }
    if not merge:
        weights |= {f"vision_language_adapter.{name}.bias": torch.randn(48) for name in ("w_in", "w_out")}
    save_file(weights, describe_as_mistral(folder, merge) / "consolidated.safetensors")
    return folder
