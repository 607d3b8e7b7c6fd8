"""The addresses, routes, virtual links and connections of this thread's network namespace.

Links go by their index.
"""

import contextlib
import functools
import itertools
import socket
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hardpoint.linux import netlink

_GET_LINK, _GET_ADDRESS, _GET_ROUTE, _GET_SOCKETS, _GET_NAMESPACE_ID = 18, 22, 26, 20, 90
_FAMILIES = (socket.AF_INET, socket.AF_INET6)

_ADDRESS = struct.Struct("BBBBI")  # ifaddrmsg
_IFA_ADDRESS, _IFA_LOCAL = 1, 2

_ROUTE = struct.Struct("8BI")  # rtmsg
_NEXT_HOP = struct.Struct("HBBI")  # rtnexthop
_RTA_DST, _RTA_SRC, _RTA_OIF, _RTA_GATEWAY, _RTA_PREFSRC, _RTA_MULTIPATH = 1, 2, 4, 5, 7, 9
_RTA_MARK, _RTA_ENCAP_TYPE, _RTA_NH_ID = 16, 21, 30
UNICAST, MULTICAST = 1, 5
_BY_THE_KERNEL = 2

_LINK = struct.Struct("BxHiII")  # ifinfomsg
_IFF_UP = 1
_IFLA_IFNAME, _IFLA_LINK, _IFLA_LINKINFO, _IFLA_LINK_NETNSID, _IFLA_TARGET_NETNSID = 3, 5, 18, 37, 46
_INFO_KIND, _INFO_DATA = 1, 2
_PAIRED_KINDS = ("veth", "netkit", "vxcan")  # These name their peers as their lower links.
_VXLAN_LINK = 3

_GET_NEXT_HOP_OBJECT = 106
_NEXT_HOP_OBJECT = bytes(8)  # nhmsg
_NHA_ID, _NHA_GROUP, _NHA_OIF, _NHA_GATEWAY = 1, 2, 5, 6
_GROUP_MEMBER = struct.Struct("I4x")  # nexthop_grp

_ANY_FAMILY = bytes(4)  # rtgenmsg
_NETNSA_NSID, _NETNSA_FD = 1, 3

_ESTABLISHED = 1 << 1  # A UDP socket is so once it is connected.
_UNCONNECTED = 1 << 7
_DHCP_CLIENT_PORTS = (68, 546)
_PTP_EVENT_PORT = 319
_FILTER = 1  # INET_DIAG_REQ_BYTECODE
_JUMP, _IF_SOURCE, _IF_DESTINATION = 1, 7, 8
_INSTRUCTION = struct.Struct("BBH")  # its code, and how far to skip if it holds and if it does not
_PREFIXES_IN_A_FILTER = 1000  # one must fit into an attribute of 64 KiB
_IPV4_IN_IPV6 = bytes(10) + b"\xff\xff"


class Prefix(NamedTuple):
    address: bytes
    length: int

    def __str__(self) -> str:
        return f"{as_text(self.address)}/{self.length}"


LINK_LOCAL = Prefix(b"\xfe\x80" + bytes(14), 10)


class KernelRoute(NamedTuple):
    destination: Prefix
    links: list[int]  # several for a multipath route
    is_exotic: bool  # it has `nhid`, `encap` or `from`
    source: bytes  # its `src`, or empty
    gateways: list[bytes]


class _Hop(NamedTuple):
    link: int
    gateway: bytes  # empty if there is none


class Connection(NamedTuple):
    source: bytes
    destination: bytes
    bound_link: int  # 0 if it is bound to none


class VirtualLink(NamedTuple):
    ifindex: int
    name: str
    kind: str
    up: bool
    settings: bytes  # the attributes of its kind
    lower: int  # the link that it is built on, or 0
    lower_namespace: int | None  # the ID of the namespace that it sends from, if that is not its own


def as_text(address: bytes) -> str:
    return socket.inet_ntop(_family_of(address), address)


def as_bytes(address: str) -> bytes:
    return socket.inet_pton(socket.AF_INET6 if ":" in address else socket.AF_INET, address.partition("%")[0])


def addresses() -> Iterator[tuple[bytes, int]]:
    """Each address with its link."""
    for body in netlink.dump(_GET_ADDRESS, bytes(_ADDRESS.size)):
        family, _, _, _, link = _ADDRESS.unpack_from(body)
        if family in _FAMILIES:
            found = netlink.attributes(body, _ADDRESS.size)
            yield found.get(_IFA_LOCAL) or found[_IFA_ADDRESS], link


