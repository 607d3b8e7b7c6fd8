"""What a virtual function depends on in its parent: a port, and the settings that are kept there."""

import enum
import errno
import os
import struct

from hardpoint.linux import netlink
from hardpoint.linux.host import poll, with_recorded
from hardpoint.linux.netdev import Interface
from hardpoint.linux.pci import PciFunction
from hardpoint.linux.sysfs import text_in

_ANY_LINK = bytes(16)  # An ifinfomsg that names no link, so that an attribute can.
_RTM_GETLINK, _RTM_SETLINK = 18, 19
_IFLA_ADDRESS, _IFLA_IFNAME, _IFLA_VFINFO_LIST, _IFLA_EXT_MASK, _IFLA_VF_INFO = 1, 3, 22, 29, 1
_WITH_VFS_WITHOUT_STATISTICS = struct.pack("I", 0b1001)
_FORCED = {1: "on", 2: "off"}


class VfAttribute(enum.IntEnum):
    """The kernel's IFLA_VF_*. Each value begins with the function's number."""

    MAC = 1
    VLAN = 2
    SPOOFCHK = 4
    LINK_STATE = 5
    RATE = 6
    TRUST = 9
    VLAN_LIST = 12


def read_vfs(parent_interface: str) -> dict[int, dict[int, bytes]]:
    """Each virtual function's attributes, by its number, which is cut off their values. Raises OSError."""
    reply = _request(_RTM_GETLINK, parent_interface, _IFLA_EXT_MASK, _WITH_VFS_WITHOUT_STATISTICS)
    listing = netlink.attributes(reply, len(_ANY_LINK)).get(_IFLA_VFINFO_LIST, b"")
    functions = {}
    for _, info in netlink.attribute_list(listing):
        attributes = netlink.attributes(info)
        # A function of which the driver would say nothing has no entry.
        number = netlink.number(attributes[VfAttribute.MAC])
        functions[number] = {kind: content[4:] for kind, content in attributes.items()}
    return functions


def write_vf(parent_interface: str, number: int, kind: VfAttribute, value: bytes) -> None:
    """Raises OSError."""
    info = netlink.attribute(_IFLA_VF_INFO, netlink.attribute(kind, struct.pack("I", number) + value))
    _request(_RTM_SETLINK, parent_interface, _IFLA_VFINFO_LIST, info)


def set_link_mac(interface: str, mac: bytes) -> None:
    """Raises OSError."""
    _request(_RTM_SETLINK, interface, _IFLA_ADDRESS, mac)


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
    return with_recorded(parent.host, f"forced-links/{port.name}", poll(parent.host, _read_forced, port.name))


def _read_forced(port: str) -> dict[str, str]:
    try:
        functions = read_vfs(port)
    except OSError as error:
        if error.errno != errno.ENODEV:  # Otherwise the port has just gone, or is another namespace's.
            raise
        functions = {}
    forced = {}
    for number, attributes in functions.items():
        (state,) = struct.unpack("I", attributes.get(VfAttribute.LINK_STATE, bytes(4)))
        if state in _FORCED:
            forced[str(number)] = _FORCED[state]
    return forced


def _request(kind: int, interface: str, attribute: int, content: bytes) -> bytes:
    name = netlink.attribute(_IFLA_IFNAME, os.fsencode(interface) + b"\0")
    return netlink.request(kind, _ANY_LINK + name + netlink.attribute(attribute, content))
