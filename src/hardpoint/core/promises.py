"""The files that a container was promised, followed through replugs.

A grant names host paths, but it is a grant of hardware. So each file of a grant becomes a `Promise`, which
knows that hardware and the file's role in it, and so can find the file again under any name. A file that
never moves is followed by its path. A running container keeps the device numbers that it started with, so a
promise also remembers its earlier files, until no container can have them.
"""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from hardpoint.api.identity import DeviceFile, Hardware, HardwareId
from hardpoint.api.model import EMPTY, Device, DeviceNode, short_hash

# libusb and DPDK work these paths out from a number, so a container must have them at the present one.
_NUMBERED = re.compile(r"/dev/(bus/usb/[0-9]+/|vfio/)[0-9]+")
_UP_TO_ROOT = "/.." * 32  # No directory in sysfs is so deep, and ".." stays at the root.

Role = tuple[HardwareId, str]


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
        return _plug_name(self.file)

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


class FileQuery(Struct, frozen=True):
    """What must be read on the host to follow some promises."""

    paths: frozenset[str] = frozenset()
    roles: frozenset[Role] = frozenset()
    given: frozenset[DeviceFile] = frozenset()  # Containers may have the numbers of these.


class FileReading(Struct, frozen=True):
    """The answer to a FileQuery."""

    at_path: Mapping[str, DeviceFile | None]
    in_role: Mapping[Role, Sequence[DeviceFile]]
    with_numbers: Mapping[str, DeviceFile | None]  # by the name of the given file's numbers
    made_at: Mapping[str, float]  # by real path
    awaiting_udev: frozenset[str]  # These are real paths. A container would keep the mode that they have now.


def link_for(links: str, resource: str, device: Device, node: DeviceNode) -> str:
    """The symlink that a device plugin grant names in place of a file that moves."""
    place = node.container_path or str(device.grant.nodes.index(node))
    return f"{links}/{short_hash(resource)}/{short_hash(device.id, place)}"


def link_target(file: DeviceFile) -> str:
    """It goes by way of the file's witness, so that a replug breaks the link even while no agent runs."""
    return f"{file.witness}{_UP_TO_ROOT}{file.path}" if file.witness else file.path


def split_target(target: str) -> tuple[str, str]:
    """A link's witness, which is empty if it has none, and the file's own path."""
    witness, _, path = target.rpartition(_UP_TO_ROOT)
    return witness, path


def is_numbered(container_path: str) -> bool:
    return bool(_NUMBERED.fullmatch(container_path))


def path_in_container(container_path: str, file: DeviceFile) -> str:
    """A promised path stays, unless programs work it out from the file's present number."""
    present = file.path.replace("/noiommu-", "/")
    return present if is_numbered(container_path) and is_numbered(present) else container_path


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
            promises.append(_identified(promise, file))
        elif path in roles:
            promises.append(
                replace(promise, hardware=HardwareId(id=f"{resource}/{device.id}"), role=roles[path])
            )
        elif piece:
            promises.append(promise)
    return promises


def _identified(promise: Promise, file: DeviceFile) -> Promise:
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


def query_for(promises: Collection[Promise]) -> FileQuery:
    paths, roles, given = set[str](), set[Role](), set[DeviceFile]()
    for promise in promises:
        paths.update(_paths_to_read(promise))
        if promise.hardware and not promise.is_left_to_provider:
            roles.add((promise.hardware, promise.role))
        if promise.moves:
            given.update(old.file for old in promise.earlier)
            given.update([promise.file] if promise.file else [])
    return FileQuery(frozenset(paths), frozenset(roles), frozenset(given))


def _paths_to_read(promise: Promise) -> Iterator[str]:
    if promise.path and (promise.direct or not promise.moves):
        yield promise.path
    if promise.moves and promise.last:
        yield promise.last.path


def with_stick(promise: Promise, held: Iterable[Promise], now: float) -> Promise:
    """A new promise of a USB device that is `held` already shares it with those holders, wherever it goes."""
    hardware = promise.file.hardware if promise.file else None
    if promise.stick or not (hardware and promise.plug):
        return promise
    others = [other for other in held if other.stick]
    sharing = [other for other in others if other.plug == promise.plug]
    # A scan can find a stick before its holder's promise has been followed there.
    sharing += [other for other in others if other.hardware and other.hardware.covers(hardware)]
    return replace(promise, stick=sharing[0].stick if sharing else f"{promise.plug} at {now}")


def sticks_in_plugs(promises: Iterable[Promise], reading: FileReading) -> dict[str, str]:
    """Which granted stick each USB device is taken to be. `promises` are those of all holders.

    One can fit the promises of two sticks, as when one pod has its serial and another has the port that it is
    moved to. It stays with the pod that has it already, and otherwise goes to the closest promise.
    """
    bids = []
    for promise in promises:
        if promise.stick and promise.hardware:
            candidates = reading.in_role.get((promise.hardware, promise.role), ())
            for file in filter(promise.matches, candidates):
                bids.append((_distance(promise, file), promise.stick, _plug_name(file)))
            bids.append((0, promise.stick, promise.plug))
    return {plug: stick for _, stick, plug in sorted(bids, reverse=True) if plug}


