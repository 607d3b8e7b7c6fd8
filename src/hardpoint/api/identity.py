"""Three ways to speak of hardware.

`Hardware` is what a holder can reach right now, such as the numbers of a device file. The kernel gives those
to the next thing that is plugged in. `HardwareId` says which physical thing that is, and outlasts a replug.
`DeviceFile` joins the two for one file. All three are stored.
"""

import re
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct


class Hardware(Struct, frozen=True, order=True, array_like=True):
    """Something of the node's that a holder can reach, whatever the device is called."""

    kind: Literal["char", "block", "file", "usb", "pci", "net"]
    name: str  # such as 188:0, or 0000:3b:00.0
    shareable: bool = False  # Other resources may hand it out at the same time.
    companion: bool = False  # Several devices are meant to have it, each beside hardware of its own.
    inode: int = 0  # A replug makes a new file, whatever its numbers. This is 0 if the file is not granted.

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"


def function_of(hardware: Iterable[Hardware] | None) -> str:
    """The address of the first PCI function among these; empty if there is none."""
    return next((piece.name for piece in hardware or () if piece.kind == "pci"), "")


class HardwareId(Struct, frozen=True, order=True, omit_defaults=True, forbid_unknown_fields=True):
    """One physical thing: a USB device, a PCI function, a disk, or a file that never moves."""

    usb: str = ""  # VENDOR:PRODUCT
    serial: str = ""
    port: str = ""  # It is left out where the serial is enough to tell the USB device from others.
    node: str = ""  # A cordon may name one of its files, such as tty1 for its second tty.
    pci: str = ""
    path: str = ""
    id: str = ""  # RESOURCE/ID, if only its provider knows more
    disk: str = ""  # its WWID or serial
    # If these are given, any USB device in the port with one of these IDs counts, whatever its serial.
    models: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if sum(map(bool, (self.usb, self.pci, self.path, self.id, self.disk))) != 1:
            raise ValueError("give exactly one of usb, pci, disk, path and id")
        if self.usb and not re.fullmatch(r"[0-9a-f]{4}:[0-9a-f]{4}", self.usb):
            raise ValueError("usb is not VENDOR:PRODUCT in lower case")
        if self.path and not re.fullmatch(r"(/[^/\0]*){1,64}", self.path):
            raise ValueError("path is not an absolute path")

    def covers(self, found: "HardwareId") -> bool:
        """Whether `found`, which has all that the host shows of some hardware, is what this names."""
        if not self.usb:
            return self == found
        if self.models:
            return found.usb in self.models and found.port == self.port
        same_device = (self.usb, self.serial) == (found.usb, found.serial) and self.port in ("", found.port)
        other_file = bool(self.node and found.node) and self.node != found.node
        return same_device and not other_file

    def __str__(self) -> str:
        if self.pci:
            return f"PCI function {self.pci}"
        if self.disk:
            return f"disk {self.disk}"
        if not self.usb:
            return self.path or self.id
        serial = f" with serial {self.serial}" if self.serial else ""
        port = f" in port {self.port}" if self.port else ""
        return f"USB device {self.usb}{serial}{port}"


class DeviceFile(Struct, frozen=True, omit_defaults=True):
    """A file as it is now, and the hardware that it belongs to."""

    path: str  # with every symlink followed
    numbers: Hardware
    hardware: HardwareId | None = None  # A file that never moves, such as /dev/kvm, has none.
    role: str = ""  # which of that hardware's files it is, in words that outlast a replug
    # A directory in sysfs that exists only for as long as this file is this hardware's.
    witness: str = ""
    behind: tuple[Hardware, ...] = ()  # what else its holder can take, as a USB bus node gives the ttys
    plug: Hardware | None = None  # This tells a USB device from the next one in its port.
    has_twin: bool = False  # Another USB device that is plugged in has the same IDs and serial.
    product: str = ""  # what a USB device calls itself, with its port

    def is_same_file(self, other: "DeviceFile") -> bool:
        """Whether a container that was given one of the two can use the other."""
        if (str(self.numbers), self.numbers.inode) != (str(other.numbers), other.numbers.inode):
            return False
        # While a stick is being pulled, its file can outlast what sysfs says of it.
        return self.plug == other.plug or None in (self.plug, other.plug)
