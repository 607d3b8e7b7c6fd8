"""What is stored about a prepared claim. Its CDI spec is worked out from this and the inventory."""

from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct

from hardpoint._util.errors import HardpointError
from hardpoint._util.state import StateFile
from hardpoint.inventory import Assignment, Inventory
from hardpoint.inventory.table import Order
from hardpoint.kubelet.dra.paths import DraPaths

_VERSION = 1


class ClaimError(HardpointError):
    """This claim cannot be prepared now. The message reaches the pod's events."""


class Claimed(Struct, frozen=True, omit_defaults=True):
    """One device of one request."""

    request: str
    resource: str
    id: str
    admin: bool = False  # admin access holds nothing, and is held up by nothing
    share: str = ""
    attached: bool = False  # its request has no spec until it is in the pod's sandbox
    parameters: tuple[Any, ...] = ()


class ClaimRecord(Struct, frozen=True, omit_defaults=True):
    namespace: str
    name: str
    devices: tuple[Claimed, ...]  # none for a claim that has only been refused
    # The spec names a node that a replug may give to other hardware.
    moves: bool = False
    pods: dict[str, str] = {}  # UIDs by name, of those that it was reserved for

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def held(self) -> set[tuple[str, str]]:
        return {(each.resource, each.id) for each in self.devices if not each.admin}

    @property
    def attached(self) -> list[Claimed]:
        return [each for each in self.devices if each.attached]


def claims_file(paths: DraPaths) -> StateFile[ClaimRecord]:
    """Records by claim UID."""
    return StateFile(paths.claims, ClaimRecord, _VERSION)


def report(inventory: Inventory, records: Mapping[str, ClaimRecord]) -> None:
    """Tell the rest of the agent what is prepared."""
    inventory.assignments.report_prepared(assignments(records))
    inventory.handover.orders.set(
        {
            each.id: Order(uid, each.resource, frozenset(record.pods.values()), each.parameters)
            for uid, record in records.items()
            for each in record.attached
        }
    )


def assignments(records: Mapping[str, ClaimRecord]) -> Iterator[Assignment]:
    for record in records.values():
        for resource, id in sorted(record.held):
            for pod, uid in record.pods.items() or [("", "")]:
                yield Assignment(resource, id, "dra", record.namespace, pod, claim=record.name, pod_uid=uid)
