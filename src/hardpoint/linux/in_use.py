"""The disks and consoles that the node itself uses, which neither `devices` nor `pci` offers.

A disk is in use, with all of its partitions, while one of them is mounted, is swap, or belongs to LVM, RAID
or ZFS. So is every way to it: its SCSI generic file, its NVMe controller, its USB device, its PCI function.

No device file is opened, since the agent's pod may open none. Nothing tells the node's use of a disk from a
pod's, so a disk that its holder mounts is in use too. Callers withdraw it, which leaves the holder alone.
"""

import posixpath
import re
import stat
from collections.abc import Iterator

from hardpoint.linux.devfs import device_files
from hardpoint.linux.host import Host
from hardpoint.linux.pci import PciFunction
from hardpoint.linux.sysfs import device_path, link_target, whole_disk

_BLOCK = "/sys/class/block"
_UDEV_DATA = "/run/udev/data"
_NVME_SUBSYSTEM = re.compile(r"/sys/devices/virtual/nvme-subsystem/[^/]+")
# A file of one of these subsystems sends commands to the device above it.
_PASS_THROUGH = ("scsi_generic", "bsg", "nvme-generic", "mmc_rpmb")
# A file of one of these stands for a device that may have disks below it.
_CONTROLLERS = ("nvme", "usb", "mtd")
# These have a directory for each disk that is mounted, in whichever mount namespace.
_FILESYSTEMS = ("/sys/fs/ext4/*", "/sys/fs/xfs/*", "/sys/fs/f2fs/*", "/sys/fs/btrfs/*/devices/*")
_MEMBERSHIP = re.compile(r"^E:ID_FS_TYPE=(?:\w+_)?(lvm|raid|zfs)[12]?_member$", re.MULTILINE | re.IGNORECASE)

REMEDY = "to offer it all the same, set allowInUse: true"


class InUse:
    """For one scan. Each answer names what is in use, such as "sda1, which is mounted", or is empty."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._disks: dict[str, str] | None = None
        self._consoles: list[str] | None = None

    def behind_function(self, function: PciFunction) -> str:
        if function.parent and function.is_network:
            return ""
        disk = self._disk_below(function.directory)
        if disk:
            return disk
        is_console = function.read("boot_vga") == "1" or self._has_console_below(function.directory)
        return "the boot console" if is_console else ""

    def behind_path(self, path: str) -> str:
        """The path is that of a device file, or of a directory of them."""
        for file, _ in device_files(self._host, path):
            use = self._behind_file(file)
            if use:
                return use
        return ""

    def _behind_file(self, path: str) -> str:
        host = self._host
        status = host.stat(path)
        directory = device_path(host, path)
        if status is None or not directory:
            return ""
        if stat.S_ISBLK(status.st_mode):
            return self._disk_below(whole_disk(host, directory))
        subsystem = link_target(host, f"{directory}/subsystem")
        if subsystem in ("tty", "usb") and self._has_console_below(directory):
            return "the node's console"
        if subsystem in _PASS_THROUGH:
            return self._disk_below(host.resolve(f"{directory}/device") or directory)
        return self._disk_below(directory) if subsystem in _CONTROLLERS else ""

    def _has_console_below(self, directory: str) -> bool:
        if self._consoles is None:
            names = ["console", *(self._host.read("/sys/class/tty/console/active") or "").split()]
            self._consoles = [self._host.resolve(f"/sys/class/tty/{name}") or "" for name in names]
        return any(f"{console}/".startswith(f"{directory}/") for console in self._consoles)

    def _disk_below(self, directory: str) -> str:
        if self._disks is None:
            self._disks = _disks_by_directory(self._host)
        return self._disks.get(directory, "")


def _disks_by_directory(host: Host) -> dict[str, str]:
    """A disk that is in use, for its own directory in sysfs and for each directory on the way to it."""
    disks: dict[str, str] = {}
    for name, use in sorted(_uses(host).items()):
        for directory in _ways_to(host, name):
            while directory.count("/") > 2:
                disks.setdefault(directory, f"{name}, which {use}")
                directory = posixpath.dirname(directory)
    return disks


def _ways_to(host: Host, name: str) -> Iterator[str]:
    directory = host.resolve(f"{_BLOCK}/{name}") or ""
    yield directory
    # With multipath, an NVMe disk is a virtual device, and its controllers are links beside it.
    subsystem = _NVME_SUBSYSTEM.match(directory)
    if subsystem:
        for link in host.glob(f"{subsystem[0]}/nvme*"):
            if link_target(host, f"{link}/subsystem") != "block":
                yield host.resolve(link) or ""


def _uses(host: Host) -> dict[str, str]:
    """What each block device that is in use is used for, by its name."""
    numbers = {name: host.read(f"{_BLOCK}/{name}/dev") or "" for name in host.listdir(_BLOCK)}
    uses = {}
    for name, number in numbers.items():
        holders = host.listdir(f"{_BLOCK}/{name}/holders")
        membership = _membership(host, name, number)
        if holders:
            uses[name] = f"is part of {holders[0]}"
        elif membership:
            uses[name] = f"is a member of {membership}"
        backing = host.read(f"{_BLOCK}/{name}/loop/backing_file") or ""
        if backing.startswith("/dev/"):
            uses[link_target(host, backing)] = f"is part of {name}"
    # A physical volume has no holder while none of its extents is mapped, but it has this link.
    for link in host.glob("/dev/disk/by-id/lvm-pv-uuid-*"):
        uses.setdefault(link_target(host, link), "is a member of LVM")
    uses |= dict.fromkeys(_swap(host), "is swap")
    uses |= dict.fromkeys(_mounted(host, numbers), "is mounted")
    return {name: use for name, use in uses.items() if name in numbers}


def _membership(host: Host, name: str, number: str) -> str:
    """The kernel shows nothing of ZFS, nor of an array that is not assembled, but udev has read the label."""
    label = _MEMBERSHIP.search(host.read(f"{_UDEV_DATA}/b{number}") or "")
    if label:
        return label[1].upper()
    # ZFS names the partition that it makes on a whole disk, which shows even without udev's data.
    return "ZFS" if "\nPARTNAME=zfs-" in (host.read(f"{_BLOCK}/{name}/uevent") or "") else ""


def _swap(host: Host) -> Iterator[str]:
    for line in (host.read("/proc/swaps") or "").splitlines():
        fields = line.split()
        # From another mount namespace, /dev/sda2 shows as /sda2.
        if fields[1:2] == ["partition"]:
            yield posixpath.basename(fields[0])


def _mounted(host: Host, numbers: dict[str, str]) -> Iterator[str]:
    """Process 1 has the node's mounts, also where the agent has a mount namespace of its own."""
    names = {number: name for name, number in numbers.items()}
    for line in (host.read("/proc/1/mountinfo") or "").splitlines():
        fields = line.split(" ")
        if len(fields) < 10:
            continue
        if fields[2] in names:
            yield names[fields[2]]
        # Some filesystems report numbers of their own, and some have further disks among their options.
        for path in re.findall(r"(?<![^ :=])/dev/[^ :,]+", " ".join(fields[-2:])):
            yield posixpath.basename(host.resolve(path) or path)
    for pattern in _FILESYSTEMS:
        for directory in host.glob(pattern):
            yield posixpath.basename(directory)
