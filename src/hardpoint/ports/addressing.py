"""Reads and adds a link's addresses and routes, in the form in which they are recorded."""

import errno
import ipaddress
import os
import struct
from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from hardpoint.linux.routing import FAMILIES, MULTICAST, UNICAST
from hardpoint.ports.links import Link, Socket, attempting
from hardpoint.ports.record import LinkAddress, LinkRoute

_NO_DAD, _NO_PREFIX_ROUTE, _AUTO_JOIN = 0x02, 0x200, 0x400
_DEPRECATED = 0x20
_ON_LINK = 0x04
_AUTOMATIC_ADDRESSES = (2, 3)  # The kernel makes those of IFAPROT_KERNEL_RA and _LL again.
_TO_THE_NODE = (2, 3, 4)  # RTN_LOCAL, _BROADCAST and _ANYCAST
_BY_KERNEL, _BY_ROUTER = 2, 9  # RTPROT_KERNEL and _RA


def addresses_of(netlink: Socket, link: Link) -> list[LinkAddress]:
    """Those that the kernel would not make again by itself."""
    messages = netlink.get_addr(index=link.ifindex)
    return [_address(message) for message in messages if message.get("proto") not in _AUTOMATIC_ADDRESSES]


def routes_of(netlink: Socket, link: Link, addresses: Collection[LinkAddress]) -> list[LinkRoute]:
    """Likewise, in every table. `addresses` are the link's."""
    routes = [route for route in _all_routes(netlink, link) if not _is_automatic(route, addresses)]
    # A gateway needs a route to it first.
    return sorted(routes, key=lambda route: bool(route.gateway or route.via))


def _is_automatic(route: LinkRoute, addresses: Collection[LinkAddress]) -> bool:
    """NetworkManager makes a subnet's route itself, in the kernel's name, and an operator may tune it."""
    if route.protocol != _BY_KERNEL:
        return route.protocol == _BY_ROUTER
    if route.type in _TO_THE_NODE:
        return True
    destination = ipaddress.ip_network(route.destination, strict=False)
    own = [address for address in addresses if _subnet_of(address) == destination]
    is_made_with_address = any(not address.flags & _NO_PREFIX_ROUTE for address in own)
    return not own or (is_made_with_address and not route.metrics)


def _subnet_of(address: LinkAddress) -> object:
    return ipaddress.ip_network(f"{address.peer or address.local}/{address.prefix}", strict=False)


def _all_routes(netlink: Socket, link: Link) -> list[LinkRoute]:
    routes = []
    for family in FAMILIES:
        with attempting(f"list the routes of {link.name}", fine=errno.EOPNOTSUPP):
            for message in netlink.route("dump", family=family, oif=link.ifindex, dump_filter=None):
                # Where IPv6 is off, the kernel answers with every other family's routes.
                if message["family"] == family and message["type"] in (UNICAST, MULTICAST, *_TO_THE_NODE):
                    routes.append(_route(message))
    return routes


def add_address(netlink: Socket, link: Link, address: LinkAddress, at_once: bool) -> None:
    """`at_once` skips IPv6's search for duplicates, during which the address cannot be used."""
    preferred = address.preferred_seconds
    optional = {
        "broadcast": address.broadcast,
        "label": address.label,
        "local": address.peer and address.local,
        "rt_priority": address.metric,
    }
    with attempting(f"add the address {address.local}/{address.prefix}", fine=errno.EEXIST):
        netlink.addr(
            "add",
            index=link.ifindex,
            address=address.peer or address.local,
            prefixlen=address.prefix,
            scope=address.scope,
            flags=address.flags | (_NO_DAD if at_once and ":" in address.local else 0),
            valid_lft=max(address.seconds, 1),
            preferred_lft=max(address.seconds, 1) if preferred is None else preferred,
            **{key: value for key, value in optional.items() if value},
        )


def restore_route(netlink: Socket, link: Link, route: LinkRoute) -> None:
    """A tuned route to a subnet takes the place of the plain one that came with the address."""
    if route.protocol == _BY_KERNEL and not _has_route(netlink, link, route):
        place = {"family": route.family, "dst": route.destination, "table": route.table, "scope": route.scope}
        with attempting(f"replace the route to {route.destination}", fine=errno.ESRCH):
            netlink.route("del", oif=link.ifindex, proto=_BY_KERNEL, priority=route.priority or 0, **place)
    add_route(netlink, link, route)


def _has_route(netlink: Socket, link: Link, route: LinkRoute) -> bool:
    return any(replace(present, seconds=route.seconds) == route for present in _all_routes(netlink, link))


def add_route(netlink: Socket, link: Link, route: LinkRoute) -> None:
    optional = {
        "gateway": route.gateway,
        "via": route.via,
        "prefsrc": route.source,
        "priority": route.priority,
        "metrics": route.metrics,
        "tos": route.tos,
        "pref": route.preference,
        "flow": route.realms,
        "expires": route.seconds and struct.pack("I", route.seconds),
    }
    through = f" through {route.gateway}" if route.gateway else ""
    with attempting(f"add the route to {route.destination}{through}", fine=errno.EEXIST):
        netlink.route(
            "append",  # another link may have a route to the same place
            family=route.family,
            dst=route.destination,
            oif=link.ifindex,
            table=route.table,
            type=route.type,
            proto=route.protocol,
            scope=route.scope,
            flags=route.flags,
            **{key: value for key, value in optional.items() if value},
        )


def _address(message: Any) -> LinkAddress:
    local = message.get("local") or message.get("address")
    valid, preferred = (message.get("cacheinfo")[key] for key in ("ifa_valid", "ifa_preferred"))
    flags = message.get_attr("IFA_FLAGS") or 0
    if flags & _DEPRECATED:  # A permanent IPv4 address says so only by this flag.
        preferred = 0
    return LinkAddress(
        local=local,
        prefix=message["prefixlen"],
        scope=message["scope"],
        flags=flags & (_NO_DAD | _NO_PREFIX_ROUTE | _AUTO_JOIN),
        peer=message.get("address") if message.get("address") != local else None,
        broadcast=message.get("broadcast"),
        label=message.get("label"),
        seconds=valid,
        metric=message.get_attr("IFA_RT_PRIORITY"),
        preferred_seconds=preferred if preferred < valid else None,
    )


def _route(message: Any) -> LinkRoute:
    via = message.get("via")
    measures = message.get("metrics")
    metrics = None
    if measures:
        metrics = {name.removeprefix("RTAX_").lower(): value for name, value in measures["attrs"]}
    return LinkRoute(
        family=message["family"],
        destination=f"{message.get('dst')}/{message['dst_len']}",
        table=message.get_attr("RTA_TABLE"),
        protocol=message["proto"],
        scope=message["scope"],
        flags=message["flags"] & _ON_LINK,
        gateway=message.get("gateway"),
        via={"family": via["family"], "addr": via["addr"]} if via else None,
        source=message.get("prefsrc"),
        priority=message.get("priority"),
        metrics=metrics,
        type=message["type"],
        tos=message["tos"],
        preference=message.get_attr("RTA_PREF") or 0,
        realms=message.get_attr("RTA_FLOW") or 0,
        seconds=_seconds_left(message),
    )


def _seconds_left(route: Any) -> int | None:
    """The kernel goes on listing a route for a while after it has expired."""
    ticks = route.get(("cacheinfo", "rta_expires"))
    return max(ticks // os.sysconf("SC_CLK_TCK"), 1) if ticks else None
