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
