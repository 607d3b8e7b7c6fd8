"""The short forms of an entry. No older file has them, so an unknown key is an error."""

import re
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from hardpoint._util.shapes import Name, PathOrEmpty, shape
from hardpoint.providers.files.groups import Count, Group, Settings
from hardpoint.providers.files.paths import Glob, PathSpec, PathType, Permissions
from hardpoint.providers.files.presets import PRESETS, Preset
from hardpoint.providers.files.usb import HEX, Interface, Kind, NodeSpec, Port, UsbSpec

_IDS = rf"{HEX}:{HEX}(:[\s\S]+)?"

Ids = Annotated[
    str, shape(_IDS), Meta(description="VENDOR:PRODUCT[:SERIAL], as lsusb shows them", examples=["10c4:ea60"])
]


class PresetForm(Settings, frozen=True, kw_only=True):
    preset: Preset
    name: Name | None = None
    count: Count | None = None
    mount_path: PathOrEmpty = ""

    def long_form(self) -> tuple[str, tuple[Group, ...]]:
        groups = (
            replace(
                group,
                count=group.count if self.count is None else self.count,
                paths=(replace(group.paths[0], mount_path=self.mount_path), *group.paths[1:]),
            )
            for group in PRESETS[self.preset]
        )
        return self.preset if self.name is None else self.name, tuple(groups)


class PathForm(Settings, frozen=True, kw_only=True):
    name: Name
    path: Glob
    count: Count = 1
    mount_path: PathOrEmpty = ""
    type: PathType = "Device"
    permissions: Permissions = "mrw"
    read_only: bool = False

    def long_form(self) -> tuple[str, tuple[Group, ...]]:
        spec = PathSpec(self.path, self.mount_path, self.type, self.permissions, self.read_only)
        return self.name, (Group(paths=(spec,), count=self.count),)


class UsbForm(Settings, frozen=True, kw_only=True):
    name: Name
    usb: Ids | tuple[Ids, ...]
    kind: Kind = "tty"
    port: Port = ""
    interface: Interface | None = None
    count: Count = 1
    mount_path: PathOrEmpty = ""

    def long_form(self) -> tuple[str, tuple[Group, ...]]:
        specs, nodes = [], (NodeSpec(self.kind, self.mount_path),)
        for text in [self.usb] if isinstance(self.usb, str) else self.usb:
            if not re.fullmatch(_IDS, text):
                raise ValueError(
                    f"usb: {text[:60]!r} will not do; write VENDOR:PRODUCT as lsusb shows them, "
                    "such as 10c4:ea60, and :SERIAL if you want one stick"
                )
            vendor, product, *serial = text.split(":", 2)
            specs.append(UsbSpec(vendor, product, "".join(serial), nodes, self.port, self.interface))
        return self.name, (Group(usb=tuple(specs), count=self.count),)