def routes() -> Iterator[KernelRoute]:
    """Of every table, except the two that IPv6 gives to each link that is up."""
    objects = functools.cache(_next_hop_objects)
    for body in netlink.dump(_GET_ROUTE, bytes(_ROUTE.size)):
        family, length, source_length, _, _, protocol, _, kind, _ = _ROUTE.unpack_from(body)
        if family not in _FAMILIES or kind not in (UNICAST, MULTICAST):
            continue
        found = netlink.attributes(body, _ROUTE.size)
        destination = found.get(_RTA_DST) or bytes(4 if family == socket.AF_INET else 16)
        is_automatic = family == socket.AF_INET6 and protocol == _BY_THE_KERNEL
        if is_automatic and destination.startswith((b"\xfe\x80", b"\xff")):
            continue
        is_exotic = bool(source_length) or _RTA_ENCAP_TYPE in found or _RTA_NH_ID in found
        source = found.get(_RTA_PREFSRC, b"")
        hops = _hops_of(found)
        if not hops and _RTA_NH_ID in found:  # That is so with nexthop_compat_mode off.
            hops = objects().get(netlink.number(found[_RTA_NH_ID]), [])
        gateways = [hop.gateway for hop in hops if hop.gateway]
        yield KernelRoute(
            Prefix(destination, length), [hop.link for hop in hops], is_exotic, source, gateways
        )


def _next_hop_objects() -> dict[int, list[_Hop]]:
    """By ID. A group stands for its members."""
    bodies = netlink.dump(_GET_NEXT_HOP_OBJECT, _NEXT_HOP_OBJECT)
    listed = [netlink.attributes(body, len(_NEXT_HOP_OBJECT)) for body in bodies]
    objects = {netlink.number(found[_NHA_ID]): found for found in listed}
    hops = {
        id: [_Hop(netlink.number(found[_NHA_OIF]), found.get(_NHA_GATEWAY, b""))]
        for id, found in objects.items()
        if _NHA_OIF in found
    }
    for id, found in objects.items():
        if _NHA_GROUP in found:
            members = _GROUP_MEMBER.iter_unpack(found[_NHA_GROUP])
            hops[id] = [hop for (member,) in members for hop in hops.get(member, ())]
    return hops


def virtual_links(namespace: int | None = None) -> Iterator[VirtualLink]:
    """Of this namespace, or of the one that has that ID here."""
    question = bytes(_LINK.size)
    if namespace is not None:
        question += netlink.attribute(_IFLA_TARGET_NETNSID, struct.pack("I", namespace))
    for body in netlink.dump(_GET_LINK, question):
        _, _, index, flags, _ = _LINK.unpack_from(body)
        link = netlink.attributes(body, _LINK.size)
        info = netlink.attributes(link.get(_IFLA_LINKINFO, b""))
        if _INFO_KIND in info:
            kind, settings = info[_INFO_KIND].rstrip(b"\0").decode(), info.get(_INFO_DATA, b"")
            lower = netlink.attributes(settings).get(_VXLAN_LINK) if kind == "vxlan" else link.get(_IFLA_LINK)
            yield VirtualLink(
                index,
                link[_IFLA_IFNAME].rstrip(b"\0").decode(errors="replace"),
                kind,
                bool(flags & _IFF_UP),
                settings,
                netlink.number(lower) if lower else 0,
                netlink.number(link[_IFLA_LINK_NETNSID]) if _IFLA_LINK_NETNSID in link else None,
            )


def children_elsewhere() -> list[VirtualLink]:
    """The links of other namespaces that are built on one of this namespace. sysfs shows none of them.

    It finds a namespace that has an ID here, as each pod with a veth link has. It needs CAP_NET_ADMIN.
    """
    children: list[VirtualLink] = []
    others = set(map(_namespace_id, netlink.dump(_GET_NAMESPACE_ID, _ANY_FAMILY))) - {_own_namespace_id()}
    for namespace in others:
        with contextlib.suppress(OSError):  # The namespace has just ended, or this process may not look.
            children += filter(_is_child, virtual_links(namespace))
    # This is asked again, since a namespace gets an ID for itself only when an answer has to name it.
    own = _own_namespace_id()
    return [link for link in children if link.lower_namespace == own]


def _own_namespace_id() -> int:
    with open("/proc/thread-self/ns/net", "rb") as namespace:
        question = _ANY_FAMILY + netlink.attribute(_NETNSA_FD, struct.pack("I", namespace.fileno()))
        return _namespace_id(netlink.request(_GET_NAMESPACE_ID, question))


def _is_child(link: VirtualLink) -> bool:
    return bool(link.lower) and link.lower_namespace is not None and link.kind not in _PAIRED_KINDS


def _namespace_id(body: bytes) -> int:
    return netlink.number(netlink.attributes(body, len(_ANY_FAMILY))[_NETNSA_NSID])


