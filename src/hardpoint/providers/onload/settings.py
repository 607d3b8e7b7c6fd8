"""The `onload` section of the config."""

import glob
import re
from typing import Annotated, Literal

from msgspec import Meta, Struct

from hardpoint._util.shapes import Copies, shape
from hardpoint.api.model import Device, check_resource_name
from hardpoint.ports.names import variable_suffix
from hardpoint.ports.network import CHILD_KINDS, ClaimKey, Count, Network, check_for_child
from hardpoint.ports.provider import PortProvider
from hardpoint.ports.requests import PortPool
from hardpoint.providers.onload.ports import DRIVER, Port
from hardpoint.providers.selectors import Pattern

SHARED_RESOURCE = "amd.com/onload"
PORT_RESOURCE = "solarflare/smartNIC"

Text = Annotated[str, Meta(max_length=1024)]


class PoolEntry(Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    name: str  # a resource name, or its last part
    ports: tuple[str, ...]
    # Where one of these is None, the section's setting holds.
    mode: Literal["exclusive", "macvlan", "ipvlan"] | None = None
    count: Count | None = None
    network: Network | None = None
    claims_may_set: tuple[ClaimKey, ...] | None = None
    address_annotation: bool | None = None


class OnloadSettings(PortProvider, frozen=True):
    driver = DRIVER

    mode: Literal["shared", "exclusive", "multus", "macvlan", "ipvlan"] = "shared"
    version: Annotated[Text, shape(quoted=True)] | None = None
    resource_name: str | None = None
    annotation_key: str = "device.sfc.onload-version"
    exclude: tuple[str, ...] = ()
    match: Text | None = None
    profile: Text | None = None
    shared_queues: bool = False
    host_onload_path: Text = "/opt/onload"
    # Not in shared mode:
    pools: tuple[PoolEntry, ...] = ()
    socket_name: Text = "sfcNIC"
    # Only where hardpoint gives pods their links:
    count: Count | None = None
    network: Network | None = None
    claims_may_set: tuple[ClaimKey, ...] | None = None
    address_annotation: bool | None = None
    # Shared mode only:
    max_pods: Copies = 100
    need_nic: bool = True
    set_preload: bool = True
    mount_onload: bool = False
    base_mount_path: Text = "/opt/onload"
    lib_mount_path: Text = "/usr/lib64"
    bin_mount_path: Text = "/usr/bin"

    def __post_init__(self) -> None:
        if self.pools and self.mode == "shared":
            raise ValueError("pools are of ports; set mode to exclusive, multus, macvlan or ipvlan")
        if not self.attaches and (self.network or any(pool.network for pool in self.pools)):
            raise ValueError("network is for ports that hardpoint moves; set mode to exclusive, or remove it")
        if not self.attaches and any(pool.mode for pool in self.pools):
            raise ValueError("a pool can have a mode only if the section's is exclusive, macvlan or ipvlan")
        if self.set_preload and self.mount_onload:
            raise ValueError("mountOnload and setPreload are two ways to load Onload; set setPreload: false")
        paths = {"hostOnloadPath": self.host_onload_path, "baseMountPath": self.base_mount_path or "/"}
        for key, path in paths.items():
            if not path.startswith("/"):
                raise ValueError(f"{key} {path!r} is not an absolute path; start it with '/'")
        texts = (*paths.values(), self.lib_mount_path, self.bin_mount_path, self.profile or "")
        if not all(text.isprintable() for text in texts):
            raise ValueError("a path holds a control character; remove it")
        self._check_names()
        self._check_children()
        self._check_match()
        for text in self.selectors:
            Pattern.parse(text)

    def _check_names(self) -> None:
        key = self.annotation_key
        try:
            check_resource_name(key if "/" in key else f"a/{key}")
        except ValueError:
            raise ValueError(
                f"annotationKey {key!r} is not an annotation's key; write up to 63 letters, "
                "digits, '-', '_' and '.', after an optional domain and '/'"
            ) from None
        check_resource_name(self.resource)
        taken: set[str] = set()
        for pool in self.pools:
            resource = self.resource_of(pool)
            check_resource_name(resource)
            suffix = variable_suffix(resource)
            mimics_the_section = resource != self.resource and suffix == variable_suffix(self.resource)
            if suffix in taken or mimics_the_section:
                raise ValueError(f"pool {pool.name} repeats a name, but for case or punctuation; rename it")
            if not pool.ports:
                raise ValueError(f"pool {pool.name} has no ports; list some")
            taken.add(suffix)

    def _check_children(self) -> None:
        for resource in self.resources:
            entry, mode = self.entry_for(resource), self.mode_of(resource)
            if mode in CHILD_KINDS:
                check_for_child(self.pool_named(resource).network, mode)
            elif entry and entry.count:
                raise ValueError(f"count: each port of pool {entry.name} has one holder; set mode to macvlan")
        if self.count and not any(self.mode_of(resource) in CHILD_KINDS for resource in self.resources):
            raise ValueError("count: is for the modes macvlan and ipvlan; shared mode has maxPods")

    def _check_match(self) -> None:
        try:
            if "[[:" in (self.match or ""):
                raise re.error("write [0-9] and the like for POSIX classes")
            re.compile(self.match or "")
        except (re.error, RecursionError, OverflowError) as error:
            raise ValueError(f"match is not a regular expression: {error}") from None

    @property
    def attaches(self) -> bool:
        return self.mode == "exclusive" or self.mode in CHILD_KINDS

    @property
    def resource(self) -> str:
        return self.resource_name or (SHARED_RESOURCE if self.mode == "shared" else PORT_RESOURCE)

    @property
    def resources(self) -> list[str]:
        """Those of its pools, and that of the ports that no pool names."""
        return list(dict.fromkeys([*map(self.resource_of, self.pools), self.resource]))

    @property
    def selectors(self) -> tuple[str, ...]:
        return *self.exclude, *(text for pool in self.pools for text in pool.ports)

    @property
    def old_sockets(self) -> tuple[str, ...]:
        if self.mode == "shared":
            return ("sfc-deviceplugin.sock",)
        return (f"{glob.escape(self.socket_name)}-[0-9]*.sock",)

    def resource_of(self, pool: PoolEntry) -> str:
        return pool.name if "/" in pool.name else f"{self.resource.partition('/')[0]}/{pool.name}"

    def wants(self, port: Port) -> bool:
        return not _any_matches(self.exclude, port) and bool(re.search(self.match or "", port.lshw_line))

    def resource_for(self, port: Port) -> str:
        pools = (self.resource_of(pool) for pool in self.pools if _any_matches(pool.ports, port))
        return next(pools, self.resource)

    def entry_for(self, resource: str) -> PoolEntry | None:
        return next((pool for pool in self.pools if self.resource_of(pool) == resource), None)

    def mode_of(self, resource: str) -> str:
        entry = self.entry_for(resource)
        return entry.mode if entry and entry.mode else self.mode

    def count_of(self, resource: str) -> int | None:
        entry = self.entry_for(resource)
        return entry.count if entry and entry.count else self.count

    def pool_named(self, resource: str) -> PortPool:
        """With the section's settings filled in. The ports that no pool names are one too."""
        entry = self.entry_for(resource) or PoolEntry(resource, ())
        # Either of a pool's two keys speaks of addresses, and so overrules the section's addressAnnotation.
        rules = self if entry.claims_may_set is None and entry.address_annotation is None else entry
        network = entry.network or self.network or Network()
        may_set = self.claims_may_set if entry.claims_may_set is None else entry.claims_may_set
        return PortPool(resource, network, may_set, rules.address_annotation)

    def pool_of(self, device: Device) -> PortPool:
        name = device.attributes.get("pool")
        resources = (self.resource_of(pool) for pool in self.pools if pool.name == name)
        return self.pool_named(next(resources, self.resource))


def _any_matches(selectors: tuple[str, ...], port: Port) -> bool:
    return any(port.matches(Pattern.parse(text)) for text in selectors)
