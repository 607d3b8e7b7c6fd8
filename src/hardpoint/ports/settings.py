"""Records all of a link's settings, and puts them back.

Some settings follow a port from one namespace to the next, so the next holder would inherit a pod's. A move
resets the others. The link stays down until both kinds are back: a default such as `accept_ra` must never
meet the wire.
"""

import contextlib
import os
import struct
from collections.abc import Iterator

from hardpoint.linux import netlink
from hardpoint.ports import addressing, entries, ethtool, links, programs, sysctls
from hardpoint.ports.links import Link, Socket, attempting
from hardpoint.ports.record import Origin, SavedLink

# IFF_DEBUG, _NOTRAILERS, _NOARP, _PROMISC, _ALLMULTI, _MULTICAST, _PORTSEL, _AUTOMEDIA and _DYNAMIC
_SETTABLE_FLAGS = 0xF3A4
_IPV4_LIMITS = {"gso_ipv4_max_size": 63, "gro_ipv4_max_size": 64}  # attributes that pyroute2 does not know


class Refusals:
    """What the kernel would not put back. One refusal must not cost the other settings."""

    def __init__(self, is_rebound: bool) -> None:
        self.inherited: list[str] = []  # the next holder would get the pod's setting
        self.lost: list[str] = []  # only the node misses it
        self._is_rebound = is_rebound

    @property
    def keeps_pods_setting(self) -> bool:
        """A driver that is bound again has forgotten whatever the pod set."""
        return bool(self.inherited) and not self._is_rebound

    @contextlib.contextmanager
    def step(self, what: str, inherited: bool = False) -> Iterator[None]:
        try:
            with attempting(what):
                yield
        except OSError as error:
            (self.inherited if inherited else self.lost).append(error.strerror or str(error))


def capture(node: Socket, link: Link, speed: int, origin: Origin) -> SavedLink:
    families = sysctls.families(link.ifindex)
    addresses = tuple(addressing.addresses_of(node, link))
    return SavedLink(
        name=link.name,
        speed=speed,
        mac=link.mac,
        permanent_mac=link.permanent_mac,
        pci_address=link.pci_address,
        index=link.ifindex,
        mtu=link.mtu,
        alias=link.alias,
        up=link.up,
        origin=origin,
        addresses=addresses,
        routes=tuple(addressing.routes_of(node, link, addresses)),
        altnames=link.altnames,
        flags=link.flags,
        settings=dict(link.settings),
        driver_settings=ethtool.read_all(link.name),
        ipv4_conf=families.ipv4_conf,
        addr_gen_mode=families.addr_gen_mode,
        sysctls=sysctls.of_link(link.name),
        token=families.token,
        ipv4_limits=_ipv4_limits(link),
        programs=programs.attached(link.ifindex),
        entries=tuple(entries.of_link(link.ifindex)),
    )


def restore(node: Socket, link: Link, saved: SavedLink, name: str, is_rebound: bool) -> Refusals:
    """Changes only what differs, so a port that never left is not disturbed.

    Raises OSError, and leaves the link down, if it cannot take `name` or one of its sysctls. While it keeps a
    setting of the pod's, it gets no address or route, so that the node's traffic never meets that setting.
    """
    refusals = Refusals(is_rebound)
    link = _rename(node, link, saved, name)
    _restore_programs(link, saved, refusals)  # first, since XDP limits the MTU and the channels
    _restore_altnames(node, link, saved, refusals)
    _restore_attributes(node, link, saved, refusals)
    _restore_ipv4_limits(link, saved, refusals)  # after the general limits, which overwrite these
    refused_groups = _restore_groups(name, saved, list(saved.driver_settings))
    # A later group may have been in the way.
    refused_groups = _restore_groups(name, saved, list(refused_groups))
    # The token is tried on both sides of the sysctls, which may turn router advertisements on or off.
    with contextlib.suppress(OSError):
        sysctls.restore_token(link.ifindex, saved.token)
    sysctls.restore_link(name, saved.sysctls)
    sysctls.restore_families(link.ifindex, saved.ipv4_conf, saved.addr_gen_mode)
    with refusals.step("set its IPv6 token"):
        sysctls.restore_token(link.ifindex, saved.token)
    refusals.lost += entries.restore(link.ifindex, saved.entries)
    if refusals.keeps_pods_setting:
        return refusals

    if saved.up and not link.up:
        with refusals.step("set it up"):
            node.link("set", index=link.ifindex, state="up")
            sysctls.restore_link(name, saved.sysctls)  # this has reset IPv6's own MTU
        # A driver may take a group only while it is up, and may just have made its RSS table anew.
        refused_groups = _restore_groups(name, saved, [*refused_groups, "RSS"])
    for title, why in refused_groups.items():
        (refusals.inherited if ethtool.GROUPS[title].affects_traffic else refusals.lost).append(why)
    if not refusals.keeps_pods_setting:
        _restore_network(node, link, saved, refusals)
    return refusals


