"""The variables that a function's holder gets."""

import json
import re
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from hardpoint.api.model import Device
from hardpoint.ports.names import Variables

# Each row has a path in the container, and the section and the key that name it in the _INFO variable.
_INFO_KEYS = [
    (re.compile(r"/dev/vfio/vfio"), "vfio", "mount"),
    (re.compile(r"/dev/vfio/\d+"), "vfio", "dev-mount"),
    (re.compile(r"/dev/uio\d+"), "uio", "mount"),
    (re.compile(r"/dev/vhost-net"), "vhost", "net-mount"),
    (re.compile(r"/dev/net/tun"), "vhost", "tun-mount"),
    (re.compile(r"/dev/infiniband/uverbs\d+"), "rdma", "uverbs"),
    (re.compile(r"/dev/infiniband/umad\d+"), "rdma", "umad"),
    (re.compile(r"/dev/infiniband/issm\d+"), "rdma", "issm"),
    (re.compile(r"/dev/infiniband/rdma_cm"), "rdma", "rdma_cm"),
]


class Environment(Struct, frozen=True):
    """A `Resource.environment`: the variables of any port, of the SR-IOV device plugin and of KubeVirt."""

    ports: Variables
    additional_info: Mapping[str, Mapping[str, str]] | None  # Its keys are `*` and addresses.
    for_kubevirt: bool

    def __call__(self, devices: Sequence[Device]) -> Mapping[str, str]:
        # A container may have several slots of one shared function.
        by_address = {str(device.attributes.get("pciAddress", device.id)): device for device in devices}
        functions = [replace(device, id=address) for address, device in by_address.items()]
        info = {function.id: self._info(function) for function in functions}
        # Both keep a name's dashes, which no shell can read. `ports` has the name without them.
        suffix = re.sub("[./]", "_", self.ports.resource.upper())
        variables = {
            **self.ports(functions),
            f"PCIDEVICE_{suffix}": ",".join(info),
            f"PCIDEVICE_{suffix}_INFO": json.dumps(info, sort_keys=True, separators=(",", ":")),
        }
        with_vfio = [address for address, sections in info.items() if "vfio" in sections]
        if with_vfio and self.for_kubevirt:
            variables[f"PCI_RESOURCE_{suffix}"] = ",".join(with_vfio)
        return variables

    def _info(self, device: Device) -> dict[str, dict[str, str]]:
        info = {"generic": {"deviceID": device.id}}
        for node in device.grant.nodes:
            for path, section, key in _INFO_KEYS:
                if path.fullmatch(node.target):
                    info.setdefault(section, {})[key] = node.target
        rdma_names = str(device.attributes.get("rdmaDevice", ""))
        if rdma_names:
            info.setdefault("rdma", {})["rdma_dev"] = rdma_names.partition(",")[0]
        if self.additional_info is not None:
            info["extra"] = {**self.additional_info.get("*", {}), **self.additional_info.get(device.id, {})}
        return info
