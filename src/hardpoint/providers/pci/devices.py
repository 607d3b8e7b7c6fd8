"""Makes a chosen function a device, whatever the mode: its files, its attributes and its faults."""

from hardpoint.api.model import Device, DeviceNode, Grant, Held
from hardpoint.linux import rdma
from hardpoint.linux.host import Host
from hardpoint.linux.pci import PciFunction, is_for_user_space, may_have_interface
from hardpoint.ports import vf
from hardpoint.ports.offers import bond_attributes
from hardpoint.providers.pci.files import GROUPS, VHOST_NET, Files, FunctionFiles
from hardpoint.providers.pci.settings import Settings
from hardpoint.providers.selectors import Selector

_CONFINED = "RDMA devices work only in the node's network namespace: run `rdma system set netns shared`"


class BaseDevices:
    """For one scan."""

    def __init__(self, entry: Settings, compat: bool, host: Host, held: Held) -> None:
        self.warnings: set[str] = set()
        self._entry = entry
        self._compat = compat
        self._host = host
        self._held = held
        self._finder = FunctionFiles(host, follow=not compat)

    def of(self, function: PciFunction, selector: Selector) -> Device:
        """What the entry adds to any function: its files, and what is wrong with them."""
        rdma_devices = function.rdma if selector.is_rdma else rdma.RdmaDevices()
        files = self._finder.files_of(function, rdma_devices.files)
        if not (files.nodes or files.problem):
            files = self._lost_files(function, selector)
        nodes = files.nodes + self._vhost_net() if selector.need_vhost_net else files.nodes
        problem = files.problem or self._driver_problem(function, selector, bool(files.nodes))
        problem = problem or self._vf_problem(function)
        # In multus mode, a CNI plugin can move the RDMA device along with the interface.
        stays_on_node = self._entry.gives_links or self._entry.shares_rdma
        if rdma_devices.names and stays_on_node and rdma.is_confined(self._host):
            problem = problem or _CONFINED
        return Device(
            "",
            Grant(nodes, env=self._entry.env),
            problem,
            None if self._entry.exclude_topology else function.numa_node,
            {**_attributes(function, rdma_devices), **bond_attributes(function, self._entry.network)},
            hardware=files.hardware,
        )

    def _lost_files(self, function: PciFunction, selector: Selector) -> Files:
        """Pods of a function that has had VFIO expect it. Its group stays listed, so the next scan knows."""
        if selector.drivers or self._entry.moves or self._compat:
            return Files()
        before = self._held.hardware.get((self._entry.resource, function.address), ())
        groups = tuple(piece for piece in before if piece.name.startswith(GROUPS))
        if not (groups and function.driver):
            return Files(hardware=groups)
        problem = (
            f"{function} is bound to {function.driver} now, so a pod would get no device file: "
            f"bind it back, or add drivers: [{function.driver}] to its selector"
        )
        return Files(hardware=groups, problem=problem)

    def _driver_problem(self, function: PciFunction, selector: Selector, has_files: bool) -> str:
        if function.address in self._held.attachments:
            return ""
        if not function.driver:
            return f"{function} is bound to no driver: bind it to {' or '.join(selector.drivers) or 'one'}"
        if has_files or selector.drivers or self._compat or function.is_network or function.interface_names:
            return ""
        return (
            f"{function} is bound to {function.driver}, so a pod would get no device file: "
            f"bind it to vfio-pci, or add drivers: [{function.driver}] to its selector"
        )

    def _vf_problem(self, function: PciFunction) -> str:
        if self._entry.vf is None:
            return ""
        why = vf.obstacle(function)
        # Multus would hand the link to the pod before the parent had these settings.
        if not why and not self._entry.moves and may_have_interface(function.driver):
            why = f"is bound to {function.driver}, with which `vf` needs mode: exclusive"
        return f"{function} {why}" if why else ""

    def _vhost_net(self) -> tuple[DeviceNode, ...]:
        for path in VHOST_NET:
            why = self._host.device_problem(path)
            if why:
                self.warnings.add(f"needVhostNet adds nothing, since {why}: load the vhost_net module")
                return ()
        return tuple(DeviceNode(path) for path in VHOST_NET)


def _attributes(function: PciFunction, rdma_devices: rdma.RdmaDevices) -> dict[str, str | int | bool]:
    attributes: dict[str, str | int | bool] = {
        "vendor": f"{function.vendor:04x}",
        "device": f"{function.device:04x}",
        "class": f"{function.class_code:06x}",
    }
    if function.driver:
        attributes["driver"] = function.driver
    if rdma_devices.names:
        attributes["rdmaDevice"] = ",".join(rdma_devices.names)
    if is_for_user_space(function.driver) and function.iommu_group:
        attributes["iommuGroup"] = int(function.iommu_group)
    if function.parent:
        attributes["pfAddress"] = function.parent.address
        attributes["vfNumber"] = function.vf_number or 0
        for port in function.parent.ports[:1]:
            attributes["pfName"] = port.name
            if port.speed:
                attributes["linkSpeedMbps"] = port.speed
    return attributes
