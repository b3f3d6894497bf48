"""A folder of pictures, a prompt and perhaps a schema → jobs."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from chiasm.batch.jobs import CHAT, Flaw, Job
from chiasm.client import Json
from chiasm.client_settings import BatchSettings
from chiasm.questions import HEAD, PICTURE_SUFFIXES, chat_body, file_part, media_type
from chiasm_core.errors import SetupError

# What file managers, archivers and network drives leave behind, besides names that start with a dot.
LITTER = {"__macosx", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}


def response_format(path: Path) -> Json:
    """From a bare schema, or from one in OpenAI's wrappers, which as a schema would allow anything."""
    try:
        schema = json.loads(path.read_bytes())
    except OSError as error:
        raise SetupError(f"--json-schema: cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise SetupError(f"--json-schema: {path} is not UTF-8. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        rest = f" at {error.doc[error.pos :][:20]!r}" if isinstance(error, json.JSONDecodeError) else ""
        raise SetupError(f"--json-schema: {path} is not JSON{rest}: {error}.") from None
    for wrapper in ("response_format", "json_schema", "schema"):
        schema = schema.get(wrapper, schema) if isinstance(schema, dict) else schema
    if not isinstance(schema, dict):
        raise SetupError(f'--json-schema: {path} must hold one object, such as {{"type": "object"}}.')
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def is_picture(path: Path) -> bool:
    """By its name, so that a broken one is reported, or else by its first bytes."""
    if path.suffix.lower() in {".pdf", *PICTURE_SUFFIXES}:
        return True
    with suppress(OSError), path.open("rb") as file:
        return media_type(file.read(HEAD)) is not None
    return False


def walk(folder: Path) -> Iterator[Path | OSError]:
    """Every file in order of name. Links to folders are not followed, as they may run in a circle."""
    try:
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
    except OSError as error:
        yield error
        return
    for entry in entries:
        if not entry.name.startswith(".") and entry.name.lower() not in LITTER:
            yield from walk(Path(entry)) if entry.is_dir(follow_symlinks=False) else [Path(entry)]


def read_folder(settings: BatchSettings, model: str) -> tuple[list[Job | Flaw], list[str]]:
    """The jobs, and the names of the files that are no pictures."""
    fields: Json = {"model": model}
    if settings.json_schema:
        fields["response_format"] = response_format(settings.json_schema)

    def name_of(path: Path) -> str:
        return os.fsencode(path.relative_to(settings.input).as_posix()).decode(errors="backslashreplace")

    def body(path: Path) -> Json:
        return chat_body(settings.prompt or "", [file_part(path, settings)], settings) | fields

    jobs: list[Job | Flaw] = []
    skipped = []
    for found in walk(settings.input):
        if isinstance(found, OSError):
            jobs.append(Flaw(None, name_of(Path(found.filename)), f"cannot list it: {found.strerror}"))
            continue
        # A pipe would block whoever reads it. A dead link is kept, to be reported.
        if (os.path.isfile(found) or not os.path.exists(found)) and is_picture(found):  # noqa: PTH110, PTH113
            jobs.append(Job(name_of(found), name_of(found), CHAT, partial(body, found)))
        else:
            skipped.append(name_of(found))
    return jobs, skipped
