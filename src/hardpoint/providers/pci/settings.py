"""One entry of the config's `pci` list."""

from typing import ClassVar, Literal

from hardpoint.api.model import check_resource_name
from hardpoint.ports.network import Network
from hardpoint.ports.provider import PortProvider
from hardpoint.providers.pci.rdma import Rdma
from hardpoint.providers.pci.selectors import DeviceType, Matcher, Selector, pci_address

MAX_SELECTORS = 256


class Settings(PortProvider, frozen=True, kw_only=True):
    follows_files: ClassVar[bool] = True  # as `DeviceNode.moves`, which needs --state-dir on the host

    name: str  # a resource name, or its part after `domain`
    selectors: tuple[Selector, ...]
    domain: str = "devic.es"
    device_type: DeviceType | None = None
    mode: Literal["multus", "exclusive"] = "multus"
    network: Network | None = None
    exclude_topology: bool = False
    additional_info: dict[str, dict[str, str]] | None = None

    def __post_init__(self) -> None:
        try:
            check_resource_name(self.resource)
        except ValueError as error:
            raise ValueError(f"name: {error}") from None
        if not 0 < len(self.selectors) <= MAX_SELECTORS:
            raise ValueError(f"selectors: list from 1 to {MAX_SELECTORS}")
        if self.network and not self.moves:
            raise ValueError(
                "network: is for ports that hardpoint moves; set mode to exclusive, or remove it"
            )
        if self.moves and self.device_type == "accelerator":
            raise ValueError("mode: an accelerator has no interface to move; remove this key")
        try:
            _ = self.extra
        except ValueError as error:
            raise ValueError(f"additionalInfo: {error}, or '*'") from None

    @property
    def resource(self) -> str:
        return self.name if "/" in self.name else f"{self.domain}/{self.name}"

    @property
    def moves(self) -> bool:
        return self.mode == "exclusive"

    @property
    def extra(self) -> dict[str, dict[str, str]] | None:
        if self.additional_info is None:
            return None
        return {key if key == "*" else pci_address(key): it for key, it in self.additional_info.items()}

    @property
    def old_sockets(self) -> tuple[str, ...]:
        name = f"{self.resource.replace('/', '_')}.sock"
        return name, f"plugins_registry/{name}"

    def matchers(self, rdma: Rdma) -> list[Matcher]:
        return [Matcher(each, self.device_type, rdma) for each in self.selectors]
