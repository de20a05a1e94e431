"""Chooses the network interface for gloo, which otherwise listens on the address of the hostname."""

import ipaddress
import os
import socket
from collections.abc import Sequence
from contextlib import suppress

import psutil


def find_source_address(host: str) -> str | None:
    """Return this machine's address on the route to `host`, or None if that is loopback or there is no route."""
    with suppress(OSError):
        for family, _, _, _, destination in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
            with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(destination)  # for UDP this looks up the route, and sends nothing
                address = probe.getsockname()[0]
                return None if ipaddress.ip_address(address).is_loopback else address
    return None


def select_gloo_interface(peer_addresses: Sequence[str]) -> None:
    """Set `GLOO_SOCKET_IFNAME` to the interface that reaches `peer_addresses`, if gloo's default cannot.

    Debian and many containers resolve the hostname to loopback, which gloo would advertise to the other nodes.
    """
    if not peer_addresses or "GLOO_SOCKET_IFNAME" in os.environ or _is_hostname_reachable():
        return
    interfaces = {entry.address: name for name, entries in psutil.net_if_addrs().items() for entry in entries}
    for address in map(find_source_address, peer_addresses):
        if address in interfaces:
            os.environ["GLOO_SOCKET_IFNAME"] = interfaces[address]
            return


def _is_hostname_reachable() -> bool:
    """Return whether the address that gloo would choose, the hostname's first that can be bound, is not loopback."""
    with suppress(OSError):
        for family, _, _, _, address in socket.getaddrinfo(socket.gethostname(), 0, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family) as probe:
                probe.bind(address)
                return not ipaddress.ip_address(address[0]).is_loopback
    return False
