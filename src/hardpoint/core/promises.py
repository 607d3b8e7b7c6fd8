"""The files that a container was promised, and the hardware that each must lead to.

A grant names host paths, but it is a grant of hardware. So each file of a grant becomes a `Promise`, which
knows that hardware and the file's role in it, and so can find the file again under any name. A file that
never moves is followed by its path. A running container keeps the device numbers that it started with, so a
promise also remembers its earlier files, until no container can have them.
"""

import math
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from hardpoint.api.identity import DeviceFile, Hardware, HardwareId
from hardpoint.api.model import Device


class EarlierFile(Struct, frozen=True, omit_defaults=True):
    file: DeviceFile
    until: float | None = None  # Containers that started before this have it. It is None until one follows.
    taken: bool = False  # Its numbers lead to other hardware now.


class Promise(Struct, frozen=True, omit_defaults=True):
    """One file of a grant. This is stored."""

    source: str  # the host path in the grant, which may be one of the agent's links
    path: str  # the host path that the device had for it at the time of the grant
    direct: bool = False  # The runtime opens `path` by itself, so no other path can serve.
    witnessed: bool = False  # It was adopted, and its link proved that `path` still had the granted hardware.
    hardware: HardwareId | None = None  # It is None for a file that is followed by its path.
    role: str = ""
    last: DeviceFile | None = None  # It is None until the host has been read.
    away: bool = False  # A container could not be given the file now.
    earlier: tuple[EarlierFile, ...] = ()
    counts: bool = True  # The file is hardware of the device's own, and not only given beside that.
    shareable: bool | None = None  # These two are as in Hardware. None leaves it to the kind of file.
    companion: bool = False
    stick: str = ""  # Promises that were granted one and the same USB device have the same value here.

    @property
    def file(self) -> DeviceFile | None:
        """What a container gets if it starts now."""
        return None if self.away else self.last

    @property
    def plug(self) -> str:
        """The USB device that has its present file; empty if there is none."""
        return plug_name(self.file)

    @property
    def moves(self) -> bool:
        return self.hardware is not None

    @property
    def is_left_to_provider(self) -> bool:
        """Whether only its provider's scans can say where the file is."""
        return bool(self.hardware and self.hardware.id)

    def matches(self, file: DeviceFile) -> bool:
        """Whether this file is the promised one, under whatever name."""
        wanted = self.hardware
        if wanted is None or file.hardware is None or file.role != self.role:
            return False
        if file.has_twin:
            wanted = self.in_last_port(wanted)
        return wanted.covers(file.hardware)

    def in_last_port(self, hardware: HardwareId) -> HardwareId:
        """Twins share a serial, so only the port tells them apart."""
        last = self.last and self.last.hardware
        return replace(hardware, port=last.port) if last and not hardware.port else hardware

    def as_piece(self, file: DeviceFile) -> Hardware:
        """The numbers of one of its files, to be shared on the terms of the grant."""
        shareable = file.numbers.shareable if self.shareable is None else self.shareable
        return replace(file.numbers, shareable=shareable, companion=self.companion)

    def file_at_start(self, started: float) -> EarlierFile | None:
        """The earlier file of a container that started then; None if it has the present one."""
        return next((old for old in self.earlier if old.until is None or started < old.until), None)


def promises_for(resource: str, device: Device, sources: Mapping[str, str], by_cdi: bool) -> list[Promise]:
    """Binds a grant to a device's hardware. `sources` has the links that the grant names, by host path."""
    pieces = {str(piece): piece for piece in device.hardware or ()}
    roles = _provider_roles(device)
    promises = []
    for path, file in device.files.items():
        piece = pieces.get(str(file.numbers))
        promise = Promise(
            source=sources.get(path, path),
            path=path,
            direct=not by_cdi and path not in sources,
            last=file,
            counts=piece is not None,
            shareable=piece.shareable if piece else None,
            companion=bool(piece and piece.companion),
        )
        if file.hardware:
            promises.append(identified(promise, file))
        elif path in roles:
            promises.append(
                replace(promise, hardware=HardwareId(id=f"{resource}/{device.id}"), role=roles[path])
            )
        elif piece:
            promises.append(promise)
    return promises


def identified(promise: Promise, file: DeviceFile) -> Promise:
    """A serial goes with its stick to any port, unless the stick has none or shares it."""
    hardware = file.hardware
    if hardware and hardware.serial and not (file.has_twin or hardware.models):
        hardware = replace(hardware, port="")
    return replace(promise, hardware=hardware, role=file.role)


def _provider_roles(device: Device) -> dict[str, str]:
    """For each file that its provider says may move: its name with no number, and its place in line."""
    roles: dict[str, str] = {}
    stems: list[str] = []
    for node in device.grant.nodes:
        if node.moves:
            stem = node.container_path or node.host_path.rstrip("0123456789")
            roles[node.host_path] = f"{stem}#{stems.count(stem)}"
            stems.append(stem)
    return roles


def follow_provider(promise: Promise, device: Device, now: float) -> Promise:
    """For a file that only its provider can find: takes that provider's word."""
    paths = {role: path for path, role in _provider_roles(device).items()}
    path = paths.get(promise.role, "")
    file = device.files.get(path)
    if file is None or (promise.direct and path != promise.path):
        return promise  # The config may have changed. Only a look at the file says that it has gone.
    return moved_to(promise, file, now)


def moved_to(promise: Promise, file: DeviceFile | None, now: float, made_at: float = math.inf) -> Promise:
    """`file` is what a container would be given from now on; None if nothing."""
    given = promise.file
    if file == given or (file and given and given.is_same_file(file)):
        return replace(promise, last=file or promise.last, away=file is None)
    earlier = (*promise.earlier, EarlierFile(given)) if given else promise.earlier
    if file is None:
        return replace(promise, away=True, earlier=earlier)
    # A path that led nowhere for a while can lead to the very same file again.
    dead = [old for old in earlier if not old.file.is_same_file(file)]
    closed = [replace(old, until=_until(promise, old, file, now, made_at)) for old in dead]
    return replace(promise, last=file, away=False, earlier=tuple(closed))


def _until(promise: Promise, old: EarlierFile, new: DeviceFile, now: float, made_at: float) -> float:
    if old.until is not None:
        return old.until
    # Where no link or spec had to change, containers got the new file before the agent saw it.
    needed_no_write = promise.direct or (str(old.file.numbers) == str(new.numbers) and not new.witness)
    return min(now, made_at) if needed_no_write else now


def plug_name(file: DeviceFile | None) -> str:
    return file.plug.name if file and file.plug else ""
