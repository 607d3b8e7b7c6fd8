"""From a device file to the hardware that it belongs to, and back again after a replug.

sysfs puts each device file's directory below that of its hardware. The way down from there has numbers that
change at a replug, as in 1-2:1.0/ttyUSB3/tty/ttyUSB3. With wildcards in their place it is the file's role,
which finds the file again. A file that is below no USB device, PCI function or disk never moves.
"""

import posixpath
import re
import stat

from msgspec.structs import replace

from hardpoint.api.hardware import behind, disks_at, numbers_of, plug_of
from hardpoint.api.identity import DeviceFile, HardwareId
from hardpoint.api.model import natural_order
from hardpoint.linux import pci
from hardpoint.linux.devfs import is_utf8
from hardpoint.linux.host import Host, root_of
from hardpoint.linux.sysfs import device_path, link_target
from hardpoint.linux.usb import UsbDevice, usb_device_at, usb_devices, usb_directory

_BUS_NODE = "bus"
_VFIO_GROUP = "vfio"
_WHOLE_DISK = "disk"

_BUS_NODE_PATH = re.compile(r"/dev/bus/usb/[0-9]+/[0-9]+")
_VFIO_GROUP_PATH = re.compile(r"/dev/vfio/(?:noiommu-)?([0-9]+)")
_BELOW_USB = re.compile(r".*/usb[0-9]+/(?:.*/)?([0-9]+-[0-9.]+)/(\1:.*)")
_IOMMU_GROUPS = "/sys/kernel/iommu_groups"
_DISK_NAMES = ("wwid", "device/wwid", "serial", "dm/uuid", "md/uuid", "loop/backing_file")
# For a file whose numbers sysfs does not list, as on a simulated host: where its name is listed.
_CLASSES = {
    re.compile(r"/dev/tty(USB|ACM)[0-9]+"): "/sys/class/tty",
    re.compile(r"/dev/hidraw[0-9]+"): "/sys/class/hidraw",
    re.compile(r"/dev/video[0-9]+"): "/sys/class/video4linux",
    re.compile(r"/dev/media[0-9]+"): "/sys/bus/media/devices",
    re.compile(r"/dev/input/event[0-9]+"): "/sys/class/input",
}
# The first of these that fits a step of the way down replaces what changes in it.
_WILDCARDS = (
    (re.compile(r"^[0-9]+-[0-9.]+:"), "*:"),  # a USB interface
    (re.compile(r"^([0-9A-F]{4}:[0-9A-F]{4}:[0-9A-F]{4})\..*"), r"\1.*"),  # a HID device
    (re.compile(r"^(sd|vd|xvd)[a-z]+"), r"\1*[a-z]"),  # a disk or a partition
    (re.compile(r"^video4linux$"), r"\g<0>"),
    (re.compile(r"[0-9]+"), "*"),
)


