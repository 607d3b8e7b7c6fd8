"""The long form of an entry, which every other form comes down to."""

import re
from collections.abc import Mapping
from typing import Annotated, ClassVar

from msgspec import Meta, Struct

from hardpoint._util.shapes import Copies, Domain, shape
from hardpoint.api.model import EMPTY
from hardpoint.api.provider import Provider
from hardpoint.providers.files.paths import PathSpec
from hardpoint.providers.files.usb import UsbSpec

MAX_COUNT = 100_000  # of one entry's devices, which a glob multiplies
_VARIABLE = r"[A-Za-z_][-A-Za-z0-9_.]*"

Count = Annotated[Copies, Meta(description="How many containers may share each device")]


class Group(Struct, frozen=True):
    either: ClassVar = ("paths", "usb")  # for the JSON Schema

    paths: tuple[PathSpec, ...] = ()
    usb: tuple[UsbSpec, ...] = ()
    count: Count = 1  # 0 means 1

    def __post_init__(self) -> None:
        if self.paths and self.usb:
            raise ValueError("a group has paths or usb, never both; make two groups")


class Settings(Provider, frozen=True, kw_only=True):
    """The keys that every form has."""

    domain: Domain
    exclusive: bool = False  # while a pod holds one, no other resource hands out its hardware
    env: Mapping[Annotated[str, shape(_VARIABLE)], Annotated[str, shape(r"[^\x00]*")]] = EMPTY

    def __post_init__(self) -> None:
        for name, value in self.env.items():
            if not re.fullmatch(_VARIABLE, name):
                raise ValueError(
                    f"env: {name[:60]!r} is not a variable's name; write one such as TZ or LIB_2"
                )
            if "\0" in value:
                raise ValueError(f"env: {name} holds a NUL character; remove it")
