"""What has to move: the snapshot, sandboxes and records go in, and moves come out. It does no I/O.

A device belongs in the newest ready sandbox of the pod that holds it, found by the pod's UID.
Only the container runtime's word ends an attachment: the kubelet forgets a force-deleted pod while it runs.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from hardpoint._util.errors import HardpointError
from hardpoint.api.model import EMPTY, Device
from hardpoint.clients.proto.cri_pb2 import PodSandbox
from hardpoint.core.allocations import DeviceKey, Phase
from hardpoint.core.claims import Claimed
from hardpoint.core.snapshot import Offer, Snapshot
from hardpoint.ports.attach.records import AttachmentRecord

Offered = dict[str, tuple[Offer, Device]]  # by device ID


class NodeState(NamedTuple):
    snapshot: Snapshot
    sandboxes: Sequence[PodSandbox]  # the ready ones, newest first
    records: Mapping[str, AttachmentRecord]  # by device ID
    in_doubt: Collection[str] = ()  # the IDs of devices that may have left their pods

    @property
    def ready(self) -> set[str]:
        return {sandbox.id for sandbox in self.sandboxes}


class Attach(NamedTuple):
    """All of one pod's devices from one provider, through one API."""

    sandbox: PodSandbox
    devices: Offered  # in the order of container, resource name and ID. Through DRA, containers give no order
    of_any_provider: Offered  # likewise
    claims: Mapping[str, str] = EMPTY  # the UID of each one's claim


class Move(NamedTuple):
    release: Sequence[AttachmentRecord]  # These go first.
    attach: Attach | None = None

    @property
    def ids(self) -> frozenset[str]:
        released = [record.attachment.id for record in self.release]
        return frozenset([*released, *(self.attach.devices if self.attach else ())])


def claimed_by(snapshot: Snapshot, pod_uid: str) -> dict[str, tuple[str, Claimed]]:
    """By ID: the attached devices of a pod's prepared claims, each with its claim's UID."""
    return {
        claimed.id: (uid, claimed)
        for uid, record in (snapshot.claims or {}).items()
        if pod_uid in record.pods.values()
        for claimed in record.attached
    }


def plan_start(node: NodeState, resource: str, ids: Collection[str]) -> Move:
    """For a container with these devices that is about to start. Raises HardpointError."""
    for attach in _wanted(node):
        if attach.devices.keys() >= set(ids) and not attach.claims:
            blocking = _still_in_use(attach, node)
            if blocking:
                raise _taken(blocking)
            return Move(_elsewhere(attach, node), attach)
    named = ", ".join(sorted(ids))
    holders = (holder for holder in node.snapshot.holders if holder.resource == resource and holder.id in ids)
    if any(not holder.pod_uid for holder in holders):
        raise HardpointError(f"the kubelet's checkpoint names no pod for {named}; check --plugin-directory")
    raise HardpointError(
        f"the kubelet lists no pod with a ready sandbox that holds {named}; "
        f"an init container can ask for no more {resource} than the other containers do"
    )


def plan_sandbox(node: NodeState, id: str) -> Move:
    """For a claim's device and a sandbox that is being made, the only one in `node`. Raises HardpointError.

    There is no time to ask the runtime about the others, so a pod with a record counts as running.
    """
    for attach in _wanted(node):
        if id in attach.claims:
            earlier = _elsewhere(attach, node)
            for record in earlier:
                if record.attachment.sandbox.uid != attach.sandbox.metadata.uid:
                    raise _taken(record)
            return Move(earlier, attach)
    raise HardpointError(f"device {id} is no longer found")


def plan(node: NodeState, overdue: Collection[str], tried: Collection[tuple[str, str]]) -> list[Move]:
    """What no call from the kubelet or the runtime will bring about. No two moves share a device.

    `overdue` has the sandboxes that have waited in vain for such a call, and `tried` the pairs of sandbox and
    device that are not to be tried again without one.
    """
    moves: list[Move] = []
    planned: set[str] = set()
    for attach in _wanted(node):
        untried = (id for id in attach.devices if (attach.sandbox.id, id) not in tried)
        is_due = any(_is_unfinished(node, attach, id, overdue) for id in untried)
        if is_due and planned.isdisjoint(attach.devices) and not _still_in_use(attach, node):
            moves.append(Move(_elsewhere(attach, node), attach))
            planned.update(attach.devices)
    ended: dict[str, list[AttachmentRecord]] = {}
    ready = node.ready
    for id, record in node.records.items():
        if record.attachment.sandbox.id not in ready and id not in planned:
            ended.setdefault(record.attachment.sandbox.id, []).append(record)
    return moves + [Move(records) for records in ended.values()]


def _is_unfinished(node: NodeState, attach: Attach, id: str, overdue: Collection[str]) -> bool:
    record = node.records.get(id)
    if record and record.attachment.sandbox.id == attach.sandbox.id:
        # An agent may have been killed in the middle of the move.
        return not record.complete or (id in attach.claims and id in node.in_doubt)
    # A claim's one call comes before the sandbox is ready, so it has been missed by now.
    return bool(attach.claims) or attach.sandbox.id in overdue


def _wanted(node: NodeState) -> Iterator[Attach]:
    seen = {""}
    for sandbox in node.sandboxes:
        uid = sandbox.metadata.uid
        if uid in seen:
            continue
        seen.add(uid)
        listed = _attached(node.snapshot, _listed_for(node.snapshot, uid))
        for devices in _by_provider(listed):
            yield Attach(sandbox, devices, listed)
        claimed = claimed_by(node.snapshot, uid)
        offered = _attached(node.snapshot, sorted(device.device for _, device in claimed.values()))
        configured = {
            id: (offer, claimed[id][1].configured(device)) for id, (offer, device) in offered.items()
        }
        for devices in _by_provider(configured):
            yield Attach(sandbox, devices, configured, {id: claimed[id][0] for id in devices})


def _listed_for(snapshot: Snapshot, pod_uid: str) -> list[DeviceKey]:
    """The devices that the kubelet lists for a pod's containers on the device plugin API, in their order."""
    listed = [
        allocation
        for allocation in snapshot.allocations
        if allocation.api == "device-plugin"
        and allocation.phase is Phase.RUNNING
        and not allocation.provisional
        if any(holder.pod_uid == pod_uid and holder.container for holder in allocation.holders)
    ]
    return [allocation.device for allocation in sorted(listed, key=lambda allocation: allocation.position)]


def _attached(snapshot: Snapshot, devices: Iterable[DeviceKey]) -> Offered:
    found = {}
    for resource, id in devices:
        offer = snapshot.offers.get(resource)
        if offer and offer.resource.attached and id in offer.devices:
            found[id] = offer, offer.devices[id]
    return found


def _by_provider(devices: Offered) -> Collection[Offered]:
    groups: dict[str, Offered] = {}
    for id, (offer, device) in devices.items():
        groups.setdefault(offer.key, {})[id] = offer, device
    return groups.values()


def _taken(record: AttachmentRecord) -> HardpointError:
    id, sandbox = record.attachment.id, record.attachment.sandbox
    return HardpointError(f"{id} is still in pod {sandbox}, which has not stopped")


def _elsewhere(attach: Attach, node: NodeState) -> list[AttachmentRecord]:
    records = (node.records[id] for id in attach.devices if id in node.records)
    return [record for record in records if record.attachment.sandbox.id != attach.sandbox.id]


def _still_in_use(attach: Attach, node: NodeState) -> AttachmentRecord | None:
    in_ready = (record for record in _elsewhere(attach, node) if record.attachment.sandbox.id in node.ready)
    return next(in_ready, None)
