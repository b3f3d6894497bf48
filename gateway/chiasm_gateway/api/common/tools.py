"""What the APIs' tool definitions have in common. The model is shown every tool as a function."""

from typing import Any

from chiasm_core.errors import RequestError
from chiasm_gateway.api.common.peers import note_once

STRING = {"type": "string"}
INTEGER = {"type": "integer"}
SKIPPED = "Skipped the tool of type %s, since this server runs no tools itself."


def object_schema(*required: str, **properties: Any) -> dict[str, Any]:
    return {
        "type": "object",
        "properties": properties,
        "required": [*required],
        "additionalProperties": False,
    }


def skip_hosted_tool(kind: str, is_hosted: bool, where: str) -> str:
    """Returns the reply's note on a tool that the model is not shown.

    Only a tool that the API's provider would run can be skipped. Without one that the caller runs, an agent
    would finish successfully having done nothing.
    """
    if not is_hosted:
        raise RequestError(
            f"this server cannot show the model a tool of type {kind[:64]!r}. Declare it as a function, "
            "with the parameters that the model was trained on.",
            f"{where}.type",
            "unsupported_parameter",
        )
    note_once(SKIPPED, kind)
    return f"{where}: {SKIPPED % kind[:64]}"
