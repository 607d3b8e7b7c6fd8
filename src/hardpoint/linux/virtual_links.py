"""The links that are built on others, in this thread's network namespace and in those that it knows of.

A node may have thousands of links, and each scan asks about them. So few answers are ever decoded.
"""

import contextlib
import struct
from collections.abc import Iterator
from typing import NamedTuple

from hardpoint.linux import netlink
from hardpoint.linux.netlink import attribute, attributes

_GET_LINK, _GET_NAMESPACE_ID = 18, 90

_LINK = struct.Struct("BxHiII")  # ifinfomsg
_IFF_UP = 1
_IFLA_IFNAME, _IFLA_LINK, _IFLA_LINKINFO = 3, 5, 18
_IFLA_EXT_MASK, _IFLA_LINK_NETNSID, _IFLA_TARGET_NETNSID = 29, 37, 46
_WITHOUT_STATISTICS = attribute(_IFLA_EXT_MASK, struct.pack("I", 0b1000))
_INFO_KIND, _INFO_DATA = 1, 2
_VXLAN_LINK = 3
_PAIRED_KINDS = ("veth", "netkit", "vxcan")  # These name their peers as their lower links.
_IS_A_VETH = attribute(_INFO_KIND, b"veth\0")

_ANY_FAMILY = bytes(4)  # rtgenmsg
_NETNSA_NSID, _NETNSA_FD = 1, 3


class VirtualLink(NamedTuple):
    ifindex: int
    name: str
    kind: str
    up: bool
    settings: bytes  # the attributes of its kind
    lower: int  # the link that it is built on, or 0
    lower_namespace: int | None  # the ID of the namespace that it sends from, if that is not its own


def links_of_kind(kind: str) -> Iterator[VirtualLink]:
    """Those of this namespace. The kernel does the choosing."""
    only_this_kind = attribute(_IFLA_LINKINFO, attribute(_INFO_KIND, f"{kind}\0".encode()))
    for body in _dump_links(only_this_kind):
        link = _decode(body)
        if link.kind != kind:  # A kernel that has not loaded the kind has no such link, and lists all.
            return
        yield link


def children_elsewhere() -> list[VirtualLink]:
    """The links of other namespaces that are built on one of this namespace. sysfs shows none of them.

    It finds a namespace that has an ID here, as each pod with a veth link has. It needs CAP_NET_ADMIN.
    """
    children: list[VirtualLink] = []
    others = set(map(_namespace_id, netlink.dump(_GET_NAMESPACE_ID, _ANY_FAMILY))) - {_own_namespace_id()}
    for namespace in others:
        with contextlib.suppress(OSError):  # The namespace has just ended, or this process may not look.
            children += _children_in(namespace)
    # This is asked again, since a namespace gets an ID for itself only when an answer has to name it.
    own = _own_namespace_id()
    return [link for link in children if link.lower_namespace == own]


def _children_in(namespace: int) -> Iterator[VirtualLink]:
    there = attribute(_IFLA_TARGET_NETNSID, struct.pack("I", namespace))
    for body in _dump_links(there + _WITHOUT_STATISTICS):
        if _IS_A_VETH in body:
            continue
        link = _decode(body)
        if link.kind and link.kind not in _PAIRED_KINDS and link.lower and link.lower_namespace is not None:
            yield link


def _dump_links(choice: bytes) -> Iterator[bytes]:
    return netlink.dump(_GET_LINK, bytes(_LINK.size) + choice)


def _decode(body: bytes) -> VirtualLink:
    """The kind is empty for hardware."""
    _, _, index, flags, _ = _LINK.unpack_from(body)
    link = attributes(body, _LINK.size)
    info = attributes(link.get(_IFLA_LINKINFO, b""))
    kind = info.get(_INFO_KIND, b"").rstrip(b"\0").decode()
    settings = info.get(_INFO_DATA, b"")
    lower = attributes(settings).get(_VXLAN_LINK) if kind == "vxlan" else link.get(_IFLA_LINK)
    return VirtualLink(
        index,
        link[_IFLA_IFNAME].rstrip(b"\0").decode(errors="replace"),
        kind,
        bool(flags & _IFF_UP),
        settings,
        netlink.number(lower) if lower else 0,
        netlink.number(link[_IFLA_LINK_NETNSID]) if _IFLA_LINK_NETNSID in link else None,
    )


def _own_namespace_id() -> int:
    with open("/proc/thread-self/ns/net", "rb") as namespace:
        question = _ANY_FAMILY + attribute(_NETNSA_FD, struct.pack("I", namespace.fileno()))
        return _namespace_id(netlink.request(_GET_NAMESPACE_ID, question))


def _namespace_id(body: bytes) -> int:
    return netlink.number(attributes(body, len(_ANY_FAMILY))[_NETNSA_NSID])
