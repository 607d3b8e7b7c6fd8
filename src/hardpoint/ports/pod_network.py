"""Sets up a port's network inside its pod, and takes it down. Every step may be repeated."""

import errno
import ipaddress
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from hardpoint.linux import netlink as net
from hardpoint.linux.netlink import Link, Socket, attempting
from hardpoint.ports import devconf, network
from hardpoint.ports.restore import add_address, add_route
from hardpoint.ports.saved_link import Address, InPod, Route, SavedLink

_MAIN, _LOCAL = 254, 255
_TABLES = 10_000  # a link's own routing table is this plus its index
_RULE_PRIORITY = 10_000
_STATIC, _LINK_SCOPE = 4, 253
_AFTER_DEFAULT = 10_000  # a metric that loses to the pod's own default route
_IPV6_METRIC, _IPV6_MULTICAST_METRIC = 1024, 255  # the kernel's routes to ff00::/8 have 256
_RP_FILTER, _ARP_ANNOUNCE, _ARP_IGNORE = 8, 18, 19
_STRICT, _LOOSE = 1, 2


def raise_links(pod: Socket, port: Link, wanted: InPod) -> Link:
    """Gives the link for the addresses: the port, or its VLAN."""
    mtu, vlan = wanted.network.mtu, wanted.network.vlan
    if mtu and mtu != port.mtu:
        with attempting(f"set the MTU of {port.name} to {mtu}"):
            pod.link("set", index=port.ifindex, mtu=mtu)
    _set_up(pod, port)
    if not vlan:
        return port
    if not any(each.vlan == vlan for each in _vlans(pod, port)):
        name = network.link_name(wanted.name, vlan)
        with attempting(f"add the VLAN link {name}"):
            pod.link("add", ifname=name, kind="vlan", link=port.ifindex, vlan_id=vlan)
    link = next(each for each in _vlans(pod, port) if each.vlan == vlan)
    _set_up(pod, link)
    return link


def configure(pod: Socket, port: Link, link: Link, saved: SavedLink, wanted: InPod) -> None:
    """What is kept goes on `port`, as on the node, and the rest on `link`."""
    if wanted.network.keep:
        # Nothing in the pod renews a lease, or makes the route to a subnet. A label is of the old name.
        kept = [Address(it.local, it.prefix, it.scope, 0, it.peer, it.broadcast) for it in saved.addresses]
        own = {it.local for it in kept}  # another interface's address stays on the node
        _add(pod, port, kept, [it if it.source in own else replace(it, source=None) for it in saved.routes])
    given = [
        Address(str(each.ip), each.network.prefixlen) for each in map(ipaddress.ip_interface, wanted.given)
    ]
    routes = [*wanted.network.routes, *(wanted.lease.routes if wanted.lease else ())]
    routes.sort(key=lambda route: bool(route.gw))  # a gateway needs a route to it first
    _add(pod, link, given, [_route(each.dst, each.gw) for each in routes])


def take_down(pod: Socket, port: Link) -> None:
    """Removes what would stay behind the port. A VLAN link would even go on carrying its traffic."""
    vlans = _vlans(pod, port)
    tables = {_TABLES + each.ifindex for each in (port, *vlans)}
    for family in (socket.AF_INET, socket.AF_INET6):
        with attempting("remove a routing rule", fine=errno.EOPNOTSUPP):
            for rule in list(pod.get_rules(family=family)):
                if rule["family"] == family and (table := rule.get_attr("FRA_TABLE")) in tables:
                    pod.rule("del", family=family, table=table, priority=rule.get_attr("FRA_PRIORITY"))
    for link in vlans:
        with attempting(f"remove the VLAN link {link.name!r}", fine=errno.ENODEV):
            pod.link("del", index=link.ifindex)


def _vlans(pod: Socket, port: Link) -> list[Link]:
    return [each for each in net.links(pod) if each.kind == "vlan" and each.parent == port.ifindex]


def _set_up(pod: Socket, link: Link) -> None:
    if not link.up:
        with attempting(f"set {link.name} up"):
            pod.link("set", index=link.ifindex, state="up")


def _route(destination: str, gateway: str | None = None) -> Route:
    place = ipaddress.ip_network(destination, strict=False)
    if place.version == 6:
        return Route(socket.AF_INET6, str(place), _MAIN, _STATIC, gateway=gateway)
    return Route(socket.AF_INET, str(place), _MAIN, _STATIC, 0 if gateway else _LINK_SCOPE, gateway=gateway)


def _add(pod: Socket, link: Link, addresses: Sequence[Address], routes: Sequence[Route]) -> None:
    """What is sent from one of the addresses leaves by this link, though another is on the same subnet."""
    table = _TABLES + link.ifindex
    if any(":" not in each.local for each in addresses):
        _answer_for_itself(pod, link)
    for address in addresses:
        add_address(pod, link, address, at_once=True)
    routed = [each for each in addresses if not each.local.startswith("fe80:")]
    for subnet in dict.fromkeys(_route(f"{each.peer or each.local}/{each.prefix}") for each in routed):
        add_route(pod, link, replace(subnet, table=table))
    for route in routes:
        for placed in _placed(route, link, table if routed else None):
            add_route(pod, link, placed)
    for address in routed:
        family, bits = (socket.AF_INET6, 128) if ":" in address.local else (socket.AF_INET, 32)
        with attempting(f"add the routing rule for {address.local}", fine=errno.EEXIST):
            pod.rule(
                "add", family=family, src=address.local, src_len=bits, table=table, priority=_RULE_PRIORITY
            )


def _placed(route: Route, link: Link, table: int | None) -> Iterator[Route]:
    place = ipaddress.ip_network(route.destination)
    if place.version == 6 and place.is_multicast:  # every link has ff00::/8 in the table that comes first
        yield replace(route, table=_LOCAL, priority=_IPV6_MULTICAST_METRIC)
        return
    if table:
        yield replace(route, table=table)
    if route.table != _MAIN:  # the node chose that table by a rule, which stays there
        return
    if place.prefixlen == 0:
        yield replace(route, priority=_AFTER_DEFAULT + link.ifindex)
    elif place.version == 6 and not route.priority:  # equal metrics would join two ports' routes into one
        yield replace(route, priority=_IPV6_METRIC + link.ifindex)
    else:
        yield route


def _answer_for_itself(pod: Socket, link: Link) -> None:
    """By default, Linux answers ARP for any of its addresses on any link."""
    values = {_ARP_IGNORE: 1, _ARP_ANNOUNCE: 2}
    # A strict filter drops a feed whose source the pod would reach by its default route.
    filters = (Path(f"/proc/sys/net/ipv4/conf/{name}/rp_filter").read_text() for name in ("all", link.name))
    if max(map(int, filters)) == _STRICT:
        values[_RP_FILTER] = _LOOSE
    devconf.change(pod, link, values)
