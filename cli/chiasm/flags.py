"""Turns a settings class into command-line flags, and parsed settings into a child process's environment."""

import argparse
import difflib
import json
import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar, cast, get_origin

from pydantic import ByteSize, ValidationError
from pydantic.fields import FieldInfo
from pydantic_settings import BaseSettings

from chiasm.config_file import ConfigFile
from chiasm.help_groups import grouped
from chiasm.model_arguments import check_model_arguments, chosen_models
from chiasm.peer_flags import flags_for, translate
from chiasm.peer_flags.kinds import Alias, Noted, PeerFlag, Refused
from chiasm_core.errors import SetupError
from chiasm_core.served_models import each_model
from chiasm_core.settings import GROWING, REPEATED, Common

Settings = TypeVar("Settings", bound=BaseSettings)

POSITIONAL = object()  # put in a field's Annotated to make it a positional argument
FLAG = re.compile(r"(?P<flag>--?[A-Za-z][\w-]*)(?:\.(?P<key>[\w.]+))?(?:=(?P<value>.*))?", re.DOTALL)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def peer_flags_of(kind: type[BaseSettings]) -> dict[str, PeerFlag]:
    """The flags of vLLM and llama.cpp that a command knows, by spelling. Only the services have any."""
    return flags_for(kind.model_fields) if issubclass(kind, Common) else {}


def json_or_text(value: Any) -> Any:
    try:
        return json.loads(value)
    except (ValueError, TypeError):
        return value


def merge_json(old: Any, new: Any, name: str) -> Any:
    """Merge two JSON objects key by key. Of two plain values, the later one wins."""
    if isinstance(old, dict) != isinstance(new, dict):
        raise SetupError(f"{name} is given twice, once as a JSON object and once not. Give one of them.")
    if not isinstance(new, dict):
        return new
    return old | new | {key: merge_json(old[key], new[key], f"{name}.{key}") for key in old.keys() & new}


