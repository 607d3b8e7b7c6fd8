"""Between devices and the lasting names of their hardware, which cordons use. Blocks on the host."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple, get_args

from msgspec import Struct
from msgspec.structs import replace

from hardpoint.api.hardware import hardware_at
from hardpoint.api.identity import HardwareId
from hardpoint.api.model import Device, Scan
from hardpoint.core.allocations import DeviceKey
from hardpoint.core.cordons import CordonRecord, Located, last_known_hardware, stated_hardware
from hardpoint.core.names import usb_ports
from hardpoint.core.snapshot import Offer
from hardpoint.linux.devfs import device_files, is_utf8
from hardpoint.linux.host import Host
from hardpoint.linux.pci import pci_address
from hardpoint.linux.sysfs import device_path
from hardpoint.linux.usb import NodeKind, UsbDevice, usb_devices


class Unit(Struct, frozen=True):
    """A device and its replicas, as `hardpoint cordon` needs them."""

    resource: str
    ids: list[str]
    present: bool = True
    hardware: list[HardwareId] = []  # what its ID stands for
    names: dict[str, HardwareId] = {}  # host paths, PCI addresses and interface names
    cordons: list[str] = []  # their annotations


class DeviceList(Struct, frozen=True):
    """The agent's /devices."""

    units: list[Unit] = []


class _OnStick(NamedTuple):
    stick: UsbDevice
    node: str = ""

    @property
    def ids(self) -> str:
        return f"{self.stick.vendor}:{self.stick.product}"

    @property
    def hardware(self) -> HardwareId:
        return HardwareId(self.ids, self.stick.serial, self.stick.port, self.node)


def locate(cordoned: Collection[HardwareId], scan: Scan, host: Host) -> Located:
    """The devices of a scan that each cordon's hardware covers."""
    located: dict[HardwareId, set[DeviceKey]] = {hardware: set() for hardware in cordoned}
    if not cordoned:
        return located
    finder = _Finder(host)
    usb_models = {hardware.usb for hardware in cordoned if hardware.usb}
    resolved = {hardware: _with_real_path(hardware, host) for hardware in cordoned}
    for resource in scan.resources:
        by_likeness: dict[object, list[HardwareId]] = {}
        for device in resource.devices:
            likeness = _likeness(device)
            if likeness not in by_likeness:
                by_likeness[likeness] = finder.hardware_behind(device, usb_models)
            found = by_likeness[likeness] + stated_hardware(resource.name, device)
            for hardware in cordoned:
                if hardware in found or any(map(resolved[hardware].covers, found)):
                    located[hardware].add((resource.name, device.id))
    return located


def _with_real_path(hardware: HardwareId, host: Host) -> HardwareId:
    if hardware.path:
        with contextlib.suppress(OSError, ValueError):
            return HardwareId(path=host.resolve(hardware.path) or hardware.path)
    return hardware


def device_list(offers: Mapping[str, Offer], records: Mapping[str, CordonRecord], host: Host) -> DeviceList:
    finder, units = _Finder(host), []
    cordons: dict[DeviceKey, list[str]] = defaultdict(list)
    for key, record in records.items():
        for covered in record.devices:
            cordons[covered].append(key)
    for name, offer in sorted(offers.items()):
        replicas = defaultdict(list)
        for device in offer.resource.devices:
            # With no hardware, nothing says that two are alike.
            own_id = "" if device.hardware else device.id
            replicas[_likeness(device), offer.present(device.id), own_id].append(device)
        for (_, present, _), devices in replicas.items():
            ids = [device.id for device in devices]
            keys = sorted({key for id in ids for key in cordons.get((name, id), ())})
            hardware, names = finder.describe(name, devices[0], present)
            units.append(Unit(name, ids, present, hardware, names, keys))
    return DeviceList(units)


def _likeness(device: Device) -> object:
    """This is the same for the replicas of a device."""
    return device.grant.nodes, device.grant.mounts, device.hardware


def _by_path(*paths: str) -> Iterator[HardwareId]:
    for path in filter(is_utf8, paths):
        with contextlib.suppress(ValueError):
            yield HardwareId(path=path)


