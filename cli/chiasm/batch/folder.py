"""Finds the pictures, PDFs and videos in a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from chiasm.questions import PICTURE_SUFFIXES, TRANSPORT_SUFFIXES, VIDEO_SUFFIXES, media_type_at

# What file managers, archivers and network drives leave behind, besides names that start with a dot.
LITTER = {"__macosx", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}


def is_media(path: Path) -> bool:
    """By its name, so that a broken one or a dead link is reported, or else by its first bytes."""
    if os.path.exists(path) and not os.path.isfile(path):  # noqa: PTH110, PTH113
        return False  # a pipe would block whoever reads it
    suffix = path.suffix.lower()
    if suffix in (".json", ".jsonl"):  # a request may quote the bytes that a PDF is known by
        return False
    return (
        suffix in {".pdf", *PICTURE_SUFFIXES, *VIDEO_SUFFIXES} - TRANSPORT_SUFFIXES
        or media_type_at(path) is not None
    )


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
