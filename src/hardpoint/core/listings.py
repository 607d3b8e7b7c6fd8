"""What the kubelet is told on the device plugin API, which has only "healthy" and "unhealthy".

A device that no new pod may have is unhealthy. A held one is healthy all the same in two cases. A kubelet
that starts admits its pods again, and kills one whose device is not healthy at that moment. And the scheduler
subtracts every holder from the healthy count, so an unhealthy held device would hide a free one.

A resource stays listed for as long as it has a holder, even if it has left the config or this API. Otherwise
the kubelet would not let that holder's containers start again.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from hardpoint.api.model import Device, Resource, natural_order
from hardpoint.api.provider import Provider
from hardpoint.core.allocations import Allocation, Phase
from hardpoint.core.snapshot import Listing, Offer
from hardpoint.core.state import State

_NO_PROVIDER = Provider()


def needs_pre_start(state: State, offer: Offer) -> bool:
    """With it no container starts while the agent is away, so files that never move go without."""
    scanned = state.catalog.offers[offer.resource.name]
    has_rival = scanned.resource.name in state.catalog.rivals
    return scanned.resource.attached or scanned.has_files_that_move or has_rival


def build_listings(state: State, offers: Mapping[str, Offer], now: float) -> dict[str, Listing]:
    by_resource = defaultdict(list)
    for allocation in state.holding:
        if allocation.api == "device-plugin":
            by_resource[allocation.resource].append(allocation)
    listings = {}
    for name, offer in offers.items():
        if offer.api == "device-plugin":
            allocations = by_resource.pop(name, [])
            pre_start = needs_pre_start(state, offer) or _need_checking(allocations)
            listings[name] = Listing(offer, _unhealthy(state, offer, allocations, now), pre_start)
    for name, allocations in by_resource.items():
        ours = [allocation for allocation in allocations if allocation.ours and allocation.is_active]
        if ours and state.catalog.ready:
            listings[name] = _retained(state, name, ours, now)
    return listings


def _need_checking(allocations: Sequence[Allocation]) -> bool:
    return any(allocation.provisional or allocation.has_files_that_move for allocation in allocations)


def _unhealthy(state: State, offer: Offer, allocations: Sequence[Allocation], now: float) -> frozenset[str]:
    if not offer.statuses:
        return frozenset()
    held = {allocation.id for allocation in allocations if allocation.is_active}
    has_free_device = len(held.union(offer.statuses)) < len(offer.devices)
    spared = {
        allocation.id
        for allocation in allocations
        if _awaits_admission(state, allocation, now) or (has_free_device and _is_counted(allocation))
    }
    return frozenset(offer.statuses.keys() - spared)


def _awaits_admission(state: State, allocation: Allocation, now: float) -> bool:
    """Whether the kubelet that runs now may have yet to admit its pod again."""
    if allocation.phase not in (Phase.RUNNING, Phase.UNLISTED):
        return False
    return allocation.kubelet != state.kubelet or now < allocation.admitted_at


def _is_counted(allocation: Allocation) -> bool:
    """Whether the scheduler is subtracting its pod, as far as the kubelet's list shows."""
    is_listed = bool(allocation.pod_names or allocation.possible_pods)
    return allocation.phase is Phase.GRANTED or (allocation.phase is Phase.RUNNING and is_listed)


def _retained(state: State, name: str, allocations: Sequence[Allocation], now: float) -> Listing:
    ids = sorted({allocation.id for allocation in allocations}, key=natural_order)
    resource = Resource(name, tuple(map(Device, ids)), replaces=allocations[0].replaces)
    spared = {allocation.id for allocation in allocations if _awaits_admission(state, allocation, now)}
    offer = Offer(resource, "device-plugin", "", _NO_PROVIDER)
    return Listing(offer, frozenset(ids) - spared, _need_checking(allocations), retained=True)
