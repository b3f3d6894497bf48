"""Sorts a service's flags under the headings of its --help, mostly by the class that declares each."""

from pydantic_settings import BaseSettings

from chiasm_core.settings import Api, Common, Compute, DecoderSettings, EncoderSettings, ServeSettings

EVERYDAY = (
    *("model", "config", "host", "port", "api_key", "served_model_name", "max_model_len", "max_tiles"),
    *("device", "dtype", "quantization", "memory_fraction", "tensor_parallel_size", "lora"),
)
REPLICAS = ("gateways", "encoders", "decoders", "redis_url")
TITLES: dict[type[BaseSettings], str] = {
    Compute: "devices",
    EncoderSettings: "encoders",
    DecoderSettings: "decoders",
    Api: "the API",
    Common: "every service",
    ServeSettings: "replicas",
}
OWN, LIMITS = "this command", "API limits"


def title_of(name: str, kind: type[BaseSettings]) -> str:
    declarer = next(base for base in reversed(kind.__mro__) if name in getattr(base, "model_fields", ()))
    if name in EVERYDAY:
        return "everyday"
    if name in REPLICAS:
        return "replicas"
    if declarer is Api and (name.startswith("max_") or name.endswith(("_bytes", "_seconds"))):
        return LIMITS
    return TITLES.get(declarer, OWN)


def grouped(kind: type[BaseSettings]) -> dict[str, list[str]]:
    """The names of a settings class's fields, by heading, in the order in which --help shows them."""
    if not issubclass(kind, Common):
        return {"settings": list(kind.model_fields)}
    order = ["everyday", OWN, "replicas", *TITLES.values(), LIMITS]
    groups: dict[str, list[str]] = {title: [] for title in order}
    for name in dict.fromkeys([*EVERYDAY, *REPLICAS, *kind.model_fields]):
        if name in kind.model_fields:
            groups[title_of(name, kind)].append(name)
    return {title: names for title, names in groups.items() if names}
