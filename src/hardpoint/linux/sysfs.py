"""What sysfs says of any device."""

import os
import re
import stat

from hardpoint.linux.host import Host, is_recording, poll, real_path
from hardpoint.linux.questions import read_file


def device_path(host: Host, device_file: str) -> str:
    """The directory under /sys/devices of a character or block device; empty for anything else."""
    status = host.stat(device_file)
    if status is None or not (stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode)):
        return ""
    kind = "char" if stat.S_ISCHR(status.st_mode) else "block"
    return host.resolve(f"/sys/dev/{kind}/{os.major(status.st_rdev)}:{os.minor(status.st_rdev)}") or ""


def numa_node(host: Host, device: str) -> int | None:
    """`device` is its directory in sysfs."""
    node = host.read_int(f"{device}/numa_node")
    return None if node is None or node < 0 else node


def link_target(host: Host, path: str) -> str:
    """The last part of what a link points to; empty if there is no link."""
    return (host.resolve(path) or "").rpartition("/")[2]


def link_in(host: Host, directory: str, name: str) -> str:
    """As `link_target`, in one system call. `directory` is in sysfs, and already resolved."""
    if is_recording(host):
        host.resolve(f"{directory}/{name}")
    try:
        target: str = poll(host, os.readlink, f"{real_path(host, directory)}/{name}")
    except OSError:
        return ""
    return target.rpartition("/")[2]


def names_in(host: Host, directory: str) -> list[str]:
    """As `Host.listdir`, in no order. `directory` is in sysfs, and already resolved."""
    if is_recording(host):
        return host.listdir(directory)
    try:
        return list(poll(host, os.listdir, f"{real_path(host, directory)}/"))
    except OSError:
        return []


def text_in(host: Host, directory: str, name: str) -> str:
    """As `Host.read`, with no look at the path. `directory` is in sysfs, and already resolved."""
    if is_recording(host):
        return host.read(f"{directory}/{name}") or ""
    try:
        return poll(host, read_file, f"{real_path(host, directory)}/{name}").decode(errors="replace").strip()
    except OSError:
        return ""


def whole_disk(host: Host, directory: str) -> str:
    """The directory of the disk that a block device is, or that it is a partition of."""
    return directory.rpartition("/")[0] if host.exists(f"{directory}/partition") else directory


def disks_behind(host: Host, directory: str) -> list[str]:
    """The directories of the disks that a partition or a pass-through file, such as /dev/sg0, leads to."""
    above, _, name = directory.rpartition("/")
    if above.endswith(("/scsi_generic", "/bsg")):
        return host.glob(f"{above.rpartition('/')[0]}/block/*")
    if above.endswith("/nvme"):  # It is a controller. With multipath, its disks are hidden twins.
        names = {
            re.sub(r"c[0-9]+n", "n", disk) for disk in host.listdir(directory) if disk.startswith("nvme")
        }
        return [f"/sys/class/block/{disk}" for disk in sorted(names)]
    if re.fullmatch(r"ng[0-9]+n[0-9]+", name):
        return [f"/sys/class/block/nvme{name[2:]}"]
    return [above] if name[-1:].isdigit() and host.exists(f"{directory}/partition") else []
