"""Refuses an address that something else on this node has."""

import ipaddress
import socket
import threading
from collections.abc import Collection, Mapping
from typing import NamedTuple

from pyroute2 import NetlinkError

from hardpoint.linux.netlink import Socket, link_at

_LOCAL = 2  # RTN_LOCAL


class Holder(NamedTuple):
    pod: str  # namespace/name
    addresses: Collection[str]  # without a prefix length


# By PCI address. Pods start side by side, each with the records as they were when it began.
_claimed: dict[str, Holder] = {}
_lock = threading.Lock()


def claim(port: str, wanted: Holder, recorded: Mapping[str, Holder]) -> None:
    """Raises ValueError. The claim lasts until `drop`."""
    with _lock:
        for other, holder in (*recorded.items(), *_claimed.items()):
            if other != port and (both := set(wanted.addresses).intersection(holder.addresses)):
                raise ValueError(f"{port} cannot have {min(both)}: port {other} of pod {holder.pod} has it")
        _claimed[port] = wanted


def drop(port: str) -> None:
    with _lock:
        _claimed.pop(port, None)


def check_node(node: Socket, port: str, addresses: Collection[str], own_index: int | None) -> None:
    """Raises ValueError. `own_index` is the port's link, while that is on the node."""
    for address in addresses:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        try:  # this is quick, where a node may have thousands of addresses to list
            if node.route("get", family=family, dst=address)[0]["type"] != _LOCAL:
                continue
        except NetlinkError:
            continue
        for entry in list(node.get_addr(family=family)):
            local = ipaddress.ip_address(entry.get("local") or entry.get("address"))
            if str(local) == address and entry["index"] != own_index:
                name = link_at(node, entry["index"]).name
                raise ValueError(f"{port} cannot have {address}: the node's interface {name} has it")
