"""Parsing and writing addresses, and listening on them."""

import pytest

from sdcp.cluster.settings.addresses import Address, free_loopback_address, host_and_port
from sdcp.errors import UserError


@pytest.mark.parametrize(
    ("text", "host", "written"),
    [
        ("Router.example:9001", "router.example", "router.example:9001"),
        ("[::1]:9001", "::1", "[::1]:9001"),
        ("https://[fd00::2]/base", "fd00::2", "[fd00::2]:443"),
    ],
)
def test_an_address_is_read_from_a_setting_or_a_uri(text, host, written):
    assert (Address.parse(text).host, str(Address.parse(text))) == (host, written)


@pytest.mark.parametrize("text", ["host", ":80", "host:0", "host:80/path", "https://host:80"])
def test_a_setting_needs_a_host_and_a_port_and_nothing_else(text):
    with pytest.raises(ValueError, match="looks like host:port"):
        host_and_port(text)


def test_a_port_that_is_taken_is_named_with_advice():
    address = free_loopback_address()
    words = f"^Cannot listen on {address}: Address already in use. Free the port, or wait.$"
    with address.listen(), pytest.raises(UserError, match=words):
        address.check_free("wait")


def test_no_outgoing_connection_can_take_a_free_port_before_its_server_listens():
    """By default, Linux gives outgoing connections the ports from 32768."""
    assert all(free_loopback_address().port < 32768 for _ in range(20))
