"""The records, as the rest of the agent sees them."""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from hardpoint.api.model import EMPTY
from hardpoint.inventory import Inventory
from hardpoint.inventory.table import Delivery
from hardpoint.linux.host import boot_id
from hardpoint.ports.attach.records import AttachmentRecord


def report(
    inventory: Inventory,
    records: Mapping[str, AttachmentRecord],
    problems: Mapping[str, str] = EMPTY,
    in_doubt: Collection[str] = (),
    failures: Mapping[str, Delivery] = EMPTY,
) -> None:
    """Only those since the last boot count. `failures` are of claims' devices that could not be moved."""
    boot = boot_id() if records else ""
    current = {id: each for id, each in records.items() if each.boot_id == boot}
    inventory.assignments.report_attached(
        {id: replace(each.attachment, problem=problems.get(id, "")) for id, each in current.items()}
    )
    deliveries = dict(failures)
    for id, each in current.items():
        if (claim := each.attachment.claim) and id in in_doubt:
            deliveries.setdefault(id, Delivery(claim, problem=problems[id]))
        elif claim and each.complete:
            deliveries[id] = Delivery(claim, each.attachment.sandbox, each.network or None)
    inventory.handover.deliveries.set(deliveries)
