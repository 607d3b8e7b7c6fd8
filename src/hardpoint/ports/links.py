"""Links, addresses and routes, through pyroute2. It is slow to load, so import this module on first use."""

import contextlib
import errno
import ipaddress
import itertools
import os
import socket
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from hardpoint.linux.netdev import Interface
from hardpoint.linux.routing import MULTICAST, UNICAST
from hardpoint.ports import netns
from hardpoint.ports.iproute import IPRoute, NetlinkError
from hardpoint.ports.record import LinkAddress, LinkRoute

Socket = Any  # pyroute2 has no type annotations

_IFF_UP = 1
_NO_DAD, _NO_PREFIX_ROUTE, _AUTO_JOIN = 0x02, 0x200, 0x400
_DEPRECATED = 0x20
_ON_LINK = 0x04
_AUTOMATIC_ADDRESSES = (2, 3)  # The kernel makes those of IFAPROT_KERNEL_RA and _LL again.
_BY_KERNEL, _BY_ROUTER = 2, 9  # RTPROT_KERNEL and _RA
# What `ip link set` changes and a move keeps, besides the name, MAC, MTU and alias. By pyroute2's names.
_SETTINGS = (
    "broadcast",
    "txqlen",
    "group",
    "linkmode",
    "proto_down",
    "gso_max_size",
    "gso_max_segs",
    "gro_max_size",
)


class Link(NamedTuple):
    ifindex: int
    name: str
    mac: str
    permanent_mac: str
    pci_address: str  # from Linux 5.16
    mtu: int
    alias: str
    up: bool
    running: bool
    master: int | None
    altnames: tuple[str, ...] = ()
    port_name: str = ""  # phys_port_name
    kind: str = ""  # such as vlan or bridge; empty for hardware
    flags: int = 0
    settings: Mapping[str, int | str] = MappingProxyType({})
    parent: int | None = None  # the index of the link that it is built on, if that is in its namespace
    vlan: int | None = None

    @property
    def names(self) -> tuple[str, ...]:
        """No other link of its namespace can have any of these, as a name or as an altname."""
        return self.name, *self.altnames


@contextlib.contextmanager
def connect() -> Iterator[Socket]:
    """To this thread's network namespace."""
    # Strict checking makes the kernel filter dumps: a node can have thousands of routes.
    with attempting("use netlink"), IPRoute(strict_check=True, groups=0) as netlink:
        yield netlink


@contextlib.contextmanager
def connect_in(namespace: int) -> Iterator[Socket]:
    """To that namespace, for a thread that stays where it is."""
    with contextlib.ExitStack() as stack:
        with netns.inside(namespace):
            netlink = stack.enter_context(connect())
        yield netlink


@contextlib.contextmanager
def attempting(what: str, fine: int | None = None) -> Iterator[None]:
    """Turns the kernel's refusal into an OSError that says what was refused. The code `fine` is ignored."""
    try:
        yield
    except NetlinkError as error:
        if error.code != fine:
            remedy = "; the agent needs CAP_NET_ADMIN" if error.code == errno.EPERM else ""
            raise OSError(error.code, f"cannot {what}: {os.strerror(error.code)}{remedy}") from error


def all_links(netlink: Socket) -> list[Link]:
    return [_link(message) for message in netlink.get_links()]


def link_named(netlink: Socket, name: str) -> Link | None:
    with attempting(f"look up {name}", fine=errno.ENODEV):
        return _link(netlink.link("get", ifname=os.fsencode(name))[0])
    return None


def link_at(netlink: Socket, index: int) -> Link:
    with attempting(f"look up link {index}"):
        return _link(netlink.link("get", index=index)[0])


def link_of(netlink: Socket, interface: Interface) -> Link | None:
    """By name and MAC, as the index in sysfs may be another namespace's."""
    link = link_named(netlink, interface.name)
    return link if link and link.mac == interface.mac else None


def names_of(links: Iterable[Link]) -> set[str]:
    return {name for link in links for name in link.names}


