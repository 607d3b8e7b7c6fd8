"""What a person calls a device: "/dev/ttyUSB0, Sonoff Zigbee 3.0 at port 1-2".

A name is made from what a scan or an allocation has already seen, so it outlasts the device itself.
"""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hardpoint._util.logs import printable
from hardpoint.api.identity import DeviceFile, Hardware, function_of
from hardpoint.api.model import Device
from hardpoint.core.allocations import Allocation

SHORT_HASH = 12
_HASH = re.compile(r"[0-9a-f]{32,}")
_LISTED = 3


class Name(NamedTuple):
    place: str  # its files, its interface or its address
    product: str = ""  # of a USB device, with its port

    def __str__(self) -> str:
        return ", ".join(filter(None, self))

    def within(self, message: str) -> str:
        """A message about the device, with as much of the name as it lacks."""
        if self.place and message.startswith(f"{self.place} "):
            comma = "," if self.product else ""
            return f"{self}{comma}{message.removeprefix(self.place)}"
        return message if str(self) in message else f"{self}: {message}"


def name_of(device: Device) -> Name:
    hardware, attributes = device.hardware or (), device.attributes
    paths = [item.host_path for item in device.grant.nodes or device.grant.mounts]
    place = _place(hardware, paths, str(attributes.get("interface", "")))
    product = _product(device.files.values())
    ports = usb_ports(hardware)
    if ports and not product:  # None of its files is there to say more.
        model = (
            f" {attributes['usbVendor']}:{attributes.get('usbProduct')}" if "usbVendor" in attributes else ""
        )
        product = f"USB device{model} at port {some(ports, ' + ')}"
    return _name(device.id, place, product)


def name_of_allocation(allocation: Allocation) -> Name:
    files = [promise.last for promise in allocation.promises if promise.last]
    return _name(allocation.id, _place(allocation.hardware, promised_paths(allocation)), _product(files))


def promised_paths(allocation: Allocation) -> list[str]:
    """Where its files are on the host, or were last."""
    paths = (
        promise.last.path if promise.moves and promise.last else promise.path
        for promise in allocation.promises
    )
    return list(filter(None, paths))


def _name(id: str, place: str, product: str) -> Name:
    return Name(printable(place if place or product else unnamed(id)), printable(product))


def _place(hardware: Iterable[Hardware], paths: Sequence[str], interface: str = "") -> str:
    function = function_of(hardware)
    if not function:
        return some(paths, " + ")
    return f"{interface} at {function}" if interface else f"PCI function {function}"


def _product(files: Iterable[DeviceFile]) -> str:
    return some((file.product for file in files if file.product), " + ")


def usb_ports(hardware: Iterable[Hardware]) -> list[str]:
    return [piece.name.partition(" ")[0] for piece in hardware if piece.kind == "usb"]


def is_hash(id: str) -> bool:
    return bool(_HASH.fullmatch(id))


def short_id(id: str) -> str:
    return id[:SHORT_HASH] if is_hash(id) else id


def unnamed(id: str) -> str:
    """For an ID of which nothing else is known."""
    return f"a device with no known file (ID {short_id(id)})" if is_hash(id) else id


def some(names: Iterable[object], between: str = "; ") -> str:
    """The first few that differ. The rest are not even worked out."""
    distinct: dict[str, None] = {}
    for name in map(str, names):
        if name not in distinct and len(distinct) == _LISTED:
            return between.join([*distinct, "..."])
        distinct[name] = None
    return between.join(distinct)


def abridged(items: Sequence[str]) -> str:
    return ", ".join(items) if len(items) <= 4 else f"{', '.join(items[:2])} and {len(items) - 2} more"
