"""An archive of the host files that the scans read. Unpacked, it is a host root that scans the same."""

import asyncio
import contextlib
import functools
import io
import os
import re
import stat
import tarfile
import time

from hardpoint._util.aio import in_daemon_thread
from hardpoint.agent.context import check_host_root
from hardpoint.api.model import Held
from hardpoint.api.provider import Provider
from hardpoint.config import Config
from hardpoint.linux.host import NUMBERS, Host, Reading, recording, root_of
from hardpoint.linux.sysfs import device_path
from hardpoint.sources.validation import well_formed

# For whoever reads the bug report, for `scan -o karpenter`, and for commands that set CPUs and memory aside.
_ALWAYS = (
    "/proc/sys/kernel/osrelease",
    "/sys/class/dmi/id/product_name",
    "/sys/class/dmi/id/sys_vendor",
    "/sys/devices/system/cpu/online",
    "/sys/devices/system/cpu/cpu[0-9]*/node[0-9]*",
    "/sys/devices/system/cpu/cpu[0-9]*/topology/thread_siblings_list",
    "/sys/devices/system/node/node[0-9]*/meminfo",
)
# /proc also has command lines and environments, so only these are copied.
_PUBLIC = re.compile(
    r"/sys/(?!firmware/).*|/proc/(cpuinfo|devices|meminfo|modules|swaps|sys/kernel/osrelease|driver/.*"
    r"|\d+/(comm|mountinfo|net/(dev|route|ipv6_route)))"
    r"|/sys/firmware/devicetree/.*/(phandle|remote-endpoint|lens-focus|flash-leds)"
)
_DEV_MOUNT = re.compile(rb"^(?:\S+ ){4}/dev .*\n", re.MULTILINE)
_DISK_MOUNT = re.compile(rb"^\d+ \d+ (\d+:\d+) .* - (\S+ /dev/\S+) \S+$", re.MULTILINE)
_OF_NAMESPACE = re.compile(r"/proc/\d+/net/dev")
_DEVICES = {stat.S_IFCHR: "c", stat.S_IFBLK: "b"}


async def bundle(config: Config) -> tuple[bytes, list[str]]:
    """Gives a .tar.gz, and warnings about what it lacks."""
    check_host_root(config.options)
    archive = _Archive(root_of(Host(config.options.host_root)).rstrip("/"))
    warnings = []
    with recording() as reading:
        recorded = Host(config.options.host_root)
        for pattern in _ALWAYS:
            for path in recorded.glob(pattern):
                recorded.read(path)
    archive.take(reading)
    for key, provider in config.providers.items():
        reading = Reading()
        try:
            look = functools.partial(_look, provider, config.options.host_root, reading)
            await asyncio.wait_for(in_daemon_thread(look), 2 * config.options.scan_timeout)
        except Exception as error:  # The fault may be the very thing to report.
            why = "a read of the host hangs" if isinstance(error, TimeoutError) else repr(error)
            warnings.append(f"the {key} scan did not finish ({why}); the bundle has what it read until then")
        # Outside /sys and /proc, hardpoint's own providers read only a vendor's libraries and profiles.
        left = archive.take(reading, trusted=type(provider).__module__.startswith("hardpoint."))
        warnings += (f"{path} is left empty, as it could hold a secret" for path in left)
    return archive.pack(), warnings


def _look(provider: Provider, root: str, reading: Reading) -> None:
    with recording(reading):
        host = Host(root)
        scan = well_formed(provider.scan(host, Held(known=True)), host)
        devices = [device for resource in scan.resources for device in resource.devices]
        for path in {path for device in devices for path in device.grant.host_paths}:
            device_path(host, path)  # The agent reads this for DRA's attributes.
        list(provider.checks(host))