def _restore_network(node: Socket, link: Link, saved: SavedLink, refusals: Refusals) -> None:
    sources = {route.source for route in saved.routes}
    for address in saved.addresses:
        with refusals.step("add an address"):
            addressing.add_address(node, link, address, at_once=address.local in sources)
    for route in saved.routes:
        with refusals.step("add a route"):
            addressing.restore_route(node, link, route)


def _rename(node: Socket, link: Link, saved: SavedLink, name: str) -> Link:
    """Sets the state also where that changes nothing, which shows that the agent may change the link."""
    stays_up = link.up and saved.up and (link.name, link.mac) == (name, saved.mac)
    with attempting(f"restore {saved.name}"):
        node.link("set", index=link.ifindex, state="up" if stays_up else "down")
        if link.name != name:
            # udev makes the usual name an altname of a link that comes back under another.
            links.remove_altnames(node, link, {name}.intersection(link.altnames))
            node.link("set", index=link.ifindex, ifname=name)
    return links.link_at(node, link.ifindex)


def _restore_programs(link: Link, saved: SavedLink, refusals: Refusals) -> None:
    for hook, program in programs.added_since(link.ifindex, saved.programs):
        with refusals.step("remove a program", inherited=True):
            programs.detach(link.ifindex, hook, program)
    present = programs.attached(link.ifindex)
    for hook in saved.programs.keys() & present.keys():
        for program in saved.programs[hook]:
            if program not in present[hook]:
                with refusals.step("attach a program"):
                    programs.attach(link.ifindex, hook, program)


def _restore_altnames(node: Socket, link: Link, saved: SavedLink, refusals: Refusals) -> None:
    if saved.altnames is None:
        return
    with refusals.step("remove an altname"):
        links.remove_altnames(node, link, set(link.altnames).difference(saved.altnames))
    for altname in saved.altnames:
        if altname not in link.names:
            with refusals.step(f"add the altname {altname}"):
                node.link("property_add", index=link.ifindex, altname=[os.fsencode(altname)])


def _restore_attributes(node: Socket, link: Link, saved: SavedLink, refusals: Refusals) -> None:
    present = {"address": link.mac, "mtu": link.mtu, "ifalias": link.alias, **link.settings}
    wanted = {"address": saved.mac, "mtu": saved.mtu, "ifalias": saved.alias, **saved.settings}
    for key, value in wanted.items():
        if present.get(key) != value:
            with refusals.step(f"set its {key} to {value!r}", inherited=True):
                node.link("set", index=link.ifindex, **{key: value})
    flags = link.flags if saved.flags is None else saved.flags
    changed = (link.flags ^ flags) & _SETTABLE_FLAGS
    if changed:
        with refusals.step("set its flags", inherited=True):
            node.link("set", index=link.ifindex, flags=flags & changed, change=changed)


def _ipv4_limits(link: Link) -> dict[str, int]:
    """Linux has them from 6.3."""
    found = netlink.link_attributes(link.ifindex)
    return {key: netlink.number(found[kind]) for key, kind in _IPV4_LIMITS.items() if kind in found}


def _restore_ipv4_limits(link: Link, saved: SavedLink, refusals: Refusals) -> None:
    present = _ipv4_limits(link)
    for key, value in saved.ipv4_limits.items():
        if present.get(key) == value:
            continue
        try:
            netlink.set_link(link.ifindex, _IPV4_LIMITS[key], struct.pack("I", value))
        except OSError as error:
            refusals.inherited.append(f"cannot set its {key} to {value}: {error.strerror}")


def _restore_groups(name: str, saved: SavedLink, titles: list[str]) -> dict[str, str]:
    """Gives why the driver refused each one that it did."""
    refused = {}
    for title in ethtool.GROUPS:
        if title in titles and title in saved.driver_settings:
            try:
                ethtool.restore(name, title, saved.driver_settings[title])
            except OSError as error:
                refused[title] = str(error.strerror)
    return refused
