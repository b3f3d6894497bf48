"""Reads the config fields that text models have in common. `text` is transformers' text config."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from chiasm_core.errors import SetupError
from chiasm_decoder.model.shapes import (
    Architecture,
    AttentionShape,
    DenseShape,
    KVCacheGroup,
    LayerShape,
    Rope,
)

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
# "dynamic" differs from "default" only past the trained context length, which is never served.
ROPE_TYPES = ("default", "dynamic", "linear", "llama3", "proportional", "yarn")


def require(settings: Mapping[str, Any], **supported: object) -> None:
    """Refuses settings that would change the output. Each may be absent, or have its one supported value."""
    for name, value in supported.items():
        found = settings.get(name)
        if found is not None and found != value and (found or value):
            raise SetupError(f"The model's config sets {name} to {found!r}, which is not supported.")


def assemble(
    text: Any, groups: list[KVCacheGroup], layers: list[LayerShape], **features: Any
) -> Architecture:
    return Architecture(text.vocab_size, text.hidden_size, text.rms_norm_eps, groups, layers, **features)


def uniform(
    text: Any, layer: LayerShape, rope: Rope, window: int | None = None, **features: Any
) -> Architecture:
    """A model whose layers all have the same shape and share one KV cache group."""
    return assemble(text, [KVCacheGroup(window, rope)], [layer] * text.num_hidden_layers, **features)


def layer_types(text: Any, *supported: str) -> list[str]:
    """Each layer's type, if the config lists them. Refuses a type that is not `supported`."""
    names = list(getattr(text, "layer_types", None) or ())
    for name in names:
        if name not in supported:
            raise SetupError(f"The model's layer_types has {name!r}, which is not supported.")
    return names


def head_dim(text: Any) -> int:
    return int(getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads)


def attention(text: Any, **features: Any) -> AttentionShape:
    dim = head_dim(text)
    return AttentionShape(0, text.num_attention_heads, text.num_key_value_heads, dim, dim**-0.5, **features)


def dense(text: Any) -> DenseShape:
    return DenseShape(text.intermediate_size, text.hidden_act)


def rope(text: Any, layer_type: str | None = None, supported: tuple[str, ...] = ()) -> Rope:
    """`supported` names the optional RoPE settings that this model implements. The others are refused."""
    settings = text.rope_parameters[layer_type] if layer_type else text.rope_parameters
    if (rope_type := settings["rope_type"]) not in ROPE_TYPES:
        raise SetupError(f"The model's rope_type {rope_type!r} is not one of {', '.join(ROPE_TYPES)}.")
    plain = Rope(rope_type, settings["rope_theta"], head_dim(text), text, layer_type)
    if "llama_4_scaling_beta" not in supported:
        require(settings, llama_4_scaling_beta=0)
    elif beta := settings.get("llama_4_scaling_beta"):
        plain = replace(plain, query_growth=(beta, settings["original_max_position_embeddings"]))
    if rope_type == "proportional":  # spans the whole head, with zero frequencies past the rotary part
        return plain
    if "partial_rotary_factor" not in supported:
        require(settings, partial_rotary_factor=1)
    return replace(plain, dims=int(plain.dims * (settings.get("partial_rotary_factor") or 1)))


def contiguous_mrope(rope: Rope, default_sections: list[int]) -> Rope:
    """M-RoPE in which time, height and width each have one contiguous section of the frequencies."""
    require(rope.config.rope_parameters, mrope_interleaved=False)
    sections = rope.config.rope_parameters.get("mrope_section", default_sections)
    if 2 * sum(sections) != rope.dims:
        raise SetupError(f"The model's mrope_section {sections} does not add up to {rope.dims // 2}.")
    return replace(rope, axes=tuple(axis % 3 for axis, count in enumerate(sections) for _ in range(count)))


def interleaved_mrope(rope: Rope, default_sections: list[int]) -> Rope:
    """M-RoPE whose frequencies cycle through time, height and width. Time gets those past a section's end."""
    require(rope.config.rope_parameters, mrope_interleaved=True)
    sections = rope.config.rope_parameters.get("mrope_section", default_sections)
    if len(sections) != 3:
        raise SetupError(f"The model's mrope_section {sections} should have three parts.")
    turns = (divmod(frequency, 3) for frequency in range(rope.dims // 2))
    return replace(rope, axes=tuple(axis if turn < sections[axis] else 0 for turn, axis in turns))
