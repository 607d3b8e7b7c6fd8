"""Settings of the agent as a whole. Each is a flag, a variable, and a top-level key of the config file."""

import contextlib
import math
from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta, Struct

from hardpoint._util.gosyntax import split_address
from hardpoint._util.shapes import IN_SECONDS, Domain, shape
from hardpoint.api.model import Api, check_resource_name
from hardpoint.linux.host import CNI_BIN_DIR

Directory = Annotated[str, Meta(min_length=1)]
Interval = Annotated[float, Meta(ge=0.05, le=3600), IN_SECONDS]
_EXPECTED_ITEM = r"\s*(hugepages-[^,]*|[^,/=]+/[^,]+)?"
Expect = Annotated[str, shape(f"{_EXPECTED_ITEM}(,{_EXPECTED_ITEM})*")]


@contextlib.contextmanager
def _blaming(key: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from error


class Options(Struct, frozen=True, rename="camel"):
    host_root: Directory = "/"
    plugin_directory: Directory = "/var/lib/kubelet/device-plugins"
    kubelet_root: Directory = "/var/lib/kubelet"
    state_dir: Directory = "/var/lib/hardpoint"
    cdi_dir: Directory = "/var/run/cdi"
    cri_socket: str = ""
    cni_bin_dir: Directory = CNI_BIN_DIR
    nri_socket: Directory = "/var/run/nri/nri.sock"
    api: Api = "device-plugin"
    domain: Domain = "devic.es"
    kubeconfig: str = ""
    config_map: str = ""
    node_name: str = ""
    listen: Annotated[str, shape(r"([\s\S]*:[0-9]+)?")] = ":8080"  # empty: no HTTP server
    rescan_interval: Interval = 10
    scan_timeout: Interval = 5
    observe: bool = False
    startup_taint: str = ""
    expect: Expect = ""
    log_level: Literal["all", "debug", "info", "warn", "warning", "error", "none"] = "info"
    log_format: Literal["text", "json"] = "text"

    def __post_init__(self) -> None:
        with _blaming("listen"):
            split_address(self.listen or ":0")
        with _blaming("domain"):
            check_resource_name(f"{self.domain}/NAME")
        with _blaming("expect"):
            named = self._amounts()
        if any("\0" in str(getattr(self, field)) for field in self.__struct_fields__):
            raise ValueError("a setting holds a NUL character; remove it")
        if self.startup_taint and not named:
            raise ValueError("startupTaint needs expect, which names the resources to wait for")

    @property
    def expected(self) -> dict[str, int]:
        """The least amount of each resource that the node should have. The startup taint waits for it."""
        return {name: amount for name, amount in self._amounts().items() if amount}

    def _amounts(self) -> dict[str, int]:
        if not self.expect:
            return {}
        from hardpoint.linux.quantity import parse_quantity

        amounts = {}
        for item in filter(None, (part.strip() for part in self.expect.split(","))):
            name, _, amount = (part.strip() for part in item.partition("="))
            if not name.startswith("hugepages-"):
                check_resource_name(name)
            least = parse_quantity(amount or 1)
            if least < 0:
                raise ValueError(f"{name} cannot have less than none; write {name}=0, or leave it out")
            amounts[name] = math.ceil(least)
        return amounts
