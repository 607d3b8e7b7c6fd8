"""What to suggest for one USB device, and which ones the node needs for itself."""

import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, get_args

from hardpoint.linux.host import Host
from hardpoint.linux.usb import NodeKind, UsbDevice
from hardpoint.providers.files.usb import firmware_ids
from hardpoint.suggest import Suggestion

_DEVICES = "/sys/bus/usb/devices"

# Each of these is an interface's class, subclass and protocol in hex, or the start of that.
_AUDIO = "01"
_STORAGE = "08"
_HUB = "09"
_KEYBOARD = "030101"
_MOUSE = "030102"
_BLUETOOTH = "e00101"
_NETWORK = ("0206", "020c", "020d", "020e", "0202ff", "e00103", "ef0401")  # Ethernet, EEM, NCM, MBIM, RNDIS

_KEY_A = 30
_POWER_USAGE_PAGE = (b"\x05\x84", b"\x06\x84\x00")  # A UPS's HID report descriptor starts with one of these.
# These UPSes speak a serial protocol over HID, and so do not declare themselves. NUT has a driver for each.
_OTHER_UPSES = (
    *("0001:0000", "ffff:0000", "05b8:0000", "0665:5161", "0925:1234", "0f03:0001", "14f0:00c9", "1cb0:0035"),
    *("06da:0002", "06da:0003", "06da:0004", "06da:0005", "06da:0201", "06da:0601"),
    *("03f0:1f01", "03f0:1f02", "0483:0035", "04b4:5500", "0590:00b7", "0592:0002", "09ae:0001"),
)


class Stick:
    def __init__(self, device: UsbDevice, plugged: Sequence[UsbDevice], host: Host) -> None:
        self._device = device
        self._host = host
        self._directory = f"{_DEVICES}/{device.port}"
        self._ids = f"{device.vendor}:{device.product}"
        alike = firmware_ids(self._ids)
        others = [other for other in plugged if other is not device]
        self._twins = [other for other in others if f"{other.vendor}:{other.product}" in alike]
        self._loads_firmware = len(alike) > 1
        self._interfaces = host.glob(f"{self._directory}/*:*")
        self._classes = [self._class_of(interface) for interface in self._interfaces]
        self._nodes = {kind: device.nodes(host, kind) for kind in get_args(NodeKind)}
        self.files = [device.node, *(path for paths in self._nodes.values() for path in paths)]
        self.is_hub = host.read(f"{self._directory}/bDeviceClass") == _HUB or device.port.startswith("usb")

    @property
    def title(self) -> str:
        strings = [self._host.read(f"{self._directory}/{name}") for name in ("manufacturer", "product")]
        return f"{' '.join(filter(None, strings)) or 'USB device'} ({self._ids}) at port {self._device.port}"

    def objection(self, consoles: Collection[str]) -> str:
        """Why it is not suggested, in words that follow its title."""
        if self._has_class(_KEYBOARD, _MOUSE) or self._has_letter_keys():
            return "is a keyboard or a mouse"
        if self._has_class(*_NETWORK) or self._below("net"):
            return "is a network adapter"
        if any(path in consoles for path in self.files):
            return "is a console"
        if self._nodes["tty"] or self._nodes["video"]:
            return ""  # Those files do not reach the rest of it, such as a board's disk.
        if self._has_class(_STORAGE) or self._below("host[0-9]*"):
            return "is a disk"
        if self._has_class(_AUDIO):
            return "is a sound card, which the preset `sound` covers"
        if self._has_class(_BLUETOOTH) or self._below("bluetooth"):
            return "is a Bluetooth adapter, which has no device file"
        return ""

    def suggestions(self) -> Iterator[tuple[Suggestion, list[str]]]:
        """One for the stick, or one for each interface that is a device of its own. Each has its files."""
        kind = self._kind()
        keys = self._selector()
        if kind != "tty":
            keys["kind"] = kind or "bus"
        keys["recovery"] = "restart"  # A replug leaves a running container with a dead file.
        product = self._host.read(f"{self._directory}/product") or ""
        name = product if re.search(r"[A-Za-z]", product[:30]) else f"usb-{self._ids}"

        # A camera's interfaces are used together, but a stick with two radios has a tty for each.
        by_interface = self._nodes_by_interface(kind) if kind in ("tty", "hidraw") else {}
        if len(by_interface) < 2:
            main_file = self._nodes[kind][0] if kind else self._device.node
            yield Suggestion(name, f"{main_file}, {self.title}", keys), self.files
            return
        for number, files in by_interface.items():
            what = f"{files[0]}, interface {number} of {self.title}"
            yield Suggestion(f"{name[:34]}-if{number}", what, keys | {"interface": number}), files

    def _kind(self) -> NodeKind | None:
        """The kind of file that programs open, or None for a device that they open through libusb."""
        if self._nodes["tty"]:
            return "tty"
        if self._nodes["video"]:
            return "video"
        return "hidraw" if self._nodes["hidraw"] and not self._uses_libusb() else None

    def _uses_libusb(self) -> bool:
        """NUT opens a UPS that way. The driver of an interface that a program has claimed is usbfs."""
        descriptors = [self._host.read_bytes(path) or b"" for path in self._below("*:*/report_descriptor")]
        is_ups = self._ids in _OTHER_UPSES or any(data.startswith(_POWER_USAGE_PAGE) for data in descriptors)
        drivers = [posixpath.basename(self._host.resolve(link) or "") for link in self._below("driver")]
        return is_ups or "usbfs" in drivers

    def _selector(self) -> dict[str, Any]:
        serial = "" if self._loads_firmware else self._device.serial  # Firmware may change the serial too.
        is_typable = re.fullmatch(r"[ -~]{1,126}", serial)
        if is_typable and all(twin.serial != serial for twin in self._twins):
            return {"usb": f"{self._ids}:{serial}"}
        return {"usb": self._ids, "port": self._device.port} if self._twins else {"usb": self._ids}

    def _nodes_by_interface(self, kind: NodeKind) -> dict[int, list[str]]:
        numbers = sorted(int(interface.rpartition(".")[2]) for interface in self._interfaces)
        nodes = {number: self._device.nodes(self._host, kind, number) for number in numbers}
        return {number: files for number, files in nodes.items() if files}

    def _class_of(self, interface: str) -> str:
        parts = ("Class", "SubClass", "Protocol")
        return "".join(self._host.read(f"{interface}/bInterface{part}") or "" for part in parts)

    def _has_class(self, *classes: str) -> bool:
        return any(found.startswith(classes) for found in self._classes)

    def _below(self, pattern: str) -> list[str]:
        return [path for interface in self._interfaces for path in self._host.glob(f"{interface}/{pattern}")]

    def _has_letter_keys(self) -> bool:
        """Only a keyboard that works in a BIOS says so in its class."""
        for path in self._below("*:*/input/input*/capabilities/key"):
            lowest_keys = (self._host.read(path) or "0").split()[-1]
            if int(lowest_keys, 16) >> _KEY_A & 1:
                return True
        return False
