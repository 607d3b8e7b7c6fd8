"""One entry of the config's `pci` list."""

from collections.abc import Iterable
from typing import ClassVar, Literal

from hardpoint._util.shapes import Env, check_env
from hardpoint.api.model import EMPTY, check_resource_name
from hardpoint.linux.pci import PciFunction
from hardpoint.ports.network import CHILD_KINDS, ClaimKey, Count, Network, check_for_child
from hardpoint.ports.provider import PortProvider
from hardpoint.ports.vf import VfSettings
from hardpoint.providers.selectors import DeviceType, Matcher, Selector, parse_address

MAX_SELECTORS = 256


class Settings(PortProvider, frozen=True, kw_only=True):
    # `compat sriov` offers and grants exactly what that plugin does, and has no directory for links.
    is_compat: ClassVar[bool] = False

    name: str  # It is a resource name, or its part after `domain`.
    selectors: tuple[Selector, ...]
    domain: str = "devic.es"
    device_type: DeviceType | None = None
    mode: Literal["multus", "exclusive", "macvlan", "ipvlan"] = "multus"
    network: Network | None = None
    vf: VfSettings | None = None
    claims_may_set: tuple[ClaimKey, ...] | None = None
    count: Count | None = None
    env: Env = EMPTY
    allow_in_use: bool = False
    exclude_topology: bool = False
    additional_info: dict[str, dict[str, str]] | None = None

    def __post_init__(self) -> None:
        try:
            check_resource_name(self.resource)
        except ValueError as error:
            raise ValueError(f"name: {error}") from None
        if not 0 < len(self.selectors) <= MAX_SELECTORS:
            raise ValueError(f"selectors: list from 1 to {MAX_SELECTORS}")
        if self.network and not self.gives_links:
            raise ValueError(
                "network: is for ports that hardpoint moves; set mode to exclusive, or remove it"
            )
        if self.gives_links and self.device_type == "accelerator":
            raise ValueError("mode: an accelerator has no interface to move; remove this key")
        if self.network and self.mode in CHILD_KINDS:
            check_for_child(self.network, self.mode)
        if self.vf and self.mode in CHILD_KINDS:
            raise ValueError(f"vf: with {self.mode}, no one pod has the function; set it on the node")
        if self.count and self.moves:
            raise ValueError("count: a function that moves has one holder; remove count or mode")
        if self.shares_rdma and not all(selector.is_rdma for selector in self.selectors):
            raise ValueError("count: shares a function's RDMA files; add isRdma: true to every selector")
        if self.vf and self.count:
            raise ValueError("vf: is for a function that has one holder; remove vf or count")
        if self.vf and self.device_type == "accelerator":
            raise ValueError("vf: is for the functions of a network card; remove this key")
        if self.vf:
            self.vf.check_together()
        check_env(self.env)
        try:
            _ = self.info_by_address
        except ValueError as error:
            raise ValueError(f"additionalInfo: {error}, or '*'") from None

    @property
    def resource(self) -> str:
        return self.name if "/" in self.name else f"{self.domain}/{self.name}"

    @property
    def moves(self) -> bool:
        return self.mode == "exclusive"

    @property
    def attaches(self) -> bool:
        """Whether something is changed for a function's pod, and put back afterwards."""
        return self.gives_links or self.vf is not None

    @property
    def gives_links(self) -> bool:
        return self.moves or self.mode in CHILD_KINDS

    @property
    def shares_rdma(self) -> bool:
        return self.count is not None and self.mode == "multus"

    @property
    def info_by_address(self) -> dict[str, dict[str, str]] | None:
        if self.additional_info is None:
            return None
        return {key if key == "*" else parse_address(key): info for key, info in self.additional_info.items()}

    @property
    def old_sockets(self) -> tuple[str, ...]:
        name = f"{self.resource.replace('/', '_')}.sock"
        return name, f"plugins_registry/{name}"

    def matchers(self) -> list[Matcher]:
        return [Matcher(selector, self.device_type) for selector in self.selectors]

    def addresses_among(self, functions: Iterable[PciFunction]) -> set[str]:
        """The addresses of those that one of its selectors matches."""
        matchers = self.matchers()
        return {
            function.address
            for function in functions
            if any(matcher.matches(function) for matcher in matchers)
        }
