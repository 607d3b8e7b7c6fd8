"""What a virtual function depends on in its parent: a port, and the settings that the parent keeps for it.

Those settings are only to be had over netlink. pyroute2 takes a third of a millisecond to decode each
function's, and a scan reads a thousand, so this module speaks the few messages itself.
"""

import enum
import errno
import os
import socket
import struct
from collections.abc import Iterator

from hardpoint.linux.host import with_recorded
from hardpoint.linux.netdev import Interface
from hardpoint.linux.pci import PciFunction
from hardpoint.linux.sysfs import text_in

_MESSAGE = struct.Struct("IHHII")  # nlmsghdr
_LINK = struct.Struct("16x")  # An ifinfomsg that names no link, so that an attribute can.
_ATTRIBUTE = struct.Struct("HH")  # nlattr
_NLMSG_ERROR, _RTM_GETLINK, _RTM_SETLINK = 2, 18, 19
_NLM_F_REQUEST, _NLM_F_ACK = 1, 4
_IFLA_IFNAME, _IFLA_VFINFO_LIST, _IFLA_EXT_MASK, _IFLA_VF_INFO = 3, 22, 29, 1
_WITH_VFS_WITHOUT_STATISTICS = 0b1001
_TYPE_BITS = 0x3FFF
_LARGEST_REPLY = 2**17
_FORCED = {1: "on", 2: "off"}


class VfAttribute(enum.IntEnum):
    """The kernel's IFLA_VF_*. Each value begins with the function's number."""

    MAC = 1
    VLAN = 2
    SPOOFCHK = 4
    LINK_STATE = 5
    RATE = 6
    TRUST = 9


def read_vfs(parent_interface: str) -> dict[int, dict[int, bytes]]:
    """Each virtual function's attributes, by its number, which is cut off their values. Raises OSError."""
    mask = _attribute(_IFLA_EXT_MASK, struct.pack("I", _WITH_VFS_WITHOUT_STATISTICS))
    reply = _request(_RTM_GETLINK, 0, parent_interface, mask)
    listing = dict(_attributes(reply[_LINK.size :])).get(_IFLA_VFINFO_LIST, b"")
    return {
        number: {kind: value[4:] for kind, value in _attributes(info)}
        for number, (_, info) in enumerate(_attributes(listing))
    }


def write_vf(parent_interface: str, number: int, kind: VfAttribute, value: bytes) -> None:
    """Raises OSError."""
    info = _attribute(_IFLA_VF_INFO, _attribute(kind, struct.pack("I", number) + value))
    _request(_RTM_SETLINK, _NLM_F_ACK, parent_interface, _attribute(_IFLA_VFINFO_LIST, info))


def ports_of(function: PciFunction) -> list[Interface]:
    """The parent's ports that a virtual function may be on. That is one, unless the driver does not say."""
    parent = function.parent
    ports = list(parent.ports) if parent else []
    if parent is None or len(ports) < 2 or not function.interface_names:
        return ports
    own = function.interface_names[0]
    port_id = text_in(function.host, function.net_directory, f"{own}/phys_port_id")
    dev_port = text_in(function.host, function.net_directory, f"{own}/dev_port")
    for file, value in (("phys_port_id", port_id), ("dev_port", dev_port)):
        # A function that has one port calls it 0, whichever of its parent's it is.
        if value in ("", "0"):
            continue
        same = [
            port
            for port in ports
            if text_in(parent.host, parent.net_directory, f"{port.name}/{file}") == value
        ]
        if same:
            return same
    return ports


class ParentLinks:
    """Judges virtual functions' links, for one scan. Each parent's port is asked about once."""

    def __init__(self) -> None:
        self._states: dict[str, tuple[str, dict[str, str]]] = {}

    def problem(self, function: PciFunction) -> str:
        """Why a virtual function has no link through its parent. It is empty for any other function."""
        if function.parent is None:
            return ""
        problems = []
        for port in ports_of(function):
            if port.name not in self._states:
                self._states[port.name] = _port_fault(function.parent, port), _forced(function.parent, port)
            fault, forced = self._states[port.name]
            state = forced.get(str(function.vf_number))
            if state == "off":
                remedy = f"run `ip link set {port.name} vf {function.vf_number} state auto`"
                return f"the link of {function.address} is forced off: {remedy}"
            # A link that is forced on needs no cable, since it joins the card's functions to each other.
            if state == "on" or not fault:
                return ""
            problems.append(f"the parent of {function.address}, {port.name}, {fault}")
        return problems[0] if problems else ""


def _port_fault(parent: PciFunction, port: Interface) -> str:
    flags = parent.host.read_int(f"{parent.net_directory}/{port.name}/flags")
    if flags is not None and not flags & 1:
        return f"is down: run `ip link set {port.name} up`, at each boot"
    return "has no carrier: check the cable and the switch" if port.no_carrier else ""


def _forced(parent: PciFunction, port: Interface) -> dict[str, str]:
    """Whether a virtual function's link is forced on or off, by its number. Others follow the port."""
    try:
        functions = read_vfs(port.name)
    except OSError as error:
        if error.errno != errno.ENODEV:  # Otherwise the port has just gone, or is another namespace's.
            raise
        functions = {}
    forced = {}
    for number, attributes in functions.items():
        (state,) = struct.unpack("I", attributes.get(VfAttribute.LINK_STATE, bytes(4)))
        if state in _FORCED:
            forced[str(number)] = _FORCED[state]
    return with_recorded(parent.host, f"forced-links/{port.name}", forced)


def _request(kind: int, flags: int, interface: str, attributes: bytes) -> bytes:
    body = _LINK.pack() + _attribute(_IFLA_IFNAME, os.fsencode(interface) + b"\0") + attributes
    header = _MESSAGE.pack(_MESSAGE.size + len(body), kind, _NLM_F_REQUEST | flags, 1, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(header + body)
        reply = kernel.recv(_LARGEST_REPLY)
    if _MESSAGE.unpack_from(reply)[1] == _NLMSG_ERROR:
        (code,) = struct.unpack_from("i", reply, _MESSAGE.size)
        if code:
            raise OSError(-code, os.strerror(-code))
    return reply[_MESSAGE.size :]


def _attribute(kind: int, value: bytes) -> bytes:
    return _ATTRIBUTE.pack(_ATTRIBUTE.size + len(value), kind) + value + bytes(-len(value) % 4)


def _attributes(data: bytes) -> Iterator[tuple[int, bytes]]:
    start = 0
    while start + _ATTRIBUTE.size <= len(data):
        length, kind = _ATTRIBUTE.unpack_from(data, start)
        if length < _ATTRIBUTE.size:
            return
        yield kind & _TYPE_BITS, data[start + _ATTRIBUTE.size : start + length]
        start += (length + 3) & ~3
