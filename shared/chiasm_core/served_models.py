"""Resolves the `models` setting, which lists several models, into one complete settings object for each."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from pydantic import ValidationError

from chiasm_core.errors import SetupError
from chiasm_core.settings import Api, Common, GatewaySettings, ServeSettings

Settings = TypeVar("Settings", bound=Common)

# The settings of `Api` that may differ between models. Its others, such as keys and limits, may not.
MODEL_API_SETTINGS = {
    *("served_model_name", "chat_template", "generation_config", "override_generation_config"),
    *("default_chat_template_kwargs", "max_images", "max_tiles", "enable_mm_embeds", "failover_seconds"),
}
SERVER_WIDE = (Api.model_fields.keys() - Common.model_fields.keys() - MODEL_API_SETTINGS) | {
    *("config", "models", "host", "port", "redis_url", "cache_seconds", "secret", "log_level"),
    *("max_queued_bytes", "drain_seconds", "send_seconds", "gateways", "own_port", "sibling_ports"),
    "replica_metrics",
}
ONE_MODEL_ONLY = ("revision", "lora", "served_model_name", "chat_template")
EVERY_SETTING = ServeSettings.model_fields | GatewaySettings.model_fields


def each_model(settings: Settings) -> list[Settings]:
    """The settings of each model: the top-level ones, overridden by its entry in `models`."""
    if not settings.models:
        return [settings]
    for name in ONE_MODEL_ONLY:
        if len(settings.models) > 1 and getattr(settings, name, None):
            raise SetupError(
                f"With several models, it is unclear which one {spelled(name)} is for. "
                "Put it in that model's entry under `models` in a --config file."
            )
    resolved = [with_entry(settings, entry) for entry in settings.models]
    names = Counter(
        name for own in resolved if isinstance(own, Api) for name in (*own.model_names, *own.lora)
    )
    if repeated := [name for name, count in names.items() if count > 1]:
        raise SetupError(f"Two models or adapters are called {repeated[0]}. Give each a name of its own.")
    return resolved


def only_model(settings: Settings, who: str) -> Settings:
    """The settings of the one model that `who` works on. Refuses settings that list several."""
    first, *others = each_model(settings)
    if others:
        names = ", ".join(own.model for own in (first, *others))
        raise SetupError(f"{who} takes one model, and was given {names}. Name one of them.")
    return first


@contextmanager
def naming_the_model(name: str, is_one_of_several: bool) -> Iterator[None]:
    """Says which model a SetupError within the context is about, if that could be unclear."""
    try:
        yield
    except SetupError as error:
        if not is_one_of_several or name in str(error):
            raise
        raise SetupError(f"{name}: {error}") from error


def with_entry(settings: Settings, entry: dict[str, Any]) -> Settings:
    if not isinstance(model := entry.get("model"), str) or not model:
        raise SetupError("Each entry of `models` needs a `model`: a Hugging Face name or a folder.")
    for name in entry:
        if name not in EVERY_SETTING:
            raise SetupError(f"The entry for {model} in `models` has {name}, which is not a setting.")
        if name in SERVER_WIDE:
            raise SetupError(
                f"{spelled(name)} is for the whole server. Move it out of the entry for {model}."
            )
    kind = type(settings)
    # An entry may describe all three services. Each reads its own settings, and a null restores the default.
    own = {
        name: kind.model_fields[name].default if value is None else value
        for name, value in entry.items()
        if name in kind.model_fields
    }
    inherited = {name: getattr(settings, name) for name in settings.model_fields_set}
    values: dict[str, Any] = inherited | own | {"models": []}
    try:
        return kind(**values)
    except ValidationError as error:
        first = error.errors()[0]
        reason = first["msg"].removeprefix("Value error, ")
        raise SetupError(f"{spelled(str(first['loc'][0]))} of {model}: {reason}.") from None


def spelled(name: str) -> str:
    return "--" + name.replace("_", "-")
