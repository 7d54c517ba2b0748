"""The network interface for gloo, which listens at the address of this machine's own name."""

import ipaddress
import socket

import psutil

from ckptlaunch.launch.nodes import Node, is_loopback


def interface_for_gloo(node: Node) -> str | None:
    """The one that leads to node 0, where other nodes could not reach gloo's own choice. None leaves it to gloo.

    Debian and many containers give a machine's name a loopback address.
    """
    own = _address_of(socket.gethostname())
    if own is not None and not own.is_loopback:
        return None
    networks = _outward_networks()
    main = _address_of(node.address)
    if main is not None and (shared := [name for name, network in networks if main in network]):
        return shared[0]
    names = {name for name, _ in networks}
    return names.pop() if len(names) == 1 else None


def _address_of(host: str) -> ipaddress.IPv4Address | None:
    try:
        return ipaddress.IPv4Address(socket.gethostbyname(host))
    except (OSError, UnicodeError):
        return None


def _outward_networks() -> list[tuple[str, ipaddress.IPv4Network]]:
    return [
        (name, ipaddress.IPv4Network(f"{entry.address}/{entry.netmask or 32}", strict=False))
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and not is_loopback(entry.address)
    ]
