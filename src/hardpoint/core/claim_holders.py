"""Turns the claims' records, and the kubelet's list of claims, into facts about allocations.

A claim's record holds its devices, from its prepare to its unprepare. The kubelet's list adds the names of
pods and containers, and stands in for a record that was lost.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from hardpoint.api.model import dra_device_name
from hardpoint.core.allocations import Allocation, DeviceKey, Fact, Holder, Phase
from hardpoint.core.claims import Claimed, ClaimRecord
from hardpoint.core.events import ClaimInUse, ClaimsRead, KubeletAsked
from hardpoint.core.state import State


def as_listed(state: State, event: KubeletAsked, now: float) -> Iterator[Allocation]:
    """The allocations of DRA, after an answer of the kubelet."""
    known = [allocation for allocation in state.all_allocations if allocation.api == "dra"]
    if event.listed is None or event.asked_at < state.claims_changed_at:
        yield from known
        return
    uses = _uses_by_device(state, event.listed.claims)
    for allocation in known:
        record = (state.claims or {}).get(allocation.claim_uid)
        listed = uses.get(_claim_key(allocation.holders[0]), [])
        is_unprepared = allocation.claim_uid and not (record or allocation.is_active)
        is_being_prepared = allocation.phase is Phase.GRANTED and not record
        if allocation.phase is Phase.DETACHING or is_unprepared or is_being_prepared:
            yield allocation
        elif listed:
            yield _with_claim_holders(allocation, record, listed).after(Fact.LISTED, now)
        elif record:
            yield _with_claim_holders(allocation, record, [])
        else:
            yield allocation.after_absence(event.asked_at, now)
    for key in uses.keys() - {_claim_key(allocation.holders[0]) for allocation in known}:
        holders = tuple(uses[key])
        yield Allocation(*holders[0].device, "dra", Phase.RUNNING, now, holders=holders, bound=False)


def _claim_key(holder: Holder) -> tuple[DeviceKey, str, str]:
    return holder.device, holder.namespace, holder.claim


def _uses_by_device(
    state: State, uses: Sequence[ClaimInUse]
) -> Mapping[tuple[DeviceKey, str, str], list[Holder]]:
    devices = {dra_device_name(*device): device for device in state.allocations} if uses else {}
    if any(use.device_name not in devices for use in uses):
        offered = ((name, id) for name, offer in state.catalog.offers.items() for id in offer.devices)
        devices |= {dra_device_name(*device): device for device in offered}
    grouped = defaultdict(list)
    for use in uses:
        if use.device_name in devices:
            holder = Holder(
                *devices[use.device_name], "dra", use.namespace, use.pod, use.container, use.claim
            )
            grouped[_claim_key(holder)].append(holder)
    return grouped


def _with_claim_holders(
    allocation: Allocation, record: ClaimRecord | None, listed: Sequence[Holder]
) -> Allocation:
    uids = record.pods if record else {holder.pod: holder.pod_uid for holder in allocation.holders}
    holders = tuple(dict.fromkeys(replace(holder, pod_uid=uids.get(holder.pod, "")) for holder in listed))
    if holders or record is None:
        return replace(allocation, holders=holders, other_containers=())
    # The kubelet forgets a force-deleted pod, whose containers may still run.
    containers = {holder.container for holder in allocation.holders if holder.container}
    others = tuple(sorted(containers.union(allocation.other_containers)))
    return replace(allocation, holders=unlisted_holders(record, allocation.device), other_containers=others)


def unlisted_holders(record: ClaimRecord, device: DeviceKey) -> tuple[Holder, ...]:
    """A claim's holders, for as long as the kubelet lists no container with it."""
    uids = list(record.pods.values()) or [""]
    return tuple(Holder(*device, "dra", record.namespace, claim=record.name, pod_uid=uid) for uid in uids)


def after_claims(state: State, event: ClaimsRead, now: float) -> State:
    unexplained = {
        (uid, claimed.request, claimed.device): claimed
        for uid, record in event.records.items()
        for claimed in record.devices
    }
    allocations = []
    for allocation in state.all_allocations:
        key = allocation.claim_uid, allocation.request, allocation.device
        if key in unexplained:
            del unexplained[key]
            record = event.records[allocation.claim_uid]
            listed = [holder for holder in allocation.holders if holder.pod]
            allocation = _with_claim_holders(allocation, record, listed).after(Fact.LISTED, now)
        elif allocation.claim_uid and allocation.claim_uid not in event.unrecorded:
            allocation = allocation.after(Fact.UNPREPARED, now)
        allocations.append(allocation)
    for (uid, _, _), claimed in unexplained.items():
        _adopt_claimed(allocations, uid, event.records[uid], claimed, now)
    if event.records != state.claims:
        state = replace(state, claims=event.records, claims_changed_at=now)
    return state.with_allocations(allocations)


def _adopt_claimed(
    allocations: list[Allocation], uid: str, record: ClaimRecord, claimed: Claimed, now: float
) -> None:
    """An allocation that was known from the kubelet's list alone becomes the record's."""
    adopted = Allocation(*claimed.device, "dra", Phase.RUNNING, now, bound=False)
    key = claimed.device, record.namespace, record.name
    for index, allocation in enumerate(allocations):
        is_listed_only = allocation.api == "dra" and not allocation.claim_uid
        if is_listed_only and _claim_key(allocation.holders[0]) == key:
            adopted = allocations.pop(index).after(Fact.LISTED, now)
            break
    listed = [holder for holder in adopted.holders if holder.pod]
    adopted = replace(adopted, claim_uid=uid, request=claimed.request, admin=claimed.admin)
    allocations.append(_with_claim_holders(adopted, record, listed))