class _Archive:
    """It has no device file and no link that leads out of it, so anyone can unpack it safely."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._members: dict[str, tuple[tarfile.TarInfo, bytes]] = {}
        self._namespaces: dict[int, list[str]] = {}  # The paths of one file in /proc, by its inode.

    def take(self, reading: Reading, trusted: bool = False) -> list[str]:
        """Gives the files whose content is left out."""
        left = []
        for real in sorted(reading.paths.copy()):
            if real.startswith(f"{self._root}/"):
                with contextlib.suppress(OSError):  # It has gone, as processes do.
                    self._add_entry(real.removeprefix(self._root))
        for real, content in sorted(reading.contents.copy().items()):
            path = real.removeprefix(self._root)
            if path not in self._members or path.endswith("/boot_id"):
                continue
            member = self._members[path][0]
            ours = trusted and not path.startswith(("/proc/", "/sys/"))
            if member.mode & stat.S_IROTH and (ours or _PUBLIC.fullmatch(path)):
                self._members[path] = member, _needed(path, content)
            else:
                left.append(path)
        for path, answer in reading.answers.copy().items():
            self._add_file(path, answer)
        return left

    def _add_file(self, path: str, content: bytes) -> None:
        self._members[path] = tarfile.TarInfo(path[1:]), content

    def _add_entry(self, path: str) -> None:
        if path in self._members:
            return
        status = os.lstat(self._root + path)
        member = tarfile.TarInfo(path[1:])
        kind = stat.S_IFMT(status.st_mode)
        member.mode, member.uid, member.gid = status.st_mode & 0o777, status.st_uid, status.st_gid
        if kind == stat.S_IFDIR:
            member.type, member.mode = tarfile.DIRTYPE, 0o755  # Those of /proc are read-only.
        elif kind == stat.S_IFLNK:
            member.type, member.linkname = tarfile.SYMTYPE, _inside(path, os.readlink(self._root + path))
        elif kind in (*_DEVICES, stat.S_IFIFO):
            member.type = tarfile.FIFOTYPE
            device = Host(self._root or "/").stat(path)
            if device and stat.S_IFMT(device.st_mode) in _DEVICES:
                letter = _DEVICES[stat.S_IFMT(device.st_mode)]
                numbers = f"{letter} {os.major(device.st_rdev)}:{os.minor(device.st_rdev)}\n"
                self._add_file(NUMBERS + path, numbers.encode())
        elif _OF_NAMESPACE.fullmatch(path):
            self._namespaces.setdefault(status.st_ino, []).append(path)
        self._members[path] = member, b""

    def _join_namespaces(self) -> None:
        """A scan compares these files' inodes, to see that it is in the node's network namespace."""
        for first, *others in map(sorted, self._namespaces.values()):
            for path in others:
                member, content = self._members[path]
                member.type, member.linkname = tarfile.LNKTYPE, first[1:]
                target, target_content = self._members[first]
                self._members[first] = target, target_content or content
                self._members[path] = member, b""

    def pack(self) -> bytes:
        self._join_namespaces()
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz") as archive:
            for _, (member, content) in sorted(self._members.items()):
                member.size, member.mtime = len(content), int(time.time())
                archive.addfile(member, io.BytesIO(content))
        return packed.getvalue()


def _needed(path: str, content: bytes) -> bytes:
    if path.endswith("/mountinfo"):  # The other mounts name pods' secrets and file servers' users.
        disks = dict.fromkeys(_DISK_MOUNT.findall(content))
        hidden = (b"0 0 %s / /hidden rw - %s rw\n" % disk for disk in disks)
        return b"".join([*_DEV_MOUNT.findall(content), *hidden])
    if content.startswith(b"\x7fELF"):  # A library's version is in the text of its copyright notice.
        return b"\0".join(text for text in content.split(b"\0") if b"Copyright" in text)
    return content


def _inside(path: str, target: str) -> str:
    """A link's target, such that it cannot climb above the root. For `Host`, it means the same."""
    directory = os.path.dirname(path)
    if target.startswith("/") or os.path.normpath(os.path.join(directory[1:], target)).startswith(".."):
        return os.path.relpath(os.path.normpath(os.path.join(directory, target)), directory)
    return target
