"""Groups of USB devices, matched by vendor, product, serial and port."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from hardpoint._util.shapes import PathOrEmpty, shape
from hardpoint.api.hardware import behind, hardware_at, hardware_of, plug_of
from hardpoint.api.model import Device, DeviceNode, Grant, Hardware
from hardpoint.linux.host import Host
from hardpoint.linux.usb import UsbDevice, is_still_plugged_in, usb_devices
from hardpoint.providers.files.units import Holders, Look, Unit, check_mount_path, container_path

HEX = r"(0[xX])?[0-9a-fA-F]{1,4}"
_PORT = r"([1-9][0-9]*-[1-9][0-9]*(\.[1-9][0-9]*)*)?"
_BUS_NODE = re.compile(r"/dev/bus/usb/([0-9]+)/([0-9]+)")
# Each is one product's IDs before and after its firmware is loaded.
_FIRMWARE = [
    {"1a6e:089a", "18d1:9302"},  # Coral USB Accelerator
]

Hex = Annotated[str, shape(HEX, quoted=True)]
Port = Annotated[str, shape(_PORT)]
Interface = Annotated[int, Meta(ge=0, le=255, description="Only the files of this USB interface")]
Kind = Literal["tty", "hidraw", "video", "input", "bus"]


def firmware_ids(ids: str) -> set[str]:
    """All that this product is known to have."""
    return next((stages for stages in _FIRMWARE if ids in stages), {ids})


class NodeSpec(Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    kind: Kind
    mount_path: PathOrEmpty = ""

    def __post_init__(self) -> None:
        check_mount_path(self.mount_path)


class UsbSpec(Struct, frozen=True):
    vendor: Hex = "0000"
    product: Hex = "0000"
    serial: Annotated[str, shape(quoted=True)] = ""
    nodes: tuple[NodeSpec, ...] = ()
    port: Port = ""
    interface: Interface | None = None

    def __post_init__(self) -> None:
        if self.interface is not None and (self.bus or not self.nodes):
            raise ValueError("interface: a bus node reaches the whole device; choose a kind such as tty")
        for key, text in (("vendor", self.vendor), ("product", self.product)):
            if not re.fullmatch(HEX, text):
                raise ValueError(f"{key} {text!r} will not do; write up to four hex digits, as lsusb shows")
        if not re.fullmatch(_PORT, self.port):
            raise ValueError(
                f"port: {self.port[:60]!r} will not do; write its name in /sys/bus/usb/devices, such as 1-1.2"
            )

    @property
    def ids(self) -> str:
        return f"{int(self.vendor, 16):04x}:{int(self.product, 16):04x}"

    @property
    def bus(self) -> bool:
        return any(node.kind == "bus" for node in self.nodes)

    @property
    def every_id(self) -> set[str]:
        """Firmware is loaded through the bus node, so whoever has that may meet the product's other IDs."""
        return firmware_ids(self.ids) if self.bus else {self.ids}

    def matches(self, device: UsbDevice) -> bool:
        return (
            f"{device.vendor}:{device.product}" in self.every_id
            and self.port in ("", device.port)
            and (not self.serial or device.serial == self.serial)
        )

    def __str__(self) -> str:
        serial = f" with serial {self.serial}" if self.serial else ""
        return self.ids + serial + (f" at port {self.port}" if self.port else "")


class BusVariable(Struct, frozen=True):
    """A `Resource.environment`: the variable in which KubeVirt looks for a VM's USB devices."""

    resource: str

    def __call__(self, devices: Sequence[Device]) -> Mapping[str, str]:
        paths = dict.fromkeys(path for device in devices for path in device.grant.host_paths)
        matches = [_BUS_NODE.fullmatch(path) for path in paths]
        addresses = [f"{int(match[1])}:{int(match[2])}" for match in matches if match]
        name = "USB_RESOURCE_" + re.sub("[./]", "_", self.resource.upper())
        return {name: ",".join(addresses)} if addresses else {}


def usb_units(specs: Sequence[UsbSpec], look: Look, holders: Holders, missing: list[str]) -> Iterator[Unit]:
    """Entries with `nodes` give a unit for each stick. All other matches together make one unit."""
    plugged = usb_devices(look.host)
    # Of a device that may change from one of these IDs to another, only the port stays.
    bus_models = {ids for spec in specs if spec.bus for ids in spec.every_id}
    bundled: list[UsbDevice] = []
    absent = []
    for spec in specs:
        matches = list(filter(spec.matches, plugged))
        if not matches:
            absent.append(spec)
        if not spec.nodes:
            bundled += matches
            continue
        sticks = {device: _stick(spec, device, look.host) for device in matches}
        # One that was pulled while it was read has no serial and no files, and would pass for a new device.
        sticks = {device: unit for device, unit in sticks.items() if is_still_plugged_in(device)}
        interface = "" if spec.interface is None else f":interface:{spec.interface}"
        if spec.port or (spec.bus and len(bus_models) > 1):
            models = bus_models if spec.bus else {other.ids for other in specs if other.port == spec.port}
            prefix = f"usb{interface}"
            yield from (_known_by_port(prefix, unit, stick, models, look) for stick, unit in sticks.items())
        else:
            yield from _known_by_serial(f"usb:{spec.ids}{interface}", sticks, holders)
    one_stage_is_there = any(spec.bus and spec not in absent for spec in specs)
    missing += (f"no USB device {spec}" for spec in absent if not (spec.bus and one_stage_is_there))
    yield from _bundles(bundled, look, holders)


