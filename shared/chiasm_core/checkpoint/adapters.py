"""Reads and validates LoRA adapters as PEFT saves them, from their config and safetensors header."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from chiasm_core.checkpoint import Part, Renames, hub, part_of, plain_name
from chiasm_core.checkpoint.fingerprint import file_digest
from chiasm_core.checkpoint.stored import Stored, contents
from chiasm_core.errors import SetupError
from chiasm_core.protocol.keys import digest

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."
EMBEDDING_OR_HEAD = r"^text\.(embed_tokens|embed_tokens_per_layer|lm_head)\."
EXPERTS_OR_ROUTER = r"\.(experts|mlp\.gate|router)\."
UNADAPTABLE = re.compile(f"{EMBEDDING_OR_HEAD}|{EXPERTS_OR_ROUTER}")  # searches a weight's plain name
# PEFT's settings that turn on a variant of LoRA, as of this version of PEFT.
KNOWN_PEFT = (0, 22)
VARIANTS = """
    alora_invocation_tokens arrow_config kasa_config layer_replication lora_bias monteclora_config
    target_parameters trainable_token_indices use_bdlora use_dora use_qalora velora_config
"""
# Its other settings that are named like a variant's. They are followed, or matter only in training.
NOT_VARIANTS = """
    astra_config corda_config eva_config loftq_config lora_ga_config megatron_config runtime_config use_rslora
"""
SUPPORTED_VALUES: dict[str, list[object]] = {
    "peft_type": ["LORA"],
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "eva", "nora", "orthogonal"],  # others change the base weights
}


@dataclass(frozen=True)
class Pair:
    """One layer's LoRA matrices. They add `scale * B @ A` to its weight."""

    a: Stored
    b: Stored
    scale: float


@dataclass(frozen=True)
class Adapter:
    name: str
    fingerprint: str
    pairs: dict[str, Pair]  # by the layer's plain name
    replaced: dict[str, Stored]  # whole weights, from `modules_to_save`, by their plain names

    def touches(self, part: Part) -> bool:
        return any(part_of(name) == part for name in [*self.pairs, *self.replaced])

    def renamed(self, renames: Renames) -> "Adapter":
        """The adapter with a family's weight renames applied."""
        pairs = {plain_name(name, renames): pair for name, pair in self.pairs.items()}
        replaced = {plain_name(name, renames): weight for name, weight in self.replaced.items()}
        return replace(self, pairs=pairs, replaced=replaced)


def open_adapters(sources: Mapping[str, str]) -> list[Adapter]:
    """`sources` maps each adapter's name to a folder or a Hub repository."""
    adapters = []
    for name, source in sources.items():
        try:
            adapters.append(read_adapter(name, adapter_folder(source)))
        except (ArithmeticError, TypeError, ValueError, re.error) as error:
            raise SetupError(f"The adapter {name} in {source} cannot be used: {error}") from error
        except SetupError as error:
            raise SetupError(f"--lora {name}: {error}") from error
    return adapters


def open_adapter_within(root: Path, path: str, max_rank: int) -> Adapter:
    """An adapter to load while serving. It is named by its path within `root`, and never downloaded."""
    try:
        root, folder = root.resolve(), (root / path).resolve()
        files = [(folder / file).resolve() for file in (CONFIG, WEIGHTS)]
        if not all(place.is_relative_to(root) for place in (folder, *files)):
            raise ValueError("it is outside --allowed-lora-path.")
        adapter = read_adapter(str(folder.relative_to(root)), folder)
    except (ArithmeticError, OSError, RuntimeError, TypeError, ValueError, re.error) as error:
        raise SetupError(f"The adapter in {path[:200]!r} cannot be used: {error}") from error
    ranks = [pair.a.shape[0] for layer, pair in adapter.pairs.items() if part_of(layer) == "text"]
    if max(ranks, default=0) > max_rank:
        raise SetupError(f"The adapter has rank {max(ranks)}, and the limit is {max_rank} (--max-lora-rank).")
    return adapter


def adapter_folder(source: str) -> Path:
    path = Path(source)
    if path.exists():
        return path.parent if path.is_file() else path
    folder = hub.download_descriptions(source, None)
    if not (folder / WEIGHTS).exists():
        hub.download_file(source, folder.name, WEIGHTS)
    return folder


def refuse_variants(config: dict[str, Any]) -> None:
    """Unknown keys are ignored, as PEFT ignores them, unless one may be a later PEFT's variant."""
    version = tuple(map(int, re.findall(r"\d+", str(config.get("peft_version")))[:2]))
    for key, value in config.items():
        is_later_variant = version > KNOWN_PEFT and re.fullmatch(r"use_.+|.+_config", key)
        is_variant = key in VARIANTS.split() or (is_later_variant and key not in NOT_VARIANTS.split())
        if value and (is_variant or value not in SUPPORTED_VALUES.get(key, [value])):
            raise ValueError(f"its config sets {key} to {json.dumps(value):.60}, which is not supported.")


def read_adapter(name: str, folder: Path) -> Adapter:
    for file in (CONFIG, WEIGHTS):
        if not (folder / file).exists():
            raise ValueError(f"it has no {file}.")
    try:
        config = dict(json.loads((folder / CONFIG).read_bytes()))
    except (TypeError, ValueError) as error:
        raise ValueError(f"its {CONFIG} is not valid JSON: {error}") from error
    refuse_variants(config)

    stored = {x.name.removeprefix(PREFIX): x for x in contents(folder / WEIGHTS)}
    for weight in stored:
        if re.match(EMBEDDING_OR_HEAD, plain_name(weight)):
            raise ValueError(f"it changes {weight}. The embedding and the head cannot be adapted.")
        if re.search(EXPERTS_OR_ROUTER, weight):
            raise ValueError(f"it changes {weight}. Routed experts and their router cannot be adapted.")
    pairs = {}
    for module in [x.removesuffix(".lora_A.weight") for x in stored if x.endswith(".lora_A.weight")]:
        a, b = stored.pop(f"{module}.lora_A.weight"), stored.pop(f"{module}.lora_B.weight", None)
        rank = module_setting(config, "r", "rank_pattern", module)
        if not b or a.shape[:1] != (rank,) or b.shape[1:2] != (rank,):
            raise ValueError(f"{module} has no lora_A and lora_B of the config's rank, {rank}.")
        alpha = module_setting(config, "lora_alpha", "alpha_pattern", module)
        pairs[plain_name(module)] = Pair(a, b, alpha / (rank**0.5 if config.get("use_rslora") else rank))
    if whole := [weight for weight in stored if part_of(weight) == "text"]:
        raise ValueError(f"it replaces {whole[0]}. Only the tower and projector may have modules_to_save.")
    if not pairs and not stored:
        raise ValueError("it has no weights.")
    scales = {layer: pair.scale for layer, pair in pairs.items()}
    fingerprint = digest([scales, file_digest(folder / WEIGHTS)])
    return Adapter(name, fingerprint, pairs, {plain_name(weight): x for weight, x in stored.items()})


def module_setting(config: dict[str, Any], name: str, patterns: str, module: str) -> float:
    """A module's rank or alpha: that of the first pattern to match its name, else the config's, else 8."""
    fitting = (
        v for key, v in (config.get(patterns) or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module)
    )
    value = next(fitting, config.get(name, 8))
    if not isinstance(value, int | float):
        raise ValueError(f"its config gives {name} as {json.dumps(value):.60}, which is not a number.")
    return value
