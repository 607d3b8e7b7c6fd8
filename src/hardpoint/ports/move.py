"""Moves ports into a pod's network namespace and back. Every step may be repeated, or be the last."""

import errno
import itertools
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from hardpoint.linux import netlink as net
from hardpoint.linux.addresses import addresses_in_environment
from hardpoint.linux.guards import interfaces_in_use, netns_problem, used_by_node
from hardpoint.linux.host import Host
from hardpoint.linux.netdev import read_interface, spare_name
from hardpoint.linux.netlink import Link, attempting
from hardpoint.linux.pci import PciFunction, interface_problem, net_directory, pci_function
from hardpoint.ports import duplicates, held_link, identity, ipam, netns, pod_network
from hardpoint.ports.announce import announce
from hardpoint.ports.duplicates import Holder
from hardpoint.ports.held_link import CARRIER_SECONDS
from hardpoint.ports.network import PortNetwork, link_name
from hardpoint.ports.restore import restore
from hardpoint.ports.saved_link import InPod, SavedLink, capture

log = logging.getLogger(__name__)

_back: set[tuple[str, str, int]] = set()  # ports that are the node's again, though their leases are not free


class Move(NamedTuple):
    address: str  # of the PCI function
    driver: str  # the one that it should have
    name: str  # in the pod, if that is free
    network: PortNetwork
    saved: SavedLink | None  # by an earlier call


class Target(NamedTuple):
    """A pod's sandbox."""

    id: str
    namespace: str
    pod: str
    uid: str
    path: str  # of its network namespace
    inode: int


class Arrived(NamedTuple):
    name: str  # of the link that has its addresses: the port, or its VLAN
    mac: str
    addresses: tuple[str, ...]  # with their prefix lengths


def move_in(
    host: Host,
    moves: Sequence[Move],
    target: Target,
    node_ips: Sequence[str],
    holders: Mapping[str, Holder],
    cni_bin_dir: str,
    save: Callable[[str, SavedLink], None],
    wait: bool,
) -> dict[str, Arrived]:
    """`save` gets each PCI address, and what `move_out` needs, beforehand. `wait` is for the carrier."""
    saved = {move.address: move.saved for move in moves if move.saved}
    _back.difference_update((move.address, target.path, target.inode) for move in moves)

    def claim(address: str, record: SavedLink, index_on_node: int | None) -> None:
        wanted = {*record.port_addresses, *record.link_addresses}
        duplicates.check_node(node, address, wanted, index_on_node)
        duplicates.claim(address, Holder(f"{target.namespace}/{target.pod}", wanted), holders)

    def store(address: str, record: SavedLink) -> None:
        if record != saved.get(address):
            save(address, record)
            saved[address] = record

    with netns.open_netns(target.path, target.inode) as namespace, net.connect() as node:
        if namespace is None:
            raise OSError(errno.ENOENT, "the pod's network namespace is gone")
        # The socket stays in the pod's namespace, and IPAM plugins must run in the node's.
        with netns.connect_in(namespace) as pod:
            inside = net.links(pod)
            # One that is there without a record was put there by a CNI plugin, or its record was damaged.
            unrecorded = {link.pci_address for link in inside} - saved.keys()
            moves = [move for move in moves if move.address not in unrecorded]
            taken, planned = _names(inside), []
            try:
                # All are checked first, so that a refusal moves none.
                for move in moves:
                    if move.saved and (there := identity.in_pod(inside, move.saved)):
                        link, record, name = None, move.saved, there.name
                    else:
                        port, link = _movable(host, node, move, node_ips)
                        record, name = _record(host, node, port, link, move.saved), _choose_name(move, taken)
                        taken.update([name, *link.altnames])
                    if record.pod is None:
                        record = replace(record, pod=_in_pod(move, name, target, cni_bin_dir))
                        claim(move.address, record, link.ifindex if link else None)
                    planned.append((move.address, record, link, name))
                taken = _names(inside) | {name for *_, name in planned}
                for address, record, link, name in planned:
                    store(address, record)
                    if link:
                        with attempting(f"move {address} ({link.name}) into the pod"):
                            _send(node, link, namespace, name, taken)
                        taken.update(link.altnames)
            finally:
                for move in (move for move in moves if move.address not in saved):  # no release will come
                    duplicates.drop(move.address)

            inside, ports, addresses, arrived = net.links(pod), {}, {}, {}
            for move in moves:
                record = saved[move.address]
                if (found := identity.in_pod(inside, record)) is None or (wanted := record.pod) is None:
                    raise OSError(errno.ENODEV, f"{move.address} is not in the pod after its move")
                held_link.note(move.address, found)
                link = pod_network.raise_links(pod, found, wanted)
                if wanted.lease and wanted.lease.addresses is None:
                    if move.saved and move.saved.pod:  # an agent was killed, perhaps after it took one
                        ipam.release(wanted.lease)
                    wanted = replace(wanted, lease=ipam.take(wanted.lease))
                    claim(move.address, record := replace(record, pod=wanted), None)
                    store(move.address, record)
                with netns.inside(namespace):
                    pod_network.configure(pod, found, link, record, wanted)
                ports[found.ifindex] = move.address
                addresses[found.ifindex] = record.port_addresses
                addresses[link.ifindex] = [*addresses.get(link.ifindex, ()), *record.link_addresses]
                kept = [
                    f"{it.local}/{it.prefix}" for it in record.addresses if it.local in record.port_addresses
                ]
                arrived[move.address] = Arrived(link.name, link.mac, (*wanted.given, *kept))
            announce(target.path, target.inode, addresses)
            if wait:
                _await_carrier(pod, ports)
    return arrived


