"""Decides which hosts and addresses media may be downloaded from."""

import re
from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

from yarl import URL

from chiasm_core.errors import SetupError

GLOBAL_UNICAST = IPv6Network("2000::/3")
NAT64 = IPv6Network("64:ff9b::/96")
# `is_global` passes these, in some versions of Python or in all. The last is Azure's host agent.
NOT_PUBLIC = [ip_network(text) for text in ("192.0.0.0/24", "192.88.99.0/24", "3fff::/20", "168.63.129.16")]


def is_public(address: IPv4Address | IPv6Address) -> bool:
    if isinstance(address, IPv6Address):
        embedded = IPv4Address(address.packed[12:]) if address in NAT64 else None
        if embedded := embedded or address.ipv4_mapped or address.sixtofour:
            return is_public(embedded)
        if address not in GLOBAL_UNICAST:
            return False
    return address.is_global and not address.is_multicast and not any(address in net for net in NOT_PUBLIC)


class AllowedHosts:
    """The public addresses, and the entries of --allowed-media-hosts."""

    def __init__(self, entries: Iterable[str]) -> None:
        self.names: set[str] = set()
        self.networks: list[IPv4Network | IPv6Network] = []
        for entry in entries:
            try:
                self.networks.append(ip_network(entry.strip("[]"), strict=False))
            except ValueError:
                if not re.fullmatch(r"[\w-]{1,63}(\.[\w-]{1,63})*\.?", entry):
                    raise SetupError(
                        f"--allowed-media-hosts: {entry!r} is not a host name, an address or a network. "
                        "Give no scheme, port or wildcard."
                    ) from None
                self.names.add(name_of(URL.build(scheme="http", host=entry)))

    def admits_name(self, url: URL) -> bool:
        return name_of(url) in self.names

    def admits_address(self, text: str) -> bool:
        address = ip_address(text)
        if isinstance(address, IPv6Address):
            address = address.ipv4_mapped or address
        return is_public(address) or any(address in network for network in self.networks)


def name_of(url: URL) -> str:
    return (url.raw_host or "").lower().rstrip(".")