def _bundles(devices: list[UsbDevice], look: Look, holders: Holders) -> Iterator[Unit]:
    """A held bundle stays as it was granted, and what is plugged in beside it makes another."""
    wholes = {device: _whole(device, look.host) for device in devices}
    for hardware in holders.held_hardware():
        held = [device for device in devices if _is_same(wholes[device], hardware)]
        if held:
            yield _bundle(held, wholes, look)
            devices = [device for device in devices if device not in held]
    if devices:
        yield _bundle(devices, wholes, look)


def _is_same(hardware: Sequence[Hardware], earlier: Collection[Hardware]) -> bool:
    """The kubelet's record of a grant has no plug, only device files."""
    plugs = [piece for piece in earlier if piece.kind == "usb"]
    return not set(map(str, hardware)).isdisjoint(map(str, plugs or earlier))


def _whole(device: UsbDevice, host: Host) -> tuple[Hardware, ...]:
    bus_node = (replace(piece, shareable=False) for piece in hardware_at([device.node], host))
    return plug_of(device), *bus_node, *behind(device, host)


def _bundle(
    devices: Sequence[UsbDevice], wholes: Mapping[UsbDevice, tuple[Hardware, ...]], look: Look
) -> Unit:
    paths = [device.node for device in devices]
    problem = next((f"{path} does not exist" for path in paths if not look.host.exists(path)), "")
    hardware = tuple(dict.fromkeys(piece for device in devices for piece in wholes[device]))
    attributes = _attributes(devices[0]) if len(devices) == 1 else {}
    grant = Grant(tuple(DeviceNode(path, moves=look.follows_paths) for path in paths))
    return Unit("".join(paths), grant, attributes, problem, hardware=hardware)


def _known_by_port(prefix: str, unit: Unit, device: UsbDevice, models: Collection[str], look: Look) -> Unit:
    """Its holder is promised whatever device of these models is in the port."""
    files = {}
    for path in unit.grant.host_paths:
        file = look.finder.identify(path)
        if file and file.hardware:
            files[path] = replace(file, hardware=replace(file.hardware, models=tuple(sorted(models))))
    return unit._replace(identity=f"{prefix}:port:{device.port}", files=files)


def _known_by_serial(prefix: str, sticks: Mapping[UsbDevice, Unit], holders: Holders) -> Iterator[Unit]:
    """Cheap sticks often share a serial, and then only the port tells them apart.

    While the resource has a holder, a twin that comes or goes must not change another stick's ID.
    """
    times_seen = Counter(device.serial for device in sticks)
    has_holders = bool(holders.held_hardware())
    taken: set[str] = set()
    returning = []
    for device, unit in sticks.items():
        by_serial, by_port = f"{prefix}:serial:{device.serial}", f"{prefix}:port:{device.port}"
        identity = by_serial if device.serial and times_seen[device.serial] == 1 else by_port
        if has_holders and device.serial:
            serial_is_held = holders.has(by_serial)
            had_serial = by_serial not in taken and _is_same(unit.hardware, holders.stood_for(by_serial))
            had_port = _is_same(unit.hardware, holders.stood_for(by_port))
            if serial_is_held and had_serial:
                identity = by_serial
            elif had_port or (serial_is_held and holders.has(by_port)):
                identity = by_port
            elif serial_is_held:
                returning.append((unit, by_serial, by_port))
                continue
        taken.add(identity)
        yield unit._replace(identity=identity)
    for unit, by_serial, by_port in returning:
        yield unit._replace(identity=by_port if by_serial in taken else by_serial)
        taken.add(by_serial)


def _stick(spec: UsbSpec, device: UsbDevice, host: Host) -> Unit:
    nodes: list[DeviceNode] = []
    problem = ""
    for wanted in spec.nodes:
        paths = [device.node] if wanted.kind == "bus" else device.nodes(host, wanted.kind, spec.interface)
        if not paths:
            where = "" if spec.interface is None else f" on interface {spec.interface}"
            problem = (
                f"USB device {spec.ids} at {device.port} has no {wanted.kind} node{where}: "
                "load its driver, or choose another kind"
            )
        elif not host.exists(paths[0]):
            problem = f"{paths[0]} does not exist"
        nodes += (_placed(path, index, wanted.mount_path) for index, path in enumerate(paths))
    grant = Grant(tuple(nodes))
    plug = plug_of(device)
    if spec.interface is not None:  # The stick's other interfaces may go to other pods.
        plug = replace(plug, shareable=True, companion=True)
    hardware = [plug, *(replace(piece, shareable=False) for piece in hardware_of(grant, host))]
    if spec.bus:
        granted = set(map(str, hardware))
        hardware += [piece for piece in behind(device, host) if str(piece) not in granted]
    attributes = _attributes(device) | {"usbPort": device.port}
    return Unit("", grant, attributes, problem, hardware=tuple(hardware))


def _placed(path: str, index: int, mount_path: str) -> DeviceNode:
    """Numbered within the stick, since the host's numbers change at a replug."""
    if not mount_path:
        return DeviceNode(path, moves=True)
    if mount_path.endswith("/"):
        series = container_path(mount_path, path.rstrip("0123456789"))
        return DeviceNode(path, f"{series}{index}", moves=True, series=series)
    target = f"{mount_path}.{index}" if index else mount_path
    return DeviceNode(path, target, moves=True, series=f"{mount_path}.")


def _attributes(device: UsbDevice) -> dict[str, str | int | bool]:
    return {"usbVendor": device.vendor, "usbProduct": device.product, "usbSerial": device.serial}