def move_out(host: Host, address: str, driver: str, saved: SavedLink, path: str, inode: int) -> None:
    """Returns once nothing more can be done for the port. Raises OSError while a later call may do more."""
    if (address, path, inode) not in _back:
        _put_back(host, address, driver, saved, path, inode)
        _back.add((address, path, inode))
    release_addresses(address, saved)  # only now, when no pod can answer for them
    _back.remove((address, path, inode))


def release_addresses(address: str, saved: SavedLink) -> None:
    duplicates.drop(address)
    if saved.pod and saved.pod.lease:
        ipam.release(saved.pod.lease)


def _put_back(host: Host, address: str, driver: str, saved: SavedLink, path: str, inode: int) -> None:
    if why := netns_problem(host, [address]):
        raise OSError(errno.EINVAL, why)
    spare = spare_name(driver, address)
    with net.connect() as node:
        link = _fetch(node, saved, spare, path, inode) or _handed_back(host, node, address, saved)
        if link is None:
            return
        if identity.has_new_mac(host, address, saved, link):
            log.warning("%s: it was bound again with the MAC %s, which it keeps", saved.name, link.mac)
            saved = replace(saved, mac=link.mac)
        # Its spare name also ends a deadlock, in case a pod swapped the names of two ports.
        taken = _names([other for other in net.links(node) if other.ifindex != link.ifindex])
        refused = restore(node, link, saved, name := _free_name(saved.name, spare, taken))
    if name != saved.name:  # the config may choose it by name, so it is not fit to be offered yet
        raise OSError(errno.EEXIST, f"another interface has its name, {saved.name}: rename that one")
    for why in refused:
        log.warning("%s is not quite as it was: %s", saved.name, why)


def _fetch(node: net.Socket, saved: SavedLink, spare: str, path: str, inode: int) -> Link | None:
    """Moves it from the pod to the node. None if the pod does not have it."""
    with netns.open_netns(path, inode) as namespace:
        if namespace is None:
            return None
        taken = _names(net.links(node))
        with netns.enter(namespace) as (pod, home):
            if (link := identity.in_pod(net.links(pod), saved)) is None:
                return None
            pod_network.take_down(pod, link)
            with attempting(f"move {link.name!r} out of the pod"):
                _send(pod, link, home, name := _free_name(saved.name, spare, taken), taken)
    arrived = net.link_named(node, name)
    return arrived if arrived and arrived.mac == link.mac else None


