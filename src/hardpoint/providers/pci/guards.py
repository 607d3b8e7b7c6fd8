"""A quick way to rule out that the node uses a virtual function's interface."""

import array
import fcntl
import os
import re
import socket
import struct
from collections.abc import Collection

from hardpoint.linux.host import Host, with_recorded
from hardpoint.linux.pci import PciFunction
from hardpoint.linux.sysfs import names_in

_LIST_ADDRESSES = 0x8912  # SIOCGIFCONF
_ENTRY = struct.Struct("16s24x")  # an ifreq
_LINK_LOCAL = ("fe80", "ff0")


def idle(host: Host, functions: Collection[PciFunction]) -> set[str]:
    """The addresses of the virtual functions whose one interface has no address, route or link on top of it.

    Netlink takes milliseconds to say the same of each. It is still asked before every move.
    """
    routed = {line.partition("\t")[0] for line in (host.read("/proc/1/net/route") or "").splitlines()}
    for line in (host.read("/proc/1/net/ipv6_route") or "").splitlines():
        if not line.startswith(_LINK_LOCAL):
            routed.add(line.rpartition(" ")[2])
    routed.update(with_recorded(host, "interfaces-with-ipv4", dict.fromkeys(_with_ipv4_address(), "")))
    return {
        function.address
        for function in functions
        if function.parent
        and len(function.interface_names) == 1
        and function.interface_names[0] not in routed
        if _is_bare(names_in(host, f"{function.net_directory}/{function.interface_names[0]}"))
    }


def _is_bare(entries: list[str]) -> bool:
    return bool(entries) and "master" not in entries and "/upper_" not in "/".join(["", *entries])


def _with_ipv4_address() -> set[str]:
    """procfs shows no addresses, and only the main table's routes."""

    def ask(length: int, buffer: int) -> int:
        answer = fcntl.ioctl(asking, _LIST_ADDRESSES, struct.pack("iP", length, buffer))
        return int(struct.unpack("iP", answer)[0])

    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as asking:
        entries = array.array("B", bytes(ask(0, 0) + _ENTRY.size))
        length = ask(len(entries), entries.buffer_info()[0])
    return {os.fsdecode(re.split(b"[:\0]", label)[0]) for (label,) in _ENTRY.iter_unpack(entries[:length])}
