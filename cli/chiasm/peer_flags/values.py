"""Converts the values of vLLM's and llama.cpp's flags to those of Chiasm's settings."""

import json
import re
from collections.abc import Callable
from typing import Any

from chiasm_core.protocol.keys import BLOCK_TOKENS


def decoded(value: Any) -> Any:
    """Parse JSON from a command line. A value from Python is already parsed."""
    return json.loads(value) if isinstance(value, str) else value


def count(value: Any) -> int | None:
    """vLLM reads 8k as 8,000 and 8K as 8,192. `auto`, 0 and -1 leave the choice to the server."""
    if value is None or str(value).lower() in ("auto", "0", "-1"):
        return None
    if not (found := re.fullmatch(r"(\d+)|(\d+(?:\.\d+)?)([kKmM])", str(value).strip())):
        raise ValueError(f"{value!r} is not a count such as 8192, 8k or 8K")
    units = {"k": 1000, "K": 2**10, "m": 10**6, "M": 2**20}
    return int(found[1]) if found[1] else int(float(found[2]) * units[found[3]])


def blocks_as_tokens(value: Any) -> int:
    return int(value) * BLOCK_TOKENS


def renaming(**names: str) -> Callable[[Any], Any]:
    return lambda value: names.get(value, value)


def is_checkpoint_format(value: Any) -> bool:
    return str(value).lower().removesuffix("_marlin") in ("awq", "gptq")


def quantization(value: Any) -> Any:
    return None if is_checkpoint_format(value) else value


def quantization_note(value: Any) -> str:
    return (
        f"{value} is not needed: the checkpoint's config names its format"
        if is_checkpoint_format(value)
        else ""
    )


def json_array(value: Any) -> Any:
    """vLLM takes a list as one JSON array."""
    is_array = isinstance(value, list) and len(value) == 1 and str(value[0]).lstrip().startswith("[")
    return json.loads(value[0]) if is_array else value


def media_limits(value: Any) -> dict[str, Any]:
    """Parse {"image": 4}, {"image": {"count": 4}}, or the older image=4,video=1."""
    if isinstance(value, str) and not value.lstrip().startswith("{"):
        pairs = (pair.partition("=") for pair in value.split(","))
        return {kind.strip(): limit for kind, _, limit in pairs}
    limits = dict(decoded(value))
    return {kind: limit.get("count") if isinstance(limit, dict) else limit for kind, limit in limits.items()}


def image_limit(value: Any) -> int | None:
    limit = media_limits(value).get("image")
    if limit is not None and int(limit) < 1:
        raise ValueError("images cannot be turned off")
    return None if limit is None else int(limit)


def limits_note(value: Any) -> str:
    others = sorted(set(media_limits(value)) - {"image"})
    return f"only the count of images is applied, and not that of {' or '.join(others)}" if others else ""


def adapters(value: Any) -> list[str]:
    """Convert vLLM's {"name": NAME, "path": PATH} entries to NAME=PATH."""

    def pair(entry: Any) -> str:
        if isinstance(entry, str) and not entry.lstrip().startswith("{"):
            return entry
        return "{name}={path}".format_map(decoded(entry))

    return [pair(entry) for entry in ([value] if isinstance(value, str) else value)]


def draft_tokens(value: Any) -> Any:
    return dict(decoded(value)).get("num_speculative_tokens")


def draft_head(value: Any) -> dict[str, str]:
    """The --draft-head that a --speculative-config asks for. A `model` with no method is an assistant."""
    config = dict(decoded(value))
    method, model = str(config.get("method") or ""), config.get("model")
    if "ngram" in (method, model):
        return {}
    if method.endswith("mtp") or (model and method in ("", "draft_model")):
        return {"draft_head": model or "mtp"}
    raise ValueError('only the methods "ngram" and "mtp", and Gemma 4\'s assistants, are supported')


def device_for_layers(value: Any) -> str | None:
    return "cpu" if str(value) == "0" else None


def layers_note(value: Any) -> str:
    return "" if str(value) == "0" else "every layer goes to the GPU, if there is one"
