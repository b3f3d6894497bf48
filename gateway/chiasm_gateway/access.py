"""Who may use the gateway: the tenant behind an API key, and whose uploads a keyless server may show."""

import hashlib
import hmac
import ipaddress
import socket
from collections.abc import Sequence

import platformdirs

from chiasm_core.errors import SetupError, Unauthorized
from chiasm_core.settings import Api


def hashed(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def bearer_hash(authorization: str) -> bytes:
    """The hash of an Authorization header's bearer token. For another scheme, it matches no key."""
    scheme, _, key = authorization.strip().partition(" ")
    return hashed(key.strip()) if scheme.lower() == "bearer" else b""


def is_loopback(host: str) -> bool:
    try:
        return all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in socket.getaddrinfo(host, None))
    except socket.gaierror:
        return False


def files_url(settings: Api) -> str:
    """Where uploads are stored. A server that is open to the network does not see those of private ones."""
    is_private = settings.api_key or is_loopback(settings.host)
    folder = platformdirs.user_data_path("chiasm") / ("files" if is_private else "public-files")
    return settings.files_url or str(folder)


class ApiKeys:
    def __init__(self, entries: Sequence[str], operator_key: str | None = None) -> None:
        """Entries are NAME:KEY or KEY. Keys with one name are one tenant, which is how a key is rotated."""
        self.names: dict[bytes, str] = {}
        self.labels: dict[str, str] = {}  # by tenant, for logs and metrics, which must not show a key's hash
        for number, entry in enumerate(entries, 1):
            name, key = entry.split(":", 1) if ":" in entry else (hashed(entry).hex()[:32], entry)
            if not (name and key) or hashed(key) in self.names:
                raise SetupError("Each --api-key must be NAME:KEY or KEY, and no key may be given twice.")
            self.names[hashed(key)] = name
            self.labels[name] = name if ":" in entry else f"unnamed-{number}"
        self.operator = hashed(operator_key) if operator_key else None
        if self.operator in self.names or operator_key in entries:
            raise SetupError("--operator-key is also an --api-key. Give the operator a key of its own.")

    @property
    def tenants(self) -> int:
        return len(set(self.names.values())) or 1

    def is_operator(self, authorization: str) -> bool:
        return self.operator is not None and hmac.compare_digest(self.operator, bearer_hash(authorization))

    def tenant(self, authorization: str) -> str:
        if not self.names:
            return ""
        shown = bearer_hash(authorization)
        matches = [name for known, name in self.names.items() if hmac.compare_digest(known, shown)]
        if not matches:
            raise Unauthorized("The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.")
        return matches[0]
