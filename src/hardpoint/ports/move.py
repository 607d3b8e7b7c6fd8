"""Moves ports into a pod's network namespace and back. Every step may be repeated, or be the last."""

import errno
import logging
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from hardpoint.api.model import Sandbox
from hardpoint.linux.addresses import addresses_in_environment
from hardpoint.linux.host import Host
from hardpoint.linux.interface_use import interfaces_in_use, used_by_node
from hardpoint.linux.netdev import read_interface, spare_name
from hardpoint.linux.pci import PciFunction, interface_problem, net_directory, pci_function
from hardpoint.linux.proc_net import netns_problem
from hardpoint.ports import identity, links, netns, pod_network, programs, settings
from hardpoint.ports.arrival import Arrival
from hardpoint.ports.links import Link, Socket, attempting
from hardpoint.ports.network import Wanted
from hardpoint.ports.record import SavedChild, SavedLink

log = logging.getLogger(__name__)


class _Plan(NamedTuple):
    address: str
    record: SavedLink
    name: str  # in the pod
    link: Link | None  # on the node. None if it is in the pod already


def move_in(host: Host, arrival: Arrival, ports: Sequence[Wanted], lifelines: Sequence[str]) -> list[str]:
    """Gives the IDs of those that are ours to set up. All are checked first, so a refusal moves none."""
    if not ports:
        return []
    present = links.all_links(arrival.pod)
    # One that is there without a record was put there by a CNI plugin, or its record was damaged.
    foreign = {link.pci_address for link in present}.difference(arrival.records)
    ports = [port for port in ports if port.id not in foreign]
    with links.connect() as node:
        taken = links.names_of(present)
        plans = [_plan(host, node, arrival, port, present, taken, lifelines) for port in ports]
        taken = links.names_of(present).union(plan.name for plan in plans)
        for plan in plans:
            arrival.store(plan.address, plan.record)
            if plan.link:
                with attempting(f"move {plan.address} ({plan.link.name}) into the pod"):
                    links.send(node, plan.link, arrival.namespace, plan.name, taken)
                taken.update(plan.link.altnames)
    return [port.id for port in ports]


def _plan(
    host: Host,
    node: Socket,
    arrival: Arrival,
    port: Wanted,
    present: Sequence[Link],
    taken: set[str],
    lifelines: Sequence[str],
) -> _Plan:
    """Adds the names that the port is going to have in the pod to `taken`."""
    record = arrival.records.get(port.id)
    assert not isinstance(record, SavedChild)
    arrived = identity.in_pod(present, record) if record else None
    if record and arrived:
        link, name = None, arrived.name
    else:
        function, link = _movable(host, node, port, record, lifelines)
        record = _record(host, node, function, link, record)
        name = arrival.choose_name(port, taken)
        taken.update([name, *link.altnames])
    if record.pod is None:
        record = replace(record, pod=arrival.plan_network(port, name))
        arrival.reserve(port.id, record, link.ifindex if link else 0)
    return _Plan(port.id, record, name, link)


def _movable(
    host: Host, node: Socket, port: Wanted, saved: SavedLink | None, lifelines: Sequence[str]
) -> tuple[PciFunction, Link]:
    """Raises ValueError unless the port is on the node, and the node can do without it."""
    function = pci_function(host, port.id)
    if function is None:
        raise ValueError(f"{port.id} is no longer in the node")
    if not function.interfaces:
        raise ValueError(interface_problem(function, port.driver))
    if saved:
        link = identity.on_node(host, node, port.id, saved)
        absence = f"{saved.name} is neither in the pod nor on the node; create the pod again"
    else:
        link = links.link_of(node, function.interfaces[0])
        absence = "no link has its name and MAC; the agent needs hostNetwork"
    if link is None:
        raise ValueError(f"{port.id} is not moved: {netns_problem(host, [port.id]) or absence}")
    alone = function.with_interfaces(read_interface(host, link.name, function.net_directory))
    use = used_by_node(host, [alone], lifelines).get(port.id)
    if use:
        raise ValueError(f"{alone} is not moved: it {use}")
    return function, link


