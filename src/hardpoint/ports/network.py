"""A port's network in its pod, as users write it. Plain data, which is also stored."""

import ipaddress
import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from hardpoint._util.shapes import Json
from hardpoint.ports.vf import VfSettings

NAME_LENGTH = 15  # of an interface
MAX_ITEMS = 64  # of any list: each costs the pod's start some milliseconds
CHILD_KINDS = ("macvlan", "ipvlan")
CHILD_KIND = "childKind"  # the attribute that has one of those, on a device that is a child link

IpInterface = ipaddress.IPv4Interface | ipaddress.IPv6Interface
Mtu = Annotated[int, Meta(ge=68, le=65535)]
Vlan = Annotated[int, Meta(ge=1, le=4094)]
Count = Annotated[int, Meta(ge=1, le=1000, description="How many containers may share each port or function")]
Setting = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Sysctls = dict[str, str | int]
ClaimKey = Literal["name", "addresses", "routes", "mtu", "keep", "vlan", "sysctls", "ethtool", "bond", "vf"]


class Route(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    dst: str
    gw: str | None = None

    def __post_init__(self) -> None:
        try:
            destination = ipaddress.ip_network(self.dst if "%" not in self.dst else "")
        except ValueError:
            raise ValueError(
                f"dst: {self.dst[:60]!r} is not a network, such as 239.0.0.0/8, with zeros after its prefix"
            ) from None
        if self.gw is None:
            return
        try:
            gateway = ipaddress.ip_address(self.gw if "%" not in self.gw else "")
        except ValueError:
            raise ValueError(f"gw: {self.gw[:60]!r} is not an address, such as 192.0.2.254") from None
        if gateway.version != destination.version or not _is_assignable(gateway):
            raise ValueError(
                f"gw: {self.gw} cannot lead to {self.dst}; give an IPv{destination.version} router"
            )


class Rings(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    rx: Setting | None = None
    tx: Setting | None = None


class Channels(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    rx: Setting | None = None
    tx: Setting | None = None
    other: Setting | None = None
    combined: Setting | None = None


class Coalesce(Struct, frozen=True, rename="camel", forbid_unknown_fields=True, omit_defaults=True):
    rx_usecs: Setting | None = None
    rx_frames: Setting | None = None
    tx_usecs: Setting | None = None
    tx_frames: Setting | None = None
    adaptive_rx: bool | None = None
    adaptive_tx: bool | None = None


class Ethtool(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """None leaves a setting as the node has it."""

    rings: Rings | None = None
    channels: Channels | None = None
    coalesce: Coalesce | None = None
    features: dict[str, bool] | None = None

    def __post_init__(self) -> None:
        if len(self.features or ()) > MAX_ITEMS:
            raise ValueError(f"features: more than the limit of {MAX_ITEMS}")
        for feature in self.features or ():
            if not re.fullmatch(r"[-\w]{1,32}", feature, re.ASCII):
                raise ValueError(f"features: {feature[:60]!r} is not a feature, such as gro or rx-checksum")


class Bond(Struct, frozen=True, forbid_unknown_fields=True):
    mode: Literal["active-backup", "balance-xor", "802.3ad"] = "active-backup"


class Network(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """The `network` key of a section or a pool."""

    keep: bool = False
    name: str | None = None
    mtu: Mtu | None = None
    vlan: Vlan | None = None
    routes: tuple[Route, ...] = ()
    ipam: Json | None = None
    sysctls: Sysctls | None = None
    ethtool: Ethtool | None = None
    bond: Bond | None = None

    def __post_init__(self) -> None:
        _check_sysctls(self.sysctls or {})
        _check(self.name, self.vlan, self.routes)
        if self.keep and self.bond:
            raise ValueError("keep: a member of a bond has no addresses of its own; remove keep or bond")
        if self.ipam is not None:
            _check_plugin(self.ipam.get("type"))


class PortNetwork(Network, frozen=True, kw_only=True):
    """What one port gets."""

    addresses: tuple[str, ...] = ()
    vf: VfSettings | None = None  # what its class and its claim add to its entry's


class PortConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """What a claim, a class or a pod asks for. None leaves a key as it is."""

    keep: bool | None = None
    name: str | None = None
    mtu: Mtu | None = None
    vlan: Vlan | None = None
    routes: tuple[Route, ...] | None = None
    addresses: tuple[str, ...] | None = None
    sysctls: Sysctls | None = None
    ethtool: Ethtool | None = None
    bond: Bond | None = None
    vf: VfSettings | None = None

    def __post_init__(self) -> None:
        _check_sysctls(self.sysctls or {})
        _check(self.name, self.vlan, self.routes or ())
        if len(self.addresses or ()) > MAX_ITEMS:
            raise ValueError(f"addresses: more than the limit of {MAX_ITEMS}")
        for text in self.addresses or ():
            parse_address(text, f"addresses: {text[:60]!r}")

    @property
    def given(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value is not None}


class ChildOf(NamedTuple):
    kind: str  # macvlan or ipvlan
    interface: str
    functions: tuple[str, ...]  # the PCI addresses behind that interface


class Wanted(NamedTuple):
    """A port that a container is to have."""

    id: str
    driver: str  # the one that its function should have
    name: str  # in the pod, if that is free
    network: PortNetwork
    parent: ChildOf | None = None  # None if the port itself moves
    bond: str = ""  # the name of the bond that it joins


def resolve(network: Network, configs: Iterable[PortConfig] = ()) -> PortNetwork:
    """Key by key, and the last one wins. `addresses` take the place of `ipam`. Raises ValueError."""
    keys = asdict(network)
    for config in configs:
        earlier_vf = keys.get("vf")
        keys |= config.given
        if earlier_vf and config.vf:
            keys["vf"] = earlier_vf.overridden_by(config.vf)
        if config.addresses is not None:
            keys["addresses"] = tuple(str(ipaddress.ip_interface(text)) for text in config.addresses)
            keys["ipam"] = None
    return PortNetwork(**keys)


def one_network_to_a_bond(ports: Sequence[Wanted]) -> list[Wanted]:
    """One member of a bond brings all of its addresses and routes, and the others join without."""
    result = []
    for port in ports:
        members = [other for other in ports if other.bond == port.bond] if port.bond else [port]
        first = next((member for member in members if member.network.addresses), members[0])
        if port is first:
            addresses = dict.fromkeys(address for member in members for address in member.network.addresses)
            network = replace(port.network, addresses=tuple(addresses))
        else:
            network = replace(port.network, ipam=None, addresses=(), routes=())
        result.append(port._replace(network=network))
    return result


def check_for_child(network: Network, kind: str) -> None:
    """Raises ValueError for what a child link of that kind cannot have."""
    if network.keep:
        raise ValueError(f"keep: with {kind}, the port and its addresses stay on the node; remove this key")
    if network.bond:
        raise ValueError(f"bond: {kind} links are not bonded; make the bond on the node, and share that")
    tuned = network.ethtool
    if tuned and (tuned.rings or tuned.channels or tuned.coalesce):
        raise ValueError(f"ethtool: a {kind} link has only features; set the rest on the node's port")
    if network.vlan and kind == "ipvlan":
        raise ValueError("vlan: ipvlan delivers nothing to a VLAN link on top of it; use macvlan")


def parse_address(text: str, subject: str) -> IpInterface:
    """Raises ValueError, with a message that starts with `subject`."""
    try:
        address = ipaddress.ip_interface(text if re.fullmatch(r"[0-9A-Fa-f:.]+/[0-9.]+", text) else "")
    except ValueError:
        raise ValueError(f"{subject} is not an address with a prefix length, such as 192.0.2.1/24") from None
    if not _is_assignable(address.ip):
        raise ValueError(f"{subject} is a multicast, loopback or zero address, which a port cannot have")
    return address


def link_name(port: str, vlan: int | None) -> str:
    """Of the link that has the addresses: the port, or its VLAN. A long name loses its start."""
    return f"{port}.{vlan}"[-NAME_LENGTH:] if vlan else port


def _is_assignable(address: ipaddress.IPv4Address | ipaddress.IPv6Address) -> bool:
    return not (address.is_multicast or address.is_unspecified or address.is_loopback)


def _check_sysctls(sysctls: Sysctls) -> None:
    if len(sysctls) > MAX_ITEMS:
        raise ValueError(f"sysctls: more than the limit of {MAX_ITEMS}")
    for key, value in sysctls.items():
        if not re.fullmatch(r"net(\.[-\w]{1,64}){2,6}", key, re.ASCII):
            example = "net.ipv4.conf.IFNAME.force_igmp_version"
            raise ValueError(f"sysctls: {key[:80]!r} is not a network sysctl, such as {example}")
        if not re.fullmatch(r"[ -~]{1,1024}", str(value)):
            raise ValueError(f"sysctls: the value of {key} must be one line, of up to 1,024 characters")


def _check_plugin(plugin: object) -> None:
    if not (isinstance(plugin, str) and re.fullmatch(r"\w[-\w.]{0,99}", plugin, re.ASCII)):
        raise ValueError("ipam: type must be a plugin's file name in --cni-bin-dir, such as host-local")
    if plugin == "whereabouts":
        raise ValueError(
            "ipam: whereabouts frees every lease that Multus has not written into the pod's network-status, "
            "so another pod would get a live address; use dhcp, or host-local with a range for each node"
        )


def _check(name: str | None, vlan: int | None, routes: tuple[Route, ...]) -> None:
    if len(routes) > MAX_ITEMS:
        raise ValueError(f"routes: more than the limit of {MAX_ITEMS}")
    if name is None:
        return
    if not re.fullmatch(r"\w[-\w.]{0,14}", name, re.ASCII):
        raise ValueError(f"name: {name[:60]!r} will not do; use up to 15 letters, digits, '-', '_' and '.'")
    if name in ("lo", "eth0", "all", "default"):
        raise ValueError(f"name: {name} is taken in every pod; choose another")
    if vlan and len(f"{name}.{vlan}") > NAME_LENGTH:
        raise ValueError(f"name: {name}.{vlan} is too long for the VLAN's link; shorten it to 15 characters")