def _handed_back(host: Host, node: net.Socket, address: str, saved: SavedLink) -> Link | None:
    """A namespace that dies hands its ports to the node, as the pod left them. None if it must be left."""
    if (link := identity.on_node(host, node, address, saved)) is None:
        if not identity.is_destroyed(host, address, saved):
            raise OSError(errno.ENODEV, "it is not on the node; `lsns -t net` shows what holds the namespace")
        log.warning("%s is not restored: %s was unbound or removed", saved.name, address)
        return None
    interface = read_interface(host, link.name, net_directory(host, address))
    if why := interfaces_in_use(host, [interface], addresses_in_environment()).get(link.name):
        log.warning("%s is not restored: it is back as %r, and now %s", saved.name, link.name, why)
        return None
    return link


def _movable(host: Host, node: net.Socket, move: Move, node_ips: Sequence[str]) -> tuple[PciFunction, Link]:
    if (port := pci_function(host, move.address)) is None:
        raise ValueError(f"{move.address} is no longer in the node")
    if not port.interfaces:
        raise ValueError(interface_problem(port, move.driver))
    if move.saved:
        link = identity.on_node(host, node, move.address, move.saved)
        why = f"{move.saved.name} is neither in the pod nor on the node; create the pod again"
    else:
        link = net.link_of(node, port.interfaces[0])
        why = "no link has its name and MAC; the agent needs hostNetwork"
    if link is None:
        raise ValueError(f"{move.address} is not moved: {netns_problem(host, [port.address]) or why}")
    alone = port.with_interfaces(read_interface(host, link.name, port.net_directory))
    if why := used_by_node(host, [alone], node_ips).get(port.address, ""):
        raise ValueError(f"{alone} is not moved: it {why}")
    return port, link


def _record(
    host: Host, node: net.Socket, port: PciFunction, link: Link, before: SavedLink | None
) -> SavedLink:
    origin = identity.origin_of(host, node, port, link)
    if before is None:
        return capture(node, link, port.interfaces[0].speed, origin)
    # It has left the pod. The node's settings are still those of the first record, but the link may be new.
    mac = link.mac if identity.has_new_mac(host, port.address, before, link) else before.mac
    return replace(before, mac=mac, permanent_mac=link.permanent_mac, index=link.ifindex, origin=origin)


def _choose_name(move: Move, taken: set[str]) -> str:
    if move.network.name in taken:
        raise ValueError(
            f"{move.address} cannot be named {move.network.name}: the pod has another interface of that name"
        )
    return _free_name(move.name, spare_name(move.driver, move.address), taken)


def _in_pod(move: Move, name: str, target: Target, cni_bin_dir: str) -> InPod:
    if move.network.ipam is None:
        return InPod(move.driver, name, move.network)
    pod = {
        "K8S_POD_NAMESPACE": target.namespace,
        "K8S_POD_NAME": target.pod,
        "K8S_POD_UID": target.uid,
        "K8S_POD_INFRA_CONTAINER_ID": target.id,
    }
    interface = link_name(name, move.network.vlan)
    lease = ipam.Lease(cni_bin_dir, move.network.ipam, target.id, target.path, interface, pod)
    ipam.check_installed(lease)
    return InPod(move.driver, name, replace(move.network, ipam=None), lease)


def _send(netlink: net.Socket, link: Link, namespace: int, name: str, taken: set[str]) -> None:
    """The kernel refuses to move a link with an altname that is taken there."""
    net.remove_altnames(netlink, link, {name, *taken} & set(link.altnames))
    netlink.link("set", index=link.ifindex, net_ns_fd=namespace, ifname=name)


def _names(links: Sequence[Link]) -> set[str]:
    return {name for link in links for name in link.names}


def _free_name(wanted: str, spare: str, taken: set[str]) -> str:
    numbered = (f"{spare[:11]}x{number}" for number in itertools.count(1))
    return next(name for name in itertools.chain([wanted, spare], numbered) if name not in taken)


def _await_carrier(pod: net.Socket, ports: Mapping[int, str]) -> None:
    """`ports` are PCI addresses, by link index."""
    deadline = time.monotonic() + CARRIER_SECONDS
    while True:
        links = [net.link_at(pod, index) for index in ports]
        for link in links:
            held_link.note(ports[link.ifindex], link)
        if not (dark := ", ".join(link.name for link in links if not link.running)):
            return
        if time.monotonic() > deadline:
            log.warning("%s: no carrier after %d s; the container starts anyway", dark, CARRIER_SECONDS)
            return
        time.sleep(0.02)
