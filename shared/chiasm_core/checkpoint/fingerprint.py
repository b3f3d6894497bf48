"""Hashes the files of a model in a local folder, which has no commit to identify it."""

import hashlib
import os
import time
from pathlib import Path

from filelock import FileLock

from chiasm_core.checkpoint.hub import DESCRIPTIONS, NESTED_DESCRIPTIONS
from chiasm_core.machine import cache_folder
from chiasm_core.protocol.keys import digest

CLOCK_TICK = 2  # seconds: two writes within one tick of a file system's clock get the same timestamp


def folder_fingerprint(folder: Path, without_weights: bool = False) -> str:
    patterns = [*DESCRIPTIONS, *NESTED_DESCRIPTIONS, *([] if without_weights else ["*.safetensors"])]
    files = [path for pattern in patterns for path in folder.glob(pattern)]
    return digest({str(path.relative_to(folder)): file_digest(path) for path in files})


def file_digest(path: Path) -> str:
    """The file's SHA-256, cached on disk until the file's size or timestamps change.

    Containers share that cache through CHIASM_DIGEST_CACHE. An entry ignores the file's device number, which
    differs from one mount of a volume to the next.
    """
    stat = path.stat()
    state = digest([stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
    memos = Path(os.environ.get("CHIASM_DIGEST_CACHE") or cache_folder() / "digests")
    memo = memos / digest(str(path.resolve()))
    with FileLock(memo.with_suffix(".lock")):
        known = memo.read_text().split() if memo.exists() else []
        if len(known) != 2 or known[0] != state:
            settled = abs(time.time() - stat.st_ctime) > CLOCK_TICK
            with path.open("rb") as file:
                known = [state, hashlib.file_digest(file, "sha256").hexdigest()]
            if settled:
                memo.write_text(" ".join(known))
    return known[1]
