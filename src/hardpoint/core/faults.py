"""What is wrong for each holder.

Its device is lost if a promised file has gone, and unhealthy if its provider says so. Its container is stale
if it started before the present file was made. A stale container is harmless until its old numbers come to
lead to other hardware, and then it has the wrong hardware.
"""

import math
from collections.abc import Collection, Iterator, Mapping

from hardpoint.api.conditions import HEALTHY, Condition, Kind
from hardpoint.core.allocations import Allocation, ContainerKey, Holder, Phase
from hardpoint.core.names import abridged, promised_paths
from hardpoint.core.offers import own_device
from hardpoint.core.promises import Promise
from hardpoint.core.snapshot import Fault, Offer, WrongHardware
from hardpoint.core.state import State


def faults(state: State, offers: Mapping[str, Offer]) -> Iterator[Fault]:
    for allocation in state.holding:
        offer = offers.get(allocation.resource)
        if allocation.phase is not Phase.RUNNING or not allocation.ours:
            continue
        if offer and offer.key in state.catalog.failed:
            continue  # A scan that fails says nothing of the hardware.
        for holder in allocation.holders:
            if holder.pod and (holder.pod_uid or not holder.claim):  # A claim's pod is known in a moment.
                yield from _fault(state, offer, allocation, holder)


def trouble_of(allocation: Allocation, offer: Offer | None) -> Condition | None:
    """None unless its device is unhealthy or lost, whoever its holders are."""
    condition = offer.uncordoned(allocation.id) if offer else HEALTHY
    if offer and offer.api != allocation.api and not own_device({allocation.resource: offer}, allocation):
        condition = HEALTHY  # That ID is the other API's now, so only the promises can say.
    if condition.kind is Kind.UNHEALTHY:
        return condition
    if allocation.missing_files or (condition.kind is Kind.LOST and not _is_followed(allocation)):
        return Condition(Kind.LOST)
    return None


def _fault(state: State, offer: Offer | None, allocation: Allocation, holder: Holder) -> Iterator[Fault]:
    id = allocation.id
    trouble = trouble_of(allocation, offer)
    cordoned = is_cordoned(state, offer, allocation)
    outcome = state.outcomes.get(id)
    if trouble and trouble.kind is Kind.UNHEALTHY:
        failed = bool(allocation.missing_files) or _has_stopped_working(state, allocation, trouble)
        yield Fault(holder, "unhealthy", trouble.message, cordoned, failed)
    elif trouble:
        yield Fault(holder, "lost", why_missing(state, allocation), cordoned, hardware_failed=True)
    elif holder.claim and outcome and id not in state.attachments:
        yield Fault(holder, "unattached", outcome.problem, cordoned)
    elif _is_stale(state, allocation, holder):
        files = _files(state, allocation)
        message = (
            f"{files} is new since container {holder.container} started, and works there after a restart"
        )
        yield Fault(holder, "stale", message, cordoned)


def _is_followed(allocation: Allocation) -> bool:
    """Whether its promises find all its hardware, so that it works on when a scan loses only a name."""
    if allocation.is_pci_function or allocation.grant.mounts:
        return False
    return any(promise.moves and not promise.is_left_to_provider for promise in allocation.promises)


def is_cordoned(state: State, offer: Offer | None, allocation: Allocation) -> bool:
    return allocation.id in offer.cordoned if offer else bool(state.cordons.reason_for(allocation))


def _has_stopped_working(state: State, allocation: Allocation, condition: Condition) -> bool:
    """A device that has never worked under the present settings may have nothing wrong with it but those."""
    same_settings = allocation.worked_under == state.catalog.settings_digest(allocation.resource)
    return same_settings and condition.reason == "ProviderReported"


def why_missing(state: State, allocation: Allocation) -> str:
    for promise in allocation.missing_files:
        elsewhere = filter(promise.matches, state.catalog.moving_files.get(promise.role, ()))
        file = next(elsewhere, None)
        if promise.direct and file and promise.last and not file.is_same_file(promise.last):
            return f"{promise.path} is {file.path} now, and this pod cannot follow it: create the pod again"
    return f"{_files(state, allocation)} is gone"


def _files(state: State, allocation: Allocation) -> str:
    offer = state.catalog.offers.get(allocation.resource)
    device = offer.devices.get(allocation.id) if offer else None
    paths = promised_paths(allocation) or (device.grant.host_paths if device else ())
    return f"one of {abridged(paths)}" if len(paths) > 1 else abridged(paths) or "the device"


def _is_stale(state: State, allocation: Allocation, holder: Holder) -> bool:
    containers = state.containers
    if not (holder.container and allocation.has_earlier_files) or containers.asked_at < allocation.changed_at:
        return False
    if containers.started is None or not holder.pod_uid:
        return True  # A restart that cannot be seen is not assumed.
    started = containers.started.get((holder.pod_uid, holder.container))
    return started is not None and any(promise.file_at_start(started) for promise in allocation.promises)


def wrong_hardware(state: State) -> Iterator[WrongHardware]:
    for allocation in state.all_allocations:
        if allocation.ours and allocation.has_earlier_files:
            known = {(pod_uid, name) for pod_uid, name in allocation.containers if pod_uid}
            containers = known | state.containers_with_witness(allocation)
            for promise in allocation.promises:
                yield from _through_promise(allocation, promise, containers)


def _through_promise(
    allocation: Allocation, promise: Promise, containers: Collection[ContainerKey]
) -> Iterator[WrongHardware]:
    nodes = (node for node in allocation.grant.nodes if node.host_path == promise.source)
    path = next((node.target for node in nodes), promise.path)
    began = -math.inf
    for old in promise.earlier:
        until = math.inf if old.until is None else old.until
        if old.taken:
            for container in containers:
                yield WrongHardware(allocation.device, allocation.api, container, path, (began, until))
        began = until
