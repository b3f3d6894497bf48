"""Parses and validates a JSON request body within the size limits. An error names the field at fault."""

import json
import re
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from chiasm_core.errors import RequestError
from chiasm_core.settings import Api
from chiasm_gateway.prompt.length import MAX_TEXT_CHARACTERS

Body = TypeVar("Body", bound=BaseModel)

STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
SURROGATE = re.compile("[\ud800-\udfff]")
WIDE_ESCAPE = re.compile(rb"\\u(?!00)")


def count_values(raw: bytes) -> int:
    return raw.count(b",") + raw.count(b"[") + raw.count(b"{")


def check_values(raw: bytes, limit: int) -> None:
    """Refuses a body with too many JSON values before parsing, where each takes thirty times its bytes."""
    if count_values(raw) > limit and (values := count_values(STRING.sub(b"", raw, 2 * limit))) > limit:
        raise RequestError(
            f"The body has {values} JSON values, and the limit is {limit} (--max-json-values)."
        )


def has_non_ascii(raw: bytes) -> bool:
    return not raw.isascii() or (b"\\" in raw and bool(WIDE_ESCAPE.search(raw)))


def escape_non_ascii(raw: bytes, settings: Api) -> tuple[bytes, int]:
    """Returns the same JSON in pure ASCII, and the size of its strings that hold other characters.

    Python holds each character of a string at the width of the widest, and json.loads first makes one string
    of the whole body. So a single emoji would quadruple the base64 of every image beside it.
    """
    wide = 0

    def escape(string: re.Match[bytes]) -> bytes:
        nonlocal wide
        if not has_non_ascii(text := string[0]):
            return text
        if (wide := wide + len(text)) > MAX_TEXT_CHARACTERS:
            raise RequestError(
                f"The request has over {MAX_TEXT_CHARACTERS} bytes of text, more than any context holds.",
                code="context_length_exceeded",
            )
        try:
            return json.dumps(json.loads(text)).encode()
        except ValueError:  # parsing the body says where the fault is
            return text

    if not has_non_ascii(raw) or not json.detect_encoding(raw).startswith("utf-8"):
        return raw, 0
    check_values(raw, settings.max_json_values)
    return STRING.sub(escape, raw, 2 * settings.max_json_values), wide


def parse_body(raw: bytes, kind: type[Body], settings: Api) -> Body:
    check_values(raw, settings.max_json_values)
    try:
        value = replace_surrogates(json.loads(raw), settings.max_json_depth)
    except RecursionError:
        limit = settings.max_json_depth
        raise RequestError(
            f"The body's JSON nesting is deeper than the limit of {limit} (--max-json-depth)."
        ) from None
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}") from None
    return validated(value, kind, settings)


def validated(value: Any, kind: type[Body], settings: Api) -> Body:
    try:
        return kind.model_validate(value, context=settings)
    except ValidationError as error:
        first = error.errors(include_url=False)[0]
        steps = first["loc"][:-2] if first["loc"][-1:] == ("[key]",) else first["loc"]  # a key is no field
        path = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:40]}" for step in steps)
        message = first["msg"].removeprefix("Value error, ")
        if first["type"] == "model_type":
            message = "Input should be a JSON object"
        if isinstance(first["input"], int | float) and first["type"] != "value_error":
            message += f", not {first['input']!s:.40}"
        raise RequestError(f"{message}.", path.lstrip(".") or None) from None


def replace_surrogates(value: Any, depth: int) -> Any:
    """Replaces lone surrogates, which clients send when they truncate a string inside an emoji.

    Raises RecursionError if the value is nested deeper than `depth`.
    """
    if isinstance(value, str):
        return value if value.isascii() else SURROGATE.sub("\ufffd", value)
    if not isinstance(value, list | dict):
        return value
    if not depth:
        raise RecursionError
    if isinstance(value, list):
        return [replace_surrogates(item, depth - 1) for item in value]
    return {
        replace_surrogates(key, depth): replace_surrogates(item, depth - 1) for key, item in value.items()
    }
