"""From a state to its snapshot, and to the next moment at which time alone would change that."""

import math
from collections.abc import Mapping
from typing import TypeVar

from hardpoint.api.model import Held
from hardpoint.core.allocations import Allocation
from hardpoint.core.baselines import shortfalls
from hardpoint.core.faults import faults, wrong_hardware
from hardpoint.core.listings import build_listings, needs_pre_start
from hardpoint.core.offers import Excuse, build_offers
from hardpoint.core.snapshot import NodeWarning, Offer, Snapshot, WarningReason
from hardpoint.core.state import State

T = TypeVar("T")


def derive(state: State, now: float, previous: Snapshot) -> Snapshot:
    """Each resource that is as in `previous` is that very object, with the indexes that it has built."""
    catalog = state.catalog
    offers = _reusing(previous.offers, build_offers(state, state.holding, while_admitting(state, now)))
    return Snapshot(
        offers=offers,
        node=catalog.node,
        warnings=_warnings(state),
        missing=catalog.missing,
        ready=catalog.ready,
        complete=catalog.complete,
        failed=catalog.failed,
        listings=_reusing(previous.listings, build_listings(state, offers, now)),
        baselines=state.baselines,
        shortfalls=shortfalls(state.baselines, state.expectations, catalog),
        allocations=state.all_allocations,
        held=Held(state.held, state.holders_known, state.attachments, state.lifelines),
        faults=frozenset(faults(state, offers)),
        wrong_hardware=frozenset(wrong_hardware(state)),
        claims=state.claims,
        outcomes=state.outcomes,
        cordons=state.cordons.records,
    )


def while_admitting(state: State, now: float) -> Excuse:
    """A container may ask for its hardware under a second name, which must stay listed until it has.

    That is safe only where the agent is asked again before a container starts, and then knows its pod.
    """

    def excused(offer: Offer, allocation: Allocation) -> bool:
        on_this_api = offer.api == allocation.api == "device-plugin"
        return now < allocation.admitting_until and on_this_api and needs_pre_start(state, offer)

    return excused


def _reusing(old: Mapping[str, T], new: Mapping[str, T]) -> Mapping[str, T]:
    return {name: old[name] if old.get(name) == value else value for name, value in new.items()}


def _warnings(state: State) -> tuple[NodeWarning, ...]:
    catalog = state.catalog
    texts = state.cordons.warnings(catalog.ready, catalog.providers or ())
    cordons = [NodeWarning(WarningReason.CORDON, text, key) for key, text in texts]
    unwritten = [
        NodeWarning(WarningReason.FILES_NOT_WRITTEN, f"{resource}: {failure}", resource)
        for resource, failure in state.unwritten.items()
    ]
    return *catalog.warnings, *catalog.overlaps, *cordons, *unwritten


def next_deadline(state: State, now: float) -> float:
    """Infinity if only an event can change the snapshot."""
    times = [time for history in state.catalog.histories.values() for time in history.expiries]
    for allocation in state.holding:
        times += allocation.admitting_until, allocation.admitted_at
    return min((time for time in times if time > now), default=math.inf)
