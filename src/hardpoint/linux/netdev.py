"""Network interfaces, from sysfs and from the kernel itself."""

import errno
import fcntl
import os
import re
import socket
import struct
from typing import NamedTuple

from hardpoint.linux.host import Host
from hardpoint.linux.sysfs import link_target

_GET_FLAGS, _GET_MAC = 0x8913, 0x8927
_RUNNING = 0x40


class Interface(NamedTuple):
    name: str
    mac: str = ""
    speed: int = 0  # Mb/s; 0 if unknown
    no_carrier: bool = False  # false for one that is set down, which says nothing of its cable
    master: str = ""  # its bond or bridge
    uppers: tuple[str, ...] = ()  # the interfaces that are built on it
    dev_port: int = 0  # tells apart the interfaces of one PCI function, if the driver sets it


def read_interface(host: Host, name: str, directory: str = "/sys/class/net") -> Interface:
    at = f"{directory}/{name}"
    entries = host.listdir(at)
    return Interface(
        name,
        host.read(f"{at}/address") or "",
        max(host.read_int(f"{at}/speed") or 0, 0),
        bool((host.read_int(f"{at}/flags") or 0) & 1) and host.read_int(f"{at}/carrier") == 0,
        (link_target(host, f"{at}/master") or "a bond or bridge") if "master" in entries else "",
        tuple(entry.removeprefix("upper_") for entry in entries if entry.startswith("upper_")),
        host.read_int(f"{at}/dev_port") or 0,
    )


def spare_name(driver: str, pci_address: str) -> str:
    """For an interface whose own name is taken."""
    return driver[:3] + re.sub(r"^0000|\W", "", pci_address)[-12:]


def mac_of(name: str) -> str:
    """Of a link in this thread's network namespace; empty if there is none. It is cheap to poll."""
    answer = _ask(name, _GET_MAC)
    return answer[2:8].hex(":") if answer else ""


def has_carrier(name: str) -> bool:
    """Likewise. False too for a link that is set down or gone."""
    answer = _ask(name, _GET_FLAGS)
    return bool(answer and struct.unpack_from("H", answer)[0] & _RUNNING)


def _ask(name: str, request: int) -> bytes:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as any_socket:
        try:
            return fcntl.ioctl(any_socket, request, struct.pack("16s24x", os.fsencode(name)))[16:]
        except OSError as error:
            if error.errno != errno.ENODEV:
                raise
            return b""
