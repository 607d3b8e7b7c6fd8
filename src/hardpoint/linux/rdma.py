"""A PCI function's RDMA devices, and their files.

They are found through the files' entries in sysfs, which stay visible when a pod takes the device itself.
"""

from collections.abc import Container
from typing import NamedTuple

from hardpoint.linux.host import Host
from hardpoint.linux.sysfs import names_in

DIRECTORY = "/dev/infiniband"
CONNECTION_MANAGER = f"{DIRECTORY}/rdma_cm"

_SOFT_VERBS = "/sys/devices/virtual/infiniband_verbs"


class RdmaDevices(NamedTuple):
    names: tuple[str, ...] = ()  # such as mlx5_2
    files: tuple[str, ...] = ()
    soft: bool = False  # They are built on its interface, and end when that leaves the namespace.


def rdma_devices(host: Host, directory: str, interface_names: Container[str]) -> RdmaDevices:
    """Those of the function in that directory of sysfs, or else the soft ones on top of its interfaces."""
    owners = _owners(host, f"{directory}/infiniband_verbs")
    soft = not owners
    if owners:
        owners |= _owners(host, f"{directory}/infiniband_mad")
    else:
        for file, device in _owners(host, _SOFT_VERBS).items():
            if (host.read(f"/sys/class/infiniband/{device}/parent") or "") in interface_names:
                owners[file] = device
    return RdmaDevices(tuple(dict.fromkeys(owners.values())), tuple(owners), soft)


def is_confined(host: Host) -> bool:
    """Whether an RDMA device works only in its own network namespace, whoever has its files."""
    return host.read("/sys/module/ib_core/parameters/netns_mode") == "N"


def _owners(host: Host, directory: str) -> dict[str, str]:
    """The RDMA device of each file that a directory of sysfs describes, by the file's path."""
    owners = {}
    for name in sorted(names_in(host, directory)):
        device = host.read(f"{directory}/{name}/ibdev")
        if device:
            owners[f"{DIRECTORY}/{name}"] = device
    return owners
