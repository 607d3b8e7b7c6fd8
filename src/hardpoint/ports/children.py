"""Makes a macvlan or ipvlan child of a port in a pod, and removes it.

The child is made in one request, in the pod, with an index that is already in its record. So there is never
a link on the node to clean up, and the index finds the child whatever the pod calls it.
"""

import errno
import itertools
import logging
import socket
import threading
from collections.abc import Sequence

from msgspec.structs import replace

from hardpoint.api.model import Sandbox
from hardpoint.ports import identity, links, netns, pod_network
from hardpoint.ports.arrival import Arrival
from hardpoint.ports.links import Link, Socket, attempting
from hardpoint.ports.network import Wanted
from hardpoint.ports.record import SavedChild

log = logging.getLogger(__name__)

# A kernel-bypass stack may keep an index in 16 bits, and look for a child's parent by index in the pod.
_FIRST_INDEX = 30_000
# With these, children reach each other. Kernel bypass needs ipvlan's mode l2, which is 0.
_MODES: dict[str, dict[str, str | int]] = {
    "macvlan": {"macvlan_mode": "bridge"},
    "ipvlan": {"ipvlan_mode": 0},
}
_choosing_an_index = threading.Lock()  # two providers may be at work on one pod


def make(arrival: Arrival, children: Sequence[Wanted]) -> list[str]:
    """Those that the pod does not have yet. Gives the IDs of all."""
    for child in children:
        with _choosing_an_index:
            present = links.all_links(arrival.pod)
            record = arrival.records.get(child.id)
            if not (record and identity.in_pod(present, record)):
                with links.connect() as node:
                    _make(node, arrival, child, present)
    return [child.id for child in children]


def remove(saved: SavedChild, sandbox: Sandbox) -> None:
    """A namespace that ends takes its children with it."""
    with netns.open_netns(sandbox.netns, sandbox.netns_inode) as namespace:
        if namespace is None:
            return
        with links.connect_in(namespace) as pod:
            link = identity.in_pod(links.all_links(pod), saved)
            if link:
                pod_network.take_down(pod, link, saved.pod)
                with attempting(f"remove the {saved.kind} link {link.name!r}", fine=errno.ENODEV):
                    pod.link("del", index=link.ifindex)


def _make(node: Socket, arrival: Arrival, child: Wanted, present: Sequence[Link]) -> None:
    assert child.parent
    kind, parent_name, functions = child.parent
    on_node = {name: index for index, name in socket.if_nameindex()}
    parent = on_node.get(parent_name)
    if parent is None:
        raise ValueError(f"{child.id} cannot be made: the node has no interface {parent_name}")
    name = arrival.choose_name(child, links.names_of(present))
    # The kernel looks for the index on the node too, where the request is made.
    taken = {*(link.ifindex for link in present), *on_node.values()}
    taken.update(saved.index for saved in arrival.records.values())  # those may be missing too
    index = next(number for number in itertools.count(_FIRST_INDEX) if number not in taken)

    earlier = arrival.records.get(child.id)
    record = SavedChild(parent_name, kind, index, functions, pod=earlier.pod if earlier else None)
    if record.pod is None:
        record = replace(record, pod=arrival.plan_network(child, name))
        arrival.reserve(child.id, record)
    arrival.store(child.id, record)
    with attempting(f"add the {kind} link {name} to {parent_name}"):
        where = {"index": index, "link": parent, "net_ns_fd": arrival.namespace}
        node.link("add", ifname=name, kind=kind, **where, **_MODES[kind])
    for link in present:
        if link.ifindex == parent:
            log.warning(
                "%s in pod %s has the same index as %s on the node, which may keep kernel bypass from %s",
                *(link.name, arrival.sandbox, parent_name, name),
            )