def free_name(wanted: str, spare: str, taken: Collection[str]) -> str:
    numbered = (f"{spare[:11]}x{number}" for number in itertools.count(1))
    return next(name for name in itertools.chain([wanted, spare], numbered) if name not in taken)


def remove_altnames(netlink: Socket, link: Link, names: Iterable[str]) -> None:
    for name in names:
        with attempting(f"remove the altname {name!r}", fine=errno.ENOENT):
            netlink.link("property_del", index=link.ifindex, altname=[os.fsencode(name)])


def send(netlink: Socket, link: Link, namespace: int, name: str, taken: Collection[str]) -> None:
    """Moves the link. `taken` are the names in `namespace`: the kernel refuses an altname that is one."""
    remove_altnames(netlink, link, {name, *taken}.intersection(link.altnames))
    netlink.link("set", index=link.ifindex, net_ns_fd=namespace, ifname=name)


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
    destination = ipaddress.ip_network(route.destination, strict=False)
    own = [address for address in addresses if _subnet_of(address) == destination]
    is_made_with_address = any(not address.flags & _NO_PREFIX_ROUTE for address in own)
    return not own or (is_made_with_address and not route.metrics)


def _subnet_of(address: LinkAddress) -> object:
    return ipaddress.ip_network(f"{address.peer or address.local}/{address.prefix}", strict=False)


def _all_routes(netlink: Socket, link: Link) -> list[LinkRoute]:
    routes = []
    for family in (socket.AF_INET, socket.AF_INET6):
        with attempting(f"list the routes of {link.name}", fine=errno.EOPNOTSUPP):
            for message in netlink.route("dump", family=family, oif=link.ifindex, dump_filter=None):
                # Where IPv6 is off, the kernel answers with every other family's routes.
                if message["family"] == family and message["type"] in (UNICAST, MULTICAST):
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
    if route.protocol == _BY_KERNEL and route not in _all_routes(netlink, link):
        place = {"family": route.family, "dst": route.destination, "table": route.table, "scope": route.scope}
        with attempting(f"replace the route to {route.destination}", fine=errno.ESRCH):
            netlink.route("del", oif=link.ifindex, proto=_BY_KERNEL, priority=route.priority or 0, **place)
    add_route(netlink, link, route)


def add_route(netlink: Socket, link: Link, route: LinkRoute) -> None:
    optional = {
        "gateway": route.gateway,
        "via": route.via,
        "prefsrc": route.source,
        "priority": route.priority,
        "metrics": route.metrics,
        "tos": route.tos,
        "pref": route.preference,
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


def _link(message: Any) -> Link:
    # pyroute2 searches all of a message's attributes for each one that it is asked for.
    slots = {slot.name: slot for slot in message["attrs"]}

    def get(key: str) -> Any:
        slot = slots.get(f"IFLA_{key.upper()}")
        return slot.value if slot else None

    properties, info = get("prop_list"), get("linkinfo")
    altnames = properties.get_attrs("IFLA_ALT_IFNAME") if properties else ()
    kind = info.get("kind", "") if info else ""
    settings = {key: get(key) for key in _SETTINGS}
    # A pod can put any bytes in a name, and pyroute2 hands on those that are not UTF-8.
    return Link(
        ifindex=message["index"],
        name=os.fsdecode(get("ifname")),
        mac=get("address") or "",
        permanent_mac=get("perm_address") or "",
        pci_address=get("parent_dev_name") or "",
        mtu=get("mtu"),
        alias=os.fsdecode(get("ifalias") or ""),
        up=bool(message["flags"] & _IFF_UP),
        running=get("operstate") in ("UP", "UNKNOWN"),
        master=get("master"),
        altnames=tuple(map(os.fsdecode, altnames)),
        port_name=get("phys_port_name") or "",
        kind=kind,
        flags=message["flags"],
        settings={key: value for key, value in settings.items() if value is not None},
        parent=get("link") if get("link_netnsid") is None else None,
        vlan=info.get(("data", "vlan_id")) if kind == "vlan" else None,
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
    )
