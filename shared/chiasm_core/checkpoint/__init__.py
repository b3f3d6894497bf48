"""A model's files at one pinned revision, from the Hugging Face Hub or a local folder."""

import json
import re
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from chiasm_core.checkpoint import hub, mistral_format
from chiasm_core.checkpoint.compression import Compression, read_compression
from chiasm_core.checkpoint.fingerprint import folder_fingerprint
from chiasm_core.checkpoint.native_config import native_config
from chiasm_core.checkpoint.pooling import PoolerConfig
from chiasm_core.errors import SetupError
from chiasm_core.protocol.keys import digest

Part = Literal["text", "vision", "draft"]  # the decoder's weights, the encoder's, or those of --draft-head
Renames = tuple[tuple[str, str], ...]  # (regex, replacement) for weight names, applied in order
PARTS: tuple[Part, Part] = ("vision", "text")

# The prefixes under which transformers has saved the text model and the vision tower, over its versions.
RENAMES = [
    (r"^(model\.)?(?=(embed_tokens\w*|per_layer_\w+|layers|norm|hyper_connection_mixer)\.)", "text."),
    (r"^model\.", ""),
    (r"^(language_model\.)*visual\.", "tower."),
    (r"^(text_model\.|(language_model\.)+(model\.)?)", "text."),
    (r"^lm_head\.", "text.lm_head."),
    (r"^(custom_text_proj|linear)(?=\.|$)", "text.projection"),  # of a late-interaction model
    (r"^(?=(pre_projection|post_projection|masked_embedding)\.)", "text."),  # of a Gemma 4 assistant
    (r"^(vision_tower(\.vision_model)?|vision_model)\.", "tower."),
]
UNUSED = ("audio_tower.", "embed_audio.")  # the audio encoder

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
BIDIRECTIONAL_CONTEXT = 4096  # by default, for a model whose prompts must each run in one step
GGUF_NAME = re.compile(r"\.gguf$|gguf:\w+$", re.IGNORECASE)  # a file, or a repository and a quantisation


def gguf_refusal(name: str) -> SetupError:
    return SetupError(
        f"The model {name} is in the GGUF format, which is not supported. Serve the safetensors release that "
        "it was made from, with --quantization if need be, or one in fp8, AWQ or GPTQ."
    )


def plain_name(name: str, renames: Renames = ()) -> str:
    """A weight's name as the services ask for it: `text.…`, `tower.…`, or the projector's own."""
    for pattern, replacement in (*RENAMES, *renames):
        name = re.sub(pattern, replacement, name)
    return name


def part_of(name: str) -> Part | None:
    """Which service loads a weight, or None if neither does."""
    name = plain_name(name)
    if name.startswith(UNUSED):
        return None
    return "text" if name.startswith("text.") else "draft" if name.startswith("mtp.") else "vision"


def text_config_of(config: Any) -> Any:
    """The text model's config. For a text-only checkpoint, that is the whole of it."""
    return getattr(config, "text_config", config)


