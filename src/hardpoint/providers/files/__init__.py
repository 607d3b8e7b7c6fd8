"""Any device file. Each entry of `devices` is one provider, whose long form is generic-device-plugin's."""

import base64
import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import ClassVar, NamedTuple

from msgspec.structs import force_setattr, replace

from hardpoint._util.shapes import Name
from hardpoint.api.file_finder import FileFinder
from hardpoint.api.hardware import hardware_at
from hardpoint.api.model import Device, Hardware, Held, Resource, Scan, check_resource_name
from hardpoint.linux.host import Host
from hardpoint.linux.in_use import REMEDY, InUse
from hardpoint.providers.files.cards import Cards
from hardpoint.providers.files.groups import MAX_COUNT, Group, Settings
from hardpoint.providers.files.paths import idle_directories, path_unit, unmatched, zipped
from hardpoint.providers.files.short import PathForm, PresetForm, UsbForm
from hardpoint.providers.files.units import Holders, Look, Unit
from hardpoint.providers.files.usb import BusVariable, usb_units

_REGROUPED = "its files are grouped differently now, and its pod keeps them"
# One for the node, and needed beside each device of their kind.
_CONTROL_FILES = {
    "/dev/vfio/vfio",
    "/dev/iommu",
    "/dev/kfd",
    "/dev/nvidiactl",
    "/dev/snd/timer",
    "/dev/snd/seq",
}


class _Use(NamedTuple):
    path: str
    leads_to: str  # what the node itself uses

    def __str__(self) -> str:
        return f"{self.path} is not offered: it leads to {self.leads_to}; {REMEDY}"


