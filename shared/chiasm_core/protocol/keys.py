"""Cache keys. They are cryptographic hashes, since a collision would show one user another's image."""

import hashlib
import json
from array import array
from collections.abc import Iterable, Sequence

from chiasm_core.protocol.messages import Span, Tile

# Part of every key: raise it when the same input would be preprocessed, encoded or stored differently.
CACHE_FORMAT = 3
BLOCK_TOKENS = 16


def digest(facts: object, data: bytes = b"") -> str:
    # JSON holds no raw newline, so the facts cannot run on into the data.
    hasher = hashlib.sha256(json.dumps([CACHE_FORMAT, facts], sort_keys=True).encode() + b"\n")
    hasher.update(data)
    return hasher.hexdigest()


def scope_key(fingerprint: str, tenant: str, salt: str) -> str:
    """Entries are shared only within a scope: one model, one API key, one `cache_salt`."""
    return digest(["scope", fingerprint, tenant, salt])


def adapted_scope(scope: str, adapter: str) -> str:
    """The scope of the entries that depend on a LoRA adapter."""
    return digest(["adapted", scope, adapter]) if adapter else scope


def manifest_key(scope: str, dtype: str, recipe: str, file_digest: str) -> str:
    """The key of the list of tiles that a file gives when it is preprocessed as `recipe` describes."""
    return digest(["manifest", scope, dtype, recipe, file_digest])


def tile_key(scope: str, dtype: str, tile: Tile) -> str:
    kind = "embeddings" if tile.is_embeddings else "tile"
    return digest([kind, scope, dtype, tile.width, tile.height], tile.pixels)


def uuid_key(tenant: str, salt: str, uuid: str) -> str:
    return digest(["uuid", tenant, salt, uuid])


def block_key(previous: bytes, tokens: Sequence[int], spans: Iterable[Span] = ()) -> bytes:
    marks = [
        (s.position, s.tile, s.first_embedding, s.count, s.bidirectional, s.grid, s.time, s.advance)
        for s in spans
    ]
    return hashlib.sha256(previous + array("i", tokens).tobytes() + repr(marks).encode()).digest()


def root_key(scope: str) -> bytes:
    """The parent key of a sequence's first block."""
    return hashlib.sha256(scope.encode()).digest()


def block_keys(scope: str, tokens: Sequence[int], spans: Iterable[Span]) -> list[bytes]:
    """A key for each full block of tokens. Each hashes its parent's, so equal keys mean equal prefixes."""
    touching: dict[int, list[Span]] = {}
    for span in spans:
        for block in range(span.position // BLOCK_TOKENS, (span.end - 1) // BLOCK_TOKENS + 1):
            touching.setdefault(block, []).append(span)
    keys = [root_key(scope)]
    for block in range(len(tokens) // BLOCK_TOKENS):
        start = block * BLOCK_TOKENS
        keys.append(block_key(keys[-1], tokens[start : start + BLOCK_TOKENS], touching.get(block, ())))
    return keys[1:]