def deepstack_sets(config: Any) -> int:
    """How many DeepStack embeddings the tower appends to each image token's main embedding."""
    return len(getattr(getattr(config, "vision_config", None), "deepstack_visual_indexes", ()))


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    commit: str | None  # None for a local folder
    fingerprint: str  # changes whenever the model does; part of every cache key
    dummy: bool = False  # the weights are random, and no weight file is read
    renames: Renames = ()  # the family's own, applied after `RENAMES`
    pooling: PoolerConfig | None = None  # set if the model embeds or reranks, and generates no text
    base: "Checkpoint | None" = None  # set if the model is a LoRA adapter, which is merged into this one

    @classmethod
    def open(cls, name: str, revision: str | None = None, dummy: bool = False) -> "Checkpoint":
        """Pins the revision and downloads all but the weights, which `weight_files` downloads."""
        folder = Path(name).expanduser()
        if not folder.is_dir() and GGUF_NAME.search(name):
            raise gguf_refusal(name)
        if folder.is_dir():
            checkpoint = cls(name, folder.resolve(), None, folder_fingerprint(folder, dummy), dummy)
        else:
            folder = hub.download_descriptions(name, revision)
            fingerprint = digest(["dummy", folder.name] if dummy else folder.name)
            checkpoint = cls(name, folder, folder.name, fingerprint, dummy)
            if checkpoint.has("modules.json"):
                hub.download_nested_descriptions(name, folder)
        files = hub.listed_files(name, checkpoint.commit) if checkpoint.commit else [*folder.iterdir()]
        if checkpoint.has(ADAPTER_CONFIG) and not any(Path(x).match("model*.safetensors") for x in files):
            return checkpoint._with_base()
        suffixes = {Path(file).suffix.lower() for file in files}
        if ".gguf" in suffixes and ".safetensors" not in suffixes:
            raise gguf_refusal(name)
        if not checkpoint.mistral_weights and not checkpoint.read("config.json"):
            raise SetupError(f"The model {name} has no config.json or params.json.")
        return checkpoint

    def _with_base(self) -> "Checkpoint":
        """Most late-interaction models are published as an adapter, with a tokenizer and image settings."""
        config = self.read(ADAPTER_CONFIG)
        if not (name := config.get("base_model_name_or_path")) or not self.has("tokenizer_config.json"):
            raise SetupError(f"{self.name} is a LoRA adapter. Serve its base model, with this in --lora.")
        base = Checkpoint.open(name, config.get("revision"), self.dummy)
        if base.base:
            raise SetupError(f"The base of the adapter {self.name} is itself an adapter, {name}.")
        return replace(self, base=base, fingerprint=digest([self.fingerprint, base.fingerprint]))

    def has(self, file: str) -> bool:
        return (self.folder / file).exists()

    def read(self, file: str) -> dict[str, Any]:
        """A JSON file's content, or an empty dict if the checkpoint lacks the file."""
        return dict(self.read_json(file, dict))

    def read_json(self, file: str, kind: type = list) -> Any:
        path = self.folder / file
        try:
            return kind(json.loads(path.read_bytes()) if path.exists() else ())
        except (ValueError, TypeError) as error:
            raise SetupError(f"{path} is not valid JSON: {error}") from error

    def processing_kwargs(self, kind: str) -> dict[str, Any]:
        """What sentence-transformers passes to the processor for an `image`, `video` or `chat_template`."""
        return dict((self.read("sentence_bert_config.json").get("processing_kwargs") or {}).get(kind) or {})

    @property
    def image_settings(self) -> dict[str, Any]:
        """The image processor's settings, from whichever of its two files the checkpoint has."""
        nested = self.read("processor_config.json").get("image_processor")
        return (nested or self.read("preprocessor_config.json")) | self.processing_kwargs("image")

    @cached_property
    def mistral_weights(self) -> bool:
        """Whether to read Mistral's own format. transformers' is preferred, because it is sharded."""
        has_other_weights = self.commit or self.dummy or any(self.folder.glob("model*.safetensors"))
        return self.has("params.json") and not (self.has("config.json") and has_other_weights)

    @property
    def mistral_prompts(self) -> bool:
        """Whether mistral_common defines token ids and pixels. Mistral Small 3.2 has no other tokenizer."""
        return self.mistral_weights or (self.has("tekken.json") and not self.has("tokenizer.json"))

    @cached_property
    def description(self) -> dict[str, Any]:
        """config.json as transformers' own classes spell it, or Mistral's params.json translated into one."""
        if self.base:
            return self.base.description
        if self.mistral_weights:
            if not self.has("tekken.json"):
                raise SetupError(f"The model {self.name} is in Mistral's format, but has no tekken.json.")
            return mistral_format.as_config(self.read("params.json"))
        return native_config(self.read)

    @cached_property
    def compression(self) -> Compression | None:
        """How the weights are quantised, if they are."""
        levels = (self.description, self.description.get("text_config") or {})
        configs = [x.get(key) for x in levels for key in ("quantization_config", "compression_config")]
        if not (config := next(filter(None, configs), None)):
            return None
        try:
            return read_compression(config)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise SetupError(
                f"The quantization_config of {self.name} has {error}, which is not supported. Chiasm reads "
                "compressed-tensors, fp8, AWQ and GPTQ, and quantises other models with "
                "--quantization."
            ) from error

    @property
    def model_type(self) -> str:
        return str(self.description.get("model_type"))

    @property
    def dtype(self) -> str | None:
        """The dtype that the config names. Mistral's format names none, and is published in bfloat16."""
        levels = (self.description, self.description.get("text_config") or {})
        named = (level.get(key) for level in levels for key in ("dtype", "torch_dtype"))
        return next(filter(None, named), "bfloat16" if self.mistral_weights else None)

    @cached_property
    def config(self) -> Any:
        """transformers' config, which fills in the defaults that the file leaves out."""
        from transformers import AutoConfig  # takes seconds to import, which the launcher avoids

        description = deepcopy(self.description)  # raises its own SetupError
        try:
            if self.mistral_weights or description != (self.base or self).read("config.json"):
                return AutoConfig.for_model(**description)
            return AutoConfig.from_pretrained((self.base or self).folder, trust_remote_code=False)
        except Exception as error:
            raise SetupError(f"transformers cannot read the config of {self.name}: {error}") from error

    def context(self, wanted: int | None) -> int:
        """The maximum model length: `wanted`, or by default the length that the model was trained for."""
        trained = int(text_config_of(self.config).max_position_embeddings)
        if wanted and wanted > trained:
            raise SetupError(f"--max-model-len {wanted} is more than the model's {trained} positions.")
        is_bidirectional = self.pooling and self.pooling.bidirectional
        return wanted or (min(trained, BIDIRECTIONAL_CONTEXT) if is_bidirectional else trained)

    def transformers_name(self, weight: str) -> str:
        return mistral_format.transformers_name(weight) if self.mistral_weights else weight

    def _weights_entry(self) -> str:
        """The weight file or shard index, chosen as in transformers: a single file outranks an index."""
        if named := self.description.get("transformers_weights"):
            if not re.fullmatch(r"[^/]+\.safetensors(\.index\.json)?", str(named)):
                raise SetupError(f"transformers_weights must name safetensors beside config.json: {named!r}.")
            return str(named)
        single = "consolidated.safetensors" if self.mistral_weights else "model.safetensors"
        exists = self.has(single) or (self.commit and single in hub.listed_files(self.name, self.commit))
        return single if exists or not self.has(f"{single}.index.json") else f"{single}.index.json"

    def weight_files(self, part: Part) -> list[Path]:
        """The shards that hold `part`, downloaded if necessary. Other shards are not downloaded."""
        if self.dummy:
            return []
        files = [entry := ADAPTER_WEIGHTS if self.base else self._weights_entry()]
        if entry.endswith(".json") and self.has(entry):
            index = self.read(entry).get("weight_map", {})
            files = sorted({x for name, x in index.items() if part_of(self.transformers_name(name)) == part})
        for file in files:
            if self.has(file):
                continue
            if not self.commit:
                raise SetupError(f"{self.folder} has no {file}. Only safetensors weights are read.")
            hub.download_file(self.name, self.commit, file)
        return self.base.weight_files(part) if self.base else [self.folder / file for file in files]

    def check_unchanged(self) -> None:
        """Call after loading weights. Fails if the folder no longer matches the fingerprint."""
        if self.base:
            self.base.check_unchanged()
        if self.commit or self.dummy:
            return
        own = folder_fingerprint(self.folder)
        if (digest([own, self.base.fingerprint]) if self.base else own) != self.fingerprint:
            raise SetupError(f"The files in {self.folder} changed while they were being loaded.")
