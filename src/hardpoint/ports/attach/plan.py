"""What has to move: assignments, sandboxes and records in; moves out. Pure.

A device belongs in the newest ready sandbox of the pod that holds it, found by the pod's UID.
Only the container runtime's word ends an attachment: the kubelet forgets a force-deleted pod while it runs.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from hardpoint._util.errors import HardpointError
from hardpoint.api.model import EMPTY, Device
from hardpoint.clients.proto.cri_pb2 import PodSandbox
from hardpoint.inventory.snapshot import Offer
from hardpoint.inventory.table import DeviceKey, Order, Table
from hardpoint.ports.attach.records import AttachmentRecord


class NodeState(NamedTuple):
    table: Table
    offers: Mapping[str, Offer]
    sandboxes: Sequence[PodSandbox]  # the ready ones, newest first
    records: Mapping[str, AttachmentRecord]  # by device ID
    orders: Mapping[str, Order] = EMPTY  # likewise
    in_doubt: Collection[str] = ()  # IDs of devices that may have left their pods


class Attach(NamedTuple):
    """All of one pod's devices from one provider, through one API."""

    sandbox: PodSandbox
    devices: Mapping[str, tuple[Offer, Device]]  # by ID; in order of container, resource name and ID
    claims: Mapping[str, str] = EMPTY  # each one's claim, by UID. Through DRA, containers give no order


class Move(NamedTuple):
    release: Sequence[AttachmentRecord]  # first
    attach: Attach | None = None

    @property
    def ids(self) -> frozenset[str]:
        return frozenset(
            [*(each.attachment.id for each in self.release), *(self.attach.devices if self.attach else ())]
        )


def plan_start(node: NodeState, resource: str, ids: Collection[str]) -> Move:
    """For a container with these devices that is about to start. Raises HardpointError."""
    for attach in _wanted(node):
        if attach.devices.keys() >= set(ids) and not attach.claims:
            if blocking := _still_in_use(attach, node):
                raise _taken(blocking)
            return Move(_elsewhere(attach, node), attach)
    named = ", ".join(sorted(ids))
    if any(each.resource == resource and each.id in ids for each in node.table.pods.get("", ())):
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
            earlier, uid = _elsewhere(attach, node), attach.sandbox.metadata.uid
            if blocking := next((each for each in earlier if each.attachment.sandbox.uid != uid), None):
                raise _taken(blocking)
            return Move(earlier, attach)
    raise HardpointError(f"device {id} is no longer found")


def plan(node: NodeState, overdue: Collection[str], tried: Collection[tuple[str, str]]) -> list[Move]:
    """What no call from the kubelet or the runtime will bring about. No two moves share a device.

    `overdue` has the sandboxes that have waited in vain for such a call, and `tried` the pairs of sandbox and
    device that are not to be tried again without one.
    """

    def unfinished(attach: Attach, id: str) -> bool:
        record, sandbox = node.records.get(id), attach.sandbox.id
        if record and record.attachment.sandbox.id == sandbox:  # an agent may have been killed in mid-move
            return not record.complete or (id in attach.claims and id in node.in_doubt)
        return (
            bool(attach.claims) or sandbox in overdue
        )  # a claim's one call comes before the sandbox is ready

    moves: list[Move] = []
    planned: set[str] = set()
    for attach in _wanted(node):
        due = any(unfinished(attach, id) and (attach.sandbox.id, id) not in tried for id in attach.devices)
        if due and planned.isdisjoint(attach.devices) and not _still_in_use(attach, node):
            moves.append(Move(_elsewhere(attach, node), attach))
            planned.update(attach.devices)
    ready = {sandbox.id for sandbox in node.sandboxes}
    ended: dict[str, list[AttachmentRecord]] = {}
    for id, record in node.records.items():
        if record.attachment.sandbox.id not in ready and id not in planned:
            ended.setdefault(record.attachment.sandbox.id, []).append(record)
    return moves + [Move(records) for records in ended.values()]


def _wanted(node: NodeState) -> Iterator[Attach]:
    seen = {""}
    for sandbox in node.sandboxes:
        if (uid := sandbox.metadata.uid) in seen:
            continue
        seen.add(uid)
        listed = [
            (each.resource, each.id)
            for each in node.table.pods.get(uid, ())
            if each.api == "device-plugin" and each.container and each not in node.table.leaving
        ]
        yield from (Attach(sandbox, devices) for devices in _by_provider(node, listed))
        ordered = sorted((order.resource, id) for id, order in node.orders.items() if uid in order.pods)
        for devices in _by_provider(node, ordered):
            configured = {
                id: (offer, replace(device, parameters=node.orders[id].parameters))
                for id, (offer, device) in devices.items()
            }
            yield Attach(sandbox, configured, {id: node.orders[id].claim for id in devices})


def _by_provider(node: NodeState, keys: Sequence[DeviceKey]) -> Collection[dict[str, tuple[Offer, Device]]]:
    groups: dict[str, dict[str, tuple[Offer, Device]]] = {}
    for resource, id in keys:
        if (offer := node.offers.get(resource)) and offer.resource.attached and id in offer.devices:
            groups.setdefault(offer.key, {})[id] = offer, offer.devices[id]
    return groups.values()


def _taken(record: AttachmentRecord) -> HardpointError:
    id, sandbox = record.attachment.id, record.attachment.sandbox
    return HardpointError(f"{id} is still in pod {sandbox.namespace}/{sandbox.pod}, which has not stopped")


def _elsewhere(attach: Attach, node: NodeState) -> list[AttachmentRecord]:
    records = (node.records[id] for id in attach.devices if id in node.records)
    return [record for record in records if record.attachment.sandbox.id != attach.sandbox.id]


def _still_in_use(attach: Attach, node: NodeState) -> AttachmentRecord | None:
    ready = {sandbox.id for sandbox in node.sandboxes}
    return next((each for each in _elsewhere(attach, node) if each.attachment.sandbox.id in ready), None)
