"""Parses a checkpoint's quantization_config, and refuses unsupported variants before weights are fetched."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

Format = Literal["int8", "int4", "fp8"]
T = TypeVar("T")

FORMATS: dict[tuple[str, int], Format] = {("int", 8): "int8", ("int", 4): "int4", ("float", 8): "fp8"}
LAYOUTS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
TEXT_PREFIXES = ("model.language_model.", "language_model.model.", "model.text_model.", "model.")
STRATEGIES = ("tensor", "channel", "group", "block")


@dataclass(frozen=True)
class Compression:
    """What the config says of the whole model. Each layer's own tensors decide how that layer is read."""

    method: str
    format: Format | None
    group: int | None  # the inputs that share a scale, or None for a whole row
    block: tuple[int, int] | None  # the outputs and inputs that share a scale, if all layers agree
    symmetric: bool | None = None  # None if layers differ, or the config does not say
    zeros_minus_one: bool = False  # GPTQ's first format stores each zero point less one
    # (regex, whether it leaves a layer unquantised), for when there are no tensors to look at.
    rules: tuple[tuple[str, bool], ...] = ()

    def quantises(self, layer: str) -> bool:
        """Whether the config quantises a layer, such as `layers.0.mlp.up_proj`, by its first match."""
        names = [prefix + layer for prefix in TEXT_PREFIXES]
        return not next(
            (skips for regex, skips in self.rules if any(re.match(regex, x) for x in names)), False
        )


def require(config: dict[str, Any], name: str, default: object, *supported: object) -> Any:
    value = default if config.get(name) is None else config[name]
    value = value.lower() if isinstance(value, str) else value
    if value not in supported:
        raise ValueError(f"{name} {value!r}")
    return value


def only(values: Collection[T]) -> T | None:
    """The value that all of `values` have, if they agree."""
    return next(iter(values)) if len(set(values)) == 1 else None


def group_size(config: dict[str, Any], default: int) -> int | None:
    size = config.get("group_size") or config.get("q_group_size") or default
    return size if size > 0 else None


def compressed_tensors(config: dict[str, Any]) -> Compression:
    for name in ("kv_cache_scheme", "transform_config"):
        if config.get(name):
            raise ValueError(f"a {name}")
    if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise ValueError(f"the sparse format {sparsity!r}")
    format, size, blocks, groups, symmetries = None, None, set(), set(), set()
    for group in config.get("config_groups", {}).values():
        if (layout := group.get("format") or config.get("format")) not in LAYOUTS:
            raise ValueError(f"the format {layout!r}")
        if not (weights := group.get("weights")):
            continue
        if (number := (weights.get("type", "int"), weights.get("num_bits", 8))) not in FORMATS:
            raise ValueError("{}{} weights".format(*number))
        if (strategy := weights.get("strategy") or "tensor") not in STRATEGIES:
            raise ValueError(f"the strategy {strategy!r}")
        if (order := weights.get("actorder")) in (True, "group", "dynamic"):
            raise ValueError(f"the actorder {order!r}")
        format, size = FORMATS[number], group_size(weights, -1)
        symmetries.add(weights.get("symmetric", True))
        if strategy == "block":
            rows, size = weights["block_structure"]
            blocks.add((rows, size))
        elif size:
            groups.add((1, size))
    if len(blocks) > 1:
        raise ValueError("several sizes of block_structure")
    return Compression("compressed-tensors", format, size, only(blocks or groups), only(symmetries))


def fp8(config: dict[str, Any]) -> Compression:
    require(config, "fmt", "e4m3", "e4m3")
    require(config, "scale_fmt", "float", "float")
    require(config, "expert_dtype", "fp8", "fp8")
    # Without the key, transformers expects these blocks and vLLM one scale. The tensors tell which it is.
    match block := config.get("weight_block_size", [128, 128]):
        case None:
            return Compression("fp8", "fp8", None, None)
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return Compression("fp8", "fp8", columns, (rows, columns))
    raise ValueError(f"weight_block_size {block!r}")


def awq(config: dict[str, Any]) -> Compression:
    for name in ("bits", "w_bit"):
        require(config, name, 4, 4)
    for name in ("version", "format", "checkpoint_format"):  # each quantiser has its own name for the layout
        require(config, name, "gemm", "gemm")
    if config.get("backend") == "llm-awq":
        raise ValueError("backend 'llm-awq'")
    size = group_size(config, 128)
    return Compression("awq", "int4", size, (1, size) if size else None)


def gptq(config: dict[str, Any]) -> Compression:
    # `dynamic` maps patterns of layer names to settings of their own. "-:" leaves those layers unquantised.
    rules = (config.get("dynamic") or {}).items()
    variants = [config, *(config | changes for pattern, changes in rules if not pattern.startswith("-:"))]
    for settings in variants:
        require(settings, "bits", None, 4, 8)
        if group_size(settings, 128) and not settings.get("static_groups"):  # else no group is reordered
            require(settings, "desc_act", False, False)
    require(config, "pack_dtype", "int32", "int32")
    require(config, "is_marlin_format", False, False)
    require(config, "rotation", None, None)
    name = "checkpoint_format" if config.get("checkpoint_format") else "format"
    first_format = require(config, name, "gptq", "gptq", "gptq_v2") == "gptq"
    size, symmetric = only([group_size(x, 128) for x in variants]), only([x.get("sym") for x in variants])
    format, block = FORMATS["int", config["bits"]], (1, size) if size else None
    return Compression("gptq", format, group_size(config, 128), block, symmetric, first_format)


# By quant_method. compute/quant/readers.py reads each one's tensors.
METHODS: dict[str, Callable[[dict[str, Any]], Compression]] = {
    "compressed-tensors": compressed_tensors,
    "fp8": fp8,
    "awq": awq,
    "gptq": gptq,
}


def exclusion_rules(config: dict[str, Any]) -> tuple[tuple[str, bool], ...]:
    """GPTQ's `dynamic` has regexes. The lists have names of modules, or regexes after "re:"."""
    rules = [(re.sub(r"^[+-]:", "", rule), rule.startswith("-:")) for rule in config.get("dynamic") or {}]
    for key in ("modules_to_not_convert", "ignored_layers", "ignore"):
        names = map(str, config.get(key) or ())
        if patterns := [x[3:] if x.startswith("re:") else rf"(.*\.)?{re.escape(x)}(\.|$)" for x in names]:
            rules.append(("|".join(patterns), True))
    return tuple(rules)


def read_compression(config: dict[str, Any]) -> Compression:
    """Raises ValueError with the name of what is not supported."""
    if not (method := (config.get("quant_method") or "").lower()):
        raise ValueError("no quant_method, as in checkpoints for MLX")
    if method not in METHODS:
        raise ValueError(f"the quant_method {method!r}")
    try:
        return replace(METHODS[method](config), rules=exclusion_rules(config))
    except ValueError as error:
        raise ValueError(f"{method} with {error}") from error
