"""Lays holders and cordons over what the scans found, to give the status of each device.

A held ID stands for what its pod was given, so other hardware under that ID takes its spare one. If a scan no
longer has the ID, it stays listed for its holder. Beyond that, `exclusivity` says which devices each holder
keeps from new pods.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from hardpoint.api.conditions import HEALTHY, RETURNED, Condition, Kind
from hardpoint.api.model import Device, natural_order
from hardpoint.config import DEVICES
from hardpoint.core.allocations import Allocation, Phase
from hardpoint.core.binding import stands_for
from hardpoint.core.catalog import names_of
from hardpoint.core.exclusivity import Footprint, has_one_holder, kept_from, reach_of
from hardpoint.core.names import abridged
from hardpoint.core.snapshot import DeviceStatus, Offer
from hardpoint.core.state import State

# Says whether an allocation is to keep nothing from a resource.
Excuse = Callable[[Offer, Allocation], bool]


def build_offers(
    state: State, allocations: Sequence[Allocation], excused: Excuse | None = None
) -> dict[str, Offer]:
    """A resource that no holder and no cordon affects is the catalog's own object."""
    by_resource = defaultdict(list)
    for allocation in allocations:
        by_resource[allocation.resource].append(allocation)
    cordons: dict[str, dict[str, str]] = defaultdict(dict)
    for (resource, id), reason in state.cordons.reasons.items():
        cordons[resource][id] = reason

    offers = dict(state.catalog.offers)
    for name in {resource for resource, _ in state.spare_ids}:
        spare_ids = {id: spare for (resource, id), spare in state.spare_ids.items() if resource == name}
        offers[name] = _with_ids(offers[name], spare_ids)
        cordons[name] = {spare_ids.get(id, id): reason for id, reason in cordons[name].items()}

    footprints = defaultdict(list)
    for footprint in _footprints(state, offers, allocations):
        for resource in state.catalog.resources_with_any(footprint.reach):
            if not (excused and excused(state.catalog.offers[resource], footprint.allocation)):
                footprints[resource].append(footprint)
    return {
        name: _with_statuses(state, offer, by_resource[name], footprints[name], cordons[name])
        for name, offer in offers.items()
    }


def _with_ids(offer: Offer, new_ids: Mapping[str, str]) -> Offer:
    devices = [replace(device, id=new_ids.get(device.id, device.id)) for device in offer.resource.devices]
    statuses = {new_ids.get(id, id): status for id, status in offer.statuses.items()}
    return _with_devices(replace(offer, statuses=statuses), devices)


def _with_devices(offer: Offer, devices: Iterable[Device]) -> Offer:
    ordered = tuple(sorted(devices, key=lambda device: natural_order(device.id)))
    return replace(offer, resource=replace(offer.resource, devices=ordered))


def own_device(offers: Mapping[str, Offer], allocation: Allocation) -> Device | None:
    """The device that is present under an allocation's ID, if that is what it was given."""
    offer = offers.get(allocation.resource)
    device = offer.devices[allocation.id] if offer and offer.present(allocation.id) else None
    return device if device and stands_for(allocation, device) else None


def _footprints(
    state: State, offers: Mapping[str, Offer], allocations: Iterable[Allocation]
) -> Iterator[Footprint]:
    domains = {
        name.partition("/")[0] for name, offer in offers.items() if offer.key.startswith(f"{DEVICES}/")
    }
    for allocation in sorted(allocations, key=lambda allocation: allocation.device):
        own, device = offers.get(allocation.resource), own_device(offers, allocation)
        reach = reach_of(allocation, state.catalog)
        if not (allocation.ours or own or allocation.resource.partition("/")[0] in domains):
            reach = tuple(piece for piece in reach if not piece.shareable)  # It is another plugin's.
        yield Footprint(allocation, reach, names_of(device) if device else frozenset(), own)


def _with_statuses(
    state: State,
    offer: Offer,
    allocations: Sequence[Allocation],
    footprints: Sequence[Footprint],
    cordons: Mapping[str, str],
) -> Offer:
    held = {held.id: held for held in allocations if held.is_active and held.api == offer.api}
    withheld = _withheld(offer, allocations, footprints)
    conditions = {id: condition for id, condition in withheld.items() if id not in held}
    conditions |= _still_running(state, offer, allocations)
    conditions |= {id: condition for id, condition in _unusable(state, offer) if id not in held}
    conditions |= {id: status.condition for id, status in offer.statuses.items()}

    cordons = dict(cordons)
    for id, allocation in held.items():
        if not offer.present(id):
            conditions[id] = _of_absent_id(offer, allocation)
            cordons[id] = state.cordons.reason_for(allocation)
    unlisted = {id for id in held if id not in offer.devices}
    cordoned = {id for id, reason in cordons.items() if reason and (id in offer.devices or id in unlisted)}
    statuses = {
        id: DeviceStatus(conditions.get(id, HEALTHY), cordons.get(id, ""))
        for id in sorted(conditions.keys() | cordoned, key=natural_order)
    }
    if statuses == offer.statuses:
        return offer
    offer = replace(offer, statuses=statuses)
    return _with_devices(offer, [*offer.resource.devices, *map(Device, unlisted)]) if unlisted else offer


