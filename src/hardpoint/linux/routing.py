"""The addresses, routes, tunnels and TCP connections of this thread's network namespace.

Links go by their index.
"""

import contextlib
import socket
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hardpoint.linux import netlink

_GET_LINK, _GET_ADDRESS, _GET_ROUTE, _GET_SOCKETS = 18, 22, 26, 20
_FAMILIES = (socket.AF_INET, socket.AF_INET6)

_ADDRESS = struct.Struct("BBBBI")  # ifaddrmsg
_IFA_ADDRESS, _IFA_LOCAL = 1, 2

_ROUTE = struct.Struct("8BI")  # rtmsg
_NEXT_HOP = struct.Struct("HBBI")  # rtnexthop
_RTA_DST, _RTA_SRC, _RTA_OIF, _RTA_MULTIPATH, _RTA_ENCAP_TYPE, _RTA_NH_ID = 1, 2, 4, 9, 21, 30
UNICAST, MULTICAST = 1, 5
_BY_THE_KERNEL = 2

_LINK = struct.Struct("BxHiII")  # ifinfomsg
_IFF_UP = 1
_IFLA_IFNAME, _IFLA_LINKINFO, _IFLA_LINK_NETNSID = 3, 18, 37
_INFO_KIND, _INFO_DATA = 1, 2
# By kind of tunnel: the attributes that may have its local address, and those for its remote one.
_TUNNEL_ENDS = {
    "vxlan": ((4, 17), (2, 16)),
    "geneve": ((), (2, 7)),
    **dict.fromkeys(("gre", "gretap", "ip6gre", "ip6gretap"), ((6,), (7,))),
    **dict.fromkeys(("ipip", "sit", "ip6tnl"), ((2,), (3,))),
}

_ESTABLISHED = 1 << 1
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


class Connection(NamedTuple):
    source: bytes
    destination: bytes
    bound_link: int  # 0 if it is bound to none


class Tunnel(NamedTuple):
    name: str
    local: bytes  # Either address is empty if the tunnel has no fixed one.
    remote: bytes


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
        yield KernelRoute(Prefix(destination, length), _links_of(found), is_exotic)


def tunnels() -> Iterator[Tunnel]:
    """Those that are up, and that send from this namespace."""
    for body in netlink.dump(_GET_LINK, bytes(_LINK.size)):
        _, _, _, flags, _ = _LINK.unpack_from(body)
        if not flags & _IFF_UP:
            continue
        link = netlink.attributes(body, _LINK.size)
        info = netlink.attributes(link.get(_IFLA_LINKINFO, b""))
        kind = info.get(_INFO_KIND, b"").rstrip(b"\0").decode()
        if kind in _TUNNEL_ENDS and _IFLA_LINK_NETNSID not in link:
            settings = netlink.attributes(info.get(_INFO_DATA, b""))
            local, remote = (_fixed_address(settings, kinds) for kinds in _TUNNEL_ENDS[kind])
            yield Tunnel(link[_IFLA_IFNAME].rstrip(b"\0").decode(errors="replace"), local, remote)


def _fixed_address(settings: dict[int, bytes], kinds: Sequence[int]) -> bytes:
    """An address of zeros means any."""
    return next((settings[kind] for kind in kinds if any(settings.get(kind, b""))), b"")


def link_towards(destination: bytes, source: bytes = b"") -> int:
    """The link by which the kernel would send there; 0 if no route leads there."""
    bits = 8 * len(destination)
    question = _ROUTE.pack(_family_of(destination), bits, bits if source else 0, 0, 0, 0, 0, 0, 0)
    question += netlink.attribute(_RTA_DST, destination)
    if source:
        question += netlink.attribute(_RTA_SRC, source)
    with contextlib.suppress(OSError):
        answer = netlink.attributes(netlink.request(_GET_ROUTE, question), _ROUTE.size)
        return next(iter(_links_of(answer)), 0)
    return 0


def connections(sources: Sequence[Prefix], destinations: Sequence[Prefix]) -> Iterator[Connection]:
    """The established TCP connections, the kernel's own too, that come from or go to one of those prefixes.

    The kernel does the choosing, so the rest cost next to nothing. Connections between the same two
    addresses count as one. Raises OSError on a kernel that has no tcp_diag.
    """
    conditions = [_condition(_IF_SOURCE, prefix) for prefix in sources]
    conditions += [_condition(_IF_DESTINATION, prefix) for prefix in destinations]
    for start in range(0, len(conditions), _PREFIXES_IN_A_FILTER):
        program = _any_of(conditions[start : start + _PREFIXES_IN_A_FILTER])
        for family in _FAMILIES:
            yield from _matching_connections(family, program)


def _matching_connections(family: int, program: bytes) -> Iterator[Connection]:
    question = struct.pack("BBBxI48x", family, socket.IPPROTO_TCP, 0, _ESTABLISHED)
    question += netlink.attribute(_FILTER, program)
    size = 4 if family == socket.AF_INET else 16
    seen = set()
    for body in netlink.dump(_GET_SOCKETS, question, netlink.SOCK_DIAG):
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


def _links_of(route: dict[int, bytes]) -> list[int]:
    if _RTA_OIF in route:
        return [netlink.number(route[_RTA_OIF])]
    links = []
    hops = route.get(_RTA_MULTIPATH, b"")
    while hops:
        length, _, _, link = _NEXT_HOP.unpack_from(hops)
        links.append(link)
        hops = hops[length:]
    return links


def _family_of(address: bytes) -> int:
    return socket.AF_INET if len(address) == 4 else socket.AF_INET6
