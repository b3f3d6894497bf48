"""The MODEL arguments of a command: telling them from flags' values, and matching them with `models`."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from itertools import takewhile
from typing import Any

from chiasm_core.errors import SetupError
from chiasm_core.settings import split_words


def could_be_model(word: str) -> bool:
    """Whether `word` is a folder, or is spelled like a path or Hub name. NAME:KEY, URLs and CIDRs are not."""
    path = os.path.expanduser(word)  # noqa: PTH111
    has_slash = re.match(r"(?![\d./]+$)[^:=]*/", word) is not None
    return os.path.isdir(path) or (has_slash and not os.path.isfile(path))  # noqa: PTH112, PTH113


def check_model_arguments(words: list[str], arguments: Mapping[str, Any], secrets: Collection[str]) -> None:
    """Refuse a command line on which a MODEL could be taken for a flag's value, or a key for a MODEL.

    `secrets` are the flags whose values must never become a model's name.
    """
    models: list[str] = arguments.get("MODEL") or []
    for index, word in enumerate(words):
        name, equals, _ = word.partition("=")
        value = arguments.get(name.removeprefix("--").replace("-", "_")) if name.startswith("--") else None
        following = list(takewhile(lambda later: not later.startswith("-"), words[index + 1 :]))
        extra = following if equals else following[1:]  # the words after the flag's first value
        swallowed = isinstance(value, list) and any(could_be_model(w) for w in extra if w in value)
        if not models:
            unclear = swallowed and "model" not in arguments
        else:
            strays = [model for model in models if model in extra]
            is_plain = len(models) == 1 and all(map(could_be_model, strays))
            unclear = name in secrets and (swallowed or (bool(strays) and not is_plain))
        if unclear:
            raise SetupError(
                f"A word after {name} could be the model or another of its values. "
                f"Put the model before the flags, or repeat {name} for each value."
            )
    if not any(words[index : index + len(models)] == models for index in range(len(words) + 1)):
        raise SetupError("There are too many arguments among the flags. Put all models together, first.")
    if models and "model" in arguments and [arguments["model"]] != models:
        raise SetupError("The model is named twice, as MODEL and with --model. Give only one of them.")


def chosen_models(named: Sequence[str], listed: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The entries of `models` that a command runs. If models are both listed and named, the names choose."""
    if not (named and listed):
        return listed or [{"model": name} for name in named]
    return [entry_named(name, listed) for name in named]


def entry_named(name: str, listed: list[dict[str, Any]]) -> dict[str, Any]:
    def served_names(entry: dict[str, Any]) -> list[str]:
        return split_words(entry.get("served_model_name") or []) or [str(entry.get("model"))]

    found = [entry for entry in listed if name in served_names(entry)]
    found = found or [entry for entry in listed if entry.get("model") == name]
    if len(found) != 1:
        known = ", ".join(served_names(entry)[0] for entry in listed)
        raise SetupError(f"{name} does not name one entry of `models`, which has {known}.")
    return found[0]
