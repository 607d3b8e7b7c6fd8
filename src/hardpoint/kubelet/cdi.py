"""Container Device Interface specs, and a grant as the edits in one.

For a device plugin, the runtime follows symlinks, walks directories and copies each node's mode.
It does none of that for CDI, so it is done here, by the same rules.
"""

import contextlib
import os
import stat
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from hardpoint._util.errors import HardpointError
from hardpoint._util.logs import printable
from hardpoint._util.state import write_atomically
from hardpoint.api.model import DRA_DRIVER, DeviceNode, Filesystem, Grant, Mount
from hardpoint.linux.devfs import device_files, is_utf8
from hardpoint.linux.host import Host

Edits = dict[str, Any]

PLUGIN_SPEC_PREFIX = "hardpoint-owner-"
CLAIM_SPEC_PREFIX = f"{DRA_DRIVER}-claim-"
CLAIM_KIND = f"{DRA_DRIVER}/claim"
# Marks a spec as ours for `cleanup`, where its name has to be another plugin's.
SIGNATURE = b"# written by hardpoint\n"
NO_EDITS: Edits = {"env": ["HARDPOINT_CDI=1"]}  # CDI has no empty device.

_TYPES = {stat.S_IFCHR: "c", stat.S_IFBLK: "b"}


def claim_spec(directory: str, claim_uid: str) -> Path:
    return Path(directory, f"{CLAIM_SPEC_PREFIX}{claim_uid}.json")


def write_spec(path: Path, kind: str, edits: Mapping[str, Edits]) -> None:
    """`edits` has each device's containerEdits by its name. Writes nothing if the file is right."""
    if not edits:
        remove_spec(path)
        return
    devices = [{"name": name, "containerEdits": of_device} for name, of_device in edits.items()]
    content = msgspec.json.encode({"cdiVersion": "0.5.0", "kind": kind, "devices": devices})
    if path.suffix == ".yaml":
        content = SIGNATURE + content
    with contextlib.suppress(FileNotFoundError):
        if path.read_bytes() == content:
            return
    write_atomically(path, content)


def remove_spec(path: Path) -> None:
    """Also removes what a write that was killed left of it."""
    # A pattern with the name in it would be compiled, and then cached, for each claim.
    partial = [file for file in path.parent.glob(".*") if file.name.startswith(f".{path.name}.")]
    for file in (path, *partial):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            file.unlink()


def write_filesystem_spec(directory: Path, filesystem: Filesystem) -> None:
    # Intel's plugin leaves a file of this name behind. A second file for the same device would void both.
    kind, _, name = filesystem.cdi_name.partition("=")
    path = directory / f"{kind}-{name}.yaml".replace("/", "-")
    write_spec(path, kind, {name: {"mounts": [_filesystem_mount(filesystem)]}})


def container_edits(grant: Grant, host: Host, owned: Collection[DeviceNode] = ()) -> Edits:
    """Empty if the grant gives nothing. The device files in `owned` belong to the container's user."""
    edits = {
        "env": [f"{name}={value}" for name, value in sorted(grant.env.items())],
        "deviceNodes": [entry for node in grant.nodes for entry in _device_nodes(node, host, node in owned)],
        "mounts": [*map(_bind_mount, grant.mounts), *map(_filesystem_mount, grant.filesystems)],
    }
    return {key: entries for key, entries in edits.items() if entries}


def _filesystem_mount(filesystem: Filesystem) -> Edits:
    return {
        "hostPath": filesystem.source or filesystem.type,
        "containerPath": filesystem.container_path,
        "type": filesystem.type,
        "options": list(filesystem.options),
    }


def _bind_mount(mount: Mount) -> Edits:
    options = ["rbind", "rprivate", "ro" if mount.read_only else "rw"]
    return {"hostPath": mount.host_path, "containerPath": mount.target, "type": "bind", "options": options}


def _device_nodes(node: DeviceNode, host: Host, owned: bool) -> Iterator[Edits]:
    """What is missing, or is no device, is passed on: the runtime refuses it under either API."""
    for path, target in device_files(host, node.host_path, node.target):
        if not is_utf8(path + target):
            raise HardpointError(f"{printable(path)} is not valid UTF-8, which CDI requires")
        entry: Edits = {"path": target, "hostPath": path, "permissions": node.permissions}
        status = host.stat(path)
        if status:
            entry |= {"fileMode": stat.S_IMODE(status.st_mode), "gid": status.st_gid}
            # With no uid the runtime puts the container's user. Root's files always go so: the runtime's
            # setting that does it for device plugins does not reach CDI, and pods rely on it.
            if status.st_uid and not owned:
                entry["uid"] = status.st_uid
            entry |= _numbers(status)
        yield entry


def _numbers(status: os.stat_result) -> Edits:
    """containerd keeps the numbers that it first looked up until a spec changes, so the spec has them."""
    kind = _TYPES.get(stat.S_IFMT(status.st_mode))
    return (
        {"type": kind, "major": os.major(status.st_rdev), "minor": os.minor(status.st_rdev)} if kind else {}
    )