def _record(
    host: Host, node: Socket, function: PciFunction, link: Link, before: SavedLink | None
) -> SavedLink:
    origin = identity.origin_of(host, node, function, link)
    if before is None:
        return settings.capture(node, link, function.interfaces[0].speed, origin)
    # It has left the pod. The node's settings are still those of the first record, but the link may be new.
    mac = link.mac if identity.has_new_mac(host, function.address, before, link) else before.mac
    return replace(before, mac=mac, permanent_mac=link.permanent_mac, index=link.ifindex, origin=origin)


def move_out(host: Host, address: str, driver: str, saved: SavedLink, sandbox: Sandbox) -> None:
    """Returns once nothing more can be done for the port. Raises OSError while a later call may do more."""
    problem = netns_problem(host, [address])
    if problem:
        raise OSError(errno.EINVAL, problem)
    spare = spare_name(driver, address)
    with links.connect() as node:
        link = _fetch(node, saved, spare, sandbox) or _handed_back(host, node, address, saved)
        if link is None:
            return
        if identity.has_new_mac(host, address, saved, link):
            log.warning("%s: it was bound again with the MAC %s, which it keeps", saved.name, link.mac)
            saved = replace(saved, mac=link.mac)
        # Its spare name also ends a deadlock, in case a pod swapped the names of two ports.
        others = (other for other in links.all_links(node) if other.ifindex != link.ifindex)
        name = links.free_name(saved.name, spare, links.names_of(others))
        refusals = settings.restore(node, link, saved, name, identity.is_rebound(host, address, saved))
    if name != saved.name:  # the config may choose it by name, so it is not fit to be offered yet
        raise OSError(errno.EEXIST, f"another interface has its name, {saved.name}: rename that one")
    if refusals.keeps_pods_setting:
        remedy = "put that right, or unbind its driver and bind it again"
        raise OSError(errno.EBUSY, f"{'; '.join(refusals.inherited)}; {remedy}")
    for refusal in (*refusals.inherited, *refusals.lost):
        log.warning("%s is not quite as it was: %s", saved.name, refusal)


def _fetch(node: Socket, saved: SavedLink, spare: str, sandbox: Sandbox) -> Link | None:
    """Moves it from the pod to the node. None if the pod does not have it."""
    with netns.open_netns(sandbox.netns, sandbox.netns_inode) as namespace:
        if namespace is None:
            return None
        taken = links.names_of(links.all_links(node))
        name = links.free_name(saved.name, spare, taken)
        with netns.inside(namespace) as home, links.connect() as pod:
            link = identity.in_pod(links.all_links(pod), saved)
            if link is None:
                return None
            pod_network.take_down(pod, link, saved.pod)
            with attempting(f"move {link.name!r} out of the pod"):
                links.send(pod, link, home, name, taken)
    arrived = links.link_named(node, name)
    # A port that leaves a bond gets its own MAC back.
    return arrived if arrived and (arrived.mac == link.mac or link.master) else None


def _handed_back(host: Host, node: Socket, address: str, saved: SavedLink) -> Link | None:
    """A namespace that dies hands its ports to the node, as the pod left them. None: leave it alone."""
    link = identity.on_node(host, node, address, saved)
    if link is None:
        if not identity.is_destroyed(host, address, saved):
            raise OSError(errno.ENODEV, "it is not on the node; `lsns -t net` shows what holds the namespace")
        log.warning("%s is not restored: %s was unbound or removed", saved.name, address)
        return None
    directory = host.resolve(f"{net_directory(host, address)}/{link.name}") or ""
    use = interfaces_in_use(host, {link.name: directory}, addresses_in_environment()).get(link.name)
    if use:
        for hook, program in programs.added_since(link.ifindex, saved.programs):
            raise OSError(errno.EBUSY, f"it may still have its pod's {hook} program {program}, and now {use}")
        log.warning("%s is not restored: it is back as %r, and now %s", saved.name, link.name, use)
        return None
    return link
