"""Devices that an operator has taken out of service.

A cordon is an annotation of the Node. It names hardware by what outlasts a replug, a reboot and a config
edit, and each scan finds the IDs of that hardware anew. An ID that has gone stays covered, so that pulling a
cordoned stick raises no alarm.
"""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, NamedTuple

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from hardpoint._util.logs import printable
from hardpoint.api.identity import Hardware, HardwareId
from hardpoint.api.model import EMPTY, Device, short_hash
from hardpoint.core.allocations import Allocation, DeviceKey
from hardpoint.core.names import usb_ports

if TYPE_CHECKING:
    from hardpoint.core.snapshot import Offer

# Each cordon is an annotation of its own, so that no writer and no mistake can lose another.
PREFIX = "cordon.hardpoint/"
MAX_REASON = 256

Located = Mapping[HardwareId, Collection[DeviceKey]]  # among the devices of one scan
Covered = Mapping[DeviceKey, tuple[Hardware, ...] | None]  # each with its hardware when it was last found


class Cordon(Struct, frozen=True, omit_defaults=True):
    """An annotation's value. This is stored."""

    device: str  # as the operator named it
    hardware: Annotated[tuple[HardwareId, ...], Meta(min_length=1)]
    reason: str = ""

    @property
    def key(self) -> str:
        return PREFIX + short_hash(msgspec.json.encode(self.hardware).decode())

    @property
    def message(self) -> str:
        return printable(self.reason.strip()[:MAX_REASON]) or "no reason given"

    def __str__(self) -> str:
        hardware = ", ".join(dict.fromkeys(map(str, self.hardware)))
        return printable(self.device if hardware == self.device else f"{self.device} ({hardware})")


class CordonRecord(Struct, frozen=True):
    """This is stored, for a start without the API server."""

    cordon: Cordon
    devices: tuple[DeviceKey, ...] = ()  # No scan could tell the next agent of those that have gone.


class Parsed(NamedTuple):
    cordons: dict[str, Cordon]  # by annotation
    errors: dict[str, str]


def parse(annotations: Mapping[str, str]) -> Parsed:
    parsed = Parsed({}, {})
    for key in sorted(key for key in annotations if key.startswith(PREFIX)):
        try:
            parsed.cordons[key] = msgspec.json.decode(annotations[key], type=Cordon)
        except (msgspec.DecodeError, RecursionError) as error:
            parsed.errors[key] = str(error)
    return parsed


def stated_hardware(resource: str, device: Device) -> list[HardwareId]:
    """What a device says of itself, with no look at the host: its ID, and then its PCI functions."""
    addresses = [piece.name for piece in device.hardware or () if piece.kind == "pci"]
    if "pciAddress" in device.attributes:
        addresses.append(str(device.attributes["pciAddress"]))
    functions = [HardwareId(pci=address) for address in addresses if address]
    return [HardwareId(id=f"{resource}/{device.id}"), *functions]


def last_known_hardware(device: Device) -> dict[HardwareId, list[str]]:
    """The sticks or the files of a device that has gone, each with the host paths that led to it."""
    attributes, ports = device.attributes, usb_ports(device.hardware or ())
    found: dict[HardwareId, list[str]] = {}
    with contextlib.suppress(ValueError):  # A provider's own attributes and paths can be anything.
        if ports and "usbVendor" in attributes:
            model = f"{attributes['usbVendor']}:{attributes.get('usbProduct')}"
            stick = HardwareId(model, str(attributes.get("usbSerial", "")), ports[0])
            return {stick: list(device.grant.host_paths)}
        for item in device.grant.nodes or device.grant.mounts:
            found.setdefault(_stick_or_path(device, item.host_path), []).append(item.host_path)
    return found


def _stick_or_path(device: Device, path: str) -> HardwareId:
    """A stick's path goes to the next one that is plugged in, so it is no name for the stick."""
    file = device.files.get(path)
    if file and file.hardware and file.hardware.usb:
        return file.hardware
    return HardwareId(path=path)


