"""The addresses and routes of this thread's network namespace.

Links go by their index.
"""

import contextlib
import functools
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from hardpoint.linux import netlink

FAMILIES = (socket.AF_INET, socket.AF_INET6)

_GET_ADDRESS, _GET_ROUTE = 22, 26

_ADDRESS = struct.Struct("BBBBI")  # ifaddrmsg
_IFA_ADDRESS, _IFA_LOCAL = 1, 2

_ROUTE = struct.Struct("8BI")  # rtmsg
_NEXT_HOP = struct.Struct("HBBI")  # rtnexthop
_RTA_DST, _RTA_SRC, _RTA_OIF, _RTA_GATEWAY, _RTA_PREFSRC, _RTA_MULTIPATH = 1, 2, 4, 5, 7, 9
_RTA_MARK, _RTA_ENCAP_TYPE, _RTA_NH_ID = 16, 21, 30
UNICAST, MULTICAST = 1, 5
_BY_THE_KERNEL = 2

_GET_NEXT_HOP_OBJECT = 106
_NEXT_HOP_OBJECT = bytes(8)  # nhmsg
_NHA_ID, _NHA_GROUP, _NHA_OIF, _NHA_GATEWAY = 1, 2, 5, 6
_GROUP_MEMBER = struct.Struct("I4x")  # nexthop_grp


class Prefix(NamedTuple):
    address: bytes
    length: int

    def __str__(self) -> str:
        return f"{as_text(self.address)}/{self.length}"


class KernelRoute(NamedTuple):
    destination: Prefix
    links: tuple[int, ...]  # several for a multipath route
    is_exotic: bool  # it has `nhid`, `encap` or `from`
    source: bytes  # its `src`, or empty
    gateways: tuple[bytes, ...]


class _Hop(NamedTuple):
    link: int
    gateway: bytes  # empty if there is none


def family_of(address: bytes) -> int:
    return socket.AF_INET if len(address) == 4 else socket.AF_INET6


def as_text(address: bytes) -> str:
    return socket.inet_ntop(family_of(address), address)


def as_bytes(address: str) -> bytes:
    return socket.inet_pton(socket.AF_INET6 if ":" in address else socket.AF_INET, address.partition("%")[0])


def addresses() -> Iterator[tuple[bytes, int]]:
    """Each address with its link."""
    for body in netlink.dump(_GET_ADDRESS, bytes(_ADDRESS.size)):
        family, _, _, _, link = _ADDRESS.unpack_from(body)
        if family in FAMILIES:
            found = netlink.attributes(body, _ADDRESS.size)
            yield found.get(_IFA_LOCAL) or found[_IFA_ADDRESS], link


def routes() -> Iterator[KernelRoute]:
    """Of every table, except the two that IPv6 gives to each link that is up."""
    objects = functools.cache(_next_hop_objects)
    for body in netlink.dump(_GET_ROUTE, bytes(_ROUTE.size)):
        family, length, source_length, _, _, protocol, _, kind, _ = _ROUTE.unpack_from(body)
        if family not in FAMILIES or kind not in (UNICAST, MULTICAST):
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
        links = tuple(hop.link for hop in hops)
        gateways = tuple(hop.gateway for hop in hops if hop.gateway)
        yield KernelRoute(Prefix(destination, length), links, is_exotic, source, gateways)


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


def link_towards(destination: bytes, source: bytes = b"", mark: int = 0) -> int:
    """The link by which the kernel would send there; 0 if no route leads there."""
    bits = 8 * len(destination)
    question = _ROUTE.pack(family_of(destination), bits, bits if source else 0, 0, 0, 0, 0, 0, 0)
    question += netlink.attribute(_RTA_DST, destination)
    if source:
        question += netlink.attribute(_RTA_SRC, source)
    if mark:
        question += netlink.attribute(_RTA_MARK, struct.pack("I", mark))
    with contextlib.suppress(OSError):
        answer = netlink.attributes(netlink.request(_GET_ROUTE, question), _ROUTE.size)
        return next((hop.link for hop in _hops_of(answer)), 0)
    return 0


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