def _withheld(
    offer: Offer, allocations: Sequence[Allocation], footprints: Sequence[Footprint]
) -> dict[str, Condition]:
    withheld = dict(_through_other_api(offer, allocations))
    # The ID of a holder that is stopping is a place that it still has.
    in_place = {held.allocation.id for held in footprints if held.listed and held.own is offer}
    unavailable = {allocation.id for allocation in allocations if allocation.is_active} | in_place
    unavailable.update(withheld)
    for footprint in footprints:
        allocation = footprint.allocation
        for id in kept_from(offer, footprint, unavailable):
            message = f"its hardware is held by {who_has(allocation)}, as {allocation.resource}"
            withheld.setdefault(id, Condition(Kind.WITHHELD, "HardwareHeld", message))
            unavailable.add(id)
    return withheld


def _through_other_api(offer: Offer, allocations: Iterable[Allocation]) -> Iterator[tuple[str, Condition]]:
    for allocation in allocations:
        if allocation.api != offer.api:
            message = f"held through the {allocation.api} API by {who_has(allocation)}"
            # What a capacity is carved from is also behind the other API's slots.
            carved = [device.id for device in offer.resource.devices if device.capacities]
            device = offer.devices.get(allocation.id)
            is_other_hardware = device is not None and not stands_for(allocation, device)
            for id in carved if is_other_hardware else (allocation.id, *carved):
                if id in offer.devices:
                    yield id, Condition(Kind.WITHHELD, "HeldThroughOtherApi", message)


def is_in_the_way(offer: Offer, allocation: Allocation) -> bool:
    """Whether the ID's next holder must wait until this one has stopped.

    The next holder of an attached device waits for the old sandbox instead, as its container starts.
    """
    device = own_device({allocation.resource: offer}, allocation)
    waits_later = offer.resource.attached and allocation.api == "device-plugin"
    return device is not None and has_one_holder(device) and not waits_later


def _still_running(state: State, offer: Offer, allocations: Iterable[Allocation]) -> dict[str, Condition]:
    """To the kubelet these are free, since it lets go of a force-deleted pod at once."""
    return {
        allocation.id: Condition(
            Kind.WITHHELD, "PodStillRunning", f"{who_has(allocation)} is deleted, but has not stopped"
        )
        for allocation in allocations
        if allocation.phase in (Phase.UNLISTED, Phase.TERMINATING)
        if state.is_running(allocation) and is_in_the_way(offer, allocation)
    }


def _unusable(state: State, offer: Offer) -> Iterator[tuple[str, Condition]]:
    """Devices that work, and that the agent itself could not give to a new pod."""
    if state.nri_error and needs_nri(offer):
        message = (
            f"NRI does not answer at {state.nri_socket} ({state.nri_error}): set disable = false under "
            "[plugins.\"io.containerd.nri.v1.nri\"] in containerd's config, or enable_nri = true in CRI-O's, "
            "and restart it; or correct --nri-socket"
        )
        yield from ((id, Condition(Kind.UNHEALTHY, "NriUnavailable", message)) for id in offer.devices)
    failure = state.unwritten.get(offer.resource.name)
    if failure and offer.api == "device-plugin":
        needing = (id for id, device in offer.devices.items() if offer.needs_files(device))
        yield from ((id, Condition(Kind.UNHEALTHY, "FilesNotWritten", failure)) for id in needing)


def needs_nri(offer: Offer) -> bool:
    return offer.api == "dra" and offer.resource.attached


def _of_absent_id(offer: Offer, allocation: Allocation) -> Condition:
    """The condition of a held ID under which the scan does not have the holder's hardware."""
    scanned = offer.statuses.get(allocation.id)
    is_lost = scanned is not None and scanned.condition.kind is Kind.LOST
    if allocation.missing_files and not is_lost:
        return Condition(Kind.LOST, "NotFound", "lost: it is no longer found")
    if scanned is None:
        message = f"{allocation.resource} no longer has this ID; its pod keeps it"
        return Condition(Kind.WITHDRAWN, "NotConfigured", message)
    if is_lost and _has_returned(allocation, offer.devices[allocation.id]):
        return Condition(Kind.WITHDRAWN, RETURNED, "it is back, and so far only its pod has found it")
    return scanned.condition


def _has_returned(allocation: Allocation, lost: Device) -> bool:
    """Whether the holder has newer files than those that the scan lost. That is no proof for a function."""
    if allocation.is_pci_function or allocation.missing_files:
        return False
    files = [promise.file for promise in allocation.promises if promise.moves and promise.file]
    return any(not any(map(file.is_same_file, lost.files.values())) for file in files)


def who_has(allocation: Allocation) -> str:
    return abridged(sorted(set(map(str, allocation.holders)))) or "a pod that is starting"
