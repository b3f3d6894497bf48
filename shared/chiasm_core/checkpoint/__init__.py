"""One model at one revision, from the Hub or a folder."""

import json
import re
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from chiasm_core.checkpoint import hub, mistral_format
from chiasm_core.checkpoint.compression import Compression, read_compression
from chiasm_core.checkpoint.fingerprint import folder_fingerprint
from chiasm_core.errors import SetupError
from chiasm_core.protocol.keys import digest

Part = Literal["text", "vision"]
Renames = tuple[tuple[str, str], ...]  # (regex, replacement) for weight names, applied in order
PARTS: tuple[Part, Part] = ("vision", "text")

# Families, and generations of transformers, spell the same weights differently.
RENAMES = [
    (r"^model\.(?=(embed_tokens|layers|norm)\.)", "text."),
    (r"^model\.", ""),
    (r"^(language_model\.)*visual\.", "tower."),
    (r"^(text_model\.|(language_model\.)+(model\.)?)", "text."),
    (r"^lm_head\.", "text.lm_head."),
    (r"^(vision_tower(\.vision_model)?|vision_model)\.", "tower."),
    (r"^embed_vision\.(?=patch_|pos_)", "vision_embedder."),
    (r"^embed_vision\.multimodal_embedder\.", "embed_vision."),
]
UNUSED = ("mtp.", "audio_tower.", "embed_audio.")  # a draft head, and what only hears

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
    """None for a weight that plays no part in the output."""
    name = plain_name(name)
    if name.startswith(UNUSED):
        return None
    return "text" if name.startswith("text.") else "vision"


def deepstack_sets(config: Any) -> int:
    """How many DeepStack embeddings the tower appends to each image token's main embedding."""
    return len(getattr(getattr(config, "vision_config", None), "deepstack_visual_indexes", ()))


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    commit: str | None  # None for a local folder
    fingerprint: str
    dummy: bool = False  # the weights are random, and no weight file is read
    renames: Renames = ()  # the family's own, applied after `RENAMES`

    @classmethod
    def open(cls, name: str, revision: str | None = None, dummy: bool = False) -> "Checkpoint":
        """Pins the model and fetches its small files. Weights are fetched when they are asked for."""
        folder = Path(name).expanduser()
        if not folder.is_dir() and GGUF_NAME.search(name):
            raise gguf_refusal(name)
        if folder.is_dir():
            checkpoint = cls(name, folder.resolve(), None, folder_fingerprint(folder, dummy), dummy)
        else:
            folder = hub.download_descriptions(name, revision)
            checkpoint = cls(
                name, folder, folder.name, digest(["dummy", folder.name] if dummy else folder.name), dummy
            )
        files = hub.listed_files(name, checkpoint.commit) if checkpoint.commit else folder.iterdir()
        suffixes = {Path(file).suffix.lower() for file in files}
        if ".gguf" in suffixes and ".safetensors" not in suffixes:
            raise gguf_refusal(name)
        if not checkpoint.mistral_weights and not checkpoint.read("config.json"):
            raise SetupError(f"The model {name} has no config.json or params.json.")
        return checkpoint

    def has(self, file: str) -> bool:
        return (self.folder / file).exists()

    def read(self, file: str) -> dict[str, Any]:
        """A JSON file's content, or nothing if the checkpoint lacks the file."""
        path = self.folder / file
        try:
            return dict(json.loads(path.read_bytes())) if path.exists() else {}
        except (ValueError, TypeError) as error:
            raise SetupError(f"{path} is not valid JSON: {error}") from error

    @cached_property
    def mistral_weights(self) -> bool:
        """Given both formats, transformers' is read: it is sharded, so a service can fetch just its part."""
        at_hand = self.commit or self.dummy or any(self.folder.glob("model*.safetensors"))
        return self.has("params.json") and not (self.has("config.json") and at_hand)

    @property
    def mistral_prompts(self) -> bool:
        """Whether ids and pixels follow mistral_common. Mistral Small 3.2 has no other tokenizer."""
        return self.mistral_weights or (self.has("tekken.json") and not self.has("tokenizer.json"))

    @cached_property
    def description(self) -> dict[str, Any]:
        """config.json, or params.json in its terms."""
        if self.mistral_weights:
            if not self.has("tekken.json"):
                raise SetupError(f"The model {self.name} is in Mistral's format, but has no tekken.json.")
            return mistral_format.as_config(self.read("params.json"))
        return self.read("config.json")

    @cached_property
    def compression(self) -> Compression | None:
        """How the weights are quantised, if they are."""
        places = (self.description, self.description.get("text_config") or {})
        configs = [
            place.get(key) for place in places for key in ("quantization_config", "compression_config")
        ]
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

    @cached_property
    def config(self) -> Any:
        """transformers' config, which knows the defaults that the file leaves out."""
        from transformers import AutoConfig  # seconds to import, and the launcher can do without

        description = deepcopy(self.description)
        try:
            if self.mistral_weights:
                return AutoConfig.for_model(**description)
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        except Exception as error:
            raise SetupError(f"transformers cannot read the config of {self.name}: {error}") from error

    def context(self, wanted: int | None) -> int:
        """The tokens that a prompt and its answer may have together."""
        trained = int(self.config.text_config.max_position_embeddings)
        if wanted and wanted > trained:
            raise SetupError(f"--max-model-len {wanted} is more than the model's {trained} positions.")
        return wanted or trained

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
        """The shards that hold `part`, downloaded if need be. No others are touched."""
        if self.dummy:
            return []
        files = [entry := self._weights_entry()]
        if entry.endswith(".json") and self.has(entry):
            index = self.read(entry).get("weight_map", {})
            files = sorted({x for name, x in index.items() if part_of(self.transformers_name(name)) == part})
        for file in files:
            if self.has(file):
                continue
            if not self.commit:
                raise SetupError(f"{self.folder} has no {file}. Only safetensors weights are read.")
            hub.download_file(self.name, self.commit, file)
        return [self.folder / file for file in files]

    def check_unchanged(self) -> None:
        """Call after loading: what was loaded must be what the fingerprint names."""
        if not self.commit and not self.dummy and folder_fingerprint(self.folder) != self.fingerprint:
            raise SetupError(f"The files in {self.folder} changed while they were being loaded.")
