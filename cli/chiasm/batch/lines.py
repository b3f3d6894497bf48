"""A file in OpenAI's batch format → jobs, a line at a time."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from chiasm.batch.jobs import ROUTES, Flaw, Job
from chiasm.batch.schemas import schema_in
from chiasm.client import Failure, Json
from chiasm_core.errors import SetupError


def text_lines(path: Path) -> Iterator[str]:
    try:
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.read(4))
        with path.open(encoding=encoding, errors="surrogateescape") as text:
            yield from text
    except (OSError, UnicodeError) as error:
        raise SetupError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None


def parse(line: str) -> Json:
    try:
        line.encode()
        value = json.loads(line)
    except UnicodeEncodeError as error:
        raise Failure(f"column {error.start + 1} is not UTF-8. Save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
        raise Failure(f"not JSON ({cause}). Each line must be one whole request") from None
    except (ValueError, RecursionError):
        raise Failure("its JSON is nested too deeply, or has too long a number") from None
    if not isinstance(value, dict):
        raise Failure("not a JSON object. Each line must be one request, with custom_id, url and body")
    return value


def route_of(request: Json) -> str:
    return "/v1" + str(request.get("url")).removeprefix("/v1")  # Azure's batch files leave out /v1


def check(request: Json) -> None:
    def require(name: str, holds: bool, what: str) -> None:
        if not holds:
            found = f"not {json.dumps(request[name]):.60}" if name in request else "but it is missing"
            raise Failure(f"{name} must be {what}, {found}")

    require("custom_id", isinstance(request.get("custom_id"), str) and request["custom_id"], "a string")
    require("method", str(request.get("method", "POST")).upper() == "POST", "POST")
    require("url", route_of(request) in ROUTES, f"one of {', '.join(ROUTES)}")
    require("body", isinstance(request.get("body"), dict), "a JSON object")


def job_of(request: Json, where: str, model: str, overrides: bool) -> Job:
    body = {k: v for k, v in request["body"].items() if k not in ("stream", "stream_options")}
    body["model"] = model if overrides else body.get("model") or model
    name = request["custom_id"]
    return Job(name, where, route_of(request), lambda: body, {"custom_id": name}, schema_in(body))


def read_lines(path: Path, model: str, overrides: bool) -> Iterator[Job | Flaw]:
    """`model` is for lines that name none, or for all if it `overrides`."""
    seen: dict[str, int] = {}
    for number, line in enumerate(text_lines(path), 1):
        if not (line := line.lstrip("\ufeff").rstrip()):  # joined files have a byte-order mark each
            continue
        if not seen and line.startswith("[") and line[1:].lstrip()[:1] in ("", "{"):
            raise SetupError(f"Line {number} of {path} opens a JSON array. Put each request on its own line.")
        where = f"line {number}"
        name: Any = None
        try:
            request = parse(line)
            name = request.get("custom_id")
            check(request)
            if (first := seen.setdefault(name, number)) != number:
                raise Failure(f"the custom_id {name!r:.60} is already that of line {first}")
        except Failure as failure:
            yield Flaw(name if isinstance(name, str) else None, where, str(failure))
        else:
            yield job_of(request, where, model, overrides)
