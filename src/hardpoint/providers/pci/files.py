"""The device files that a function's holder gets, and the IOMMU group that they reach."""

from collections.abc import Sequence
from typing import NamedTuple

from hardpoint.api.hardware import hardware_at
from hardpoint.api.model import DeviceNode, Hardware
from hardpoint.linux.host import Host
from hardpoint.linux.pci import DEVICES, UIO_DRIVERS, PciFunction, is_vfio
from hardpoint.linux.rdma import CONNECTION_MANAGER
from hardpoint.linux.sysfs import link_target, names_in

GROUPS = "/sys/kernel/iommu_groups"
VHOST_NET = ("/dev/vhost-net", "/dev/net/tun")
IOMMU_REMEDY = "turn on VT-d or AMD-Vi in the firmware and, on Intel, boot with intel_iommu=on"

_VFIO_CONTAINER = "/dev/vfio/vfio"
_DRIVERS_THAT_VFIO_ACCEPTS = ("", "pci-stub", "pcieport")


class Files(NamedTuple):
    nodes: tuple[DeviceNode, ...] = ()
    hardware: tuple[Hardware, ...] = ()
    problem: str = ""


class FunctionFiles:
    """Finds functions' device files, for one scan."""

    def __init__(self, host: Host, follow: bool) -> None:
        """A rebind numbers the files anew. With `follow`, a restarted container still gets its own."""
        self._host = host
        self._follow = follow
        self._vfio_files = set(host.listdir("/dev/vfio"))

    def files_of(self, function: PciFunction, rdma_files: Sequence[str]) -> Files:
        if is_vfio(function.driver):
            return self._vfio(function)
        if function.driver in UIO_DRIVERS:
            return self._uio(function)
        if rdma_files:
            return self._rdma(rdma_files)
        return Files()

    def _vfio(self, function: PciFunction) -> Files:
        group = function.iommu_group
        if not group:
            return Files(problem=f"{function.address} is in no IOMMU group: {IOMMU_REMEDY}")
        if f"noiommu-{group}" in self._vfio_files:
            node = DeviceNode(f"/dev/vfio/noiommu-{group}", f"/dev/vfio/{group}", moves=self._follow)
        else:
            node = DeviceNode(f"/dev/vfio/{group}", moves=self._follow)
        return self._checked([node], [_VFIO_CONTAINER], group, _group_problem(function))

    def _uio(self, function: PciFunction) -> Files:
        names = names_in(self._host, f"{function.directory}/uio")
        if not names:
            return Files(problem=f"{function.address} has no file of {function.driver}: see `dmesg`")
        return self._checked([DeviceNode(f"/dev/{names[0]}", moves=self._follow)], [], function.iommu_group)

    def _rdma(self, paths: Sequence[str]) -> Files:
        common = [CONNECTION_MANAGER] if self._host.is_device(CONNECTION_MANAGER) else []
        return self._checked([DeviceNode(path, moves=self._follow) for path in paths], common)

    def _checked(
        self, own: Sequence[DeviceNode], common: Sequence[str], group: str = "", problem: str = ""
    ) -> Files:
        """`common` are the files that every holder gets, and `group` is the IOMMU group that it can reach."""
        nodes = (*own, *map(DeviceNode, common))
        for node in nodes:
            if not problem and not self._host.is_device(node.host_path):
                problem = self._host.device_problem(node.host_path)
        hardware = hardware_at([node.host_path for node in own], self._host, walk=False)
        if group:
            hardware += (Hardware("file", f"{GROUPS}/{group}"),)
        return Files(nodes, hardware, problem)


def is_unprotected(host: Host, group: str) -> bool:
    """Whether VFIO has made the group up, for want of an IOMMU."""
    return host.read(f"{GROUPS}/{group}/name") == "vfio-noiommu"


def others_in_group(function: PciFunction) -> list[str]:
    members = names_in(function.host, f"{GROUPS}/{function.iommu_group}/devices")
    return [address for address in sorted(members) if address != function.address]


def _group_problem(function: PciFunction) -> str:
    for address in others_in_group(function):
        driver = link_target(function.host, f"{DEVICES}/{address}/driver")
        if driver not in _DRIVERS_THAT_VFIO_ACCEPTS and not is_vfio(driver):
            return (
                f"{function.address} shares IOMMU group {function.iommu_group} with {address}, "
                f"which {driver} drives, so VFIO refuses the group: unbind that, or bind it to vfio-pci too"
            )
    return ""