class StoreOrMerge(argparse.Action):
    """Stores a flag's value. If the flag is repeated with JSON objects, they are merged."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option: str | None = None) -> None:
        if self.dest in namespace:
            merged = merge_json(json_or_text(getattr(namespace, self.dest)), json_or_text(value), str(option))
            value = json.dumps(merged) if isinstance(merged, dict) else value
        setattr(namespace, self.dest, value)


def flag_options(field: FieldInfo, other_names: list[str]) -> dict[str, Any]:
    default = field.default.human_readable() if isinstance(field.default, ByteSize) else field.default
    options: dict[str, Any] = {"metavar": "VALUE", "action": StoreOrMerge}
    if field.annotation is bool:
        options = {"action": argparse.BooleanOptionalAction}
    elif get_origin(field.annotation) is list or REPEATED in field.metadata:
        options |= {"action": "extend", "nargs": "+"}
        default = " ".join(map(str, default))
    words = f"{field.description} Default: {default}." if default else field.description or ""
    words += f" Also {', '.join(other_names)}." if other_names else ""
    return options | {"default": argparse.SUPPRESS, "help": words.replace("%", "%%")}


def add_flags(parser: argparse.ArgumentParser, kind: type[BaseSettings]) -> None:
    fields, peers = kind.model_fields, peer_flags_of(kind)
    positional = [name for name, field in fields.items() if POSITIONAL in field.metadata]
    parser.epilog = "Every flag is also an environment variable: --api-key is CHIASM_API_KEY."
    for name in positional:
        count: dict[str, Any] = {} if fields[name].is_required() else {"nargs": "*", "default": []}
        parser.add_argument(name.upper(), help=fields[name].description, **count)
    if "models" in fields:
        parser.usage = "%(prog)s [MODEL ...] [flags]"
        words = "as --model. Several are served side by side, or chosen among the `models` of --config"
        parser.add_argument("MODEL", nargs="*", default=argparse.SUPPRESS, help=words)
    elif "model" in fields and not positional:
        parser.usage = "%(prog)s [MODEL] [flags]"
        parser.add_argument("MODEL", nargs="?", default=argparse.SUPPRESS, help="the same as --model")
    for title, names in grouped(kind).items():
        group = parser.add_argument_group(title)
        for name in names:
            if name not in positional:
                aliases = [s for s, peer in peers.items() if isinstance(peer, Alias) and peer.setting == name]
                others = [spelling for spelling in aliases if spelling != flag(name)]
                group.add_argument(flag(name), **flag_options(fields[name], others))
    for peer in dict.fromkeys(peers.values()):
        if isinstance(peer, Alias | Noted) and peer.name not in fields:
            action: dict[str, Any] = {"action": "extend" if peer.nargs == "+" else StoreOrMerge}
            action = {"action": "store_true"} if peer.nargs == 0 else action | {"nargs": peer.nargs}
            parser.add_argument(peer.flag, default=argparse.SUPPRESS, help=argparse.SUPPRESS, **action)


def unknown_flag(typed: str, prog: str, known: Collection[str]) -> SetupError:
    nearest = difflib.get_close_matches(typed, known, 1, cutoff=0.7)
    hint = f"Did you mean {nearest[0]}?" if nearest else f"`{prog} --help` lists them all."
    return SetupError(f"`{prog}` has no flag {typed}. {hint}")


def normalize_flags(words: list[str], prog: str, kind: type[BaseSettings]) -> list[str]:
    """Rewrite each flag in the one spelling that the parser has, and refuse unknown flags.

    As in vLLM, a flag may have underscores, and --mm-processor-kwargs.max_pixels 9 sets a key of its JSON.
    """
    peers = peer_flags_of(kind)
    own = {name: field for name, field in kind.model_fields.items() if POSITIONAL not in field.metadata}
    known = {"--help": "--help", "-h": "--help"} | {flag(name): flag(name) for name in own}
    known |= {(off := flag(f"no_{name}")): off for name, field in own.items() if field.annotation is bool}
    known |= {spelling: peer.flag for spelling, peer in peers.items() if not isinstance(peer, Refused)}
    result: list[str] = []
    rest = iter(words)
    for word in rest:
        if word == "--":
            result += [word, *rest]
        elif "-O" in peers and re.fullmatch(r"-O\d", word):
            result += [known["-O"], word[2:]]
        elif not (found := FLAG.fullmatch(word)):
            result.append(word)
        elif (typed := found["flag"].replace("_", "-")) not in known:
            if isinstance(peer := peers.get(typed), Refused):
                raise peer.refusal(typed)
            previous = next((earlier for earlier in reversed(result) if earlier.startswith("--")), "")
            if previous in secret_flags(kind) and not word.startswith("--"):  # do not echo a possible key
                raise SetupError(f"An unknown flag follows {previous}. If it is a key, write {previous}=KEY.")
            raise unknown_flag(typed, prog, known)
        elif found["key"]:
            value = json_or_text(next(rest, "") if found["value"] is None else found["value"])
            for key in reversed(found["key"].split(".")):
                value = {key: value}
            result.append(f"{known[typed]}={json.dumps(value)}")
        else:
            result.append(known[typed] if found["value"] is None else f"{known[typed]}={found['value']}")
    return result


def secret_flags(kind: type[BaseSettings]) -> set[str]:
    return {flag(name) for name, field in kind.model_fields.items() if not field.repr}


def parse(parser: argparse.ArgumentParser, words: list[str], kind: type[BaseSettings]) -> dict[str, Any]:
    """Parse a command line on which flags may stand between the positional arguments."""
    words = normalize_flags(words, parser.prog, kind)
    arguments, rest = parser.parse_known_args(words)
    if rest:
        arguments, rest = parser.parse_known_intermixed_args(words)
    if issubclass(kind, Common):
        check_model_arguments(words, vars(arguments), secret_flags(kind))
    if rest:  # they are not echoed, since one may be an API key
        raise SetupError(f"`{parser.prog}` got {len(rest)} argument(s) too many. See `{parser.prog} --help`.")
    return vars(arguments)


def read_settings(
    kind: type[Settings], arguments: Mapping[str, Any], show_note: Callable[[str], object]
) -> Settings:
    """Validate parsed flags or Python keywords. `show_note` is told of flags that have no effect here."""
    if issubclass(kind, Common):
        return cast(Settings, read_service_settings(kind, arguments, show_note))
    return validated(kind, {name.lower(): value for name, value in arguments.items()})


def read_service_settings(
    kind: type[Common], arguments: Mapping[str, Any], show_note: Callable[[str], object]
) -> Common:
    """Flags over --config over variables. With only one model, its entry is merged into the settings."""
    given, notes = translate({name: v for name, v in arguments.items() if name != "MODEL"}, kind.model_fields)
    named = arguments.get("MODEL") or ([given["model"]] if "model" in given else [])
    if path := given.get("config") or os.environ.get("CHIASM_CONFIG"):
        file = ConfigFile(path, kind.model_fields)
        given, notes = file.read() | given | {"config": None}, file.notes + notes
    for note in dict.fromkeys(notes):
        show_note(note)
    settings = validated(kind, given | ({"model": named[0]} if named else {}))
    if settings.models or len(named) > 1:
        settings.models = chosen_models(named, list(settings.models))
    first, *others = each_model(settings)
    return settings if others else first


def validated(kind: type[Settings], given: Mapping[str, Any]) -> Settings:
    try:
        return kind(**given)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        positional = name in kind.model_fields and POSITIONAL in kind.model_fields[name].metadata
        label = name.upper() if positional else f"{flag(name)} (CHIASM_{name.upper()})"
        raise SetupError(f"{label}: {first['msg'].removeprefix('Value error, ')}.") from None


def as_environment(settings: BaseSettings, kind: type[BaseSettings], **changes: Any) -> dict[str, str]:
    """The CHIASM_* variables that give a child process these settings. Flags would show secrets in `ps`."""

    def to_text(value: Any) -> str:
        if isinstance(value, list) and not any(isinstance(item, dict) for item in value):
            return " ".join(map(str, value))
        return json.dumps(value) if isinstance(value, dict | list) else "" if value is None else str(value)

    unset = {*GROWING, "memory_fraction"} - settings.model_fields_set
    values = settings.model_dump(mode="json", include=set(kind.model_fields) - unset) | changes
    return {f"CHIASM_{name.upper()}": to_text(value) for name, value in values.items()}
