"""Which containers to restart and which pods to delete, and when. Pure."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from hardpoint.inventory.faults import Fault
from hardpoint.inventory.holdings import Holding
from hardpoint.inventory.snapshot import Snapshot
from hardpoint.inventory.table import Assignment, DeviceKey, Table

SETTLE_SECONDS = 0.5  # for a device's other files, and for the link or the spec that leads to it


class Remedy(NamedTuple):
    action: Literal["restart", "replace"]
    fault: Fault
    due: float  # in seconds after boot

    @property
    def target(self) -> tuple[str, str]:
        """The pod's UID and, for a restart, the container."""
        holder = self.fault.assignment
        return holder.pod_uid, holder.container if self.action == "restart" else ""


def plan(
    faults: Mapping[Fault, float], table: Table, snapshot: Snapshot, holdings: Mapping[DeviceKey, Holding]
) -> Iterator[Remedy]:
    """`faults` has the time from which each has been timed."""
    if not table.known:
        return
    away = {each.assignment for each in faults if each.of_hardware}
    for fault, began in faults.items():
        holder, offer = fault.assignment, snapshot.offers.get(fault.assignment.resource)
        if offer is None or not holder.pod_uid or (wanted := offer.provider.device_recovery) == "none":
            continue
        pod = [each for each in table.pods.get(holder.pod_uid, ()) if each.device in holdings]
        if fault.of_hardware:
            if wanted == "replace" and not any(_is_cordoned(each, snapshot) for each in pod):
                yield Remedy("replace", fault, began + offer.provider.device_replace_after)
            continue
        # A container starts only with all of its devices.
        needed = [each for each in pod if each.container == holder.container]
        if is_timed(fault, snapshot) and all(_is_ready(each, snapshot, away) for each in needed):
            back = max(began, *(holdings[each.device].since for each in needed))
            yield Remedy("restart", fault, back + SETTLE_SECONDS)


def is_timed(fault: Fault, snapshot: Snapshot) -> bool:
    """Whether the wait for its remedy runs: not under a cordon, or before a stale one's device is served."""
    if fault.of_hardware:
        return not fault.cordoned
    offer = snapshot.offers.get(fault.assignment.resource)
    return fault.kind == "stale" and offer is not None and offer.present(fault.assignment.id)


def _is_ready(holder: Assignment, snapshot: Snapshot, away: Collection[Assignment]) -> bool:
    offer = snapshot.offers.get(holder.resource)
    return not (holder in away or _is_cordoned(holder, snapshot) or (offer and offer.key in snapshot.failed))


def _is_cordoned(holder: Assignment, snapshot: Snapshot) -> bool:
    return holder.resource in snapshot.offers and holder.id in snapshot.offers[holder.resource].cordoned


def is_current(pod: Mapping[str, Any] | None, uid: str) -> bool:
    """Whether this is that pod, and not yet on its way out. A static pod's mirror has a UID of its own."""
    metadata = pod["metadata"] if pod else {}
    uids = metadata.get("uid"), (metadata.get("annotations") or {}).get("kubernetes.io/config.mirror")
    return uid in uids and not metadata.get("deletionTimestamp")


def obstacle(pod: Mapping[str, Any], remedy: Remedy) -> str:
    """Why the remedy would leave this pod worse off; empty if it would not."""
    if remedy.action == "replace":
        owners = pod["metadata"].get("ownerReferences") or ()
        replaced = any(each.get("controller") and each["kind"] != "Node" for each in owners)
        return "" if replaced else "no controller would create it again"
    # With OnFailure, a container that exits cleanly at SIGTERM would count as done.
    spec, name = pod["spec"], remedy.fault.assignment.container
    defaults = {"containers": spec.get("restartPolicy", "Always"), "initContainers": "OnFailure"}
    restart_policy = next(
        (
            each.get("restartPolicy") or default
            for kind, default in defaults.items()
            for each in spec.get(kind) or ()
            if each["name"] == name
        ),
        "Never",
    )
    return "" if restart_policy == "Always" else f"its restartPolicy is {restart_policy}, not Always"
