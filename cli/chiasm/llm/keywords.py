"""The settings of `chiasm serve`, as keywords."""

import difflib
import warnings
from typing import Any

from chiasm.flags import peer_flags_of, read_settings
from chiasm_core.errors import SetupError
from chiasm_core.served_models import only_model
from chiasm_core.settings import ServeSettings

YEAR = 365 * 86400
# Nothing crosses a network, and no other replica could take over from a slow one.
DEFAULTS = {
    "stall_seconds": YEAR,
    "probe_seconds": YEAR,
    "send_seconds": YEAR,
    "drain_seconds": 1,
    "max_body_bytes": 2**31,
    "max_image_bytes": 2**30,
    "max_queued_tiles": 2**20,
}
ONLY_ONE = ("gateways", "encoders", "decoders", "tensor_parallel_size", "pipeline_parallel_size")


def read_keywords(keywords: dict[str, Any]) -> ServeSettings:
    known = {*ServeSettings.model_fields, *(peer.name for peer in peer_flags_of(ServeSettings).values())}
    for name in keywords.keys() - known:
        hint = "".join(f" Did you mean {near}?" for near in difflib.get_close_matches(name, known, 1))
        raise SetupError(f"LLM has no setting {name}.{hint}")
    settings = read_settings(ServeSettings, keywords, lambda note: warnings.warn(note, stacklevel=5))
    settings = only_model(settings, "LLM")
    for name in ONLY_ONE:
        if getattr(settings, name) > 1:
            raise SetupError(f"LLM runs in one process, so {name} must be 1. Use `chiasm serve` or Ray Data.")
    defaults = {name: value for name, value in DEFAULTS.items() if name not in settings.model_fields_set}
    return settings.model_copy(update=defaults | {"api_key": [], "secret": None})
