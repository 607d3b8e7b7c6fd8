"""The one writer of the state: `apply` gives the state that follows an event.

An event first changes the part of the state that it is about. Then whatever follows from that is settled:
allocations that nothing vouches for end, lost devices expire, displaced ones get spare IDs, cordons find
their devices, and baselines follow the scans.
"""

from collections.abc import Callable, Mapping

from msgspec.structs import replace

from hardpoint.core import baselines, claim_holders, events, holders
from hardpoint.core.allocations import Allocation, Fact, Phase
from hardpoint.core.binding import with_scans
from hardpoint.core.catalog import History
from hardpoint.core.cordons import Cordons
from hardpoint.core.following import follow, sticks_in_plugs, with_stick
from hardpoint.core.spare_ids import spare_ids
from hardpoint.core.state import State


def apply(state: State, event: events.Event, now: float) -> State:
    if isinstance(event, events.Granted):
        return _with_grant(state, event)  # Nothing follows from a grant, so it costs only its own devices.
    before = state
    state = _changed_by(state, event, now)
    state = _each_allocation(state, lambda allocation: holders.settled(state, allocation, now))
    state = _without_expired(state, now)
    spare = spare_ids(state)
    if spare != state.spare_ids:
        state = replace(state, spare_ids=spare)
    if state.cordons.by_key or state.cordons.covered:
        held = state.held if state.catalog.ready and state.holders_known else None
        state = replace(state, cordons=state.cordons.with_coverage(state.catalog.offers, held))
    baselines_may_change = state.catalog is not before.catalog or state.cordons is not before.cordons
    if baselines_may_change or state.baselines is not before.baselines:
        state = replace(
            state, baselines=baselines.updated(state.baselines, state.catalog, state.cordons.reasons)
        )
    return state


def _changed_by(state: State, event: events.Event, now: float) -> State:
    match event:
        case events.Restored(allocations, cordons):
            return replace(state, cordons=Cordons.restored(cordons)).with_allocations(allocations)
        case events.BaselinesRestored(restored):
            return replace(state, baselines=restored)
        case events.Forgotten(resource):
            return _without_baseline(state, resource)
        case events.Configured(providers):
            return _with_scans(replace(state, catalog=state.catalog.configured(providers)), now)
        case events.Scanned() | events.ScanFailed():
            return _with_scans(_after_scan(state, event, now), now)
        case events.CordonsRead(annotations):
            return _with_annotations(state, state.cordons.with_annotations(annotations))
        case events.KubeletAsked():
            state = _with_kubelet(state, event.kubelet, event.asked_at)
            return _with_adopted_bound(holders.after_asking(state, event, now), now)
        case events.KubeletConnected(kubelet):
            return _with_kubelet(state, kubelet, now)
        case events.GivenAgain():
            return holders.after_given_again(state, event, now)
        case events.StartAllowed():
            return _after_start(state, event)
        case events.PrepareEnded(claim_uid):
            return _each_allocation(
                state, lambda held: held.after(Fact.REFUSED, now) if held.claim_uid == claim_uid else held
            )
        case events.ClaimsRead():
            return _with_adopted_bound(claim_holders.after_claims(state, event, now), now)
        case events.AttachmentsRead():
            return _with_adopted_bound(holders.after_attachments(state, event, now), now)
        case events.FilesRead():
            state = _with_sticks(state, now)
            sticks = sticks_in_plugs(state.held_promises(), event.reading)
            return _each_allocation(state, lambda allocation: _with_files(allocation, event, sticks, now))
        case events.ContainersRead():
            state = replace(state, containers=event)
            return _each_allocation(state, lambda allocation: _without_unused_files(state, allocation))
        case events.AddressesFound(addresses):
            return replace(state, lifelines=tuple(sorted({*state.lifelines, *addresses})))
        case events.FilesWritten(failures):
            return replace(state, unwritten=failures)
        case events.NriChanged(error):
            return replace(state, nri_error=error)
    return state


def _each_allocation(state: State, update: Callable[[Allocation], Allocation]) -> State:
    return state.with_allocations(map(update, state.all_allocations))


def _with_grant(state: State, event: events.Granted) -> State:
    """It takes the place of an earlier grant that came to nothing, or that was for an init container."""
    allocations = dict(state.allocations)
    for new in event.allocations:
        earlier = allocations.get(new.device, ())
        kept = [old for old in earlier if old.holders or old.phase is not Phase.GRANTED]
        allocations[new.device] = (*kept, new)
    return replace(state, allocations=allocations)


