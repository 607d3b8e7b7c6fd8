"""What differs between two snapshots, in an operator's terms. The log and the Node's Events tell of these."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from hardpoint.api.conditions import RETURNED, Kind
from hardpoint.api.model import Device
from hardpoint.core.names import name_of, some
from hardpoint.core.snapshot import Offer, Snapshot

Outcome = Kind | Literal["found", "removed"]


class Change(NamedTuple):
    """All of a resource's devices that went the same way for the same reason."""

    resource: str
    outcome: Outcome
    reason: str
    devices: Sequence[Device]
    recovered: bool = False  # They had a fault before.

    @property
    def is_fault(self) -> bool:
        return isinstance(self.outcome, Kind) and self.outcome.is_fault

    @property
    def word(self) -> str:
        return self.outcome.word if isinstance(self.outcome, Kind) else self.outcome

    def message(self, snapshot: Snapshot) -> str:
        count = f"{len(self.devices)} device{'s' * (len(self.devices) != 1)}"
        names = some(
            snapshot.name_of(self.resource, device.id) if device.hardware is None else name_of(device)
            for device in self.devices
        )
        reason = f": {self.reason}" if self.reason else ""
        return f"{self.resource}: {count} {self.word} ({names}){reason}"


def changes(before: Snapshot, after: Snapshot) -> Iterator[Change]:
    for resource in sorted(before.offers.keys() | after.offers.keys()):
        old, new = before.offers.get(resource), after.offers.get(resource)
        if old is new:
            continue
        if new:
            yield from _new_conditions(old, new)
        if old:
            removed = [device for id, device in old.devices.items() if not (new and id in new.devices)]
            if removed:
                yield Change(resource, "removed", "", removed)


def _new_conditions(old: Offer | None, new: Offer) -> Iterator[Change]:
    grouped: dict[tuple[Outcome, str, bool], list[Device]] = defaultdict(list)
    for device in new.resource.devices:
        previous = old.condition(device.id) if old and device.id in old.devices else None
        condition = new.condition(device.id)
        if condition == previous:
            continue
        outcome: Outcome = "found" if previous is None and condition.schedulable else condition.kind
        was_away = previous is not None and (previous.kind.is_fault or previous.reason == RETURNED)
        recovered = condition.schedulable and was_away
        grouped[outcome, condition.message, recovered].append(device)
    for (outcome, reason, recovered), devices in grouped.items():
        yield Change(new.resource.name, outcome, reason, devices, recovered)
