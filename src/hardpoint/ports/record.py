"""What is stored of a port while a pod has it. A new field needs a default that asks for no change."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from hardpoint.linux.routing import UNICAST
from hardpoint.ports.ipam import Lease
from hardpoint.ports.network import PortNetwork

_FOREVER = 2**32 - 1


class LinkAddress(Struct, frozen=True, rename="camel", omit_defaults=True):
    local: str
    prefix: int
    scope: int = 0
    flags: int = 0
    peer: str | None = None
    broadcast: str | None = None
    label: str | None = None
    seconds: int = _FOREVER  # what was left of a lease
    metric: int | None = None
    preferred_seconds: int | None = None  # if that is less, as for a deprecated address


class LinkRoute(Struct, frozen=True, rename="camel", omit_defaults=True):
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
    realms: int = 0
    seconds: int | None = None  # what was left, if it expires


class SavedEntry(Struct, frozen=True):
    """A queueing discipline, class, filter or neighbour of the link, as the netlink request that makes it."""

    title: str  # for people, and unique on its link
    kind: int
    body: bytes


class Origin(Struct, frozen=True, rename="camel"):
    """Which of its PCI function's interfaces a link is. A fact that is None rules out no link."""

    binding: int | None  # changes when a driver is bound to the function again
    alone: bool  # the function had no other interface, in any namespace
    dev_port: int | None
    port_name: str | None
    others: tuple[int, ...]  # the indexes of its other interfaces on the node


class InPod(Struct, frozen=True, omit_defaults=True):
    """What the port was given. A container's restart sets this up again, whatever the config is by then."""

    driver: str
    name: str
    network: PortNetwork
    lease: Lease | None = None
    bond: str = ""  # the name of the bond that it joins. Only one member's record has the bond's addresses

    @property
    def given(self) -> tuple[str, ...]:
        """Its addresses, besides those that it kept."""
        leased = self.lease.addresses if self.lease else None
        return *self.network.addresses, *(leased or ())

    @property
    def awaits_lease(self) -> bool:
        return self.lease is not None and self.lease.addresses is None


class _Lent(Struct, frozen=True, kw_only=True, rename="camel"):
    pod: InPod | None = None

    @property
    def kept(self) -> list[LinkAddress]:
        """The addresses that it takes into the pod."""
        return self._on_node if self.pod and self.pod.network.keep else []

    @property
    def in_pod(self) -> tuple[str, ...]:
        """All of its addresses in the pod, each with its prefix length."""
        given = self.pod.given if self.pod else ()
        return *given, *(f"{address.local}/{address.prefix}" for address in self.kept)

    @property
    def reserved(self) -> list[str]:
        """The addresses that it has in the pod or will have again on the node, without prefix lengths."""
        return [*without_prefixes(self.in_pod), *(address.local for address in self._on_node)]

    @property
    def _on_node(self) -> list[LinkAddress]:
        return []


class SavedChild(_Lent, frozen=True):
    """A link that was made for a pod, on a port that stays on the node."""

    name: str  # of that port, or of its bond
    kind: str
    index: int  # in the pod
    functions: tuple[str, ...]  # the PCI addresses of the port, or of the bond's members


class SavedLink(_Lent, frozen=True):
    """How the node had set a link up."""

    name: str
    speed: int
    mac: str
    permanent_mac: str
    pci_address: str  # empty where the kernel does not tell it over netlink
    index: int
    mtu: int
    alias: str
    up: bool
    origin: Origin
    addresses: tuple[LinkAddress, ...] = ()
    routes: tuple[LinkRoute, ...] = ()
    altnames: tuple[str, ...] | None = None
    flags: int | None = None
    settings: dict[str, int | str] = {}
    driver_settings: dict[str, list[int]] = {}  # by `ethtool` group
    ipv4_conf: tuple[int, ...] = ()
    addr_gen_mode: int | None = None
    sysctls: dict[str, str] = {}  # the rest of them
    token: str = ""  # IPv6's
    ipv4_limits: dict[str, int] = {}  # of GSO and GRO
    programs: dict[str, list[int]] = {}  # the IDs of BPF programs, by hook
    entries: tuple[SavedEntry, ...] = ()

    @property
    def _on_node(self) -> list[LinkAddress]:
        return [address for address in self.addresses if not address.local.startswith("fe80:")]


PortRecord = SavedLink | SavedChild


def without_prefixes(addresses: tuple[str, ...]) -> list[str]:
    return [address.partition("/")[0] for address in addresses]


def is_child(stored: Mapping[str, Any]) -> bool:
    return "kind" in stored


def load(stored: Any) -> PortRecord:
    """From the JSON data of any release. Raises msgspec.ValidationError for another kind of device's."""
    fields = msgspec.convert(stored, dict[str, Any])
    if is_child(fields):
        return msgspec.convert(fields, SavedChild)
    return msgspec.convert(_migrate(fields), SavedLink)


def _migrate(stored: Mapping[str, Any]) -> dict[str, Any]:
    fields = dict(stored)
    if not fields.get("origin"):  # 0.1.0 recorded none, and took each function to have one interface
        fields["origin"] = {"binding": None, "alone": True, "devPort": None, "portName": None, "others": []}
    if "ethtool" in fields:  # the name in 0.2.0, which would fail on newer groups after a rollback
        fields["driverSettings"] = fields.pop("ethtool")
    return fields