def _after_scan(state: State, event: events.Scanned | events.ScanFailed, now: float) -> State:
    catalog = state.catalog
    if (catalog.providers or {}).get(event.key) != event.provider:
        return state  # The config has changed since this scan began.
    history = catalog.history_of(event.key, event.provider)
    if isinstance(event, events.ScanFailed):
        history = replace(history, failure=event.failure)
    else:
        located = {**state.cordons.located, event.key: event.cordoned}
        state = replace(state, cordons=replace(state.cordons, located=located))
        if history.failure or history.scan != event.scan:
            history = history.with_scan(event.scan, now).without_expired(state.held, state.holders_known, now)
    return replace(state, catalog=catalog.with_histories([history]))


def _with_scans(state: State, now: float) -> State:
    return _each_allocation(state, lambda allocation: with_scans(state, allocation, now))


def _with_adopted_bound(state: State, now: float) -> State:
    return _each_allocation(state, lambda held: held if held.bound else with_scans(state, held, now))


def _with_annotations(state: State, cordons: Cordons) -> State:
    """A stick that was swapped under its cordon is not missed once that is lifted."""
    uncovered = state.cordons.reasons.keys() - cordons.reasons.keys()
    histories = [history.hastened(uncovered) for history in state.catalog.histories.values() if uncovered]
    return replace(state, cordons=cordons, catalog=state.catalog.with_histories(histories))


def _without_baseline(state: State, resource: str) -> State:
    """It starts again from what is there now. Lost devices go too, as soon as no pod holds them."""
    histories = [
        history.hastened([(resource, id) for id in history.lost[resource]])
        for history in state.catalog.histories.values()
        if resource in history.lost
    ]
    kept = {name: baseline for name, baseline in state.baselines.items() if name != resource}
    return replace(state, baselines=kept, catalog=state.catalog.with_histories(histories))


def _with_kubelet(state: State, kubelet: str, seen_at: float) -> State:
    if seen_at < state.kubelet_seen_at:
        return state
    return replace(state, kubelet=kubelet, kubelet_seen_at=seen_at)


def _after_start(state: State, event: events.StartAllowed) -> State:
    devices = {(event.resource, id) for id in event.ids}

    def started(allocation: Allocation) -> Allocation:
        if allocation.device in devices and allocation.is_active:
            return replace(allocation, admitting_until=0, provisional=False)
        return allocation

    return _each_allocation(state, started)


def _with_sticks(state: State, now: float) -> State:
    """Holders that were granted or adopted since the last reading learn which stick is theirs."""

    def updated(allocation: Allocation) -> Allocation:
        promises = (with_stick(promise, state.held_promises(), now) for promise in allocation.promises)
        return allocation if allocation.admin else allocation.with_promises(tuple(promises), now)

    return _each_allocation(state, updated)


def _with_files(
    allocation: Allocation, event: events.FilesRead, sticks: Mapping[str, str], now: float
) -> Allocation:
    if event.asked_at < max(allocation.granted_at, allocation.changed_at):
        return allocation
    return allocation.with_promises(follow(allocation.promises, event.reading, now, sticks), now)


def _without_unused_files(state: State, allocation: Allocation) -> Allocation:
    """Forgets the earlier files that no running container has. An unseen restart is not assumed."""
    event = state.containers
    pods_known = allocation.holders and all(holder.pod_uid for holder in allocation.holders)
    is_fresh = event.asked_at >= allocation.files_settle_at
    if event.started is None or not (allocation.has_earlier_files and pods_known and is_fresh):
        return allocation
    containers = allocation.containers or {key for key in event.started if key[0] in allocation.pod_uids}
    containers |= state.containers_with_witness(allocation)
    starts = [event.started[key] for key in containers if key in event.started]
    promises = []
    for promise in allocation.promises:
        in_use = [promise.file_at_start(started) for started in starts]
        promises.append(replace(promise, earlier=tuple(old for old in promise.earlier if old in in_use)))
    return replace(allocation, promises=tuple(promises))


def _without_expired(state: State, now: float) -> State:
    def is_due(history: History) -> bool:
        return bool(history.expiries) and history.expiries[0] <= now

    due = filter(is_due, state.catalog.histories.values())
    histories = [history.without_expired(state.held, state.holders_known, now) for history in due]
    return replace(state, catalog=state.catalog.with_histories(histories)) if histories else state