# Unknown keys are only warned of, so that every file that works with generic-device-plugin loads.
class DeviceFiles(Settings, frozen=True, kw_only=True, forbid_unknown_fields=False):
    # By the key that an entry with no groups has. An entry that is only a word is the first one's value.
    short_forms: ClassVar = {"preset": PresetForm, "path": PathForm, "usb": UsbForm}
    follows_paths: ClassVar[bool] = True  # as in Look

    name: Name
    groups: tuple[Group, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        check_resource_name(self.resource_name)
        nodes = (node for group in self.groups for spec in group.usb for node in spec.nodes)
        if any(node.kind == "bus" and not node.mount_path for node in nodes):
            # libusb opens the path that has the device's present number. Only the CDI spec that comes
            # with this owner can give a restarted container another path.
            force_setattr(self, "device_owner", "container")

    @property
    def resource_name(self) -> str:
        return f"{self.domain}/{self.name}"

    def scan(self, host: Host, held: Held) -> Scan:
        name = self.resource_name
        devices: dict[str, Device] = {}
        missing: list[str] = [] if self.groups else ["it has no preset, path, usb or groups"]
        warnings = [warning for group in self.groups for warning in group.warnings(host)]
        in_use: dict[str, _Use] = {}
        free = self._not_in_use(self._units(host, held, missing), host, in_use)
        for unit, holders in _distinct(free, warnings):
            if len(devices) > MAX_COUNT:
                break  # The agent refuses a list this long, so the rest would only cost memory.
            warnings += idle_directories(unit.grant, host)
            device = Device(
                "",
                replace(unit.grant, env=self.env),
                unit.problem,
                unit.numa_node,
                unit.attributes,
                exclusive=holders.copies == 1,
                hardware=unit.hardware,
                files=unit.files,
            )
            devices |= {id: replace(device, id=id) for id in holders.ids(unit.identity)}
        left_out = _summary(in_use.values())
        warnings += left_out
        missing += [] if devices else left_out
        withdrawn = dict.fromkeys(self._regrouped(host, held, devices), _REGROUPED)
        withdrawn |= {id: str(use) for id, use in in_use.items()}
        has_bus_nodes = any(spec.bus for group in self.groups for spec in group.usb)
        environment = BusVariable(name) if has_bus_nodes else None
        old_socket = f"gdp-{base64.b64encode(name.encode()).decode()}-*.sock"
        return Scan(
            [Resource(name, list(devices.values()), environment, replaces=(old_socket,))],
            warnings=[f"{name}: {warning}" for warning in dict.fromkeys(warnings)],
            missing={name: "; ".join(dict.fromkeys(missing))} if missing else {},
            withdrawn=withdrawn,
        )

    def _not_in_use(
        self, units: Iterable[tuple[Unit, Holders]], host: Host, left_out: dict[str, _Use]
    ) -> Iterator[tuple[Unit, Holders]]:
        """Leaves out what the node itself uses, and says why in `left_out`, by ID."""
        in_use = InUse(host)
        for unit, holders in units:
            paths = [] if self.allow_in_use else [node.host_path for node in unit.grant.nodes]
            for path in paths:
                use = in_use.behind_path(path)
                if use:
                    left_out |= dict.fromkeys(holders.ids(unit.identity), _Use(path, use))
                    break
            else:
                yield unit, holders

    def _regrouped(self, host: Host, held: Held, found: Collection[str]) -> list[str]:
        """Held IDs that have gone though their files are untouched, as when a new match shifts the pairs."""
        gone = [
            id for resource, id in sorted(held.devices) if resource == self.resource_name and id not in found
        ]
        if not gone:
            return []
        patterns = [spec.pattern for group in self.groups for spec in group.paths]
        matches = _granted_files(
            hardware_at((path for pattern in patterns for path in host.glob(pattern)), host)
        )
        held_files = {id: _granted_files(held.hardware.get((self.resource_name, id), ())) for id in gone}
        return [id for id, files in held_files.items() if files and files <= matches]

    def _units(self, host: Host, held: Held, missing: list[str]) -> Iterator[tuple[Unit, Holders]]:
        look = Look(host, FileFinder(host), self.follows_paths)
        times_named = Counter(spec.pattern for group in self.groups for spec in group.paths)
        companions = {pattern for pattern, times in times_named.items() if times > 1} | _CONTROL_FILES
        uses_cdi = self.api == "dra" or self.device_owner == "container"
        for group in self.groups:
            holders = Holders(held, self.resource_name, group.count or 1)
            if group.usb:
                yield from ((unit, holders) for unit in usb_units(group.usb, look, holders, missing))
            elif group.paths:
                matched = False
                for chosen in group.find(host) if isinstance(group, Cards) else zipped(group.paths, host):
                    matched = True
                    unit = path_unit(chosen, look, companions, uses_cdi, self.exclusive, holders.copies > 1)
                    if isinstance(group, Cards):
                        unit = unit._replace(identity=group.identity(chosen))
                    grant = replace(unit.grant, filesystems=group.filesystems(host))
                    yield unit._replace(grant=grant), holders
                if not matched:
                    missing.append(f"nothing matches {unmatched(group.paths, host)}")
            else:
                missing.append("a group has neither paths nor usb")


class ExactDeviceFiles(DeviceFiles, frozen=True, kw_only=True):
    """As generic-device-plugin grants them, whose pod has no directory of the host for links.

    A container whose hardware is no longer at its path does not start.
    """

    follows_paths: ClassVar[bool] = False


def _granted_files(hardware: Iterable[Hardware]) -> set[tuple[str, int]]:
    return {(str(piece), piece.inode) for piece in hardware if piece.inode}


def _summary(uses: Iterable[_Use]) -> list[str]:
    """One line for each thing that is in use, however many files lead to it."""
    first: dict[str, _Use] = {}
    for use in uses:
        first.setdefault(use.leads_to, use)
    return list(map(str, first.values()))


def _reach(unit: Unit) -> frozenset[str]:
    return frozenset(str(piece) for piece in unit.hardware if piece.kind != "usb")


def _pieces(unit: Unit) -> frozenset[str]:
    """A lone partition goes by its disk, which is the piece that has no file in the grant."""
    disks = [
        piece for piece in unit.hardware if piece.kind == "block" and not (piece.inode or piece.shareable)
    ]
    is_lone = len(unit.grant.nodes) == len(disks) == 1 and len(unit.hardware) == 2
    return frozenset(map(str, disks)) if is_lone else _reach(unit)


def _distinct(units: Iterable[tuple[Unit, Holders]], warnings: list[str]) -> Iterator[tuple[Unit, Holders]]:
    """Two names for the same files are one device: the first, unless pods hold it by another.

    Groups with different counts ask for different sharing, and stay apart.
    """
    by_files = defaultdict(list)
    for unit, holders in itertools.islice(units, MAX_COUNT + 2):
        mounts_beside = unit.grant.mounts if unit.grant.nodes else ()
        by_files[_pieces(unit) or unit.identity, holders.copies, mounts_beside].append((unit, holders))
    for alike in by_files.values():
        held = {unit.identity for unit, holders in alike if len(alike) > 1 and holders.has(unit.identity)}
        first, _ = alike[0]
        kept = held or {first.identity}
        if len(alike) > 1 and not any(_reach(unit) == _pieces(unit) for unit, _ in alike):
            others = [unit.identity for unit, _ in alike if _reach(unit) != _reach(first)]
            warnings += [
                f"{other} and {first.identity} are of one disk, which has one holder" for other in others[:1]
            ]
        yield from ((unit, holders) for unit, holders in alike if unit.identity in kept)
