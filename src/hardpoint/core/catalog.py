"""What the scans have found, before holders and cordons are taken into account.

Each provider has a history: its last scan, and the devices that earlier scans had. Those stay listed as lost
for ten minutes, or for as long as a pod holds them. A changed config starts a new history, which is how a
device that was removed from the config goes at once. The catalog joins the histories of all providers.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from hardpoint.api.conditions import Condition, Kind
from hardpoint.api.identity import DeviceFile, Hardware
from hardpoint.api.model import EMPTY, Device, NodeFacts, Resource, Scan, natural_order, short_hash
from hardpoint.api.provider import Provider
from hardpoint.core.allocations import DeviceKey
from hardpoint.core.limits import refusal, too_long
from hardpoint.core.names import abridged
from hardpoint.core.snapshot import DeviceStatus, NodeWarning, Offer, WarningReason

LOST_SECONDS = 600
MAX_LOST = 10_000  # Beyond this many in a resource, the unheld are forgotten first, and then the oldest.


class LostDevice(Struct, frozen=True):
    device: Device
    forget_at: float


class History(Struct, frozen=True, dict=True):
    key: str
    provider: Provider
    scan: Scan | None = None  # the last one that succeeded
    failure: NodeWarning | None = None  # of the scan after that
    refused: Mapping[str, str] = EMPTY  # by resource: why the kubelet could not be given it
    resources: Mapping[str, Resource] = EMPTY  # with the devices that are present
    lost: Mapping[str, Mapping[str, LostDevice]] = EMPTY  # by resource and ID

    def with_scan(self, scan: Scan, now: float) -> "History":
        resources: dict[str, Resource] = {}
        refused = {}
        for resource in scan.resources:
            why = "it is listed twice" if resource.name in resources else refusal(resource)
            if why:
                refused[resource.name] = why
            resources[resource.name] = resource
        lost = {}
        for name, before in self.resources.items():
            after = resources.setdefault(name, replace(before, devices=()))
            present = {device.id for device in after.devices}
            just_lost = {device.id: LostDevice(device, now + LOST_SECONDS) for device in before.devices}
            candidates = {**self.lost.get(name, {}), **just_lost}
            lost[name] = {id: entry for id, entry in candidates.items() if id not in present}
        served = {name: resource for name, resource in resources.items() if name not in refused}
        return History(self.key, self.provider, scan, None, refused, served)._with_lost(lost)

    def without_expired(self, held: Collection[DeviceKey], holders_known: bool, now: float) -> "History":
        kept = {name: self._worth_keeping(name, held, holders_known, now) for name in self.lost}
        unchanged = all(len(kept[name]) == len(self.lost[name]) for name in kept)
        return self if unchanged else self._with_lost(kept)

    def _worth_keeping(
        self, name: str, held: Collection[DeviceKey], holders_known: bool, now: float
    ) -> dict[str, LostDevice]:
        lost = self.lost[name]
        ids = [id for id in lost if (name, id) in held or not holders_known or now < lost[id].forget_at]
        ids.sort(key=lambda id: ((name, id) in held, lost[id].forget_at, id), reverse=True)
        del ids[MAX_LOST:]
        while ids and too_long([*self.resources[name].devices, *(lost[id].device for id in ids)]):
            del ids[len(ids) // 2 :]
        return {id: lost[id] for id in ids}

    def hastened(self, devices: Collection[DeviceKey]) -> "History":
        """Those of these that are lost are forgotten as soon as no pod holds them."""
        lost = {name: dict(entries) for name, entries in self.lost.items()}
        for name, id in devices:
            if id in lost.get(name, ()):
                lost[name][id] = replace(lost[name][id], forget_at=-math.inf)
        return self if lost == self.lost else replace(self, lost=lost)

    def _with_lost(self, lost: Mapping[str, Mapping[str, LostDevice]]) -> "History":
        """A resource that the scan no longer has stays for as long as it has a lost device."""
        lost = {name: entries for name, entries in lost.items() if entries and name in self.resources}
        reported = {resource.name for resource in self.scan.resources} if self.scan else set()
        resources = {name: kept for name, kept in self.resources.items() if name in reported or name in lost}
        return replace(self, resources=resources, lost=lost)

    @cached_property
    def expiries(self) -> list[float]:
        return sorted({entry.forget_at for entries in self.lost.values() for entry in entries.values()})

    @cached_property
    def settings_digest(self) -> str:
        """This changes with each setting that could make a device unhealthy."""
        settings = msgspec.structs.asdict(self.provider)
        del settings["device_recovery"], settings["device_replace_after"]
        return short_hash(repr(settings))

    @cached_property
    def missing(self) -> Mapping[str, str]:
        return {**(self.scan.missing if self.scan else {}), **self.refused}

    @cached_property
    def warnings(self) -> list[NodeWarning]:
        texts = self.scan.warnings if self.scan else ()
        warnings = [NodeWarning(WarningReason.PROVIDER, text) for text in texts]
        for name, why in self.refused.items():
            warnings.append(NodeWarning(WarningReason.NOT_SERVED, f"{name} is not served: {why}"))
        return [*warnings, self.failure] if self.failure else warnings

    @cached_property
    def offers(self) -> list[Offer]:
        return [self._offer(resource) for resource in self.resources.values()]

    def _offer(self, resource: Resource) -> Offer:
        lost = [entry.device for entry in self.lost.get(resource.name, {}).values()]
        in_use = _names_in_use(resource) if lost else set()
        conditions = {device.id: self._why_gone(resource, device, in_use) for device in lost}
        for device in resource.devices:
            if self.failure:
                conditions[device.id] = Condition(Kind.UNHEALTHY, "ScanFailed", self.failure.message)
            elif device.problem:
                conditions[device.id] = Condition(Kind.UNHEALTHY, "ProviderReported", device.problem)
        devices = sorted([*lost, *resource.devices], key=lambda device: natural_order(device.id))
        statuses = {id: DeviceStatus(condition) for id, condition in conditions.items()}
        api = self.provider.api or "device-plugin"
        return Offer(replace(resource, devices=tuple(devices)), api, self.key, self.provider, statuses)

    def _why_gone(self, resource: Resource, device: Device, in_use: set[str]) -> Condition:
        scan = self.scan or Scan()
        if scan.withdrawn.get(device.id):
            return Condition(Kind.WITHDRAWN, "NotOffered", scan.withdrawn[device.id])
        if scan.lost.get(device.id):
            return Condition(Kind.LOST, "NotFound", f"lost: {scan.lost[device.id]}")
        hardware = device.hardware or ()
        names = set(map(str, hardware))
        if not any(piece.kind == "usb" for piece in hardware):
            names.update(device.grant.host_paths)  # Numbers alone could be those of other hardware by now.
        if hardware and names <= in_use:
            return Condition(Kind.WITHDRAWN, "Regrouped", "its hardware has another ID now")
        causes = []
        if Hardware("pci", device.id) in hardware:  # Its files may still be there.
            causes.append(f"{device.id} is no longer found")
        if not resource.devices and self.missing.get(resource.name):
            causes.append(self.missing[resource.name])
        why = "; ".join(causes) or f"{', '.join(device.grant.host_paths) or device.id} is no longer found"
        return Condition(Kind.LOST, "NotFound", f"lost: {why}")


def names_of(device: Device) -> frozenset[str]:
    return frozenset(map(str, device.hardware or ()))


def piece_named(name: str, device: Device) -> Hardware:
    return next(piece for piece in device.hardware or () if str(piece) == name)


def _names_in_use(resource: Resource) -> set[str]:
    """The hardware and the host paths of the devices that are present."""
    names = {str(piece) for device in resource.devices for piece in device.hardware or ()}
    return names | {path for device in resource.devices for path in device.grant.host_paths}


class Catalog(Struct, frozen=True, dict=True):
    providers: Mapping[str, Provider] | None = None  # None until the config is in force
    # By provider. One whose settings have changed keeps its old history until its first scan.
    histories: Mapping[str, History] = EMPTY

    def configured(self, providers: Mapping[str, Provider]) -> "Catalog":
        return Catalog(providers, {key: self.histories[key] for key in providers if key in self.histories})

    def history_of(self, key: str, provider: Provider) -> History:
        history = self.histories.get(key)
        return history if history and history.provider == provider else History(key, provider)

    def with_histories(self, changed: Collection[History]) -> "Catalog":
        if all(history is self.histories.get(history.key) for history in changed):
            return self
        histories = {**self.histories, **{history.key: history for history in changed}}
        return replace(self, histories=histories).configured(self.providers or {})

    @property
    def ready(self) -> bool:
        return self.providers is not None and len(self.histories) == len(self.providers)

    @property
    def complete(self) -> bool:
        return self.ready and all(history.scan for history in self.histories.values())

    @cached_property
    def failed(self) -> frozenset[str]:
        return frozenset(key for key, history in self.histories.items() if history.failure)

    @cached_property
    def offers(self) -> dict[str, Offer]:
        """By resource. Where two providers have one name, the first in the config has it."""
        offers: dict[str, Offer] = {}
        for history in self.histories.values():
            for offer in history.offers:
                offers.setdefault(offer.resource.name, offer)
        return offers

    @cached_property
    def shared(self) -> dict[str, list[str]]:
        """By the name of each piece of hardware that several resources have: those resources."""
        if len(self.offers) < 2:
            return {}
        return {piece: names for piece, names in self.resources_with.items() if len(names) > 1}

    @cached_property
    def rivals(self) -> frozenset[str]:
        """The resources with some hardware that another resource must not hand out at the same time."""
        contested = filter(self._has_one_user, self.shared)
        return frozenset(resource for name in contested for resource in self.shared[name])

    def _has_one_user(self, name: str) -> bool:
        views = [
            piece_named(name, self.offers[resource].by_hardware[name][0]) for resource in self.shared[name]
        ]
        claimants = [piece for piece in views if not (piece.shareable and piece.companion)]
        return len(claimants) > 1 and not all(piece.shareable for piece in claimants)

    @cached_property
    def overlaps(self) -> list[NodeWarning]:
        """A warning for each set of resources that are two names for one thing."""
        paths = defaultdict(set)
        for name, resources in self.shared.items():
            devices = [self.offers[resource].by_hardware[name][0] for resource in resources]
            one_user = self._has_one_user(name)
            several_entries = len({self.offers[resource].key for resource in resources}) > 1
            same_devices = len(set(map(names_of, devices))) == 1
            if several_entries and (one_user or same_devices):
                paths[" and ".join(resources), one_user].add(next(iter(devices[0].grant.host_paths), name))
        warnings = []
        for (names, one_user), files in paths.items():
            effect = "their pods share it, unless an entry is exclusive"
            if one_user:
                effect = "holding one withholds the other"
            message = f"{names} offer the same hardware ({abridged(sorted(files))}): {effect}"
            warnings.append(NodeWarning(WarningReason.SHARED_HARDWARE, message))
        return warnings

    @cached_property
    def resources_with(self) -> dict[str, list[str]]:
        """By the name of each piece of hardware: the resources that have it."""
        index = defaultdict(list)
        for name, offer in self.offers.items():
            for piece in offer.by_hardware:
                index[piece].append(name)
        return dict(index)

    @cached_property
    def moving_files(self) -> dict[str, set[DeviceFile]]:
        """The files that are present and could move, by role."""
        index = defaultdict(set)
        for history in self.histories.values():
            for resource in history.resources.values():
                for file in (file for device in resource.devices for file in device.files.values()):
                    if file.hardware:
                        index[file.role].add(file)
        return dict(index)

    @cached_property
    def missing(self) -> dict[str, str]:
        return {name: why for history in self.histories.values() for name, why in history.missing.items()}

    @cached_property
    def node(self) -> NodeFacts:
        all_facts = [history.scan.node for history in self.histories.values() if history.scan]
        return NodeFacts(
            {key: value for facts in all_facts for key, value in facts.capacity.items()},
            {key: value for facts in all_facts for key, value in facts.labels.items()},
            {key: value for facts in all_facts for key, value in facts.annotations.items()},
        )

    @cached_property
    def warnings(self) -> list[NodeWarning]:
        warnings = []
        for history in self.histories.values():
            warnings += history.warnings
            for offer in history.offers:
                first = self.offers[offer.resource.name]
                if first is not offer:
                    message = f"{offer.resource.name} of {offer.key} is not served: {first.key} has that name"
                    warnings.append(NodeWarning(WarningReason.NOT_SERVED, message))
        return warnings

    def resources_with_any(self, hardware: Iterable[Hardware]) -> set[str]:
        return {resource for piece in hardware for resource in self.resources_with.get(str(piece), ())}

    def settings_digest(self, resource: str) -> str:
        offer = self.offers.get(resource)
        return self.histories[offer.key].settings_digest if offer else ""

    def device(self, resource: str, id: str) -> Device | None:
        """None unless the last scan found it."""
        offer = self.offers.get(resource)
        return offer.devices[id] if offer and offer.present(id) else None
