"""PCI functions, from sysfs.

A node can have a thousand functions, and a selector rules most of them out by one fact. So a `PciFunction`
starts with its address and its model, and reads each other fact when it is first asked for. Like the `Host`
that it reads through, it remembers the answer, and so it serves one scan.
"""

import copy
import re
from collections.abc import Callable, Container, Iterable
from typing import Generic, NamedTuple, TypeVar

from hardpoint.linux.host import Host
from hardpoint.linux.netdev import Interface, read_interface
from hardpoint.linux.rdma import RdmaDevices, rdma_devices
from hardpoint.linux.sysfs import link_in, link_target, names_in, numa_node, text_in

DEVICES = "/sys/bus/pci/devices"
UIO_DRIVERS = ("uio", "igb_uio", "uio_pci_generic")

_NETWORK_CLASS = 0x02
_LINK_TYPES = {1: "ether", 32: "infiniband"}
_REPRESENTOR = re.compile(r"(c[0-9]+)?pf[0-9]+((vf|sf)[0-9]+)?")

Fact = TypeVar("Fact")


class _ReadOnce(Generic[Fact]):
    """Python 3.11's cached_property has one lock for all objects, so a hung read would stop every scan."""

    def __init__(self, read: Callable[["PciFunction"], Fact]) -> None:
        self._read = read

    def __get__(self, function: "PciFunction", owner: object) -> Fact:
        fact = self._read(function)
        function.__dict__[self._read.__name__] = fact
        return fact


class Model(NamedTuple):
    vendor: int
    device: int
    class_code: int


class PciFunction:
    """One PCI function. The manual lists the attributes that are public."""

    def __init__(
        self,
        host: Host,
        directory: str,
        model: Model,
        parent: "PciFunction | None" = None,
        vf_number: int | None = None,
    ) -> None:
        """`directory` is under /sys/devices. Only a virtual function has a `parent` and a `vf_number`."""
        self.host = host
        self.directory = directory
        self.address = directory.rpartition("/")[2]
        self.vendor, self.device, self.class_code = model
        self.parent = parent
        self.vf_number = vf_number

    def __str__(self) -> str:
        return f"{self.address} ({self.interface_names[0]})" if self.interface_names else self.address

    def __repr__(self) -> str:
        return f"PciFunction({self.address})"

    def read(self, name: str) -> str:
        """The text of a file in its directory, which is empty if the file cannot be read."""
        return text_in(self.host, self.directory, name)

    def with_interfaces(self, *interfaces: Interface) -> "PciFunction":
        """A copy that shows these interfaces, whatever sysfs shows."""
        function = copy.copy(self)
        names = [interface.name for interface in interfaces]
        function.__dict__.update(interfaces=interfaces, interface_names=names)
        return function

    @property
    def is_network(self) -> bool:
        return self.class_code >> 16 == _NETWORK_CLASS

    @property
    def physfn(self) -> str:
        return self.parent.address if self.parent else ""

    @property
    def num_vfs(self) -> int:
        return len(self.vf_numbers)

    @_ReadOnce
    def vf_numbers(self) -> dict[str, int]:
        """The number of each of its virtual functions, by address.

        sriov_numvfs is never read, because a read waits for any write to it, and a write waits for every
        pod that has a virtual function open.
        """
        if self.parent:
            return {}
        numbers = {}
        for name in names_in(self.host, self.directory):
            # A virtual function that is being removed is still listed, and has no link any more.
            address = link_in(self.host, self.directory, name) if name.startswith("virtfn") else ""
            if address:
                numbers[address] = int(name.removeprefix("virtfn"))
        return numbers

    @_ReadOnce
    def driver(self) -> str:
        return link_in(self.host, self.directory, "driver")

    @_ReadOnce
    def iommu_group(self) -> str:
        return link_in(self.host, self.directory, "iommu_group")

    @_ReadOnce
    def numa_node(self) -> int | None:
        return self.parent.numa_node if self.parent else numa_node(self.host, self.directory)

    @_ReadOnce
    def pcie_root(self) -> str:
        return self.parent.pcie_root if self.parent else pcie_root(self.directory)

    @_ReadOnce
    def net_directory(self) -> str:
        if self.parent and self.driver != "virtio-pci":
            return f"{self.directory}/net"
        return self.host.resolve(net_directory(self.host, self.address)) or f"{self.directory}/net"

    @_ReadOnce
    def interface_names(self) -> list[str]:
        """The names of its interfaces in the node's network namespace, in order."""
        if is_for_user_space(self.driver):
            return []
        return sorted(names_in(self.host, self.net_directory))

    @_ReadOnce
    def interfaces(self) -> tuple[Interface, ...]:
        return tuple(read_interface(self.host, name, self.net_directory) for name in self.interface_names)

    @_ReadOnce
    def ports(self) -> tuple[Interface, ...]:
        """Its interfaces that have a cable. In switchdev mode it also has one for each virtual function."""
        ports = []
        for name in self.interface_names:
            if not _REPRESENTOR.fullmatch(text_in(self.host, self.net_directory, f"{name}/phys_port_name")):
                ports.append(read_interface(self.host, name, self.net_directory))
        return tuple(ports)

    @_ReadOnce
    def link_type(self) -> str:
        """A virtual function that shows no interface has its parent's type."""
        if not self.interface_names:
            return self.parent.link_type if self.parent else ""
        number = self.host.read_int(f"{self.net_directory}/{self.interface_names[0]}/type")
        return _LINK_TYPES.get(number or 0, "")

    @_ReadOnce
    def rdma(self) -> RdmaDevices:
        return rdma_devices(self.host, self.directory, self.interface_names)


