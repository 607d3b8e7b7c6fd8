"""Any PCI function: SR-IOV, VFIO, UIO and RDMA. Each entry of the config's list is one resource."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import asdict

from hardpoint.api.model import Attachment, Device, Finding, Held, NetworkData, Sandbox, Scan
from hardpoint.api.provider import Provider
from hardpoint.linux.host import Host
from hardpoint.ports import vf_lending
from hardpoint.ports.network import CHILD_KINDS, Network, resolve
from hardpoint.ports.provider import PortProvider
from hardpoint.ports.requests import PortPool, port_configs
from hardpoint.ports.vf import VfSettings
from hardpoint.providers.pci.diagnosis import findings
from hardpoint.providers.pci.scanning import EntryScan
from hardpoint.providers.pci.settings import Settings


class Pci(Settings, frozen=True):
    def after(self, earlier: Mapping[str, Provider]) -> "Pci":
        """This entry, leaving to those providers the functions that they serve."""
        rivals = {
            key: provider
            for key, provider in earlier.items()
            if isinstance(provider, PortProvider) and provider.enabled
        }
        return _InConfig(**asdict(self), earlier=rivals, compat=self.is_compat)

    def scan(self, host: Host, held: Held) -> Scan:
        return EntryScan(self, {}, self.is_compat, host, held).run()

    def checks(self, host: Host) -> Iterator[Finding]:
        return findings(self, host)

    def pool_of(self, device: Device) -> PortPool:
        network = self.network or Network()
        return PortPool(self.resource, network, self.claims_may_set, takes_vf=self.mode not in CHILD_KINDS)

    def check_parameters(self, devices: Sequence[Device]) -> None:
        super().check_parameters(devices)
        for device in devices:
            self._vf_of(device)
            of_links = {key for config in port_configs(device) for key in config.given} - {"vf"}
            if of_links and not self.gives_links:
                raise ValueError(f"{min(of_links)}: {self.resource} gives a pod no link; leave it out")

    def _vf_of(self, device: Device) -> VfSettings | None:
        """The class's keys win over the entry's, and the claim's over both. Raises ValueError."""
        asked = resolve(Network(), port_configs(device)).vf
        merged = self.vf.overridden_by(asked) if self.vf and asked else asked or self.vf
        if merged:
            merged.check_together()
        return merged

    def host_network_obstacle(self) -> str:
        """Otherwise the pod would have the function without its VLAN."""
        return (
            "gets its `vf` settings only in a pod without hostNetwork; remove one of them" if self.vf else ""
        )

    def attach(
        self,
        host: Host,
        held: Held,
        devices: Sequence[Device],
        sandbox: Sandbox,
        annotations: Mapping[str, str],
        save: Callable[[Device, Any], None],
    ) -> Mapping[str, NetworkData]:
        records = vf_lending.Records(held, save)
        for device in devices:
            records.set_up(host, device, self._vf_of(device))
        if not self.gives_links:
            return {}
        return super().attach(host, records.held_links(), devices, sandbox, annotations, records.save_link)

    @classmethod
    def release(cls, host: Host, attachment: Attachment) -> None:
        if vf_lending.has_link(attachment):
            super().release(host, attachment)
        vf_lending.take_back(host, attachment)

    @classmethod
    def release_after_reboot(cls, host: Host, attachment: Attachment) -> None:
        if vf_lending.has_link(attachment):
            super().release_after_reboot(host, attachment)

    @classmethod
    def check_attachment(cls, host: Host, attachment: Attachment) -> str:
        return super().check_attachment(host, attachment) if vf_lending.has_link(attachment) else ""


class _InConfig(Pci, frozen=True, kw_only=True):
    """An entry that knows the providers before it. Its own fields are no keys of the config."""

    earlier: Mapping[str, PortProvider]
    compat: bool

    def scan(self, host: Host, held: Held) -> Scan:
        return EntryScan(self, self.earlier, self.compat, host, held).run()
