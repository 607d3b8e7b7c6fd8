"""Any PCI function: SR-IOV, VFIO, UIO and RDMA. Each entry of the config's list is one resource."""

from collections.abc import Iterator, Mapping

from msgspec.structs import asdict

from hardpoint.api.model import Device, Finding, Held, Scan
from hardpoint.api.provider import Provider
from hardpoint.linux.host import Host
from hardpoint.ports.network import Network
from hardpoint.ports.provider import PortProvider
from hardpoint.ports.requests import PortPool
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
        return PortPool(self.name, self.network or Network())


class _InConfig(Pci, frozen=True, kw_only=True):
    """An entry that knows the providers before it. Its own fields are no keys of the config."""

    earlier: Mapping[str, PortProvider]
    compat: bool

    def scan(self, host: Host, held: Held) -> Scan:
        return EntryScan(self, self.earlier, self.compat, host, held).run()
