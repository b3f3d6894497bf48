"""A request's bytes → a validated model, or a 400 that names the field."""

import json
import re
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from chiasm_core.errors import RequestError
from chiasm_core.settings import Api
from chiasm_gateway.prompt.length import MOST_TEXT

Body = TypeVar("Body", bound=BaseModel)

STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
SURROGATE = re.compile("[\ud800-\udfff]")
WIDE_ESCAPE = re.compile(rb"\\u(?!00)")


def count_values(raw: bytes) -> int:
    return raw.count(b",") + raw.count(b"[") + raw.count(b"{")


def check_values(raw: bytes, limit: int) -> None:
    """Parsed, a small value takes thirty times its bytes, so they are counted first."""
    if count_values(raw) > limit and (values := count_values(STRING.sub(b"", raw, 2 * limit))) > limit:
        raise RequestError(
            f"The body has {values} JSON values, and the limit is {limit} (--max-json-values)."
        )


def is_wide(raw: bytes) -> bool:
    return not raw.isascii() or (b"\\" in raw and bool(WIDE_ESCAPE.search(raw)))


def narrowed(raw: bytes, settings: Api) -> tuple[bytes, int]:
    """The same JSON in ASCII, and the bytes of its strings that will not be ASCII once they are parsed.

    Python holds each character of a string at the width of the widest, and json.loads first makes one string
    of the whole body. So a single emoji would quadruple the base64 of every image beside it.
    """
    wide = 0

    def narrow(string: re.Match[bytes]) -> bytes:
        nonlocal wide
        if not is_wide(text := string[0]):
            return text
        if (wide := wide + len(text)) > MOST_TEXT:
            raise RequestError(
                f"The request has over {MOST_TEXT} bytes of text, which is more than any context holds.",
                code="context_length_exceeded",
            )
        try:
            return json.dumps(json.loads(text)).encode()
        except ValueError:  # parsing the body says where the fault is
            return text

    if not is_wide(raw) or not json.detect_encoding(raw).startswith("utf-8"):
        return raw, 0
    check_values(raw, settings.max_json_values)
    return STRING.sub(narrow, raw, 2 * settings.max_json_values), wide


def parse_body(raw: bytes, kind: type[Body], settings: Api) -> Body:
    check_values(raw, settings.max_json_values)
    try:
        value = mended(json.loads(raw), settings.max_json_depth)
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


def mended(value: Any, depth: int) -> Any:
    """Replaces halves of surrogate pairs, which clients make by cutting a string inside an emoji."""
    if isinstance(value, str):
        return value if value.isascii() else SURROGATE.sub("\ufffd", value)
    if not isinstance(value, list | dict):
        return value
    if not depth:
        raise RecursionError
    if isinstance(value, list):
        return [mended(item, depth - 1) for item in value]
    return {mended(key, depth): mended(item, depth - 1) for key, item in value.items()}
