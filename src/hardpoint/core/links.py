"""What stands in a grant in place of a file that moves: a link, or a CDI device with a witness.

A file's witness is a directory in sysfs that goes when its hardware does. A link leads through it, and a CDI
spec mounts a file of it, so neither starts a container after a replug that no agent has seen.
"""

import re
from collections.abc import Iterable

from hardpoint.api.identity import DeviceFile
from hardpoint.api.model import Device, DeviceNode, short_hash

OWN_MOUNTS = "/run/hardpoint"  # A container has the mounts that only guard its start in this directory.
_WITNESS = "witness-"
# libusb and DPDK work these paths out from a number, so a container must have them at the present one.
_NUMBERED = re.compile(r"/dev/(bus/usb/[0-9]+/|vfio/)[0-9]+")
_UP_TO_ROOT = "/.." * 32  # No directory in sysfs is so deep, and ".." stays at the root.


def link_for(links: str, resource: str, device: Device, node: DeviceNode) -> str:
    """The symlink that a device plugin grant names in place of a file that moves."""
    place = node.container_path or str(device.grant.nodes.index(node))
    return f"{links}/{short_hash(resource)}/{short_hash(device.id, place)}"


def link_target(file: DeviceFile) -> str:
    """It goes by way of the file's witness, so that a replug breaks the link even while no agent runs."""
    return f"{file.witness}{_UP_TO_ROOT}{file.path}" if file.witness else file.path


def split_target(target: str) -> tuple[str, str]:
    """A link's witness, which is empty if it has none, and the file's own path."""
    witness, _, path = target.rpartition(_UP_TO_ROOT)
    return witness, path


def witness_name(claim_uid: str, file: DeviceFile) -> str:
    """Its name in OWN_MOUNTS, by which a running container shows that it was given this file of a claim."""
    return _WITNESS + short_hash(claim_uid, file.witness)


def witnesses_among(mount_points: Iterable[str]) -> frozenset[str]:
    """Only the last step of each is looked at, since an image may have /run as a link."""
    names = (mount_point.rpartition("/")[2] for mount_point in mount_points)
    return frozenset(name for name in names if name.startswith(_WITNESS))


def is_numbered(container_path: str) -> bool:
    return bool(_NUMBERED.fullmatch(container_path))


def path_in_container(container_path: str, file: DeviceFile) -> str:
    """A promised path stays, unless programs work it out from the file's present number."""
    present = file.path.replace("/noiommu-", "/")
    return present if is_numbered(container_path) and is_numbered(present) else container_path
