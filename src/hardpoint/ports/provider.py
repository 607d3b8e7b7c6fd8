"""The hooks of a provider whose devices are ports. Each imports pyroute2 only once it is called."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar

from hardpoint.api.model import Attachment, Device, Held, NetworkData, Sandbox
from hardpoint.api.provider import Provider
from hardpoint.linux.host import Host
from hardpoint.linux.pci import is_for_user_space
from hardpoint.ports.names import bond_name, name_in_pod
from hardpoint.ports.network import CHILD_KIND, ChildOf, PortConfig, Wanted, one_network_to_a_bond, resolve
from hardpoint.ports.requests import (
    ANNOTATION,
    PortPool,
    check_choice,
    check_claim,
    pod_addresses,
    port_configs,
)


class PortProvider(Provider, frozen=True):
    """A subclass adds `scan` and `pool_of`."""

    check_seconds = 0.5
    driver: ClassVar[str] = ""  # for a device or a record that names none

    def pool_of(self, device: Device) -> PortPool:
        raise NotImplementedError

    @property
    def gives_links(self) -> bool:
        """Whether `attach` puts a link into the pod."""
        return True

    def served(self, host: Host, held: Held) -> Collection[str]:
        """The addresses of the functions that it lends or shares, which `pci` entries leave to it."""
        return ()

    def check_parameters(self, devices: Sequence[Device]) -> None:
        check_claim([(device, self.pool_of(device)) for device in devices])

    def attach(
        self,
        host: Host,
        held: Held,
        devices: Sequence[Device],
        sandbox: Sandbox,
        annotations: Mapping[str, str],
        save: Callable[[Device, Any], None],
    ) -> Mapping[str, NetworkData]:
        """A port that has a record keeps the network in it."""
        from hardpoint.ports import lending

        try:
            asked = self._asked_by_pod(held, devices, annotations)
        except ValueError as error:  # the runtime keeps the annotations that the pod began with
            raise ValueError(f"{error}; correct it, and create the pod again") from error
        ports = [self._wanted(device, asked.get(device.id, PortConfig())) for device in devices]
        by_id = {device.id: device for device in devices}
        return lending.lend(
            host,
            held,
            one_network_to_a_bond(ports),
            sandbox,
            lambda device_id, saved: save(by_id[device_id], saved),
        )

    @classmethod
    def release(cls, host: Host, attachment: Attachment) -> None:
        from hardpoint.ports import lending

        lending.take_back(host, attachment, cls.driver)

    @classmethod
    def release_after_reboot(cls, host: Host, attachment: Attachment) -> None:
        from hardpoint.ports import lending

        lending.release_lease(attachment)

    @classmethod
    def check_attachment(cls, host: Host, attachment: Attachment) -> str:
        from hardpoint.ports import lending

        return lending.problem(attachment)

    @classmethod
    def check_seconds_of(cls, attachment: Attachment) -> float:
        """A node may have a hundred child links, and the scans see their carrier."""
        from hardpoint.ports.record import is_child

        return Provider.check_seconds if is_child(attachment.saved) else cls.check_seconds

    def _wanted(self, device: Device, of_pod: PortConfig) -> Wanted:
        pool, attributes = self.pool_of(device), device.attributes
        network = resolve(pool.network, [*port_configs(device), of_pod])
        driver = str(attributes.get("driver", self.driver))
        parent = None
        if CHILD_KIND in attributes:
            functions = tuple(piece.name for piece in device.hardware or () if piece.kind == "pci")
            parent = ChildOf(str(attributes[CHILD_KIND]), str(attributes["interface"]), functions)
        name = name_in_pod(device, driver, network)
        return Wanted(device.id, driver, name, network, parent, bond_name(pool.resource, network))

    def _asked_by_pod(
        self, held: Held, devices: Sequence[Device], annotations: Mapping[str, str]
    ) -> dict[str, PortConfig]:
        """By ID, for the ports that have no record yet. The annotation is about all of the pod's ports."""
        new = [device for device in devices if device.id not in held.attachments]
        if not new:
            return {}
        everything = held.attaching or [(self.pool_of(device).resource, device) for device in devices]
        ports = {device.id: resource for resource, device in everything if _is_port(device)}
        addresses = dict(zip(ports, pod_addresses(annotations, list(ports.values())), strict=True))
        configs = {}
        for device in new:
            if addresses.get(device.id):
                configs[device.id] = PortConfig(addresses=(str(addresses[device.id]),))
                try:
                    check_choice(device, self.pool_of(device), configs[device.id])
                except ValueError as error:
                    raise ValueError(f"the annotation {ANNOTATION} sets {error}") from None
        return configs


def _is_port(device: Device) -> bool:
    """A VFIO function is attached too if it has `vf`, but gives its pod no link."""
    if is_for_user_space(str(device.attributes.get("driver", ""))):
        return False
    return "interface" in device.attributes or "pciAddress" in device.attributes
