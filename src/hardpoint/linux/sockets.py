"""The TCP and UDP sockets of this thread's network namespace, the kernel's own too.

The kernel does the choosing, by a filter that goes with each question. Each function raises OSError on a
kernel that lacks tcp_diag or udp_diag.
"""

import socket
import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from hardpoint.linux import netlink
from hardpoint.linux.routing import FAMILIES, Prefix, family_of

_GET_TCP_SOCKETS, _GET_SOCKETS = 18, 20
_CONNECTED, _UNCONNECTED = 1 << 1, 1 << 7
_DHCP_CLIENT_PORTS = (68, 546)
_EPHEMERAL_PORTS = "/proc/sys/net/ipv4/ip_local_port_range"  # It is for IPv6 too.
_IPV4_IN_IPV6 = bytes(10) + b"\xff\xff"

_FILTER = 1  # INET_DIAG_REQ_BYTECODE
_JUMP, _IF_SOURCE, _IF_DESTINATION = 1, 7, 8
_INSTRUCTION = struct.Struct("BBH")  # its code, and how far to skip if it holds and if it does not
_PLACE = struct.Struct("BBi")  # inet_diag_hostcond: a family, a prefix length and a port
_ANY_PORT = -1
_CONDITIONS_IN_A_FILTER = 1000  # One must fit into an attribute of 64 KiB.


class Ends(NamedTuple):
    source: bytes
    destination: bytes
    bound_link: int  # 0 if it is bound to none


def connections(sources: Iterable[Prefix], destinations: Iterable[Prefix]) -> Iterator[Ends]:
    """The connected sockets from or to one of those prefixes.

    Connections between the same two addresses count as one. A DHCP client's is left out, since it only keeps
    the link's own address.
    """
    conditions = [_within(_IF_SOURCE, prefix) for prefix in sources]
    conditions += [_within(_IF_DESTINATION, prefix) for prefix in destinations]
    seen = set()
    for choice in _filters(conditions):
        for body in _connected(choice):
            ends = _ends(body)
            if ends not in seen:
                seen.add(ends)
                yield ends


def udp_servers(addresses: Iterable[Prefix]) -> Iterator[tuple[bytes, int]]:
    """The address and the port of each unconnected UDP socket that is bound to one of those addresses.

    One whose port the kernel could have picked is taken for a client's.
    """
    lowest, highest = map(int, Path(_EPHEMERAL_PORTS).read_text().split())
    for choice in _filters([_within(_IF_SOURCE, prefix) for prefix in addresses]):
        for body in _udp(_UNCONNECTED, choice):
            if not lowest <= _local_port(body) <= highest:
                yield _ends(body).source, _local_port(body)


def links_bound_at(port: int) -> set[int]:
    """The links to which an unconnected UDP socket with this port is bound."""
    (choice,) = _filters([_condition(_IF_SOURCE, _PLACE.pack(socket.AF_UNSPEC, 0, port))])
    return {_ends(body).bound_link for body in _udp(_UNCONNECTED, choice)} - {0}


def _connected(choice: bytes) -> Iterator[bytes]:
    # Each question walks the kernel's whole table. Only this older one covers both families in one walk.
    question = struct.pack("52xII", _CONNECTED, 0)  # inet_diag_req
    yield from netlink.dump(_GET_TCP_SOCKETS, question + choice, netlink.SOCK_DIAG)
    yield from (body for body in _udp(_CONNECTED, choice) if _local_port(body) not in _DHCP_CLIENT_PORTS)


def _udp(states: int, choice: bytes) -> Iterator[bytes]:
    for family in FAMILIES:
        question = struct.pack("BBxxI48x", family, socket.IPPROTO_UDP, states)  # inet_diag_req_v2
        yield from netlink.dump(_GET_SOCKETS, question + choice, netlink.SOCK_DIAG)


def _local_port(body: bytes) -> int:
    return int.from_bytes(body[4:6])


def _ends(body: bytes) -> Ends:
    """`body` is an inet_diag_msg."""
    size = 4 if body[0] == socket.AF_INET else 16
    source = body[8 : 8 + size].removeprefix(_IPV4_IN_IPV6)
    destination = body[24 : 24 + size].removeprefix(_IPV4_IN_IPV6)
    return Ends(source, destination, netlink.number(body[40:44]))


def _within(code: int, prefix: Prefix) -> bytes:
    return _condition(code, _PLACE.pack(family_of(prefix.address), prefix.length, _ANY_PORT) + prefix.address)


def _condition(code: int, place: bytes) -> bytes:
    """If it does not hold, it skips the instruction that follows it."""
    size = _INSTRUCTION.size + len(place)
    return _INSTRUCTION.pack(code, size, size + _INSTRUCTION.size) + place


def _filters(conditions: Sequence[bytes]) -> Iterator[bytes]:
    for start in range(0, len(conditions), _CONDITIONS_IN_A_FILTER):
        yield netlink.attribute(_FILTER, _any_of(conditions[start : start + _CONDITIONS_IN_A_FILTER]))


def _any_of(conditions: Sequence[bytes]) -> bytes:
    """A program accepts a socket by jumping to its very end, and rejects it by jumping past that."""
    step = _INSTRUCTION.size
    program = _INSTRUCTION.pack(_JUMP, step, 2 * step)
    for condition in conditions:
        accept = _INSTRUCTION.pack(_JUMP, step, step + len(program))
        program = condition + accept + program
    return program
