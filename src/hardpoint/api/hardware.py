"""What a grant's holder can reach on this host."""

import contextlib
import os
import re
import stat
from collections.abc import Iterable, Sequence
from typing import get_args

from msgspec.structs import replace

from hardpoint._util.logs import printable
from hardpoint.api.model import Grant, Hardware
from hardpoint.linux.devfs import device_files
from hardpoint.linux.host import Host
from hardpoint.linux.sysfs import device_path, disks_behind
from hardpoint.linux.usb import NodeKind, UsbDevice, usb_directory

# Serial ports, USB devices as a whole, and IOMMU groups.
_ONE_USER = re.compile(r"/(tty[A-Za-z]+|rfcomm|bus/usb/[0-9]+/|vfio/|vfio/noiommu-)[0-9]+$")
_CAMERA = re.compile(r"/video[0-9]+$")


def hardware_of(grant: Grant, host: Host, shared: bool = False) -> tuple[Hardware, ...]:
    """That of its device files. Mounts beside them are libraries or settings, and so do not count."""
    paths = [item.host_path for item in grant.nodes or grant.mounts]
    return hardware_at(paths, host, walk=bool(grant.nodes), shared=shared)


def hardware_at(
    paths: Iterable[str], host: Host, walk: bool = True, shared: bool = False
) -> tuple[Hardware, ...]:
    """A disk or a camera has one holder, unless the config has asked for it to be `shared`."""
    found = []
    for path in paths:
        with contextlib.suppress(OSError, ValueError):  # The runtime cannot open it either.
            status = host.stat(path)
            if status is None:
                continue
            found.append(numbers_of(host.resolve(path) or path, status, host, shared))
            found += disks_at(path, host, shared)
            if walk and stat.S_ISDIR(status.st_mode):
                found += _in_directory(path, host)
    return tuple(dict.fromkeys(found))


def _in_directory(directory: str, host: Host) -> list[Hardware]:
    """To grant a whole directory is to share it with the entries that name its files."""
    paths = [path for path, _ in device_files(host, directory)]
    return [replace(piece, shareable=True, companion=True) for piece in hardware_at(paths, host, walk=False)]


def disks_at(path: str, host: Host, shared: bool = False) -> tuple[Hardware, ...]:
    """A disk is one piece with its partitions and its pass-through files, so each of those has it too."""
    directory = device_path(host, path)
    numbers = [host.read(f"{disk}/dev") for disk in disks_behind(host, directory)] if directory else []
    return tuple(Hardware("block", name, shared) for name in numbers if name)


def behind(device: UsbDevice, host: Host) -> tuple[Hardware, ...]:
    """Whoever has the bus node can take the device from its drivers, though their files are not granted."""
    paths = [path for kind in get_args(NodeKind) for path in device.nodes(host, kind)]
    directory = usb_directory(host, device)
    disks = host.glob(f"{directory}/*:*/host*/target*/*/block/*/dev") if directory else []
    files = [replace(piece, shareable=False, inode=0) for piece in hardware_at(paths, host)]
    return *files, *(Hardware("block", host.read(path) or "") for path in disks)


def plug_of(device: UsbDevice) -> Hardware:
    """Each plug gets a new number on its bus, so this tells a stick from the next one in its port."""
    return Hardware("usb", f"{device.port} {device.node.removeprefix('/dev/bus/usb/')}")


def numbers_of(path: str, status: os.stat_result, host: Host, shared: bool = False) -> Hardware:
    """A file that is no device has only its real path to go by."""
    numbers = f"{os.major(status.st_rdev)}:{os.minor(status.st_rdev)}"
    if stat.S_ISBLK(status.st_mode):
        return Hardware("block", numbers, shared, inode=status.st_ino)
    if not stat.S_ISCHR(status.st_mode):
        return Hardware("file", printable(path), _can_be_shared([path], shared), inode=status.st_ino)
    names = [path, host.resolve(f"/sys/dev/char/{numbers}") or ""]
    return Hardware("char", numbers, _can_be_shared(names, shared), inode=status.st_ino)


def _can_be_shared(names: Sequence[str], shared: bool) -> bool:
    if any(map(_ONE_USER.search, names)):
        return False
    return shared or not any(map(_CAMERA.search, names))
