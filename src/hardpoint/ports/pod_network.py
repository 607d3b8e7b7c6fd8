"""Sets up a port's network in its pod, and takes it down.

Each step may be repeated. Sysctls and ethtool go by the thread's namespace, so
`raise_links` must be called inside the pod.
"""

import errno
import ipaddress
import logging
import socket
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from hardpoint.linux.routing import FAMILIES, MULTICAST, UNICAST
from hardpoint.ports import addressing, bonds, links, sysctls, tuning
from hardpoint.ports.links import Link, Socket, attempting
from hardpoint.ports.network import link_name
from hardpoint.ports.record import InPod, LinkAddress, LinkRoute, SavedLink

log = logging.getLogger(__name__)

_MAIN, _LOCAL = 254, 255
_TABLES = 10_000  # a link's own routing table is this plus its index
_RULE_PRIORITY = 10_000
_STATIC, _LINK_SCOPE = 4, 253
_AFTER_DEFAULT = 10_000  # a metric that loses to the pod's own default route
_IPV6_METRIC, _IPV6_MULTICAST_METRIC = 1024, 255  # the kernel's routes to ff00::/8 have 256
_OFF, _LOOSE = 0, 2  # values of rp_filter


def raise_links(pod: Socket, port: Link, wanted: InPod) -> Link:
    """Gives the link for the addresses: the port, its bond, or a VLAN. Each is tuned before it is up."""
    network = wanted.network
    if network.mtu and network.mtu != port.mtu:
        with attempting(f"set the MTU of {port.name} to {network.mtu}"):
            pod.link("set", index=port.ifindex, mtu=network.mtu)
        port = port._replace(mtu=network.mtu)
    if network.ethtool:
        tuning.set_ethtool(port.name, network.ethtool)
    stack = [port]
    if network.bond:
        stack = [bonds.join(pod, port, wanted.bond, network.bond)]
    if network.vlan:
        stack.append(
            _tagged(pod, stack[0], network.vlan, link_name(wanted.bond or wanted.name, network.vlan))
        )
    for link in stack:
        # By default, Linux answers ARP for any of its addresses on any link.
        sysctls.set_ipv4(link.ifindex, {sysctls.ARP_IGNORE: 1, sysctls.ARP_ANNOUNCE: 2})
        _accept_any_source(pod, link)
    tuning.set_sysctls(stack[-1].name, network.sysctls or {})
    for link in (port, *stack) if network.bond else stack:
        _set_up(pod, link)
    return stack[-1]


def add_kept(pod: Socket, port: Link, saved: SavedLink) -> None:
    """The addresses and routes that the port had on the node."""
    # Nothing in the pod renews a lease, or makes the route to a subnet. A label is of the old name.
    kept = [
        LinkAddress(
            address.local, address.prefix, address.scope, peer=address.peer, broadcast=address.broadcast
        )
        for address in saved.addresses
    ]
    own = {address.local for address in kept}  # another interface's address stays on the node
    routes = [
        replace(route, source=route.source if route.source in own else None, seconds=None)
        for route in saved.routes
        if route.type in (UNICAST, MULTICAST)
    ]
    _add(pod, port, kept, routes)


def add_given(pod: Socket, link: Link, wanted: InPod) -> None:
    """The addresses and routes of the config, the pod and the lease."""
    parsed = map(ipaddress.ip_interface, wanted.given)
    addresses = [LinkAddress(str(address.ip), address.network.prefixlen) for address in parsed]
    routes = [*wanted.network.routes, *(wanted.lease.routes if wanted.lease else ())]
    routes.sort(key=lambda route: bool(route.gw))  # a gateway needs a route to it first
    _add(pod, link, addresses, [_route(route.dst, route.gw) for route in routes])


def take_down(pod: Socket, port: Link, given: InPod | None) -> None:
    """Removes what would stay behind. A link that is built on the port would go on getting its traffic."""
    made = _built_on(pod, port)
    bond = bonds.left_empty_by(pod, port, given.bond) if given and given.bond else None
    if bond:
        made += [*_built_on(pod, bond), bond]
    tables = {_TABLES + link.ifindex for link in (port, *made)}
    for family in FAMILIES:
        with attempting("remove a routing rule", fine=errno.EOPNOTSUPP):
            for rule in list(pod.get_rules(family=family)):
                table = rule.get_attr("FRA_TABLE")
                if rule["family"] == family and table in tables:
                    pod.rule("del", family=family, table=table, priority=rule.get_attr("FRA_PRIORITY"))
    for link in made:
        with attempting(f"remove the {link.kind} link {link.name!r}", fine=errno.ENODEV):
            pod.link("del", index=link.ifindex)


