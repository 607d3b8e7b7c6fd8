"""Which functions the node cannot do without, beyond its ports."""

import array
import fcntl
import os
import re
import socket
import struct
from collections.abc import Collection, Iterator
from functools import cached_property

from hardpoint.linux.host import Host, with_recorded
from hardpoint.linux.pci import PciFunction, pci_address
from hardpoint.linux.sysfs import names_in

_BLOCK = "/sys/class/block"
_LIST_ADDRESSES = 0x8912  # SIOCGIFCONF
_ENTRY = struct.Struct("16s24x")  # an ifreq
_LINK_LOCAL = ("fe80", "ff0")


class Guards:
    """For one scan."""

    def __init__(self, host: Host) -> None:
        self._host = host

    def refusal(self, function: PciFunction) -> str:
        """Completes a sentence that starts with the function."""
        if function.parent and function.is_network:
            return ""
        if disk := self._disks.get(function.address):
            return f"holds {disk}"
        console = function.read("boot_vga") == "1" or function.address in self._consoles
        return "holds the boot console" if console else ""

    @cached_property
    def _consoles(self) -> set[str]:
        names = (self._host.read("/sys/class/tty/console/active") or "").split()
        return {pci_address(self._host.resolve(f"/sys/class/tty/{name}") or "") for name in names}

    @cached_property
    def _disks(self) -> dict[str, str]:
        """By the address of each function on the way to one, such as a RAID or VMD controller."""
        host, found = self._host, dict[str, str]()
        mounts = [line.split() for line in (host.read("/proc/1/mountinfo") or "").splitlines()]
        numbers = {each[2] for each in mounts if len(each) > 2}
        # btrfs reports numbers of its own.
        sources = {each[-2] for each in mounts if len(each) > 2 and each[-2].startswith("/dev/")}
        mounted = {(host.resolve(path) or path).rpartition("/")[2] for path in sources}
        swaps = {line.partition(" ")[0] for line in (host.read("/proc/swaps") or "").splitlines()}
        for name in host.listdir(_BLOCK):
            if name in mounted or host.read(f"{_BLOCK}/{name}/dev") in numbers:
                use = f"a mounted disk, {name}"
            elif f"/dev/{name}" in swaps or host.listdir(f"{_BLOCK}/{name}/holders"):
                use = f"a disk that is in use, {name}"
            else:
                continue
            found = {step: use for home in self._homes(name) for step in home.split("/")} | found
        return found

    def _homes(self, disk: str) -> Iterator[str]:
        yield (home := self._host.resolve(f"{_BLOCK}/{disk}") or "")
        if "/nvme-subsystem/" in home:  # with multipath, the controllers are links beside the disk
            subsystem = "/".join(home.split("/")[:6])
            yield from (self._host.resolve(each) or "" for each in self._host.glob(f"{subsystem}/nvme*"))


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