def link_towards(destination: bytes, source: bytes = b"", mark: int = 0) -> int:
    """The link by which the kernel would send there; 0 if no route leads there."""
    bits = 8 * len(destination)
    question = _ROUTE.pack(_family_of(destination), bits, bits if source else 0, 0, 0, 0, 0, 0, 0)
    question += netlink.attribute(_RTA_DST, destination)
    if source:
        question += netlink.attribute(_RTA_SRC, source)
    if mark:
        question += netlink.attribute(_RTA_MARK, struct.pack("I", mark))
    with contextlib.suppress(OSError):
        answer = netlink.attributes(netlink.request(_GET_ROUTE, question), _ROUTE.size)
        return next((hop.link for hop in _hops_of(answer)), 0)
    return 0


def connections(sources: Sequence[Prefix], destinations: Sequence[Prefix]) -> Iterator[Connection]:
    """The connected TCP and UDP sockets, the kernel's own too, from or to one of those prefixes.

    The kernel does the choosing, so the rest cost next to nothing. Connections between the same two
    addresses count as one. A DHCP client's is left out, since it only keeps the link's own address.
    Raises OSError on a kernel that lacks tcp_diag or udp_diag.
    """
    conditions = [_condition(_IF_SOURCE, prefix) for prefix in sources]
    conditions += [_condition(_IF_DESTINATION, prefix) for prefix in destinations]
    for start in range(0, len(conditions), _PREFIXES_IN_A_FILTER):
        program = _any_of(conditions[start : start + _PREFIXES_IN_A_FILTER])
        for protocol, family in itertools.product((socket.IPPROTO_TCP, socket.IPPROTO_UDP), _FAMILIES):
            yield from _matching_connections(family, protocol, program)


def ptp_links() -> Iterator[int]:
    """The links to which a PTP daemon has bound its socket. Raises OSError on a kernel that lacks udp_diag.

    Other unconnected sockets say nothing, since time and name servers bind one to every link.
    """
    for family in _FAMILIES:
        question = struct.pack("BBBxI", family, socket.IPPROTO_UDP, 0, _UNCONNECTED)
        question += struct.pack("!H46x", _PTP_EVENT_PORT)
        for body in netlink.dump(_GET_SOCKETS, question, netlink.SOCK_DIAG):
            yield netlink.number(body[40:44])


def _matching_connections(family: int, protocol: int, program: bytes) -> Iterator[Connection]:
    question = struct.pack("BBBxI48x", family, protocol, 0, _ESTABLISHED)
    question += netlink.attribute(_FILTER, program)
    size = 4 if family == socket.AF_INET else 16
    seen = set()
    for body in netlink.dump(_GET_SOCKETS, question, netlink.SOCK_DIAG):
        if protocol == socket.IPPROTO_UDP and int.from_bytes(body[4:6]) in _DHCP_CLIENT_PORTS:
            continue
        ends = body[8:44]  # inet_diag_sockid, without its ports and its cookie
        if ends not in seen:
            seen.add(ends)
            source = ends[:size].removeprefix(_IPV4_IN_IPV6)
            destination = ends[16 : 16 + size].removeprefix(_IPV4_IN_IPV6)
            yield Connection(source, destination, netlink.number(ends[32:]))


def _condition(code: int, prefix: Prefix) -> bytes:
    """If it does not hold, it skips the instruction that follows it."""
    any_port = -1
    argument = struct.pack("BBi", _family_of(prefix.address), prefix.length, any_port) + prefix.address
    size = _INSTRUCTION.size + len(argument)
    return _INSTRUCTION.pack(code, size, size + _INSTRUCTION.size) + argument


def _any_of(conditions: Sequence[bytes]) -> bytes:
    """A program accepts a socket by jumping to its very end, and rejects it by jumping past that."""
    step = _INSTRUCTION.size
    program = _INSTRUCTION.pack(_JUMP, step, 2 * step)
    for condition in conditions:
        accept = _INSTRUCTION.pack(_JUMP, step, step + len(program))
        program = condition + accept + program
    return program


def _hops_of(route: dict[int, bytes]) -> list[_Hop]:
    if _RTA_OIF in route:
        return [_Hop(netlink.number(route[_RTA_OIF]), route.get(_RTA_GATEWAY, b""))]
    hops = []
    rest = route.get(_RTA_MULTIPATH, b"")
    while rest:
        length, _, _, link = _NEXT_HOP.unpack_from(rest)
        hops.append(_Hop(link, netlink.attributes(rest[:length], _NEXT_HOP.size).get(_RTA_GATEWAY, b"")))
        rest = rest[length:]
    return hops


def _family_of(address: bytes) -> int:
    return socket.AF_INET if len(address) == 4 else socket.AF_INET6
