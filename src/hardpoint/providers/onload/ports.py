"""Solarflare ports, from sysfs. A port is one PCI function, with its first interface."""

from typing import NamedTuple

from hardpoint.linux.host import Host
from hardpoint.linux.netdev import Interface
from hardpoint.linux.pci import PciFunction, interface_problem, pci_functions
from hardpoint.ports.offers import attributes_of
from hardpoint.providers.selectors import Pattern

DRIVER = "sfc"

_SOLARFLARE = 0x1924
_MODELS = {
    (_SOLARFLARE, 0x0803): "SFC9020 10G",
    (_SOLARFLARE, 0x0813): "SFL9021 10GBASE-T",
    (_SOLARFLARE, 0x0903): "SFC9120 10G",
    (_SOLARFLARE, 0x0923): "SFC9140 10/40G",
    (_SOLARFLARE, 0x0A03): "SFC9220 10/40G",
    (_SOLARFLARE, 0x0B03): "XtremeScale SFC9250 10/25/40/50/100G",
    (_SOLARFLARE, 0x0C03): "X4",
    (_SOLARFLARE, 0x2C03): "X4",
    (0x10EE, 0x0100): "EF100",
}
# A virtual function has its physical function's device ID plus 0x1000.
_MODELS |= {(vendor, device + 0x1000): model for (vendor, device), model in _MODELS.items()}
_MODELS |= {(0x10EE, 0x5084): "X3", (0x1022, 0x1190): "X4ANA"}


class Port(NamedTuple):
    function: PciFunction
    model: str

    def __str__(self) -> str:
        return str(self.function)

    @property
    def address(self) -> str:
        return self.function.address

    @property
    def interface(self) -> Interface:
        return next(iter(self.function.interfaces), Interface(""))

    @property
    def name(self) -> str:
        """Empty while it has no interface in the node's network namespace."""
        return self.interface.name

    def matches(self, pattern: Pattern) -> bool:
        """A member of a bond goes by the bond's name too."""
        bond = self.interface.master
        as_bond = bool(bond) and pattern.matches(self.function.with_interfaces(Interface(bond)))
        return as_bond or pattern.matches(self.function)

    def by_interface(self) -> list["Port"]:
        """Once for each interface: an X3522 with DSFP cables has two to a function."""
        functions = [self.function.with_interfaces(interface) for interface in self.function.interfaces]
        return [Port(function, self.model) for function in functions] or [self]

    @property
    def problem(self) -> str:
        return interface_problem(self.function, DRIVER)

    @property
    def attributes(self) -> dict[str, str | int | bool]:
        return attributes_of(self.function)

    @property
    def lshw_line(self) -> str:
        """As sfc-device-plugin's pattern expects it, which needs the leading newline."""
        return f"\n{self.address}  {self.name}  network  {self.model} Ethernet Controller"


def driver_warning(host: Host, port: Port) -> str:
    """Why Onload cannot accelerate a port that is on the node; empty if it can."""
    driver = port.function.driver
    # Onload's own sfc has a version such as 5.3.16.1004. The kernel's has none, or on old kernels 4.1.
    is_onloads_version = (host.read(f"/sys/module/{DRIVER}/version") or "").count(".") > 1
    if not port.name or driver == "xilinx_efct" or (driver in (DRIVER, "sfc_ef100") and is_onloads_version):
        return ""
    # Onload has a directory there for each interface that it has taken, by its driver or for AF_XDP.
    if host.exists(f"/proc/driver/sfc_resource/{port.name}"):
        return ""
    which = f"the kernel's own {DRIVER} driver" if driver == DRIVER else f"the {driver} driver"
    return (
        f"{port} has {which}, with which Onload accelerates nothing: load Onload's driver with "
        f"`onload_tool reload`, or write {port.name} to /sys/module/sfc_resource/afxdp/register"
    )


def find_ports(host: Host) -> list[Port]:
    ports = []
    for function in pci_functions(host, {vendor for vendor, _ in _MODELS}):
        unknown = "Solarflare" if (function.vendor, function.driver) == (_SOLARFLARE, DRIVER) else ""
        model = _MODELS.get((function.vendor, function.device), unknown)
        if model and function.class_code >> 8 == 0x0200:
            ports.append(Port(function, model))
    return ports
