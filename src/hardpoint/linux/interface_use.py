"""Whether the node uses an interface. Scans, moves, returns and installers all ask here.

A reason completes a sentence that starts with the interface. An address alone is no use: the node depends on
an interface when something is built on it, or when traffic that the node needs goes through it.

Addresses and routes are read once for a scan, since the kernel announces their changes. It announces nothing
of sockets, tunnels' peers, routing rules or pods' links, so those are asked through `poll`.
"""

import functools
import re
import socket
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from hardpoint.linux import routing, sockets
from hardpoint.linux.addresses import ip_addresses
from hardpoint.linux.host import Host, poll, with_recorded
from hardpoint.linux.netdev import mac_of
from hardpoint.linux.pci import PciFunction
from hardpoint.linux.proc_net import with_default_route
from hardpoint.linux.routing import KernelRoute, Prefix
from hardpoint.linux.sysfs import link_target, names_in
from hardpoint.linux.tunnels import tunnels
from hardpoint.linux.virtual_links import children_elsewhere

HAS_VIRTUAL_FUNCTIONS = "has virtual functions enabled"

_DEFAULT_ROUTE = "carries a default route"
_LINK_LOCAL = Prefix(b"\xfe\x80" + bytes(14), 10)
_PTP_EVENT_PORT = 319
# The servers of DNS, DHCP, TFTP, NTP, NetBIOS, IKE and discovery protocols listen on every address they find.
_PORTS_ON_EVERY_ADDRESS = (53, 67, 68, 69, 123, 137, 138, 500, 546, 547, 1900, 3702, 4500, 5353, 5355)
_NETWORK_MOUNT = re.compile(r" - (nfs4?|cifs|smb3|ceph) (\S+) (\S+)$", re.MULTILINE)
_SERVER_OPTION = re.compile(r"(?:^|,)(?:addr|mon_addr|traddr)=([^,]+)")
_ADDRESS = re.compile(r"[0-9]+(?:\.[0-9]+){3}|[0-9a-f]*:[0-9a-f]*:[0-9a-f:]*")

_Use = tuple[int, str]  # a link's index, or 0 for none, and the reason


class _Addressing(NamedTuple):
    """The addresses and routes of the links in question."""

    addresses: tuple[tuple[bytes, int], ...]  # each with its link
    routes: tuple[KernelRoute, ...]

    @property
    def owners(self) -> dict[bytes, int]:
        """The link of each address. Several links may have the same link-local one, so those are left out."""
        return {address: link for address, link in self.addresses if not _is_link_local(address)}

    @property
    def links(self) -> set[int]:
        return {link for _, link in self.addresses} | {link for route in self.routes for link in route.links}

    def without(self, links: set[int]) -> "_Addressing":
        addresses = tuple((address, link) for address, link in self.addresses if link not in links)
        return _Addressing(addresses, tuple(route for route in self.routes if links.isdisjoint(route.links)))


def used_by_node(host: Host, functions: Sequence[PciFunction], lifelines: Sequence[str]) -> dict[str, str]:
    """Why the first interface of each must stay, by PCI address. That is the one that a move takes."""
    reasons = {}
    addresses = {}  # by interface
    directories = {}
    for function in functions:
        if function.num_vfs:
            reasons[function.address] = HAS_VIRTUAL_FUNCTIONS
        elif function.interface_names:
            name = function.interface_names[0]
            addresses[name] = function.address
            directories[name] = f"{function.net_directory}/{name}"
    uses = interfaces_in_use(host, directories, lifelines)
    return reasons | {addresses[name]: use for name, use in uses.items()}


def interfaces_in_use(host: Host, directories: Mapping[str, str], lifelines: Sequence[str]) -> dict[str, str]:
    """What the node uses each interface for, by name.

    `directories` has each one's resolved place in sysfs. `lifelines` are the node's own addresses and the API
    server's.
    """
    reasons = {}
    for name, directory in directories.items():
        files = names_in(host, directory)
        uppers = sorted(file.removeprefix("upper_") for file in files if file.startswith("upper_"))
        if "master" in files:
            reasons[name] = f"is a member of {link_target(host, f'{directory}/master') or 'a bond or bridge'}"
        elif uppers:
            reasons[name] = f"is the parent of {', '.join(uppers)}"
    return traffic_through(host, directories, lifelines) | _parents_of_pods_links(host, directories) | reasons


