"""A link's queueing disciplines, classes, filters and static neighbours, in this thread's network namespace.

A move deletes them all. So the pod's never reach the node, and the node's must be made again. The kernel
describes each in nearly the words of the request that makes it, so that description is what is stored.
"""

import socket
import struct
from collections.abc import Iterator, Sequence

from hardpoint.linux import netlink
from hardpoint.linux.netlink import attribute, attributes
from hardpoint.linux.routing import as_text
from hardpoint.ports.record import SavedEntry

_NEW_NEIGHBOUR, _GET_NEIGHBOURS = 28, 30
_NEW_QDISC, _GET_QDISCS, _NEW_CLASS, _GET_CLASSES, _NEW_FILTER, _GET_FILTERS = 36, 38, 40, 42, 44, 46

_TC = struct.Struct("4xiIII")  # tcmsg: the link, the handle, the parent, and a filter's priority and protocol
_TCA_KIND, _TCA_OPTIONS, _TCA_CHAIN = 1, 2, 11
_CLSACT_HOOKS = (0xFFFFFFF2, 0xFFFFFFF3)
_HTB_INIT, _HTB_VERSION = 2, 3
_FLAGS_OF_FILTER = {"u32": 11, "flower": 22, "matchall": 3}
_FLAGS_TO_ASK_FOR = 0b11  # skip_hw and skip_sw; the others report where it is
_U32_TABLE, _U32_DIVISOR = 2, 4
_U32_FIRST_AUTOMATIC, _U32_ITEM = 0x80000000, 0xFFF

_NEIGHBOUR = struct.Struct("B3xiHBB")  # ndmsg
_NDA_DST, _NDA_LLADDR, _NDA_IFINDEX = 1, 2, 8
_PERMANENT, _PROXY = 0x80, 0x08


def of_link(index: int) -> list[SavedEntry]:
    """Those that somebody has made. The kernel's default queueing disciplines have no handle."""
    return [*_traffic_control(index), *_neighbours(index)]


def restore(index: int, saved: Sequence[SavedEntry]) -> list[str]:
    """Makes those that are missing. Gives what was refused."""
    present = {entry.title for entry in of_link(index)} if saved else set()
    missing = [entry for entry in saved if entry.title not in present]
    while True:  # one may need another that comes later, as a class needs its parent
        refused = {}
        for entry in missing:
            body = entry.body[:4] + struct.pack("i", index) + entry.body[8:]
            try:
                netlink.request(entry.kind, body, netlink.CREATE)
            except OSError as error:
                refused[entry] = f"cannot add the {entry.title}: {error.strerror}"
        if len(refused) == len(missing):
            return list(refused.values())
        missing = list(refused)


def _traffic_control(index: int) -> Iterator[SavedEntry]:
    parents: list[int] = []  # that can have filters
    for body in _tc_objects(_GET_QDISCS, index):
        kind, handle, _ = _describe(body)
        parents += _CLSACT_HOOKS if kind == "clsact" else [handle]
        yield _entry(f"{kind} qdisc {_as_tc_does(handle)}", _NEW_QDISC, body)
    if not parents:
        return
    for body in _tc_objects(_GET_CLASSES, index):
        kind, handle, options = _describe(body)
        if options:  # the others come with their queueing discipline
            parents.append(handle)
            yield _entry(f"{kind} class {_as_tc_does(handle)}", _NEW_CLASS, body)
    for parent in parents:
        for body in _tc_objects(_GET_FILTERS, index, parent):
            yield from _filter(body, parent)


def _tc_objects(kind: int, index: int, parent: int = 0) -> Iterator[bytes]:
    for body in netlink.dump(kind, _TC.pack(index, 0, parent, 0)):
        link, handle, _, _ = _TC.unpack_from(body)
        if link == index and handle:
            yield body


def _describe(body: bytes) -> tuple[str, int, bytes]:
    """Its kind, handle and options."""
    found = attributes(body, _TC.size)
    return found[_TCA_KIND].rstrip(b"\0").decode(), _TC.unpack_from(body)[1], found.get(_TCA_OPTIONS, b"")


def _entry(title: str, request: int, body: bytes) -> SavedEntry:
    _, handle, parent, _ = _TC.unpack_from(body)
    kind, _, options = _describe(body)
    if (request, kind) == (_NEW_QDISC, "htb"):  # it reports its whole version, and takes only the major one
        parts = attributes(options)
        parts[_HTB_INIT] = struct.pack("I", _HTB_VERSION) + parts[_HTB_INIT][4:]
        options = _joined(parts)
    return SavedEntry(title, request, _TC.pack(0, handle, parent, 0) + _kind_and_options(kind, options))


def _filter(body: bytes, parent: int) -> Iterator[SavedEntry]:
    kind, handle, options = _describe(body)
    priority_and_protocol = _TC.unpack_from(body)[3]
    chain = attributes(body, _TC.size).get(_TCA_CHAIN, bytes(4))
    parts = attributes(options)
    flags = _FLAGS_OF_FILTER.get(kind, -1)
    if flags in parts:
        parts[flags] = struct.pack("I", netlink.number(parts[flags]) & _FLAGS_TO_ASK_FOR)
    if kind == "u32" and handle >= _U32_FIRST_AUTOMATIC:  # the kernel makes and numbers such a table itself
        if _U32_DIVISOR in parts:
            return
        parts.pop(_U32_TABLE, None)
        handle &= _U32_ITEM
    place = f"parent {_as_tc_does(parent)} chain {netlink.number(chain)} pref {priority_and_protocol >> 16}"
    request = _TC.pack(0, handle, parent, priority_and_protocol) + attribute(_TCA_CHAIN, chain)
    request += _kind_and_options(kind, _joined(parts))
    yield SavedEntry(f"{kind} filter {handle:#x} at {place}", _NEW_FILTER, request)


def _kind_and_options(kind: str, options: bytes) -> bytes:
    name = attribute(_TCA_KIND, f"{kind}\0".encode())
    return name + attribute(_TCA_OPTIONS, options) if options else name


def _joined(parts: dict[int, bytes]) -> bytes:
    return b"".join(attribute(kind, content) for kind, content in parts.items())


def _as_tc_does(handle: int) -> str:
    return f"{handle >> 16:x}:{handle & 0xFFFF:x}".removesuffix(":0")


def _neighbours(index: int) -> Iterator[SavedEntry]:
    only_this_link = attribute(_NDA_IFINDEX, struct.pack("I", index))
    for asked_flags, title in ((0, "neighbour"), (_PROXY, "proxy neighbour")):
        for body in netlink.dump(_GET_NEIGHBOURS, _NEIGHBOUR.pack(0, 0, 0, asked_flags, 0) + only_this_link):
            family, link, state, flags, _ = _NEIGHBOUR.unpack_from(body)
            is_static = state & _PERMANENT or flags & _PROXY
            if link == index and is_static and family in (socket.AF_INET, socket.AF_INET6):
                found = attributes(body, _NEIGHBOUR.size)
                kept = {kind: found[kind] for kind in (_NDA_DST, _NDA_LLADDR) if kind in found}
                request = _NEIGHBOUR.pack(family, 0, state, flags, 0) + _joined(kept)
                yield SavedEntry(f"{title} {as_text(found[_NDA_DST])}", _NEW_NEIGHBOUR, request)