def _accept_any_source(pod: Socket, link: Link) -> None:
    """Turns off the link's rp_filter, and leaves that of the pod's other links as it is.

    A strict filter drops a feed whose source the pod would reach by its default route. A loose one still
    drops it if the link has no address, or the pod no route. The kernel goes by the higher of the link's
    value and that of `all`.
    """
    try:
        overall = int(sysctls.read("ipv4/conf/all/rp_filter"))
        if overall:
            for name in ("default", *(other.name for other in links.all_links(pod))):
                path = f"ipv4/conf/{name}/rp_filter"
                sysctls.write(path, str(max(overall, int(sysctls.read(path)))))
            sysctls.write("ipv4/conf/all/rp_filter", str(_OFF))
    except OSError as error:
        log.warning("%s may drop multicast: %s", link.name, error.strerror)
        sysctls.set_ipv4(link.ifindex, {sysctls.RP_FILTER: _LOOSE})
    else:
        sysctls.set_ipv4(link.ifindex, {sysctls.RP_FILTER: _OFF})


def _tagged(pod: Socket, port: Link, vlan: int, name: str) -> Link:
    if not any(link.vlan == vlan for link in _vlans(pod, port)):
        with attempting(f"add the VLAN link {name}"):
            pod.link("add", ifname=name, kind="vlan", link=port.ifindex, vlan_id=vlan)
    return next(link for link in _vlans(pod, port) if link.vlan == vlan)


def _built_on(pod: Socket, port: Link) -> list[Link]:
    """The pod may have made some itself. A veth link names its peer as its parent."""
    virtual = (link for link in links.all_links(pod) if link.kind and link.kind != "veth")
    return [link for link in virtual if link.parent == port.ifindex]


def _vlans(pod: Socket, port: Link) -> list[Link]:
    return [link for link in links.all_links(pod) if link.kind == "vlan" and link.parent == port.ifindex]


def _set_up(pod: Socket, link: Link) -> None:
    if not link.up:
        with attempting(f"set {link.name} up"):
            pod.link("set", index=link.ifindex, state="up")


def _route(destination: str, gateway: str | None = None) -> LinkRoute:
    place = ipaddress.ip_network(destination, strict=False)
    if place.version == 6:
        return LinkRoute(socket.AF_INET6, str(place), _MAIN, _STATIC, gateway=gateway)
    return LinkRoute(
        socket.AF_INET, str(place), _MAIN, _STATIC, 0 if gateway else _LINK_SCOPE, gateway=gateway
    )


def _add(pod: Socket, link: Link, addresses: Sequence[LinkAddress], routes: Sequence[LinkRoute]) -> None:
    """What is sent from one of the addresses leaves by this link, though another is on the same subnet."""
    table = _TABLES + link.ifindex
    for address in addresses:
        addressing.add_address(pod, link, address, at_once=True)
    routable = [address for address in addresses if not address.local.startswith("fe80:")]
    subnets = [_route(f"{address.peer or address.local}/{address.prefix}") for address in routable]
    for subnet in dict.fromkeys(subnets):
        addressing.add_route(pod, link, replace(subnet, table=table))
    for route in routes:
        for placed in _placed(route, link, table if routable else None):
            addressing.add_route(pod, link, placed)
    for address in routable:
        _add_rule(pod, address.local, table)


def _add_rule(pod: Socket, source: str, table: int) -> None:
    family, bits = (socket.AF_INET6, 128) if ":" in source else (socket.AF_INET, 32)
    with attempting(f"add the routing rule for {source}", fine=errno.EEXIST):
        pod.rule("add", family=family, src=source, src_len=bits, table=table, priority=_RULE_PRIORITY)


def _placed(route: LinkRoute, link: Link, table: int | None) -> Iterator[LinkRoute]:
    """The route as it goes into the link's own `table`, and into the pod's."""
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
