"""Lends ports to a pod, watches them there, and takes them back. Each of these may be called again."""

import contextlib
import errno
from collections.abc import Callable, Mapping, Sequence

import msgspec

from hardpoint.api.model import Attachment, Held, NetworkData, Sandbox
from hardpoint.linux.host import Host, cni_bin_dir_of
from hardpoint.ports import children, health, ipam, links, move, netns, record, reservations
from hardpoint.ports.arrival import Arrival
from hardpoint.ports.health import PortFault
from hardpoint.ports.network import Wanted
from hardpoint.ports.record import PortRecord, SavedChild
from hardpoint.ports.reservations import AddressReservation

# A return has two halves, and is tried again until both are done. These are, by device ID and sandbox.
_without_lease: set[tuple[str, Sandbox]] = set()
_on_node: set[tuple[str, Sandbox]] = set()


def lend(
    host: Host, held: Held, ports: Sequence[Wanted], sandbox: Sandbox, save: Callable[[str, PortRecord], None]
) -> dict[str, NetworkData]:
    """As `Provider.attach`. `save` takes a device's ID."""
    attachments = [held.attachments[port.id] for port in ports if port.id in held.attachments]
    if any(attachment.claim and attachment.problem for attachment in attachments):
        # Its containers run on, so a port that is still there stays as they have set it up.
        there = {attachment.id for attachment in attachments if _fault(attachment) is not PortFault.LEFT}
        ports = [port for port in ports if port.id not in there]
        if not ports:
            return {}
    _without_lease.difference_update((port.id, sandbox) for port in ports)
    _on_node.difference_update((port.id, sandbox) for port in ports)
    all_records = _records(held.attachments)
    records = {attachment.id: record.load(attachment.saved) for attachment in attachments}
    whole = [port for port in ports if not port.parent]
    _check_childless([port.id for port in whole if port.id not in records], all_records, held)
    reserved = {
        device_id: AddressReservation(str(held.attachments[device_id].sandbox), saved.reserved)
        for device_id, saved in all_records.items()
    }
    with netns.open_netns(sandbox.netns, sandbox.netns_inode) as namespace:
        if namespace is None:
            raise OSError(errno.ENOENT, "the pod's network namespace is gone")
        with links.connect_in(namespace) as pod:
            arrival = Arrival(sandbox, namespace, pod, records, reserved, cni_bin_dir_of(host), save)
            try:
                moved = move.move_in(host, arrival, whole, held.lifelines)
                made = children.make(arrival, [port for port in ports if port.parent])
                return arrival.finish([*moved, *made])
            finally:
                for port in ports:
                    if port.id not in arrival.records:  # no release will come
                        reservations.unreserve(port.id)


def take_back(host: Host, attachment: Attachment, driver: str) -> None:
    """As `Provider.release`. `driver` is for a record that names none.

    The lease goes first. The dhcp plugin gives it up over the link, and until then keeps the pod's namespace
    alive. A plugin that fails must not keep the port from the node, though.
    """
    key = attachment.id, attachment.sandbox
    saved = record.load(attachment.saved)
    try:
        if key not in _without_lease:
            release_lease(attachment)
            _without_lease.add(key)
    finally:
        if key not in _on_node:
            if isinstance(saved, SavedChild):
                children.remove(saved, attachment.sandbox)
            else:
                driver = saved.pod.driver if saved.pod else driver
                move.move_out(host, attachment.id, driver, saved, attachment.sandbox)
            _on_node.add(key)
    reservations.unreserve(attachment.id)
    _without_lease.remove(key)
    _on_node.remove(key)


def release_lease(attachment: Attachment) -> None:
    given = record.load(attachment.saved).pod
    if given and given.lease:
        ipam.release(given.lease)


def problem(attachment: Attachment) -> str:
    """As `Provider.check_attachment`."""
    port = f"{attachment.id} ({attachment.saved['name']})"
    match _fault(attachment):
        case PortFault.LEFT:
            return (
                f"{port} is no longer in pod {attachment.sandbox}, as after its driver is unbound: "
                "restart the container, or create the pod again"
            )
        case PortFault.NO_CARRIER:
            return f"{port} has no carrier in pod {attachment.sandbox}: check the cable and the switch"
    return ""


def bond_warning(attachment: Attachment) -> str:
    with contextlib.suppress(OSError):  # a command may lack the right to look into the pod
        if _fault(attachment) is PortFault.FAILED_OVER:
            port = f"{attachment.id} ({attachment.saved['name']})"
            return f"{port} has no carrier, and the bond in pod {attachment.sandbox} goes on without it"
    return ""


def _fault(attachment: Attachment) -> PortFault | None:
    return health.fault(attachment.id, record.load(attachment.saved), attachment.sandbox)


def _records(attachments: Mapping[str, Attachment]) -> dict[str, PortRecord]:
    found = {}
    for device_id, attachment in attachments.items():
        with contextlib.suppress(msgspec.ValidationError):  # it is another kind of device
            found[device_id] = record.load(attachment.saved)
    return found


def _check_childless(ports: Sequence[str], records: Mapping[str, PortRecord], held: Held) -> None:
    """The node cannot see a port's children in pods, and a move would leave them on another pod's port."""
    for device_id, saved in records.items():
        if isinstance(saved, SavedChild):
            for port in set(ports).intersection(saved.functions):
                pod = held.attachments[device_id].sandbox
                raise ValueError(f"{port} is not moved: pod {pod} has a {saved.kind} link on it")