def pci_functions(host: Host, vendors: Container[int] | None = None) -> list[PciFunction]:
    """The node's functions, by address. With `vendors`, only one file is read of every other function."""
    functions = []
    seen_under_a_parent: dict[str, PciFunction] = {}
    for address in host.listdir(DEVICES):
        function = seen_under_a_parent.get(address)
        if function is None:
            if vendors is not None and host.read_int(f"{DEVICES}/{address}/vendor") not in vendors:
                continue
            function = pci_function(host, address)
        if function is None:
            continue
        functions.append(function)
        # A parent's address comes before those of its virtual functions.
        for child in virtual_functions(function):
            seen_under_a_parent[child.address] = child
    return functions


def pci_function(host: Host, address: str) -> PciFunction | None:
    directory = host.resolve(f"{DEVICES}/{address}")
    if directory is None:
        return None
    physfn = link_target(host, f"{directory}/physfn")
    parent = pci_function(host, physfn) if physfn else None
    vf_number = parent.vf_numbers.get(address) if parent else None
    return PciFunction(host, directory, _read_model(host, directory), parent, vf_number)


def virtual_functions(parent: PciFunction) -> list[PciFunction]:
    """Its virtual functions, by address."""
    numbers = parent.vf_numbers
    if not numbers:
        return []
    # The kernel puts them beside their parent, and gives them all the same model.
    bus = parent.directory.rpartition("/")[0]
    model = _read_model(parent.host, f"{bus}/{max(numbers)}")
    return [
        PciFunction(parent.host, f"{bus}/{address}", model, parent, numbers[address])
        for address in sorted(numbers)
    ]


def functions_with_interfaces(host: Host, names: Iterable[str]) -> set[str]:
    """The addresses of the functions that have these interfaces, whose names are in lower case."""
    wanted = set(names)
    present = [name for name in names_in(host, "/sys/class/net") if name.lower() in wanted]
    addresses = {pci_address(host.resolve(f"/sys/class/net/{name}") or "") for name in present}
    return addresses - {""}


def _read_model(host: Host, directory: str) -> Model:
    return Model(*(host.read_int(f"{directory}/{name}") or 0 for name in ("vendor", "device", "class")))


def net_directory(host: Host, address: str) -> str:
    """The directory of a function's interfaces. virtio puts a device of its own between the two."""
    direct = f"{DEVICES}/{address}/net"
    if host.exists(direct):
        return direct
    through_virtio = host.glob(f"{DEVICES}/{address}/virtio*/net")
    return through_virtio[0] if through_virtio else direct


def interface_names(host: Host, address: str) -> list[str]:
    return host.listdir(net_directory(host, address))


def has_interface_away(host: Host, function: PciFunction) -> bool:
    """Whether one is in another network namespace. sysfs hides it, but counts it in its directory's links."""
    directory = host.stat(function.net_directory)
    return directory is not None and directory.st_nlink - 2 > len(function.interface_names)


def is_vfio(driver: str) -> bool:
    """Vendors have variants of vfio-pci, such as mlx5_vfio_pci."""
    return driver.endswith(("vfio-pci", "vfio_pci"))


def is_for_user_space(driver: str) -> bool:
    return is_vfio(driver) or driver in UIO_DRIVERS


def may_have_interface(driver: str) -> bool:
    return bool(driver) and not is_for_user_space(driver)


def interface_problem(function: PciFunction, driver: str) -> str:
    """Why a function is no working port; empty if it is one. `driver` should serve it, if that is known."""
    if not function.driver:
        module = f"the {driver} module" if driver else "its module"
        return f"{function} is bound to no driver: load {module}"
    if is_for_user_space(function.driver):
        remedy = f"bind it to {driver or 'its network driver'}"
        return f"{function} is bound to {function.driver}, so it has no interface: {remedy}"
    if not function.interfaces:
        return f"{function} has no interface on the node: see `dmesg`, and `lsns -t net` for a holder"
    if function.interfaces[0].no_carrier:
        return f"{function} is up but has no carrier: check the cable and the switch"
    return ""


def pcie_root(path: str) -> str:
    """The root complex in a path under /sys/devices, or empty text if the path has none."""
    root = re.search(r"/(pci[0-9a-f]{4,}:[0-9a-f]{2})/", path)
    return root[1] if root else ""


def pci_address(path: str) -> str:
    """The function in a path under /sys/devices, or empty text. The addresses before the last are bridges."""
    addresses = re.findall(r"/([0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7])(?=/|$)", path)
    return addresses[-1] if addresses else ""
