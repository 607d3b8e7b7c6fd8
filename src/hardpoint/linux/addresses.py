"""IP addresses as text, such as those that a node must keep or reach: its own, and the API server's."""

import contextlib
import ipaddress
import os
from collections.abc import Iterable


def ip_addresses(candidates: Iterable[str]) -> list[str]:
    """In canonical form. Host names and empty text are left out."""
    addresses = []
    for text in candidates:
        with contextlib.suppress(ValueError):
            addresses.append(str(ipaddress.ip_address(text.strip())))
    return addresses


def is_loopback(host: str) -> bool:
    """`host` is an address or a name."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def addresses_in_environment() -> list[str]:
    names = ("NODE_IP", "KUBERNETES_SERVICE_HOST")
    return ip_addresses(text for name in names for text in os.environ.get(name, "").split(","))
