"""How the node had set a link up, to put it back. This is stored: a new field needs a default."""

from typing import Any

from msgspec import Struct

from hardpoint.linux.netlink import UNICAST, Link, Socket, routes_through
from hardpoint.ports import devconf, ethtool
from hardpoint.ports.ipam import Lease
from hardpoint.ports.network import PortNetwork

NO_DAD = 0x02
_KEPT_FLAGS = NO_DAD | 0x200  # and IFA_F_NOPREFIXROUTE
_ON_LINK = 0x04
_FOREVER = 2**32 - 1
_AUTOMATIC_ADDRESSES = (2, 3)  # IFAPROT_KERNEL_RA and _LL: the kernel makes these again
_AUTOMATIC_ROUTES = (2, 9)  # RTPROT_KERNEL and _RA: likewise


class Address(Struct, frozen=True, rename="camel", omit_defaults=True):
    local: str
    prefix: int
    scope: int = 0
    flags: int = 0
    peer: str | None = None
    broadcast: str | None = None
    label: str | None = None
    seconds: int = _FOREVER  # what was left of a lease
    metric: int | None = None


class Route(Struct, frozen=True, rename="camel", omit_defaults=True):
    family: int
    destination: str
    table: int
    protocol: int
    scope: int = 0
    flags: int = 0
    gateway: str | None = None
    via: dict[str, Any] | None = None  # a gateway of the other family
    source: str | None = None
    priority: int | None = None
    metrics: dict[str, Any] | None = None
    type: int = UNICAST
    tos: int = 0
    preference: int = 0  # of an IPv6 router


class Origin(Struct, frozen=True, rename="camel"):
    """Which of its PCI function's interfaces a link is."""

    binding: int  # changes when a driver is bound to the function again
    alone: bool  # the function had no other interface, in any namespace
    dev_port: int
    port_name: str
    others: tuple[int, ...]  # the indexes of its other interfaces on the node


class InPod(Struct, frozen=True, omit_defaults=True):
    """What the port was given. A container's restart sets this up again, whatever the config is by then."""

    driver: str
    name: str
    network: PortNetwork
    lease: Lease | None = None

    @property
    def given(self) -> tuple[str, ...]:
        """Its addresses, besides those that it kept."""
        return *self.network.addresses, *((self.lease and self.lease.addresses) or ())


class SavedLink(Struct, frozen=True, rename="camel"):
    name: str
    speed: int
    mac: str
    permanent_mac: str
    pci_address: str  # empty where the kernel does not tell it over netlink
    index: int
    mtu: int
    alias: str
    up: bool
    addresses: tuple[Address, ...] = ()
    routes: tuple[Route, ...] = ()
    # 0.1.0 recorded none of the rest.
    origin: Origin | None = None
    altnames: tuple[str, ...] | None = None
    flags: int | None = None
    settings: dict[str, int | str] = {}
    ethtool: dict[str, list[int]] = {}
    ipv4_conf: tuple[int, ...] = ()
    addr_gen_mode: int | None = None
    pod: InPod | None = None

    @property
    def port_addresses(self) -> list[str]:
        """Those that it takes into the pod. Like the next two, without a prefix length."""
        return self._on_node if self.pod and self.pod.network.keep else []

    @property
    def link_addresses(self) -> list[str]:
        """Those that it is given there, on its VLAN if it has one."""
        return [each.partition("/")[0] for each in self.pod.given] if self.pod else []

    @property
    def reserved(self) -> list[str]:
        """Those that it has in the pod, or will have again on the node."""
        return [*self.link_addresses, *self._on_node]

    @property
    def _on_node(self) -> list[str]:
        return [each.local for each in self.addresses if not each.local.startswith("fe80:")]


def capture(netlink: Socket, link: Link, speed: int, origin: Origin) -> SavedLink:
    addresses = [
        Address(
            entry.get("local") or entry.get("address"),
            entry["prefixlen"],
            entry["scope"],
            (entry.get_attr("IFA_FLAGS") or 0) & _KEPT_FLAGS,
            entry.get("address") if entry.get("local") not in (None, entry.get("address")) else None,
            entry.get("broadcast"),
            entry.get("label"),
            entry.get("cacheinfo")["ifa_valid"],
            entry.get_attr("IFA_RT_PRIORITY"),
        )
        for entry in netlink.get_addr(index=link.ifindex)
        if entry.get("proto") not in _AUTOMATIC_ADDRESSES
    ]
    routes = [
        Route(
            route["family"],
            f"{route.get('dst')}/{route['dst_len']}",
            route.get_attr("RTA_TABLE"),
            route["proto"],
            route["scope"],
            route["flags"] & _ON_LINK,
            route.get("gateway"),
            {"family": via["family"], "addr": via["addr"]} if (via := route.get("via")) else None,
            route.get("prefsrc"),
            route.get("priority"),
            {key[5:].lower(): value for key, value in it["attrs"]} if (it := route.get("metrics")) else None,
            route["type"],
            route["tos"],
            route.get_attr("RTA_PREF") or 0,
        )
        for route in routes_through(netlink, link)
        if route["proto"] not in _AUTOMATIC_ROUTES
    ]
    routes.sort(key=lambda route: bool(route.gateway or route.via))  # a gateway needs a route to it first
    return SavedLink(
        link.name,
        speed,
        link.mac,
        link.permanent_mac,
        link.pci_address,
        link.ifindex,
        link.mtu,
        link.alias,
        link.up,
        tuple(addresses),
        tuple(routes),
        origin,
        link.altnames,
        link.flags,
        dict(link.settings),
        ethtool.read(link.name),
        *devconf.read(netlink, link),
    )