class _Finder:
    def __init__(self, host: Host) -> None:
        self._host = host

    def hardware_behind(self, device: Device, usb_models: Collection[str]) -> list[HardwareId]:
        """Every name for it that a cordon could have. A serial is read only for one of `usb_models`."""
        files = self._files(device)
        found = list(_by_path(*files, *files.values()))
        found += [HardwareId(pci=address) for address in map(self._function, files) if address]
        if usb_models:
            found += [stick.hardware for stick in self._sticks(device) if stick.ids in usb_models]
        return found

    def describe(
        self, resource: str, device: Device, present: bool
    ) -> tuple[list[HardwareId], dict[str, HardwareId]]:
        """What its ID stands for, and what each of its other names stands for."""
        by_id, *functions = stated_hardware(resource, device)
        names = {function.pci: function for function in functions}
        if "interface" in device.attributes:
            names[str(device.attributes["interface"])] = functions[0] if functions else by_id
        own = [HardwareId(pci=piece.name) for piece in device.hardware or () if piece.kind == "pci"]
        if present:
            own = sorted({*own, *self._describe_files(device, names)})
        else:
            last_known = last_known_hardware(device)
            for hardware, paths in last_known.items():
                names |= dict.fromkeys(paths, self._lasting(hardware))
            own = own or [self._lasting(hardware) for hardware in last_known]
        return own or [by_id], names

    def _describe_files(self, device: Device, names: dict[str, HardwareId]) -> list[HardwareId]:
        """Adds the names of its files to `names`. Gives its hardware, without the files that it shares."""
        is_whole_stick = bool(usb_ports(device.hardware or ()))
        own = [self._lasting(stick.hardware) for stick in self._sticks(device)] if is_whole_stick else []
        own_pieces = {str(piece) for piece in device.hardware or () if not piece.companion}
        for file, granted in self._files(device).items():
            hardware = self._of_file(file, granted, is_whole_stick)
            if hardware is None:
                continue
            names |= dict.fromkeys(filter(is_utf8, (granted, file, *self._links.get(file, ()))), hardware)
            if self._host.resolve(granted) != file:  # A directory was granted.
                names |= {directory.path: directory for directory in _by_path(granted)}
            address = self._function(file)
            if address:
                names[address] = HardwareId(pci=address)
            if own_pieces.intersection(map(str, hardware_at([file], self._host, walk=False))):
                own.append(hardware)
        return own

    def _files(self, device: Device) -> dict[str, str]:
        """By real path: the path in the grant."""
        found: dict[str, str] = {}
        with contextlib.suppress(OSError, ValueError):
            for node in device.grant.nodes:
                found |= {file: node.host_path for file, _ in device_files(self._host, node.host_path)}
            for mount in () if device.grant.nodes else device.grant.mounts:
                found[self._host.resolve(mount.host_path) or mount.host_path] = mount.host_path
        return found

    def _function(self, file: str) -> str:
        """A stick does not belong to the PCI function that is its controller."""
        directory = device_path(self._host, file)
        return "" if "/usb" in directory else pci_address(directory)

    def _sticks(self, device: Device) -> list[_OnStick]:
        ports = usb_ports(device.hardware or ())
        if ports:
            return [_OnStick(stick) for stick in self._plugged if stick.port in ports]
        return list(filter(None, map(self._stick_of, self._files(device))))

    def _of_file(self, file: str, granted: str, is_whole_stick: bool) -> HardwareId | None:
        on_stick = self._stick_of(file)
        if on_stick:
            return self._lasting(replace(on_stick.hardware, node="") if is_whole_stick else on_stick.hardware)
        by_id = [link for link in self._links.get(file, ()) if "/by-id/" in link]
        return next(_by_path(*by_id, granted if self._host.resolve(granted) == file else file), None)

    def _lasting(self, hardware: HardwareId) -> HardwareId:
        """A serial goes with its stick to any port. Cheap sticks share one, or have none."""
        others = (stick for stick in self._plugged if stick.port != hardware.port)
        alike = (stick for stick in others if _OnStick(stick).ids == hardware.usb)
        is_unique = hardware.serial and not any(stick.serial == hardware.serial for stick in alike)
        return replace(hardware, port="") if is_unique else hardware

    def _stick_of(self, file: str) -> _OnStick | None:
        if file in self._on_sticks:
            return self._on_sticks[file]
        # This is for any other driver's file, such as a disk. Hubs come before the stick in its path.
        by_port = {stick.port: stick for stick in self._plugged}
        steps = reversed(device_path(self._host, file).split("/"))
        return next((_OnStick(by_port[step]) for step in steps if step in by_port), None)

    @cached_property
    def _plugged(self) -> list[UsbDevice]:
        return usb_devices(self._host)

    @cached_property
    def _on_sticks(self) -> dict[str, _OnStick]:
        files = {stick.node: _OnStick(stick) for stick in self._plugged}
        for stick in self._plugged:
            for kind in get_args(NodeKind):
                for number, path in enumerate(stick.nodes(self._host, kind)):
                    files[path] = _OnStick(stick, f"{kind}{number}")
        return files

    @cached_property
    def _links(self) -> dict[str, list[str]]:
        """udev's other names for each file."""
        links = defaultdict(list)
        for pattern in (
            "/dev/*",
            "/dev/serial/by-*/*",
            "/dev/v4l/by-*/*",
            "/dev/input/by-*/*",
            "/dev/disk/by-*/*",
        ):
            for path in self._host.glob(pattern):
                with contextlib.suppress(OSError):
                    file = self._host.resolve(path)
                    if file and file != path:
                        links[file].append(path)
        return links
