"""A container's variables, as the SR-IOV network device plugin names and fills them."""

import json
import re
from collections.abc import Mapping, Sequence

from msgspec import Struct

from hardpoint.api.model import Device
from hardpoint.ports.provider import Variables

# A container's path, and where it goes in the _INFO variable.
_KEYS = [
    (re.compile(f"/dev/{pattern}"), section, key)
    for pattern, section, key in (
        ("vfio/vfio", "vfio", "mount"),
        (r"vfio/\d+", "vfio", "dev-mount"),
        (r"uio\d+", "uio", "mount"),
        ("vhost-net", "vhost", "net-mount"),
        ("net/tun", "vhost", "tun-mount"),
        *((rf"infiniband/{kind}\d*", "rdma", kind) for kind in ("uverbs", "umad", "issm", "rdma_cm")),
    )
]


class WithInfo(Struct, frozen=True):
    """A `Resource.environment`."""

    ports: Variables
    extra: Mapping[str, Mapping[str, str]] | None  # under `*` or an address

    def __call__(self, devices: Sequence[Device]) -> Mapping[str, str]:
        # That plugin keeps a name's dashes, which no shell can read. `ports` has the name without them.
        name = f"PCIDEVICE_{re.sub('[./]', '_', self.ports.resource.upper())}"
        info = {device.id: self._info(device) for device in devices}
        return {
            **self.ports(devices),
            name: ",".join(info),
            f"{name}_INFO": json.dumps(info, sort_keys=True, separators=(",", ":")),
        }

    def _info(self, device: Device) -> dict[str, dict[str, str]]:
        info = {"generic": {"deviceID": device.id}}
        for node in device.grant.nodes:
            for pattern, section, key in _KEYS:
                if pattern.fullmatch(node.target):
                    info.setdefault(section, {})[key] = node.target
        if names := device.attributes.get("rdmaDevice"):
            info.setdefault("rdma", {})["rdma_dev"] = str(names).partition(",")[0]
        if self.extra is not None:
            info["extra"] = {**self.extra.get("*", {}), **self.extra.get(device.id, {})}
        return info
