"""Whether the node uses an interface. Scans, moves, returns and installers all ask here.

A reason completes a sentence that starts with the interface. An address alone is no use: the node depends on
an interface when something is built on it, or when traffic that the node needs goes through it.
"""

import functools
import re
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from hardpoint.linux import routing
from hardpoint.linux.addresses import ip_addresses
from hardpoint.linux.host import Host, with_recorded
from hardpoint.linux.netdev import mac_of
from hardpoint.linux.pci import PciFunction, interface_names
from hardpoint.linux.routing import Prefix
from hardpoint.linux.sysfs import link_target, names_in
from hardpoint.linux.tunnels import tunnels

HAS_VIRTUAL_FUNCTIONS = "has virtual functions enabled"

_DEFAULT_ROUTE = "carries a default route"
_NETWORK_MOUNT = re.compile(r" - (nfs4?|cifs|smb3|ceph) (\S+) (\S+)$", re.MULTILINE)
_SERVER_OPTION = re.compile(r"(?:^|,)(?:addr|mon_addr|traddr)=([^,]+)")
_ADDRESS = re.compile(r"[0-9]+(?:\.[0-9]+){3}|[0-9a-f]*:[0-9a-f]*:[0-9a-f:]*")


def netns_problem(host: Host, addresses: Iterable[str]) -> str:
    """Why this process cannot judge or move those PCI functions' interfaces; empty if it can."""
    ours = host.stat("/proc/self/net/dev")
    nodes = host.stat("/proc/1/net/dev")
    if ours is None:
        return ""
    # Each network namespace has procfs inodes of its own. But without hostPID, process 1 may be the pod's.
    is_elsewhere = nodes is not None and nodes.st_ino != ours.st_ino
    lines = (host.read("/proc/self/net/dev") or "").splitlines()
    visible = {line.partition(":")[0].strip() for line in lines}
    names = {name for address in addresses for name in interface_names(host, address)}
    if is_elsewhere or (names and names.isdisjoint(visible)):
        return "hardpoint is not in the node's network namespace; give it hostNetwork"
    return ""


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
    kinds = {child.lower: child.kind for child in routing.children_elsewhere()}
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
    reasons |= dict.fromkeys(_with_default_route(host), _DEFAULT_ROUTE)
    return {name: reason for name, reason in reasons.items() if name in directories}


def _with_default_route(host: Host) -> Iterator[str]:
    """procfs shows the node's main table also to a process in another network namespace."""
    for line in (host.read("/proc/1/net/route") or "").splitlines():
        fields = line.split()
        if len(fields) > 7 and fields[1] == fields[7] == "00000000":
            yield fields[0]
    for line in (host.read("/proc/1/net/ipv6_route") or "").splitlines():
        fields = line.split()
        if len(fields) == 10 and fields[1] == "00":
            yield fields[9]


def _ask_kernel(host: Host, directories: Mapping[str, str], lifelines: Sequence[str]) -> dict[str, str]:
    """The cost is one listing each of addresses, routes and connections, for any number of interfaces."""
    name_if_asked = functools.cache(functools.partial(_name_among, host, directories))
    reasons: dict[str, str] = {}
    for link, reason in _uses(host, lambda link: bool(name_if_asked(link)), lifelines):
        if name := name_if_asked(link):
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


def _uses(host: Host, is_asked: Callable[[int], bool], lifelines: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Links with their reasons, the weightiest first."""
    all_routes = list(routing.routes())
    routes = [route for route in all_routes if any(map(is_asked, route.links))]
    owners = {
        address: link
        for address, link in routing.addresses()
        if not (len(address) == 16 and address.startswith(b"\xfe\x80")) and is_asked(link)
    }
    for route in routes:
        if route.destination.length == 0:
            yield from ((link, _DEFAULT_ROUTE) for link in route.links)
    for lifeline in lifelines:
        yield owners.get(routing.as_bytes(lifeline), 0), f"has the node's address, {lifeline}"
    for lifeline in lifelines:
        link = routing.link_towards(routing.as_bytes(lifeline))
        yield link, f"carries the route to the API server, {lifeline}"
    for route in routes:
        if len(route.links) > 1:
            reason = f"is one path of the route to {route.destination}, which a move would delete"
            yield from ((link, reason) for link in route.links)
        elif route.is_exotic:
            reason = f"has a route to {route.destination} with nhid, encap or from"
            yield route.links[0], f"{reason}, which a return could not restore"
    for route in all_routes:
        owner = owners.get(route.source)
        if owner and owner not in route.links:
            yield owner, f"has the source address of another interface's route to {route.destination}"
    if routes or owners:
        for tunnel in tunnels():
            reason = f"carries the node's {tunnel.title}"
            yield owners.get(tunnel.local, 0), reason
            if tunnel.link:
                yield tunnel.link, reason
            elif tunnel.remote:
                yield routing.link_towards(tunnel.remote, tunnel.local, tunnel.mark), reason
    if routes:
        for server, storage in _storage_servers(host):
            yield (
                routing.link_towards(routing.as_bytes(server)),
                f"carries the node's {storage} from {server}",
            )
    # A link with a default route has its reason already, and every connection would match that route.
    uplinks = {link for route in routes if route.destination.length == 0 for link in route.links}
    others = {address: link for address, link in owners.items() if link not in uplinks}
    yield from _connections(others, [route for route in routes if uplinks.isdisjoint(route.links)])


def _connections(
    owners: dict[bytes, int], routes: Sequence[routing.KernelRoute]
) -> Iterator[tuple[int, str]]:
    """A connection depends on the link that has its address, and on the one by which it leaves."""
    sources = [routing.LINK_LOCAL, *(Prefix(address, 8 * len(address)) for address in owners)]
    destinations = list({route.destination for route in routes})
    open_links = {*owners.values(), *(link for route in routes for link in route.links)}
    try:
        if open_links:
            yield from ((link, "carries the node's PTP messages") for link in routing.ptp_links())
        for source, destination, bound_link in routing.connections(sources, destinations):
            link = owners.get(source) or bound_link or routing.link_towards(destination, source)
            yield link, f"carries a connection of the node with {routing.as_text(destination)}"
            if link in open_links:  # it may have thousands more, so begin again without it
                other_owners = {address: owner for address, owner in owners.items() if owner != link}
                yield from _connections(other_owners, [route for route in routes if link not in route.links])
                return
    except OSError as error:
        remedy = "load tcp_diag and udp_diag"
        reason = f"may carry a connection, and those cannot be listed ({error.strerror}): {remedy}"
        yield from ((link, reason) for link in open_links)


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
