"""Groups of paths: matching each pattern, then zipping the matches into units."""

import os
import posixpath
import stat
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from hardpoint._util.shapes import PathOrEmpty, shape
from hardpoint.api.hardware import hardware_at, hardware_of
from hardpoint.api.model import NO_ACCESS, DeviceNode, Grant, Mount
from hardpoint.linux.devfs import device_files, is_utf8
from hardpoint.linux.globs import SYNTAX, compile_glob
from hardpoint.linux.host import Host
from hardpoint.linux.sysfs import device_path, numa_node
from hardpoint.providers.files.units import Look, Unit, check_mount_path, container_path

_MAX_DEPTH = 64

Glob = Annotated[str, shape(SYNTAX)]
PathType = Annotated[str, shape("(Device|Mount)?"), Meta(examples=["Device", "Mount"])]
Permissions = Annotated[str, shape("[rwm]*")]


class PathSpec(Struct, frozen=True, rename="camel", dict=True):
    path: Glob
    mount_path: PathOrEmpty = ""
    type: PathType = "Device"
    permissions: Permissions = "mrw"
    read_only: bool = False
    limit: Annotated[int, Meta(ge=0)] = 1  # 0 means 1
    optional: bool = False

    def __post_init__(self) -> None:
        if not self.path.startswith("/") or "\0" in self.path:
            raise ValueError(f"path {self.path!r} is not an absolute path; start it with '/'")
        if self.pattern.count("/") > _MAX_DEPTH:
            raise ValueError(f"path is deeper than the limit of {_MAX_DEPTH} directories")
        try:
            for part in self.pattern.split("/"):
                compile_glob(part)
        except ValueError as error:
            raise ValueError(f"path {self.path!r} is not a valid glob: {error}") from None
        check_mount_path(self.mount_path)
        if self.type not in ("", "Device", "Mount"):
            raise ValueError(f"type {self.type!r} will not do; write Device or Mount")
        if self.permissions.strip("rwm"):
            raise ValueError(f"permissions {self.permissions!r} will not do; use the letters r, w and m")

    @cached_property
    def pattern(self) -> str:
        return posixpath.normpath("/" + self.path.lstrip("/"))

    @property
    def warning(self) -> str:
        if self.mount_path and self.pattern.startswith(f"{self.mount_path}/"):
            return (
                f"each match of {self.pattern} is granted as the file {self.mount_path}, in place of that "
                f"directory; to put it inside, write mountPath: {self.mount_path}/"
            )
        return ""


def zipped(specs: Sequence[PathSpec], host: Host) -> Iterator[list[tuple[PathSpec, str]]]:
    """Unit i takes match i of every path, going round again on a shorter list as far as its limit allows."""
    found = [(spec, host.glob(spec.pattern)) for spec in specs]
    columns = [(spec, matches) for spec, matches in found if matches or not spec.optional]
    longest = max((len(matches) for _, matches in columns), default=0)
    reusable = min((len(matches) * (spec.limit or 1) for spec, matches in columns), default=0)
    for index in range(min(longest, reusable)):
        yield [(spec, matches[index % len(matches)]) for spec, matches in columns]


def unmatched(specs: Sequence[PathSpec], host: Host) -> str:
    """The pattern that leaves a group empty."""
    return next((spec for spec in specs if not (spec.optional or host.glob(spec.pattern))), specs[0]).pattern


def path_unit(
    chosen: Sequence[tuple[PathSpec, str]],
    look: Look,
    companions: Collection[str],
    cdi: bool,
    exclusive: bool,
    shared: bool,
) -> Unit:
    """`companions` has the patterns that are meant to go with several units. `shared` is by a count."""
    host = look.host
    nodes, mounts, problem = [], [], ""
    found = {}
    for spec, match in chosen:
        problem = _problem(spec, match, host, cdi) or problem
        path = match if is_utf8(match) else _shown(match)
        target = container_path(spec.mount_path, path)
        file = found[path] = look.finder.identify(path)
        moves = bool(look.follows_paths and file and file.hardware)
        if spec.type != "Mount":
            nodes.append(DeviceNode(path, target, spec.permissions or "mrw", moves))
        elif moves:
            # A mount cannot follow its hardware. A device file with no access gives just what it would.
            nodes.append(DeviceNode(path, target, NO_ACCESS, moves))
        else:
            mounts.append(Mount(path, target, spec.read_only))
    grant = Grant(tuple(nodes), tuple(mounts))
    hardware = hardware_of(grant, host, shared)
    if exclusive:
        hardware = tuple(replace(piece, shareable=False, companion=False) for piece in hardware)
    common = [path for spec, path in chosen if spec.limit > 1 or spec.pattern in companions]
    if 0 < len(common) < len(chosen):
        beside = {
            str(piece): replace(piece, companion=True) for piece in hardware_at(common, host, shared=True)
        }
        hardware = tuple(beside.get(str(piece), piece) for piece in hardware)
    identity = "".join(path for _, path in chosen)
    files = {item.host_path: file for item in nodes or mounts if (file := found[item.host_path])}
    return Unit(identity, grant, {}, problem, _numa_node(found, host), hardware, files)


def _numa_node(paths: Iterable[str], host: Host) -> int | None:
    """None unless the character devices among these agree on one."""
    found = set()
    for path in paths:
        status = host.stat(path)
        directory = device_path(host, path) if status and stat.S_ISCHR(status.st_mode) else ""
        if directory:
            found.add(numa_node(host, f"{directory}/device"))
    found.discard(None)
    return found.pop() if len(found) == 1 else None


def _problem(spec: PathSpec, path: str, host: Host, cdi: bool) -> str:
    """Why a container would not start with this match, or would get nothing from it."""
    if not is_utf8(path):
        return f"{_shown(path)} is not valid UTF-8, which the kubelet requires"
    status = host.stat(path)
    if status is None:
        return f"{path} is a symlink to nothing"
    if spec.type == "Mount":
        return ""
    if stat.S_ISREG(status.st_mode) or stat.S_ISSOCK(status.st_mode):
        return f"{path} is no device file, so a container that gets it cannot start: give it `type: Mount`"
    if not stat.S_ISDIR(status.st_mode) and not cdi:
        return ""
    files = [file for file, _ in device_files(host, path)]
    for file in files if cdi else ():
        if not is_utf8(file):
            return f"{_shown(file)} is not valid UTF-8, which CDI requires"
    if not (files or host.listdir(path)):
        return f"{path} is an empty directory, as a hostPath mount leaves behind"
    return ""


def idle_directories(grant: Grant, host: Host) -> Iterator[str]:
    """Pods start with these, so they stay healthy."""
    for path in (node.host_path for node in grant.nodes):
        if host.listdir(path) and not any(device_files(host, path)):
            yield f"{path} holds no device file, so pods get nothing; to mount it, write `type: Mount`"


def _shown(path: str) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")
