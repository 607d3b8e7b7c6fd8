"""What a group yields before it is copied `count` times."""

import hashlib
import os
from collections.abc import Mapping
from typing import NamedTuple

from hardpoint.api.file_finder import FileFinder
from hardpoint.api.identity import DeviceFile
from hardpoint.api.model import EMPTY, Grant, Hardware, Held
from hardpoint.linux.host import Host


class Look(NamedTuple):
    """One scan's view of the host."""

    host: Host
    finder: FileFinder
    follows_paths: bool  # A file that was named by its path is granted so that it can move.


class Unit(NamedTuple):
    identity: str  # hashed into the device ID, after the copy's number
    grant: Grant
    attributes: Mapping[str, str | int | bool]
    problem: str = ""
    numa_node: int | None = None
    hardware: tuple[Hardware, ...] = ()
    files: Mapping[str, DeviceFile] = EMPTY  # If there are none, the agent works them out.


class Holders(NamedTuple):
    """What pods have of one group's units, by identity."""

    held: Held
    resource: str
    copies: int

    def ids(self, identity: str) -> list[str]:
        """Running pods are checkpointed under these IDs, so they are generic-device-plugin's."""
        texts = (os.fsencode(f"{copy}{identity}") for copy in range(self.copies))
        return [hashlib.sha1(text, usedforsecurity=False).hexdigest() for text in texts]

    def has(self, identity: str) -> bool:
        return any((self.resource, id) in self.held for id in self.ids(identity))

    def stood_for(self, identity: str) -> set[Hardware]:
        """The hardware that had this identity before this scan."""
        known = self.held.hardware
        return {piece for id in self.ids(identity) for piece in known.get((self.resource, id), ())}

    def held_hardware(self) -> list[tuple[Hardware, ...]]:
        """That of each held device of the resource."""
        devices = sorted(device for device in self.held.devices if device[0] == self.resource)
        return [self.held.hardware.get(device, ()) for device in devices]


def container_path(mount_path: str, host_path: str) -> str:
    """A mountPath that ends in '/' is a directory to put the match in."""
    return mount_path + host_path.rpartition("/")[2] if mount_path.endswith("/") else mount_path


def check_mount_path(mount_path: str) -> None:
    if mount_path and (not mount_path.startswith("/") or "\0" in mount_path):
        raise ValueError(f"mountPath {mount_path!r} is not an absolute path; start it with '/'")
