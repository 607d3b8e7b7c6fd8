"""What a port is called in its pod, and the variables that tell its container."""

import re
from collections.abc import Mapping, Sequence

from msgspec import Struct

from hardpoint.api.model import Device, short_hash
from hardpoint.linux.netdev import spare_name
from hardpoint.ports.network import CHILD_KIND, Network, link_name, resolve
from hardpoint.ports.requests import port_configs

_CLOCK = re.compile(r"/dev/ptp[0-9]+")
_TAKEN_BY_CNI = re.compile(r"eth0|net[0-9]+")


class Variables(Struct, frozen=True):
    """A `Resource.environment`. Each variable has one item for each of the container's functions."""

    resource: str
    network: Network | None  # None if hardpoint moves nothing
    driver: str = ""  # for devices that have no such attribute

    def __call__(self, devices: Sequence[Device]) -> Mapping[str, str]:
        lists = {"PCIDEVICE": [_pci_address(device) for device in devices]}
        if self.network is not None:
            lists["NETDEVICE"] = self._link_names(devices, self.network)
            lists["PTPDEVICE"] = [_clock_path(device) for device in devices]
        suffix = variable_suffix(self.resource)
        return {f"{kind}_{suffix}": ",".join(items) for kind, items in lists.items() if any(items)}

    def _link_names(self, devices: Sequence[Device], pool_network: Network) -> list[str]:
        """A bond is named once. Of one port's children, only the first has that port's name."""
        names = []
        taken = set()
        for device in devices:
            network = resolve(pool_network, port_configs(device))
            driver = str(device.attributes.get("driver", self.driver))
            name = bond_name(self.resource, network) or name_in_pod(device, driver, network)
            if name in taken:
                if network.bond:
                    continue
                name = network.name or spare_name(driver, device.id)
            taken.add(name)
            names.append(link_name(name, network.vlan))
        return names


def name_in_pod(device: Device, driver: str, network: Network) -> str:
    """It is settled in advance, since the container's variables are."""
    own = str(device.attributes.get("interface", ""))
    can_keep_it = own and not _TAKEN_BY_CNI.fullmatch(own)
    if network.name and not network.bond:
        return network.name
    return own if can_keep_it else spare_name(driver, device.id)


def bond_name(resource: str, network: Network) -> str:
    """Empty if its ports are not bonded."""
    if not network.bond:
        return ""
    return network.name or f"bond{short_hash(resource)[:4]}"


def variable_suffix(resource: str) -> str:
    return re.sub(r"[^A-Z0-9]", "_", resource.upper())


def _pci_address(device: Device) -> str:
    """A bond's child has none."""
    return str(device.attributes.get("pciAddress", "")) if CHILD_KIND in device.attributes else device.id


def _clock_path(device: Device) -> str:
    return next((node.target for node in device.grant.nodes if _CLOCK.fullmatch(node.target)), "")
