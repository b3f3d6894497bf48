"""The sampling settings that a checkpoint recommends, for requests that leave them out."""

from typing import Any

from pydantic import ValidationError

from chiasm_core.checkpoint import Checkpoint
from chiasm_core.errors import SetupError
from chiasm_gateway.api.common.generation import Generation

SAMPLING = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty"}


def sampling_defaults(checkpoint: Checkpoint) -> dict[str, Any]:
    """By the names of a request's fields. As in vLLM, `do_sample` is not read."""
    given = checkpoint.read("generation_config.json")
    try:
        fields = Generation.model_validate({name: given[name] for name in SAMPLING & set(given)})
    except ValidationError as error:
        first = error.errors()[0]
        raise SetupError(
            f"generation_config.json of {checkpoint.name} sets {first['loc'][0]} to {first['input']!r}. "
            f"{first['msg']}. Start with --generation-config none."
        ) from None
    return fields.model_dump(exclude_unset=True)
