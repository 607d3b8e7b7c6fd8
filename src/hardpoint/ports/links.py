"""Links, through pyroute2. It is slow to load, so import this module on first use."""

import contextlib
import errno
import itertools
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from hardpoint.linux.netdev import Interface
from hardpoint.ports import netns
from hardpoint.ports.iproute import IPRoute, NetlinkError

Socket = Any  # pyroute2 has no type annotations

_IFF_UP = 1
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
