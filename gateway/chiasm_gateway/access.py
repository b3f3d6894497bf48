"""Who a request comes from."""

import hashlib
import hmac
from collections.abc import Sequence

from chiasm_core.errors import SetupError, Unauthorized


def hashed(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


class ApiKeys:
    def __init__(self, entries: Sequence[str]) -> None:
        """Entries are NAME:KEY or KEY. Keys with one name are one tenant, which is how a key is rotated."""
        self.names: dict[bytes, str] = {}
        for entry in entries:
            name, key = entry.split(":", 1) if ":" in entry else (hashed(entry).hex()[:32], entry)
            if not (name and key) or hashed(key) in self.names:
                raise SetupError("Each --api-key must be NAME:KEY or KEY, and no key may be given twice.")
            self.names[hashed(key)] = name

    @property
    def tenants(self) -> int:
        return len(set(self.names.values())) or 1

    def tenant(self, authorization: str) -> str:
        if not self.names:
            return ""
        scheme, _, key = authorization.strip().partition(" ")
        shown = hashed(key.strip())
        matches = [name for known, name in self.names.items() if hmac.compare_digest(known, shown)]
        if scheme.lower() != "bearer" or not matches:
            raise Unauthorized("The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.")
        return matches[0]
