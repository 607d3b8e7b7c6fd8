"""Which containers to restart and which pods to evict, and when. It does no I/O."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from hardpoint.core.allocations import Allocation, Holder
from hardpoint.core.faults import trouble_of
from hardpoint.core.snapshot import Fault, Snapshot

SETTLE_SECONDS = 0.5  # This is for a device's other files, and for the link or the spec that leads to it.

Target = tuple[str, str]  # a pod's UID and, for a restart, its container
Waits = Mapping[tuple[Holder, bool], float]  # since when, by holder and whether its hardware has failed


class Remedy(NamedTuple):
    action: Literal["restart", "replace"]
    fault: Fault
    due: float  # in seconds after boot
    files_changed_at: float = 0  # A container that was made later needs no restart.

    @property
    def target(self) -> Target:
        holder = self.fault.holder
        return holder.pod_uid, holder.container if self.action == "restart" else ""


def waits(before: Waits, snapshot: Snapshot, now: float) -> Waits:
    """The wait for a remedy does not run under a cordon."""
    mendable = (fault for fault in snapshot.faults if fault.hardware_failed or fault.kind == "stale")
    keys = {(fault.holder, fault.hardware_failed) for fault in mendable if not fault.cordoned}
    return {key: before.get(key, now) for key in keys}


def plan(snapshot: Snapshot, waiting: Waits) -> dict[Target, Remedy]:
    """Where a target has several remedies, the earliest counts."""
    if not snapshot.held.known:
        return {}
    remedies = sorted(_remedies(snapshot, waiting), key=lambda remedy: remedy.due, reverse=True)
    return {remedy.target: remedy for remedy in remedies}


def _remedies(snapshot: Snapshot, waiting: Waits) -> Iterator[Remedy]:
    for fault in sorted(snapshot.faults):
        holder = fault.holder
        offer = snapshot.offers.get(holder.resource)
        since = waiting.get((holder, fault.hardware_failed))
        if offer is None or since is None or not holder.pod_uid or offer.provider.device_recovery == "none":
            continue
        of_pod = [allocation for allocation in snapshot.allocations if holder.pod_uid in allocation.pod_uids]
        if fault.hardware_failed:
            is_under_repair = any(_is_cordoned(allocation, snapshot) for allocation in of_pod)
            if offer.provider.device_recovery == "replace" and not is_under_repair:
                yield Remedy("replace", fault, since + offer.provider.device_replace_after)
            continue
        # A container starts only with all of its devices.
        needed = [held for held in of_pod if (holder.pod_uid, holder.container) in held.containers]
        if all(_is_ready(allocation, snapshot) for allocation in needed):
            changed_at = max(allocation.changed_at for allocation in needed)
            yield Remedy("restart", fault, max(since, changed_at) + SETTLE_SECONDS, changed_at)


def _is_ready(allocation: Allocation, snapshot: Snapshot) -> bool:
    """It does not go by faults, since a holder has none while the kubelet does not list it."""
    offer = snapshot.offers.get(allocation.resource)
    is_unknown = offer is not None and offer.key in snapshot.failed
    return not (trouble_of(allocation, offer) or is_unknown or _is_cordoned(allocation, snapshot))


def _is_cordoned(allocation: Allocation, snapshot: Snapshot) -> bool:
    offer = snapshot.offers.get(allocation.resource)
    return offer is not None and allocation.id in offer.cordoned


def is_current(pod: Mapping[str, Any], uid: str) -> bool:
    """Whether this is that pod, and not yet on its way out. A static pod's mirror has a UID of its own."""
    metadata = pod["metadata"]
    mirrored_uid = (metadata.get("annotations") or {}).get("kubernetes.io/config.mirror")
    return uid in (metadata.get("uid"), mirrored_uid) and not metadata.get("deletionTimestamp")


def obstacle(pod: Mapping[str, Any], remedy: Remedy) -> str:
    """Why the remedy would leave this pod worse off; empty if it would not."""
    if remedy.action == "replace":
        owners = pod["metadata"].get("ownerReferences") or ()
        is_replaced = any(owner.get("controller") and owner["kind"] != "Node" for owner in owners)
        return "" if is_replaced else "no controller would create it again"
    # With OnFailure, a container that exits cleanly at SIGTERM would count as done.
    policy = _restart_policy(pod["spec"], remedy.fault.holder.container)
    return "" if policy == "Always" else f"its restartPolicy is {policy}, not Always"


def _restart_policy(spec: Mapping[str, Any], name: str) -> str:
    defaults = {"containers": spec.get("restartPolicy", "Always"), "initContainers": "OnFailure"}
    for kind, default in defaults.items():
        for container in spec.get(kind) or ():
            if container["name"] == name:
                return str(container.get("restartPolicy") or default)
    return "Never"
