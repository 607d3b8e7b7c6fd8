"""Follows promised files through replugs.

A `FileQuery` says what must be read on the host, and `follow` gives the promises as they stand after that
reading. Each is then at its hardware's present file, or away. Each of its earlier files is dead, or has been
taken by other hardware.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from hardpoint.api.identity import DeviceFile, HardwareId
from hardpoint.api.model import EMPTY
from hardpoint.core.promises import EarlierFile, Promise, identified, moved_to, plug_name

Role = tuple[HardwareId, str]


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
                bids.append((_distance(promise, file), promise.stick, plug_name(file)))
            bids.append((0, promise.stick, promise.plug))
    return {plug: stick for _, stick, plug in sorted(bids, reverse=True) if plug}


def _distance(promise: Promise, file: DeviceFile) -> int:
    """The very stick in its last port fits best. After that, a serial counts for more than a port."""
    if promise.last and promise.last.hardware == file.hardware:
        return 1
    return 3 if promise.hardware and promise.hardware.port else 2


def follow(
    promises: Sequence[Promise], reading: FileReading, now: float, sticks: Mapping[str, str] = EMPTY
) -> tuple[Promise, ...]:
    """The promises of one allocation, after a look at the host. `sticks` is from `sticks_in_plugs`."""
    own = {promise.stick for promise in promises if promise.stick}
    of_others = {plug for plug, stick in sticks.items() if own and stick not in own}
    followed = [_followed(promise, reading, of_others, now) for promise in promises]
    return tuple(_with_taken(promise, reading, of_others) for promise in followed)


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
    if plug_name(file) in of_others:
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
        return identified(promise, file), file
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


def _with_taken(promise: Promise, reading: FileReading, of_others: Collection[str]) -> Promise:
    if not (promise.moves and promise.earlier):
        return promise
    earlier = [replace(old, taken=_is_taken(promise, old, reading, of_others)) for old in promise.earlier]
    return replace(promise, earlier=tuple(earlier))


def _is_taken(promise: Promise, old: EarlierFile, reading: FileReading, of_others: Collection[str]) -> bool:
    """Another file of the same container counts too, since its program would write to the wrong one."""
    numbers = str(old.file.numbers)
    if numbers not in reading.with_numbers:
        return old.taken
    file = reading.with_numbers[numbers]
    if file is None or file.is_same_file(old.file):
        return False
    if plug_name(file) in of_others:
        return True
    if promise.is_left_to_provider and promise.away:
        return False  # Its provider may be about to report this very file.
    is_present_file = promise.file and promise.file.is_same_file(file)
    return not (is_present_file or promise.matches(file))
