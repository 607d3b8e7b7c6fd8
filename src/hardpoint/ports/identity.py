"""Proves that a link is the recorded one.

Nothing proves it alone. A PCI function may have several interfaces. A pod can change a name and a MAC, and on
a virtual function the permanent MAC may follow. A move may change the index. A rebind makes a new link.
"""

from collections.abc import Sequence

from hardpoint.linux.host import Host
from hardpoint.linux.netdev import Interface
from hardpoint.linux.pci import (
    DEVICES,
    PciFunction,
    has_interface_away,
    may_have_interface,
    net_directory,
    pci_function,
)
from hardpoint.ports.links import Link, Socket, link_of
from hardpoint.ports.record import Origin, PortRecord, SavedChild, SavedLink


def origin_of(host: Host, node: Socket, function: PciFunction, link: Link) -> Origin:
    (own,) = (interface for interface in function.interfaces if interface.name == link.name)
    others = [link_of(node, interface) for interface in function.interfaces if interface != own]
    return Origin(
        binding=_binding(host, function.address),
        alone=not others and not has_interface_away(host, function),
        dev_port=own.dev_port,
        port_name=link.port_name,
        others=tuple(other.ifindex for other in others if other),
    )


def in_pod(links: Sequence[Link], saved: PortRecord) -> Link | None:
    """Among the links of its pod."""
    if isinstance(saved, SavedChild):
        return next((link for link in links if (link.ifindex, link.kind) == (saved.index, saved.kind)), None)
    possible = [link for link in links if _may_be(link, saved)]
    link = _by_mac(possible, saved)
    if link:
        return link
    if not saved.pci_address or len(possible) != 1:
        return None
    (only,) = possible
    return only if saved.origin.alone or only.ifindex == saved.index else None


def on_node(host: Host, node: Socket, address: str, saved: SavedLink) -> Link | None:
    """Among the interfaces of the PCI function at `address`."""
    function = pci_function(host, address)
    if function is None:
        return None
    shown = [(interface, link_of(node, interface)) for interface in function.interfaces]
    return among(
        [(interface, link) for interface, link in shown if link],
        saved,
        sole=len(function.interfaces) == 1 and not has_interface_away(host, function),
        virtual=bool(function.physfn),
        binding=_binding(host, address),
    )


def among(
    links: Sequence[tuple[Interface, Link]], saved: SavedLink, sole: bool, virtual: bool, binding: int
) -> Link | None:
    """`links` are what the node sees of one function. `sole`: it has one interface, in all namespaces."""
    origin = saved.origin
    possible = [
        link
        for interface, link in links
        if _may_be(link, saved) and origin.dev_port in (None, interface.dev_port)
        if link.ifindex not in origin.others
    ]
    link = _by_mac(possible, saved)
    if link:
        return link
    if len(possible) != 1 or possible[0].kind:
        return None
    (only,) = possible
    # A card that is bound anew with another permanent MAC is another card. A virtual function is not.
    is_same_function = virtual or binding == origin.binding
    return only if only.ifindex == saved.index or (sole and origin.alone and is_same_function) else None


def is_rebound(host: Host, address: str, saved: SavedLink) -> bool:
    """Whether the driver has let go of the function since, which destroys its links in every namespace."""
    return saved.origin.binding not in (None, _binding(host, address))


def has_new_mac(host: Host, address: str, saved: SavedLink, link: Link) -> bool:
    """One that the node gave it through the physical function, and that is not to be undone."""
    return is_rebound(host, address, saved) and link.permanent_mac != saved.permanent_mac


def is_destroyed(host: Host, address: str, saved: SavedLink) -> bool:
    function = pci_function(host, address)
    if function is None:
        return bool(host.listdir(DEVICES))  # otherwise this is not the node's sysfs
    return not may_have_interface(function.driver) or is_rebound(host, address, saved)


def _binding(host: Host, address: str) -> int:
    """The kernel makes this directory with the function's first interface, and removes it with the last."""
    directory = host.stat(net_directory(host, address))
    return directory.st_ino if directory else 0


def _may_be(link: Link, saved: SavedLink) -> bool:
    return saved.origin.port_name in (None, link.port_name) and saved.pci_address in ("", link.pci_address)


def _by_mac(links: Sequence[Link], saved: SavedLink) -> Link | None:
    if saved.permanent_mac:
        alike = [link for link in links if link.permanent_mac == saved.permanent_mac]
    else:
        alike = [link for link in links if link.mac == saved.mac and not link.permanent_mac]
    # A VLAN shares its parent's MAC, but not its index, which a move keeps if it can.
    return min(alike, key=lambda link: (link.ifindex != saved.index, link.ifindex), default=None)
