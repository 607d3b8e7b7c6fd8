"""What this node is meant to have, so that hardware which is missing is trouble.

A resource's baseline is the most devices that it has had at once. It is stored, and so outlasts a reboot. A
node that never had the hardware has no baseline, and stays quiet. A baseline falls only on purpose: when a
device is cordoned or withdrawn, when its entry is edited or removed, or when the operator forgets the rest.
"""

from collections.abc import Mapping

from msgspec import Struct

from hardpoint.api.conditions import Kind
from hardpoint.api.model import EMPTY
from hardpoint.core.allocations import DeviceKey
from hardpoint.core.catalog import Catalog
from hardpoint.core.names import some
from hardpoint.core.snapshot import Baseline, Offer, Shortfall, ShortfallReason


class Expectations(Struct, frozen=True):
    """The `expect` option."""

    amounts: Mapping[str, int] = EMPTY
    # A startup taint may also wait for other plugins' resources, of which the scans know nothing.
    may_be_foreign: bool = False


def updated(
    baselines: Mapping[str, Baseline], catalog: Catalog, cordoned: Mapping[DeviceKey, str]
) -> Mapping[str, Baseline]:
    if catalog.providers is None:
        return baselines
    result = {}
    for name in {**baselines, **catalog.offers}:
        baseline = _updated(name, baselines.get(name), catalog, cordoned)
        if baseline and baseline.count:
            result[name] = baseline
    return baselines if result == baselines else result


def _updated(
    name: str, old: Baseline | None, catalog: Catalog, cordoned: Mapping[DeviceKey, str]
) -> Baseline | None:
    offer = catalog.offers.get(name)
    key = offer.key if offer else old.provider if old else ""
    if key not in (catalog.providers or {}):
        return None
    history = catalog.histories.get(key)
    if history is None or history.scan is None:
        return old
    if old and offer and offer.resource.unusable:
        # None of its devices counts now, so none lowers the count if it is withdrawn later.
        return Baseline(key, history.settings_digest, old.count, tuple(sorted(offer.devices)))
    excused = _excused(offer, cordoned)
    present = _present(offer, excused)
    count = 0
    if old and old.settings == history.settings_digest:
        count = old.count - len(excused.difference(old.excused))
    elif old and not present and name in history.missing:
        count = old.count  # An edit does not explain why nothing at all is found.
    return Baseline(key, history.settings_digest, max(count, present), tuple(sorted(excused)))


def _excused(offer: Offer | None, cordoned: Mapping[DeviceKey, str]) -> set[str]:
    """The IDs that are out of service on purpose."""
    if offer is None:
        return set()
    ids = {id for resource, id in cordoned if resource == offer.resource.name}
    return ids | {id for id, condition in offer.conditions.items() if condition.kind is Kind.WITHDRAWN}


def _present(offer: Offer | None, excused: set[str]) -> int:
    """A resource that its provider says no pod could use counts as gone."""
    if offer is None or offer.resource.unusable:
        return 0
    uncounted = {id for id in offer.statuses if not offer.present(id)} | (excused & offer.devices.keys())
    return len(offer.devices) - len(uncounted)


def shortfalls(
    baselines: Mapping[str, Baseline], expectations: Expectations, catalog: Catalog
) -> dict[str, Shortfall]:
    found = {}
    for name, baseline in baselines.items():
        present = _present(catalog.offers.get(name), set(baseline.excused))
        if baseline.provider in catalog.histories and present < baseline.count:
            reason, why = _why_short(name, baseline.provider, catalog)
            found[name] = Shortfall(present, baseline.count, reason, why)
    for name, wanted in expectations.amounts.items() if catalog.ready else ():
        healthy = _healthy(name, catalog, baselines.get(name))
        if healthy is None and (expectations.may_be_foreign or name.startswith("hugepages-")):
            continue
        if healthy is None:
            why = "nothing in the config serves it"
            found[name] = Shortfall(0, wanted, ShortfallReason.UNCONFIGURED, why, expected=True)
        elif healthy < wanted:
            provider = baselines[name].provider if name in baselines else ""
            reason, why = _why_short(name, provider, catalog)
            found[name] = Shortfall(healthy, wanted, reason, why, expected=True)
    return found


def _healthy(name: str, catalog: Catalog, baseline: Baseline | None) -> int | None:
    """A held or cordoned device counts, since nothing is wrong with it. None means an unknown resource."""
    offer = catalog.offers.get(name)
    if offer and offer.resource.unusable:
        return 0
    if offer:
        cordoned = {id for id in baseline.excused if offer.condition(id).kind.is_fault} if baseline else set()
        return len(offer.devices) - len(offer.statuses.keys() - cordoned)
    figures = dict(catalog.node.capacity)
    for other in catalog.offers.values():
        figures |= other.resource.needs
    if name in figures:
        return figures[name]
    return 0 if name in catalog.missing or baseline else None


def _why_short(name: str, provider: str, catalog: Catalog) -> tuple[ShortfallReason, str]:
    offer = catalog.offers.get(name)
    history = catalog.histories.get(provider)
    if history and history.failure:
        return ShortfallReason.SCAN_FAILED, history.failure.message
    if offer and offer.resource.unusable:
        return ShortfallReason.UNUSABLE, offer.resource.unusable
    faults = [why.message for why in offer.conditions.values() if why.kind.is_fault] if offer else []
    if faults:
        return ShortfallReason.FAULTY, some(faults)
    return ShortfallReason.NOT_FOUND, catalog.missing.get(name) or "the scan finds no more"