def _parents_of_pods_links(host: Host, directories: Mapping[str, str]) -> dict[str, str]:
    if not directories:
        return {}
    kinds = {child.lower: child.kind for child in poll(host, children_elsewhere)}
    reasons = {
        _name_among(host, directories, link): f"is the parent of a {kind} link in another network namespace"
        for link, kind in kinds.items()
    }
    reasons.pop("", None)
    recorded = with_recorded(host, "parents-of-links", reasons)
    return {name: reason for name, reason in recorded.items() if name in directories}


def traffic_through(host: Host, directories: Mapping[str, str], lifelines: Sequence[str]) -> dict[str, str]:
    """As `interfaces_in_use`, leaving aside what is built on each."""
    if not directories:
        return {}
    reasons = with_recorded(host, "interfaces-in-use", _ask_kernel(host, directories, lifelines))
    reasons |= dict.fromkeys(with_default_route(host), _DEFAULT_ROUTE)
    return {name: reason for name, reason in reasons.items() if name in directories}


def _ask_kernel(host: Host, directories: Mapping[str, str], lifelines: Sequence[str]) -> dict[str, str]:
    """The cost is one listing each of addresses, routes and connections, for any number of interfaces."""
    host.watch_links()
    name_if_asked = functools.cache(functools.partial(_name_among, host, directories))
    reasons: dict[str, str] = {}
    for link, reason in _uses(host, lambda link: bool(name_if_asked(link)), lifelines):
        name = name_if_asked(link)
        if name:
            reasons.setdefault(name, reason)
    return reasons


def _name_among(host: Host, directories: Mapping[str, str], link: int) -> str:
    """Empty if the link is none of those interfaces."""
    try:
        name = socket.if_indextoname(link)
    except OSError:
        return ""
    # The host's files may be another machine's, with an interface of the same name.
    is_same = name in directories and host.read(f"{directories[name]}/address") == mac_of(name)
    return name if is_same else ""


def _uses(host: Host, is_asked: Callable[[int], bool], lifelines: Sequence[str]) -> Iterator[_Use]:
    """The weightiest come first. A link with no address and no route can carry only PTP."""
    all_routes = list(routing.routes())
    own = _Addressing(
        tuple((address, link) for address, link in routing.addresses() if is_asked(link)),
        tuple(route for route in all_routes if any(map(is_asked, route.links))),
    )
    uplinks = {link for route in own.routes if route.destination.length == 0 for link in route.links}
    yield from ((link, _DEFAULT_ROUTE) for link in uplinks)
    yield from ((link, "carries the node's PTP messages") for link in poll(host, _ptp_links))
    if own.links <= uplinks:
        return
    yield from poll(host, _first_uses, _lifelines, own, tuple(lifelines)).items()
    yield from _routes_that_a_move_loses(own, all_routes)
    if own.routes or own.owners:
        yield from poll(host, _first_uses, _tunnels, own).items()
    if own.routes:
        for server, storage in _storage_servers(host):
            link = poll(host, routing.link_towards, routing.as_bytes(server))
            yield link, f"carries the node's {storage} from {server}"
    # An uplink has its reason already, and every connection would match its default route.
    yield from poll(host, _first_uses, _sockets, own.without(uplinks)).items()


def _first_uses(find: Callable[..., Iterator[_Use]], own: _Addressing, *more: Hashable) -> dict[int, str]:
    """One for each link in question, so that the rest of the node's traffic does not change the answer."""
    links = own.links
    reasons: dict[int, str] = {}
    for link, reason in find(own, *more):
        if link in links:
            reasons.setdefault(link, reason)
    return reasons


def _is_link_local(address: bytes) -> bool:
    return len(address) == 16 and address.startswith(b"\xfe\x80")


def _lifelines(own: _Addressing, lifelines: Sequence[str]) -> Iterator[_Use]:
    for lifeline in lifelines:
        yield own.owners.get(routing.as_bytes(lifeline), 0), f"has the node's address, {lifeline}"
    for lifeline in lifelines:
        link = routing.link_towards(routing.as_bytes(lifeline))
        yield link, f"carries the route to the API server, {lifeline}"


