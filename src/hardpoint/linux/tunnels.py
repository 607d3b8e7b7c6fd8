"""The tunnels of this thread's network namespace: tunnel links, WireGuard's peers and IPsec's policies.

The kernel shows the last two only to a process with CAP_NET_ADMIN.
"""

import errno
import socket
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hardpoint.linux import netlink, routing
from hardpoint.linux.netlink import attribute, attribute_list, attributes
from hardpoint.linux.virtual_links import VirtualLink, links_of_kind

# By kind of link: the attributes that may have its local address, and those for its remote one.
_ENDS = {
    "vxlan": ((4, 17), (2, 16)),
    "geneve": ((), (2, 7)),
    **dict.fromkeys(("gre", "gretap", "ip6gre", "ip6gretap"), ((6,), (7,))),
    **dict.fromkeys(("ipip", "sit", "ip6tnl"), ((2,), (3,))),
}

_GET_NEIGHBOURS, _NDA_DST, _NDA_IFINDEX = 30, 1, 8
_NEIGHBOUR = struct.Struct("B3xi4x")  # ndmsg: a family and a link
_FORWARDING_QUESTION = struct.Struct("B3xi8x")  # ifinfomsg, which is how the kernel takes a choice of link

_GENERIC_HEADER = struct.Struct("BBxx")  # genlmsghdr: a command and a version
_CONTROLLER, _GET_FAMILY, _FAMILY_ID, _FAMILY_NAME = 16, 3, 1, 2
_WG_GET_DEVICE, _WGDEVICE_IFINDEX, _WGDEVICE_FWMARK, _WGDEVICE_PEERS, _WGPEER_ENDPOINT = 0, 1, 7, 8, 4

_GET_POLICY, _XFRMA_TMPL, _OUTBOUND = 0x15, 5, 1
_POLICY = struct.Struct("16s16s8xH118xB7x")  # xfrm_userpolicy_info: destination, source, family, direction
_TEMPLATE = struct.Struct("16s8xH2x16s20x")  # xfrm_user_tmpl: destination, family, source

# The process may not ask, the kernel has no such thing, or the link has just gone.
_NOTHING_TO_SEE = (errno.EPERM, errno.EPROTONOSUPPORT, errno.ENODEV)


class Tunnel(NamedTuple):
    title: str  # such as "tunnel vx0"
    local: bytes  # Either address is empty if the tunnel has no fixed one.
    remote: bytes
    mark: int = 0  # on what it sends, for routing rules
    link: int = 0  # the one that it is bound to, if any


def tunnels() -> Iterator[Tunnel]:
    """Those that are up, and that send from this namespace."""
    for kind in _ENDS:
        for link in _active(kind):
            yield from _ends_of(link)
    for link in _active("wireguard"):
        yield from _if_visible(_wireguard_peers(link))
    yield from _if_visible(_ipsec_policies())


def _active(kind: str) -> list[VirtualLink]:
    return [link for link in links_of_kind(kind) if link.up and link.lower_namespace is None]


def _ends_of(link: VirtualLink) -> Iterator[Tunnel]:
    settings = attributes(link.settings)
    local, remote = (_fixed_address(settings, kinds) for kinds in _ENDS[link.kind])
    tunnel = Tunnel(f"tunnel {link.name}", local, remote, link=link.lower)
    yield tunnel
    if link.kind == "vxlan" and not link.lower:
        yield from _if_visible(_forwarding_entries(link, tunnel))


def _forwarding_entries(link: VirtualLink, tunnel: Tunnel) -> Iterator[Tunnel]:
    """A VXLAN link may have its remote ends only in `bridge fdb`."""
    question = _FORWARDING_QUESTION.pack(socket.AF_BRIDGE, link.ifindex)
    for body in netlink.dump(_GET_NEIGHBOURS, question):
        _, owner = _NEIGHBOUR.unpack_from(body)
        entry = attributes(body, _NEIGHBOUR.size)
        if owner == link.ifindex and _NDA_DST in entry:
            bound = netlink.number(entry[_NDA_IFINDEX]) if _NDA_IFINDEX in entry else 0
            yield tunnel._replace(remote=entry[_NDA_DST], link=bound)


def _fixed_address(settings: dict[int, bytes], kinds: Sequence[int]) -> bytes:
    """An address of zeros means any."""
    return next((settings[kind] for kind in kinds if any(settings.get(kind, b""))), b"")


def _if_visible(found: Iterator[Tunnel]) -> Iterator[Tunnel]:
    try:
        yield from dict.fromkeys(found)
    except OSError as error:
        if error.errno not in _NOTHING_TO_SEE:
            raise


def _wireguard_peers(link: VirtualLink) -> Iterator[Tunnel]:
    """A peer that roams has the address from which it was last heard."""
    question = _GENERIC_HEADER.pack(_WG_GET_DEVICE, 1)
    question += attribute(_WGDEVICE_IFINDEX, struct.pack("I", link.ifindex))
    mark = 0
    for body in netlink.dump(_generic_family(link.kind), question, netlink.GENERIC):
        device = attributes(body, _GENERIC_HEADER.size)
        if _WGDEVICE_FWMARK in device:  # Only the first part of a long answer has it.
            mark = netlink.number(device[_WGDEVICE_FWMARK])
        for _, peer in attribute_list(device.get(_WGDEVICE_PEERS, b"")):
            endpoint = attributes(peer).get(_WGPEER_ENDPOINT)
            if endpoint:
                yield Tunnel(f"tunnel {link.name}", b"", _in_sockaddr(endpoint), mark)


def _generic_family(name: str) -> int:
    question = _GENERIC_HEADER.pack(_GET_FAMILY, 1) + attribute(_FAMILY_NAME, f"{name}\0".encode())
    answer = netlink.request(_CONTROLLER, question, protocol=netlink.GENERIC)
    return int(struct.unpack("H", attributes(answer, _GENERIC_HEADER.size)[_FAMILY_ID])[0])


def _in_sockaddr(sockaddr: bytes) -> bytes:
    (family,) = struct.unpack_from("H", sockaddr)
    return sockaddr[4:8] if family == socket.AF_INET else sockaddr[8:24]


def _ipsec_policies() -> Iterator[Tunnel]:
    """Unlike an association, a policy holds no key, and is there also while the tunnel idles."""
    for body in netlink.dump(_GET_POLICY, b"", netlink.XFRM):
        destination, source, family, direction = _POLICY.unpack_from(body)
        if direction != _OUTBOUND:
            continue
        templates = attributes(body, _POLICY.size).get(_XFRMA_TMPL, b"")
        for remote, outer_family, local in _TEMPLATE.iter_unpack(templates):
            if any(remote):
                yield _ipsec(outer_family, local, remote)
            else:  # In transport mode, a packet keeps its own addresses.
                yield _ipsec(family, source, destination)


def _ipsec(family: int, *ends: bytes) -> Tunnel:
    size = 4 if family == socket.AF_INET else 16
    local, remote = (address[:size] if any(address) else b"" for address in ends)
    return Tunnel(f"IPsec to {routing.as_text(remote)}" if remote else "IPsec", local, remote)
