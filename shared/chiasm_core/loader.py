"""Opens the checkpoint that a service's settings name, completed by what its family knows.

With --load-format dummy a model may be only a config. It then gets generated stand-ins for its tokenizer,
chat template and image settings.
"""

import json
from dataclasses import replace

from filelock import FileLock
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from chiasm_core.checkpoint import Checkpoint, text_config_of
from chiasm_core.checkpoint.hub import DESCRIPTIONS, NESTED_DESCRIPTIONS
from chiasm_core.checkpoint.pooling import read_pooler_config
from chiasm_core.errors import SetupError
from chiasm_core.families import StandIns, family_of
from chiasm_core.machine import cache_folder
from chiasm_core.protocol.keys import digest
from chiasm_core.settings import Common

TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
TEMPLATE = """\
{%- for message in messages -%}
  {{- START + message.role + '\\n' -}}
  {%- if message.content is string -%}
    {{- message.content -}}
  {%- else -%}
    {%- for part in message.content -%}{{- part.text if part.type == 'text' else IMAGE -}}{%- endfor -%}
  {%- endif -%}
  {{- END + '\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- START + 'assistant\\n' -}}{%- endif -%}
"""


def open_checkpoint(settings: Common) -> Checkpoint:
    checkpoint = Checkpoint.open(settings.model, settings.revision, dummy=settings.load_format == "dummy")
    renames, pooling = family_of(checkpoint).renames, read_pooler_config(checkpoint, settings.runner)
    checkpoint = replace(checkpoint, renames=renames, pooling=pooling)
    return with_stand_ins(checkpoint) if checkpoint.dummy else checkpoint


def with_stand_ins(checkpoint: Checkpoint) -> Checkpoint:
    """A dummy checkpoint in a cached folder that holds the model's small files and stand-ins for the rest."""
    paths = [
        path for pattern in [*DESCRIPTIONS, *NESTED_DESCRIPTIONS] for path in checkpoint.folder.glob(pattern)
    ]
    files = {str(path.relative_to(checkpoint.folder)): path.read_bytes() for path in paths}
    files |= {name: text.encode() for name, text in stand_in_files(checkpoint).items()}
    folder = cache_folder() / "dummy" / digest({name: data.hex() for name, data in files.items()})
    with FileLock(folder.with_suffix(".lock")):  # the services start at the same time
        if not folder.exists():
            unfinished = folder.with_suffix(".part")
            for name, data in files.items():
                (unfinished / name).parent.mkdir(parents=True, exist_ok=True)
                (unfinished / name).write_bytes(data)
            unfinished.rename(folder)
    return replace(checkpoint, folder=folder, fingerprint=digest(["dummy", folder.name]), dummy=True)


def missing_parts(checkpoint: Checkpoint) -> list[str]:
    """Which of its tokenizer, chat template and image settings the model lacks and can get a stand-in for."""
    family = family_of(checkpoint)
    if not family.stand_ins or checkpoint.mistral_prompts:
        return []
    configs = map(checkpoint.read, ("processor_config.json", "tokenizer_config.json"))
    has_inline_template = family.chat_template or any(config.get("chat_template") for config in configs)
    present = {
        "tokenizer": any(map(checkpoint.has, TOKENIZER_FILES)),
        "chat template": has_inline_template or any(checkpoint.folder.glob("chat_template.j*")),
        "image settings": checkpoint.image_settings or not family.stand_ins(checkpoint.config).image_settings,
    }
    return [part for part, found in present.items() if not found]


def stand_in_files(checkpoint: Checkpoint) -> dict[str, str]:
    missing, describe = missing_parts(checkpoint), family_of(checkpoint).stand_ins
    if not (missing and describe):
        return {}
    stand_ins, files = describe(checkpoint.config), {}
    if "image settings" in missing:
        files["preprocessor_config.json"] = json.dumps(stand_ins.image_settings)
    if "chat template" in missing:
        names = {"START": stand_ins.turn_start, "END": stand_ins.turn_end, "IMAGE": stand_ins.image_prompt}
        variables = "".join(f"{{%- set {name} = {text!r} -%}}\n" for name, text in names.items())
        files["chat_template.jinja"] = variables + TEMPLATE
    if "tokenizer" in missing:
        files["tokenizer.json"] = byte_tokenizer(checkpoint, stand_ins).to_str()
        settings = {"tokenizer_class": "TokenizersBackend", "bos_token": "", "eos_token": stand_ins.turn_end}
        template = checkpoint.read("tokenizer_config.json").get("chat_template")
        files["tokenizer_config.json"] = json.dumps(settings | {"chat_template": template})
        files |= dict.fromkeys(["special_tokens_map.json", "added_tokens.json"], "{}")
    return files


def byte_tokenizer(checkpoint: Checkpoint, stand_ins: StandIns) -> Tokenizer:
    """Encodes one token per byte. Every unused id decodes to a word, so that a random answer is visible."""
    text = text_config_of(checkpoint.config)
    eos = text.eos_token_id[-1] if isinstance(text.eos_token_id, list) else text.eos_token_id
    listed = checkpoint.read("tokenizer_config.json").get("added_tokens_decoder", {})
    special = {**stand_ins.special_tokens, stand_ins.turn_end: eos, stand_ins.turn_start: None}
    wanted = {
        **dict.fromkeys([*sorted(pre_tokenizers.ByteLevel.alphabet()), *stand_ins.added_tokens]),
        **special,
        **{token["content"]: int(token_id) for token_id, token in listed.items()},
    }
    if len(wanted) > text.vocab_size:
        raise SetupError(
            f"The model {checkpoint.name} has no tokenizer, and a byte tokenizer needs a vocab_size of "
            f"{len(wanted)}, where its config has {text.vocab_size}."
        )
    pinned: dict[int, str] = {}
    for token, token_id in wanted.items():
        if token_id is not None and token_id < text.vocab_size:
            pinned.setdefault(token_id, token)
    has_id = set(pinned.values())
    waiting = (token for token in wanted if token not in has_id)
    vocabulary = {pinned.get(n) or next(waiting, f"Ġw{n}"): n for n in range(text.vocab_size)}  # Ġ is a space

    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    added = dict.fromkeys(stand_ins.added_tokens, False) | dict.fromkeys(special, True)
    added |= {token["content"]: token.get("special", False) for token in listed.values()}
    tokenizer.add_tokens([AddedToken(word, special=flag, normalized=False) for word, flag in added.items()])
    return tokenizer
