"""The hooks of a provider whose devices are ports. Each imports pyroute2 only once it is called."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar

from hardpoint.api.model import Attachment, Device, Held, NetworkData, Sandbox
from hardpoint.api.provider import Provider
from hardpoint.linux.host import Host
from hardpoint.ports.network import PortConfig, resolve
from hardpoint.ports.offers import name_in_pod
from hardpoint.ports.requests import ANNOTATION, PortPool, check_claim, pod_addresses, port_configs


class PortProvider(Provider, frozen=True):
    """A subclass adds `scan` and `pool_of`."""

    check_seconds = 0.5
    driver: ClassVar[str] = ""  # for a device or a record that names none

    def pool_of(self, device: Device) -> PortPool:
        raise NotImplementedError

    def served(self, host: Host, held: Held) -> Collection[str]:
        """The addresses of the functions that it gives to pods whole, which `pci` entries leave to it."""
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
        from hardpoint.ports.arrival import Wanted

        try:
            asked = self._asked_by_pod(held, devices, annotations)
        except ValueError as error:  # the runtime keeps the annotations that the pod began with
            raise ValueError(f"{error}; correct it, and create the pod again") from error
        ports = []
        for device, config in zip(devices, asked, strict=True):
            network = resolve(self.pool_of(device).network, [*port_configs(device), config])
            driver = str(device.attributes.get("driver", self.driver))
            ports.append(Wanted(device.id, driver, name_in_pod(device, driver, network), network))
        by_id = {device.id: device for device in devices}
        return lending.lend(
            host, held, ports, sandbox, lambda device_id, saved: save(by_id[device_id], saved)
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

    def _asked_by_pod(
        self, held: Held, devices: Sequence[Device], annotations: Mapping[str, str]
    ) -> list[PortConfig]:
        pools = [self.pool_of(device) for device in devices]
        addresses = pod_addresses(annotations, [pool.name for pool in pools])
        configs = []
        for device, pool, address in zip(devices, pools, addresses, strict=True):
            if address and device.id not in held.attachments and not pool.address_annotation:
                raise ValueError(f"the annotation {ANNOTATION} is forbidden for the pool {pool.name}")
            configs.append(PortConfig(addresses=(str(address),) if address else None))
        return configs