def _distance(promise: Promise, file: DeviceFile) -> int:
    """The very stick in its last port fits best. After that, a serial counts for more than a port."""
    if promise.last and promise.last.hardware == file.hardware:
        return 1
    return 3 if promise.hardware and promise.hardware.port else 2


def _plug_name(file: DeviceFile | None) -> str:
    return file.plug.name if file and file.plug else ""


def follow(
    promises: Sequence[Promise], reading: FileReading, now: float, sticks: Mapping[str, str] = EMPTY
) -> tuple[Promise, ...]:
    """The promises of one allocation, after a look at the host. `sticks` is from `sticks_in_plugs`."""
    own = {promise.stick for promise in promises if promise.stick}
    of_others = {plug for plug, stick in sticks.items() if own and stick not in own}
    followed = [_followed(promise, reading, of_others, now) for promise in promises]
    return tuple(_with_taken(promise, followed, reading, of_others) for promise in followed)


def _followed(promise: Promise, reading: FileReading, of_others: Collection[str], now: float) -> Promise:
    if not all(path in reading.at_path for path in _paths_to_read(promise)):
        return promise  # The reading is from before this promise, or its last change.
    if promise.hardware is None:
        promise, file = _follow_path(promise, reading)
    elif promise.is_left_to_provider:
        # A scan says where the file has moved to. Until one does, it is at least known to have gone.
        return moved_to(promise, promise.last if _at_last_path(promise, reading) else None, now)
    elif (promise.hardware, promise.role) in reading.in_role:
        promise, file = _follow_hardware(promise, promise.hardware, reading)
    else:
        return promise
    if _plug_name(file) in of_others:
        file = None
    is_new = file and not (promise.last and promise.last.is_same_file(file))
    if file and is_new and promise.last and file.path in reading.awaiting_udev:
        file = None
    return moved_to(promise, file, now, reading.made_at.get(file.path, now) if file else now)


def _follow_path(promise: Promise, reading: FileReading) -> tuple[Promise, DeviceFile | None]:
    file = reading.at_path.get(promise.path)
    if file is None or file.hardware is None:
        return promise, file
    if promise.last is None or promise.last.is_same_file(file):
        return _identified(promise, file), file
    return promise, None  # Nothing says that what has this path now is what was granted.


def _follow_hardware(
    promise: Promise, hardware: HardwareId, reading: FileReading
) -> tuple[Promise, DeviceFile | None]:
    candidates = reading.in_role[hardware, promise.role]
    if any(file.has_twin for file in candidates):
        # This lasts, because in a hub reset the twin may be the first to return.
        promise = replace(promise, hardware=promise.in_last_port(hardware))
    file = _unchanged_file(promise, reading) or next(filter(promise.matches, candidates), None)
    if file and promise.direct:
        at_path = reading.at_path[promise.path]
        if not (at_path and at_path.path == file.path):
            return promise, None
    return promise, file


def _unchanged_file(promise: Promise, reading: FileReading) -> DeviceFile | None:
    """A file that has stayed is still the promised one, even if its role has shifted as siblings went."""
    last, file = promise.file, _at_last_path(promise, reading)
    if not (last and file):
        return None
    if file.hardware is None:
        return last
    return file if file.hardware == last.hardware or promise.matches(file) else None


def _at_last_path(promise: Promise, reading: FileReading) -> DeviceFile | None:
    """None unless the promise's last file is still there."""
    last = promise.last
    file = reading.at_path[last.path] if last else None
    return file if last and file and last.is_same_file(file) else None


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


def _with_taken(
    promise: Promise, own: Sequence[Promise], reading: FileReading, of_others: Collection[str]
) -> Promise:
    if not (promise.moves and promise.earlier):
        return promise
    earlier = [replace(old, taken=_is_taken(old, own, reading, of_others)) for old in promise.earlier]
    return replace(promise, earlier=tuple(earlier))


def _is_taken(
    old: EarlierFile, own: Sequence[Promise], reading: FileReading, of_others: Collection[str]
) -> bool:
    numbers = str(old.file.numbers)
    if numbers not in reading.with_numbers:
        return old.taken
    file = reading.with_numbers[numbers]
    if file is None or file.is_same_file(old.file):
        return False
    if _plug_name(file) in of_others:
        return True
    if any(promise.is_left_to_provider and promise.away for promise in own):
        return False  # Its provider may be about to report this very file.
    return not any(
        promise.matches(file) or (promise.file and promise.file.is_same_file(file)) for promise in own
    )