class FileFinder:
    """For one look at a host. Its methods block, and raise OSError."""

    def __init__(self, host: Host) -> None:
        self._host = host
        # These files stay as they are for as long as their device does, so reading them needs no watch.
        self._unwatched = Host(root_of(host))
        self._identified: dict[tuple[str, str], DeviceFile | None] = {}

    def identify(self, path: str, function: str = "") -> DeviceFile | None:
        """None if nothing is there. `function` picks the owner of a file that several PCI functions share."""
        # Most files are the same for every function, and some are given with each.
        file = self._identified.get((path, ""))
        if file and not _VFIO_GROUP_PATH.fullmatch(file.path):
            return file
        if (path, function) not in self._identified:
            file = self._identified[path, function] = self._identify(path, function)
            if file and not _VFIO_GROUP_PATH.fullmatch(file.path):
                self._identified[path, ""] = file
        return self._identified[path, function]

    def candidates(self, hardware: HardwareId, role: str) -> tuple[DeviceFile, ...]:
        """The files in this role that may be that hardware's. For a USB device, its twins' are among them."""
        if hardware.usb:
            paths = [self._usb_path(device, role) for device in self._usb_candidates(hardware)]
        elif hardware.disk:
            paths = self._disk_paths(hardware.disk, role)
        elif role == _VFIO_GROUP:
            group = link_target(self._host, f"{pci.DEVICES}/{hardware.pci}/iommu_group")
            paths = [f"/dev/vfio/{group}", f"/dev/vfio/noiommu-{group}"] if group else []
        else:
            paths = [self._path_in_role(f"{pci.DEVICES}/{hardware.pci}", role)]
        files = (self.identify(path, hardware.pci) for path in paths if path)
        return tuple(filter(None, files))

    def with_numbers_of(self, old: DeviceFile) -> DeviceFile | None:
        """What a container reaches now through its copy of `old`."""
        numbers = old.numbers
        directory = self._host.resolve(f"/sys/dev/{numbers.kind}/{numbers.name}")
        for path in (old.path, self._file_of(directory) if directory else ""):
            file = self.identify(path, old.hardware.pci if old.hardware else "") if path else None
            if file and str(file.numbers) == str(numbers):
                return file
        return None

    def _identify(self, path: str, function: str) -> DeviceFile | None:
        real_path, status = self._host.resolve(path), self._host.stat(path)
        if real_path is None or status is None or not is_utf8(real_path):
            return None
        file = DeviceFile(real_path, numbers_of(real_path, status, self._host))
        if stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode):
            return file
        if _BUS_NODE_PATH.fullmatch(real_path):
            return self._as_bus_node(file)
        if group := _VFIO_GROUP_PATH.fullmatch(real_path):
            return self._as_vfio_group(file, group[1], function)
        listed = device_path(self._host, real_path)
        directory = listed or self._directory_by_name(real_path)
        if not directory:
            return file
        if listed:
            file = replace(file, witness=listed, behind=disks_at(real_path, self._host))
        if stat.S_ISBLK(status.st_mode) and listed and (on_disk := self._as_disk(file, directory)):
            return on_disk
        if below_usb := _BELOW_USB.fullmatch(directory):
            return self._as_usb_file(file, directory, *below_usb.groups())
        if address := pci.pci_address(directory):
            above, _, below = directory.rpartition(f"/{address}/")
            role = self._role(f"{above}/{address}", below)
            return replace(file, hardware=HardwareId(pci=address), role=role)
        return replace(file, witness="")

    def _directory_by_name(self, path: str) -> str:
        for pattern, listing in _CLASSES.items():
            if pattern.fullmatch(path):
                return self._host.resolve(f"{listing}/{posixpath.basename(path)}") or ""
        return ""

    def _role(self, owner: str, below: str) -> str:
        """A pattern for the way down from `owner`, and the file's place among all that match it."""
        pattern = "/".join(map(_with_wildcard, below.split("/")))
        matches = self._matches(owner, pattern)
        directory = f"{owner}/{below}"
        return f"{pattern}#{matches.index(directory) if directory in matches else 0}"

    def _matches(self, owner: str, pattern: str) -> list[str]:
        matches = self._host.glob(f"{owner}/{pattern}")
        return sorted((path for path in matches if self._host.exists(f"{path}/dev")), key=natural_order)

    def _path_in_role(self, owner: str, role: str) -> str:
        pattern, _, place = role.rpartition("#")
        matches = self._matches(owner, pattern)
        return self._file_of(matches[int(place)]) if int(place) < len(matches) else ""

    def _file_of(self, directory: str) -> str:
        """The path in /dev for a directory in sysfs."""
        named = re.search(r"^DEVNAME=(.+)$", self._unwatched.read(f"{directory}/uevent") or "", re.MULTILINE)
        if named:
            return f"/dev/{named[1]}"
        name = posixpath.basename(directory)
        return f"/dev/input/{name}" if name.startswith("event") else f"/dev/{name}"

    def _as_bus_node(self, file: DeviceFile) -> DeviceFile:
        for device in usb_devices(self._host):
            if device.node == file.path:
                file = replace(file, role=_BUS_NODE, behind=behind(device, self._host))
                return self._on_usb(file, device, "")
        return replace(file, witness="")

    def _as_usb_file(self, file: DeviceFile, directory: str, port: str, below: str) -> DeviceFile | None:
        device = usb_device_at(self._host, port)
        if device is None:  # It is being unplugged.
            return None
        role = self._role(directory.removesuffix(f"/{below}"), below)
        return self._on_usb(replace(file, role=role), device, f"/{below}")

    def _on_usb(self, file: DeviceFile, device: UsbDevice, below: str) -> DeviceFile:
        model = f"{device.vendor}:{device.product}"
        hardware = HardwareId(model, device.serial, device.port)
        others = (other for other in self._usb_candidates(hardware) if other.port != device.port)
        # The bus node's numbers are new at each plug, so a witness by way of them is too.
        status = self._host.stat(device.node)
        by_numbers = ""
        if status and stat.S_ISCHR(status.st_mode):
            by_numbers = f"/sys/dev/char/{numbers_of(device.node, status, self._host).name}{below}"
        return replace(
            file,
            hardware=hardware,
            witness=by_numbers if by_numbers and self._host.exists(by_numbers) else "",
            plug=plug_of(device),
            has_twin=any(others),
            product=device.title,
        )

    def _usb_candidates(self, hardware: HardwareId) -> list[UsbDevice]:
        plugged = usb_devices(self._host)
        if hardware.models:
            return [device for device in plugged if device.port == hardware.port]
        alike = [device for device in plugged if f"{device.vendor}:{device.product}" == hardware.usb]
        return [device for device in alike if device.serial == hardware.serial]

    def _usb_path(self, device: UsbDevice, role: str) -> str:
        if role == _BUS_NODE:
            return device.node
        directory = usb_directory(self._host, device)
        return self._path_in_role(directory, role) if directory else ""

    def _as_vfio_group(self, file: DeviceFile, group: str, function: str) -> DeviceFile:
        """A group's number can go to other hardware, so `function` counts only while it is a member."""
        members = self._host.listdir(f"{_IOMMU_GROUPS}/{group}/devices")
        owner = members[0] if members and function not in members else function
        address = pci.pci_address(f"/{owner}")
        if not address:  # A mediated device has a UUID in place of an address.
            return file
        witness = f"{_IOMMU_GROUPS}/{group}/devices/{address}" if device_path(self._host, file.path) else ""
        return replace(file, hardware=HardwareId(pci=address), role=_VFIO_GROUP, witness=witness)

    def _as_disk(self, file: DeviceFile, directory: str) -> DeviceFile | None:
        """None for a disk with no lasting name. So it is on USB, where enclosures often share one."""
        partition = self._unwatched.read(f"{directory}/partition")
        name = self._disk_name(posixpath.dirname(directory) if partition else directory)
        if not name or _BELOW_USB.fullmatch(directory):
            return None
        return replace(file, hardware=HardwareId(disk=name), role=partition or _WHOLE_DISK)

    def _disk_name(self, directory: str) -> str:
        return next(filter(None, (self._host.read(f"{directory}/{name}") for name in _DISK_NAMES)), "")

    def _disk_paths(self, name: str, role: str) -> list[str]:
        disks = [disk for disk in self._host.glob("/sys/block/*") if self._disk_name(disk) == name]
        if role == _WHOLE_DISK:
            return [self._file_of(disk) for disk in disks]
        markers = [marker for disk in disks for marker in self._host.glob(f"{disk}/*/partition")]
        wanted = [marker for marker in markers if self._unwatched.read(marker) == role]
        return [self._file_of(posixpath.dirname(marker)) for marker in wanted]


def _with_wildcard(step: str) -> str:
    literal = re.sub(r"[*?\[\\]", r"\\\g<0>", step)
    for pattern, wildcard in _WILDCARDS:
        if pattern.search(literal):
            return pattern.sub(wildcard, literal, count=1)
    return literal
