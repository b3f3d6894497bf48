"""Keeps other sites' pages from using a server that has no API key through their visitors' browsers."""

import ipaddress
import socket
from contextlib import suppress
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from chiasm_core.errors import Forbidden
from chiasm_core.settings import Api
from chiasm_core.web.http import error_response

PROBE_PATHS = ("/health", "/ready", "/metrics")  # an API key does not guard these either
LOCAL_NAMES = ("localhost", "*.localhost", "host.docker.internal", "host.containers.internal")


def host_name(authority: str) -> str:
    """The name or address in `name:port`, in lower case, or "" if it is malformed."""
    with suppress(ValueError):
        return (urlsplit(f"//{authority}").hostname or "").removesuffix(".")
    return ""


def is_address(name: str) -> bool:
    with suppress(ValueError):
        return bool(ipaddress.ip_address(name))
    return False


class SiteGuard:
    """Refuses cross-site requests by their `Origin`, and DNS rebinding by its `Host`.

    A page that has rebound its own name to this server's address sends that name in both headers, so `Host`
    must be one that the operator controls. An IP address always is, since no DNS lookup led to it.
    """

    def __init__(self, app: ASGIApp, settings: Api) -> None:
        self.app = app
        self.origins = settings.allowed_origins
        self.proxy_names = [host_name(name) for name in settings.allowed_hosts]
        self.names = [*LOCAL_NAMES, socket.gethostname().lower(), settings.host.lower(), *self.proxy_names]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_guarded = scope["type"] == "http" and scope["path"] not in PROBE_PATHS
        refusal = self._refusal(Headers(scope=scope)) if is_guarded else None
        await (error_response(refusal) if refusal else self.app)(scope, receive, send)

    def _refusal(self, headers: Headers) -> Forbidden | None:
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        name = host_name(host)
        if not (is_address(name) or any(fnmatchcase(name, known) for known in self.names)):
            return Forbidden(
                f"This server has no API key, so it does not answer under the name {host[:200]!r}. "
                "Start it with --api-key, or with that name in --allowed-hosts."
            )
        if origin is not None and not self._allows(origin, host):
            return Forbidden(
                f"This server has no API key, so it does not answer pages of {origin[:200]!r}. "
                "Start it with that origin in --allowed-origins."
            )
        return None

    def _allows(self, origin: str, host: str) -> bool:
        """A proxy may rewrite `Host`, so the pages under a name in --allowed-hosts count as our own too."""
        authority = origin.partition("://")[2]
        is_own = bool(authority) and (authority == host or host_name(authority) in self.proxy_names)
        return is_own or origin in self.origins or "*" in self.origins