class Cordons(Struct, frozen=True):
    by_key: Mapping[str, Cordon] = EMPTY  # by annotation
    errors: Mapping[str, str] = EMPTY  # likewise
    located: Mapping[str, Located] = EMPTY  # by provider
    covered: Mapping[HardwareId, Covered] = EMPTY

    @classmethod
    def restored(cls, records: Mapping[str, CordonRecord]) -> "Cordons":
        covered = {
            hardware: dict.fromkeys(record.devices)
            for record in records.values()
            for hardware in record.cordon.hardware
        }
        return cls({key: record.cordon for key, record in records.items()}, covered=covered)

    @property
    def records(self) -> dict[str, CordonRecord]:
        return {
            key: CordonRecord(cordon, tuple(sorted(self._devices_of(cordon))))
            for key, cordon in self.by_key.items()
        }

    @property
    def reasons(self) -> dict[DeviceKey, str]:
        """The operator's reason for each device that is covered."""
        cordons = (cordon for _, cordon in sorted(self.by_key.items()))
        return {device: cordon.message for cordon in cordons for device in self._devices_of(cordon)}

    def reason_for(self, allocation: Allocation) -> str:
        """For a holder whose hardware no scan lists under its ID; empty if that is not cordoned."""
        for cordon in self.by_key.values():
            if any(self._names_holding(named, allocation) for named in cordon.hardware):
                return cordon.message
        return ""

    def _names_holding(self, named: HardwareId, allocation: Allocation) -> bool:
        files = (promise.last for promise in allocation.promises if promise.last)
        promised = [file.hardware for file in files if file.hardware]
        if any(map(named.covers, promised)):
            return True
        # A stick that has had the holder's ID since the grant is not the holder's for that.
        is_another_stick = named.usb and any(hardware.usb for hardware in promised)
        return not is_another_stick and allocation.device in self.covered.get(named, ())

    def with_annotations(self, annotations: Mapping[str, str]) -> "Cordons":
        """An annotation that has been spoilt keeps its last meaning."""
        cordons, errors = parse(annotations)
        spoilt = {key: self.by_key[key] for key in errors if key in self.by_key}
        return replace(self, by_key=cordons | spoilt, errors=errors)

    def with_coverage(self, offers: Mapping[str, "Offer"], held: Collection[DeviceKey] | None) -> "Cordons":
        """`held` is None until every provider and the kubelet have answered."""
        covered = {}
        for cordon in self.by_key.values():
            for hardware in cordon.hardware:
                kept = dict(self._still_covered(hardware, offers, held))
                covered[hardware] = kept | dict(self._found(hardware, offers, held or ()))
        return replace(self, covered=covered)

    def _still_covered(
        self, hardware: HardwareId, offers: Mapping[str, "Offer"], held: Collection[DeviceKey] | None
    ) -> Iterator[tuple[DeviceKey, tuple[Hardware, ...] | None]]:
        for (resource, id), pieces in self.covered.get(hardware, {}).items():
            offer = offers.get(resource)
            if offer and id in offer.devices:
                # As a stick is pulled, a scan can find some of its pieces and no longer the stick itself.
                found = offer.devices[id].hardware
                is_what_is_left = bool(found and pieces and set(found) <= set(pieces))
                if not offer.present(id) or found == pieces or is_what_is_left:
                    yield (resource, id), pieces
            elif held is None or (resource, id) in held:
                yield (resource, id), pieces

    def _found(
        self, hardware: HardwareId, offers: Mapping[str, "Offer"], held: Collection[DeviceKey]
    ) -> Iterator[tuple[DeviceKey, tuple[Hardware, ...] | None]]:
        for resource, id in held:
            if hardware.id == f"{resource}/{id}":
                yield (resource, id), None
        for name, offer in offers.items():
            for resource, id in self.located.get(offer.key, {}).get(hardware, ()):
                if resource == name and id in offer.devices:
                    yield (name, id), offer.devices[id].hardware
            gone = [offer.devices[id] for id in offer.statuses if not offer.present(id)]
            for device in gone:
                if any(map(hardware.covers, [*stated_hardware(name, device), *last_known_hardware(device)])):
                    yield (name, device.id), None

    def warnings(self, scanned: bool, providers: Collection[str]) -> Iterator[tuple[str, str]]:
        """Gives each annotation that has no effect, or not the one that it states, with a message."""
        for key, error in self.errors.items():
            effect = f"{self.by_key[key]} stays cordoned" if key in self.by_key else "it cordons nothing"
            yield key, f"cordon: the Node's annotation {key} is not valid, so {effect}: {printable(error)}"
        for key, cordon in self.by_key.items():
            if scanned and self._was_looked_for(cordon, providers) and not self._devices_of(cordon):
                yield key, f"cordon: {cordon} is not found, and stays cordoned by {key}: {cordon.message}"

    def _was_looked_for(self, cordon: Cordon, providers: Collection[str]) -> bool:
        """A new cordon finds its devices only in each provider's next scan."""
        scans = [self.located[key] for key in providers if key in self.located]
        return all(hardware in located for located in scans for hardware in cordon.hardware)

    def _devices_of(self, cordon: Cordon) -> set[DeviceKey]:
        return {device for hardware in cordon.hardware for device in self.covered.get(hardware, ())}
