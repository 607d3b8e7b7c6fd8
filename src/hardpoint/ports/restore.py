"""Sets a link up again as it was recorded."""

import contextlib
import errno
import os
from collections.abc import Iterator

from hardpoint.linux.netlink import Link, Socket, attempting, link_at, remove_altnames
from hardpoint.ports import devconf, ethtool
from hardpoint.ports.saved_link import NO_DAD, Address, Route, SavedLink

# IFF_DEBUG, _NOTRAILERS, _NOARP, _PROMISC, _ALLMULTI, _MULTICAST, _PORTSEL, _AUTOMEDIA and _DYNAMIC
_SETTABLE_FLAGS = 0xF3A4


def restore(netlink: Socket, link: Link, saved: SavedLink, name: str) -> list[str]:
    """Changes only what differs, so a port that never left is not disturbed. Gives what was refused.

    The node or the driver may have changed meanwhile, and one refusal must not cost the other settings.
    Raises OSError if the link cannot be changed at all, or cannot take `name`.
    """
    refused = []

    @contextlib.contextmanager
    def step(what: str) -> Iterator[None]:
        try:
            with attempting(what):
                yield
        except OSError as error:
            refused.append(error.strerror or str(error))

    # This comes first, and also when it changes nothing: it shows that the agent may change the link.
    with attempting(f"restore {saved.name}"):
        stays_up = link.up and saved.up and (link.name, link.mac) == (name, saved.mac)
        netlink.link("set", index=link.ifindex, state="up" if stays_up else "down")
        if link.name != name:
            # udev makes the usual name an altname of a link that comes back under another.
            remove_altnames(netlink, link, {name} & set(link.altnames))
            netlink.link("set", index=link.ifindex, ifname=name)
    link = link_at(netlink, link.ifindex)

    if saved.altnames is not None:
        with step("remove an altname"):
            remove_altnames(netlink, link, set(link.altnames) - set(saved.altnames))
        for altname in (each for each in saved.altnames if each not in link.names):
            with step(f"add the altname {altname}"):
                netlink.link("property_add", index=link.ifindex, altname=[os.fsencode(altname)])
    present = {"address": link.mac, "mtu": link.mtu, "ifalias": link.alias, **link.settings}
    for key, wanted in {
        "address": saved.mac,
        "mtu": saved.mtu,
        "ifalias": saved.alias,
        **saved.settings,
    }.items():
        if present.get(key) != wanted:
            with step(f"set its {key} to {wanted!r}"):
                netlink.link("set", index=link.ifindex, **{key: wanted})
    if saved.flags is not None and (changed := (link.flags ^ saved.flags) & _SETTABLE_FLAGS):
        with step("set its flags"):
            netlink.link("set", index=link.ifindex, flags=saved.flags & changed, change=changed)
    for group, words in saved.ethtool.items():
        if ethtool.read(name).get(group) != words:  # read each time, since one group may change another
            with step(f"set its {group}"):
                ethtool.write(name, group, words)
    with step("set its sysctls"):
        devconf.write(netlink, link, saved.ipv4_conf, saved.addr_gen_mode)
    if saved.up and not stays_up:
        with step("set it up"):
            netlink.link("set", index=link.ifindex, state="up")

    sources = {route.source for route in saved.routes}
    for address in saved.addresses:
        with step("add an address"):
            add_address(netlink, link, address, at_once=address.local in sources)
    for route in saved.routes:
        with step("add a route"):
            add_route(netlink, link, route)
    return refused


def add_address(netlink: Socket, link: Link, address: Address, at_once: bool) -> None:
    """`at_once` skips IPv6's search for duplicates, during which the address cannot be used."""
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
            flags=address.flags | (NO_DAD if at_once and ":" in address.local else 0),
            valid_lft=max(address.seconds, 1),
            preferred_lft=max(address.seconds, 1),
            **{key: value for key, value in optional.items() if value},
        )


def add_route(netlink: Socket, link: Link, route: Route) -> None:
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
