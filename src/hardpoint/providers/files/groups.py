"""The long form of an entry, which every other form comes down to."""

from collections.abc import Iterable
from typing import Annotated, ClassVar

from msgspec import Meta, Struct

from hardpoint._util.shapes import Copies, Domain, Env, check_env
from hardpoint.api.model import EMPTY, Filesystem
from hardpoint.api.provider import Provider
from hardpoint.linux.host import Host
from hardpoint.providers.files.paths import PathSpec
from hardpoint.providers.files.usb import UsbSpec

MAX_COUNT = 100_000  # of one entry's devices, which a glob multiplies

Count = Annotated[Copies, Meta(description="How many containers may share each device")]


class Group(Struct, frozen=True):
    either: ClassVar = ("paths", "usb")  # for the JSON Schema

    paths: tuple[PathSpec, ...] = ()
    usb: tuple[UsbSpec, ...] = ()
    count: Count = 1  # 0 means 1

    def __post_init__(self) -> None:
        if self.paths and self.usb:
            raise ValueError("a group has paths or usb, never both; make two groups")

    def filesystems(self, host: Host) -> tuple[Filesystem, ...]:
        """What a container gets beside each device's files. Only presets have any."""
        return ()

    def warnings(self, host: Host) -> Iterable[str]:
        return [spec.warning for spec in self.paths if spec.warning]


class Settings(Provider, frozen=True, kw_only=True):
    """The keys that every form has."""

    domain: Domain
    exclusive: bool = False  # while a pod holds one, no other resource hands out its hardware
    allow_in_use: bool = False  # It is offered even if it is the node's own disk or console.
    env: Env = EMPTY

    def __post_init__(self) -> None:
        check_env(self.env)
