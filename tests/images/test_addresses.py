"""Which addresses count as public. Nothing here opens a socket."""

import pytest

from chiasm_core.errors import SetupError
from chiasm_gateway.media.sources.addresses import AllowedHosts

PUBLIC = "8.8.8.8 172.32.0.1 2606:4700::1111 ::ffff:8.8.8.8 64:ff9b::808:808 2002:808:808::1"
NOT_PUBLIC = """
    0.0.0.0 127.0.0.1 10.0.0.1 172.16.0.1 192.168.1.1 169.254.169.254 100.100.100.200 192.0.0.192 198.18.0.1
    168.63.129.16 224.0.0.1 255.255.255.255 :: ::1 fe80::1%eth0 fd00:ec2::254 fec0::1 ff0e::1 ::127.0.0.1
    ::ffff:10.0.0.1 ::ffff:0:a00:1 64:ff9b::a00:1 64:ff9b:: 64:ff9b:1::1 2002:7f00:1:: 2002:: 2001::1
"""


@pytest.mark.parametrize("address", (PUBLIC + NOT_PUBLIC).split())
def test_only_public_addresses_are_admitted_by_default(address):
    assert AllowedHosts([]).admits_address(address) == (address in PUBLIC.split())


def test_allowed_media_hosts_admit_only_their_own_addresses():
    allowed = AllowedHosts(["10.1.0.0/16", "192.168.0.7", "[fd00::1]", "images.test"])
    assert all(
        map(allowed.admits_address, ["10.1.2.3", "::ffff:10.1.2.3", "192.168.0.7", "fd00::1", "8.8.8.8"])
    )
    assert not any(map(allowed.admits_address, ["10.2.0.1", "192.168.0.8", "fd00::2"]))


@pytest.mark.parametrize("entry", ["http://images.test", "images.test:9000", "*.test", "10.0.0.0/33"])
def test_an_invalid_allowed_media_host_fails_at_startup(entry):
    with pytest.raises(SetupError, match="--allowed-media-hosts"):
        AllowedHosts([entry])
