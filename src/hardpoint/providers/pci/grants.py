"""What a function's holder gets: device files and variables."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from hardpoint.api.hardware import hardware_at
from hardpoint.api.model import Device, DeviceNode, Hardware
from hardpoint.linux.host import Host
from hardpoint.linux.pci import DEVICES, UIO_DRIVERS, PciFunction, is_vfio
from hardpoint.linux.rdma import CONNECTION_MANAGER
from hardpoint.linux.sysfs import link_target, names_in
from hardpoint.ports.names import Variables

GROUPS = "/sys/kernel/iommu_groups"
VHOST_NET = ("/dev/vhost-net", "/dev/net/tun")
IOMMU_REMEDY = "turn on VT-d or AMD-Vi in the firmware and, on Intel, boot with intel_iommu=on"

_VFIO_CONTAINER = "/dev/vfio/vfio"
_DRIVERS_THAT_VFIO_ACCEPTS = ("", "pci-stub", "pcieport")

# Each row has a path in the container, and the section and the key that name it in the _INFO variable.
_INFO_KEYS = [
    (re.compile(r"/dev/vfio/vfio"), "vfio", "mount"),
    (re.compile(r"/dev/vfio/\d+"), "vfio", "dev-mount"),
    (re.compile(r"/dev/uio\d+"), "uio", "mount"),
    (re.compile(r"/dev/vhost-net"), "vhost", "net-mount"),
    (re.compile(r"/dev/net/tun"), "vhost", "tun-mount"),
    (re.compile(r"/dev/infiniband/uverbs\d+"), "rdma", "uverbs"),
    (re.compile(r"/dev/infiniband/umad\d+"), "rdma", "umad"),
    (re.compile(r"/dev/infiniband/issm\d+"), "rdma", "issm"),
    (re.compile(r"/dev/infiniband/rdma_cm"), "rdma", "rdma_cm"),
]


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


class Environment(Struct, frozen=True):
    """A `Resource.environment`: the variables of any port, of the SR-IOV device plugin and of KubeVirt."""

    ports: Variables
    additional_info: Mapping[str, Mapping[str, str]] | None  # Its keys are `*` and addresses.
    for_kubevirt: bool

    def __call__(self, devices: Sequence[Device]) -> Mapping[str, str]:
        # A container may have several slots of one shared function.
        by_address = {str(device.attributes.get("pciAddress", device.id)): device for device in devices}
        functions = [replace(device, id=address) for address, device in by_address.items()]
        info = {function.id: self._info(function) for function in functions}
        # Both keep a name's dashes, which no shell can read. `ports` has the name without them.
        suffix = re.sub("[./]", "_", self.ports.resource.upper())
        variables = {
            **self.ports(functions),
            f"PCIDEVICE_{suffix}": ",".join(info),
            f"PCIDEVICE_{suffix}_INFO": json.dumps(info, sort_keys=True, separators=(",", ":")),
        }
        with_vfio = [address for address, sections in info.items() if "vfio" in sections]
        if with_vfio and self.for_kubevirt:
            variables[f"PCI_RESOURCE_{suffix}"] = ",".join(with_vfio)
        return variables

    def _info(self, device: Device) -> dict[str, dict[str, str]]:
        info = {"generic": {"deviceID": device.id}}
        for node in device.grant.nodes:
            for path, section, key in _INFO_KEYS:
                if path.fullmatch(node.target):
                    info.setdefault(section, {})[key] = node.target
        rdma_names = str(device.attributes.get("rdmaDevice", ""))
        if rdma_names:
            info.setdefault("rdma", {})["rdma_dev"] = rdma_names.partition(",")[0]
        if self.additional_info is not None:
            info["extra"] = {**self.additional_info.get("*", {}), **self.additional_info.get(device.id, {})}
        return info