def _routes_that_a_move_loses(own: _Addressing, all_routes: Sequence[KernelRoute]) -> Iterator[_Use]:
    for route in own.routes:
        if len(route.links) > 1:
            reason = f"is one path of the route to {route.destination}, which a move would delete"
            yield from ((link, reason) for link in route.links)
        elif route.is_exotic:
            reason = f"has a route to {route.destination} with nhid, encap or from"
            yield route.links[0], f"{reason}, which a return could not restore"
    owners = own.owners
    for route in all_routes:
        owner = owners.get(route.source)
        if owner and owner not in route.links:
            yield owner, f"has the source address of another interface's route to {route.destination}"


def _tunnels(own: _Addressing) -> Iterator[_Use]:
    owners = own.owners
    for tunnel in tunnels():
        reason = f"carries the node's {tunnel.title}"
        yield owners.get(tunnel.local, 0), reason
        if tunnel.link:
            yield tunnel.link, reason
        elif tunnel.remote:
            yield routing.link_towards(tunnel.remote, tunnel.local, tunnel.mark), reason


def _sockets(own: _Addressing) -> Iterator[_Use]:
    try:
        yield from _udp_servers(own)
        yield from _connections(own)
    except OSError as error:
        remedy = "load tcp_diag and udp_diag"
        reason = f"may carry a connection, and those cannot be listed ({error.strerror}): {remedy}"
        # A port that has only the link-local address that IPv6 gives to any link is still offered.
        addressed = own._replace(addresses=tuple(own.owners.items()))
        yield from ((link, reason) for link in addressed.links)


def _udp_servers(own: _Addressing) -> Iterator[_Use]:
    """A server counts if it has chosen the link's address."""
    owners = own.owners
    for address, port in sockets.udp_servers(_as_prefixes(owners)):
        if port not in _PORTS_ON_EVERY_ADDRESS:
            yield owners.get(address, 0), f"has the address of the node's UDP server on port {port}"


def _ptp_links() -> set[int]:
    """A PTP daemon binds its socket to a link, which then needs no address."""
    try:
        return sockets.links_bound_at(_PTP_EVENT_PORT)
    except OSError:  # Without udp_diag, `_sockets` withholds each link that has an address.
        return set()


def _connections(own: _Addressing) -> Iterator[_Use]:
    """A connection depends on the link that has its address, and on the one by which it leaves."""
    owners, undecided = own.owners, own.links
    if not undecided:
        return
    sources = [_LINK_LOCAL, *_as_prefixes(owners)]
    destinations = {route.destination for route in own.routes}
    for source, destination, bound_link in sockets.connections(sources, destinations):
        link = owners.get(source) or bound_link or routing.link_towards(destination, source)
        yield link, f"carries a connection of the node with {routing.as_text(destination)}"
        if link in undecided:  # It may have thousands more, so begin again without it.
            yield from _connections(own.without({link}))
            return


def _as_prefixes(addresses: Iterable[bytes]) -> list[Prefix]:
    return [Prefix(address, 8 * len(address)) for address in addresses]


def _storage_servers(host: Host) -> Iterator[tuple[str, str]]:
    """Each server's address, with what it serves. These may have no connection while they idle or recover.

    An NBD disk lasts only as long as its connection, and an RBD disk always has one to a monitor.
    """
    for kind, source, options in set(_NETWORK_MOUNT.findall(host.read("/proc/1/mountinfo") or "")):
        # Ceph's older syntax has the monitors in the source.
        text = " ".join(_SERVER_OPTION.findall(options)) or source
        yield from ((server, f"{kind} mount") for server in ip_addresses(_ADDRESS.findall(text)))
    for path in host.glob("/sys/class/iscsi_connection/*/persistent_address"):
        yield from ((server, "iSCSI disk") for server in ip_addresses([host.read(path) or ""]))
    for path in host.glob("/sys/class/nvme/*/address"):
        targets = _SERVER_OPTION.findall(host.read(path) or "")
        yield from ((server, "NVMe disk") for server in ip_addresses(targets))
