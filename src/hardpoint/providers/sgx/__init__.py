"""Intel SGX: slots on its two device files, and the node's enclave memory (EPC)."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from msgspec import Meta

from hardpoint._util.shapes import IN_BYTES
from hardpoint.api.declaration import Declaration, Pod, ResourceName
from hardpoint.api.model import (
    Device,
    DeviceNode,
    Filesystem,
    Finding,
    Grant,
    Held,
    NodeFacts,
    Resource,
    Scan,
)
from hardpoint.api.provider import Provider
from hardpoint.linux.host import Host
from hardpoint.linux.quantity import format_binary
from hardpoint.providers.sgx import checks
from hardpoint.providers.sgx.epc import epc_size

DOMAIN = "sgx.intel.com"
EPC = f"{DOMAIN}/epc"
ENCLAVE_FILE = "/dev/sgx_enclave"
PROVISION_FILE = "/dev/sgx_provision"
LABELS = {"intel.feature.node.kubernetes.io/sgx": "true", f"{DOMAIN}/capable": "true"}

_MAX_LIMIT = 100_000
_EFIVARS = Filesystem(
    "intel.cdi.k8s.io/sgx=efivarfs",
    "efivarfs",
    "/run/efivars",
    ("rw", "nosuid", "nodev", "noexec", "relatime"),
)
EPC_IN_MIB = (
    "kubernetes.azure.com/sgx_epc_mem_in_MiB",
    "openenclave.io/sgx_epc_MiB",
    "alibabacloud.com/sgx_epc_MiB",
)
_HAS_EPC = '"epc" in device.capacity["dra.hardpoint"]'
_DCAP = "sgx.dcapInfraResources: true"

Limit = Annotated[int, Meta(ge=0, le=_MAX_LIMIT)]


class Sgx(Provider, frozen=True):
    declaration = Declaration(
        (
            ResourceName(EPC, EPC_IN_MIB, memory_of=f"{DOMAIN}/enclave"),
            ResourceName(
                f"{DOMAIN}/enclave",
                classes={"sgx-enclave.dra.hardpoint": f"!({_HAS_EPC})", "sgx-epc.dra.hardpoint": _HAS_EPC},
            ),
            *(
                ResourceName(f"{DOMAIN}/{kind}", setting=setting, classes={f"sgx-{kind}.dra.hardpoint": ""})
                for kind, setting in (("provision", ""), ("qe", _DCAP), ("registration", _DCAP))
            ),
        )
    )

    enclave_limit: Limit = 110
    provision_limit: Limit = 110
    legacy_paths: bool = False
    dcap_infra_resources: bool = False
    epc_bytes: Annotated[int, Meta(ge=1, le=2**63 - 1), IN_BYTES] | None = None
    epc_capacity: bool = False

    def __post_init__(self) -> None:
        if self.epc_capacity and self.api == "device-plugin":
            raise ValueError("epcCapacity works only through DRA; add api: dra")

    @classmethod
    def from_environment(cls, environ: Mapping[str, str], warnings: list[str]) -> Mapping[str, Any]:
        text = environ.get("PODS_PER_CORE", "")
        if not re.fullmatch(r"[0-9]{0,10}", text) or int(text or 0) >= 2**32:
            warnings.append(f"PODS_PER_CORE={text!r} is ignored: write a whole number")
            return {}
        # Asked only when needed: macOS, where doctor also runs, has no such call.
        limit = int(text or 0) and int(text) * len(os.sched_getaffinity(0))
        if limit > _MAX_LIMIT:
            warnings.append(f"PODS_PER_CORE={text} is ignored: it makes more than {_MAX_LIMIT:,} devices")
            return {}
        # 0 is the kubelet's own word for "no limit", so it counts as unset.
        return {"enclaveLimit": limit, "provisionLimit": limit} if limit else {}

    def scan(self, host: Host, held: Held) -> Scan:
        enclave, provision = self._nodes(ENCLAVE_FILE), self._nodes(PROVISION_FILE)
        devices = {
            "enclave": _slots("enclave", self.enclave_limit, Grant(enclave)),
            "provision": _slots("provision", self.provision_limit, Grant(provision)),
        }
        if self.dcap_infra_resources:
            both = enclave + provision
            devices["qe"] = [Device("qe-1", Grant(both))]
            devices["registration"] = [Device("registration-1", Grant(both, filesystems=(_EFIVARS,)))]

        if problem := host.device_problem(ENCLAVE_FILE) or host.device_problem(PROVISION_FILE):
            expected = host.exists(ENCLAVE_FILE) or host.exists(PROVISION_FILE)
            return Scan(
                warnings=[f"SGX: {problem}"] if expected else [],
                missing={f"{DOMAIN}/{kind}": problem for kind in devices if devices[kind]},
            )

        capacity, warnings = {}, []
        epc, unknown = (self.epc_bytes, "") if self.epc_bytes else epc_size(host)
        if unknown:
            warnings.append(f"SGX: {unknown}")
        elif self.epc_capacity:
            devices["enclave"] = [Device("sgx-epc", Grant(enclave), capacities={"epc": epc})]
        else:
            capacity[EPC] = epc
        resources = [
            Resource(f"{DOMAIN}/{kind}", listed, replaces=(f"{DOMAIN}-{kind}.sock",))
            for kind, listed in devices.items()
            if listed
        ]
        return Scan(resources, NodeFacts(capacity, LABELS), warnings)

    def checks(self, host: Host) -> Iterator[Finding]:
        if problem := host.device_problem(ENCLAVE_FILE) or host.device_problem(PROVISION_FILE):
            yield from _absence(host, problem)
            return
        yield from checks.check_dev_mount(host)
        shown, unknown = epc_size(host)
        if shown and (self.epc_bytes or 0) > shown:
            cause = f"sgx.epcBytes is {self.epc_bytes}, but the kernel has only {shown} bytes of EPC"
            yield Finding("warning", "SGX", cause, "Remove sgx.epcBytes, unless enclaves are meant to page.")
        elif epc := self.epc_bytes or shown:
            yield Finding("ok", "SGX", f"both device files exist, with {format_binary(epc)} of EPC")
        else:
            remedy = "The size is the sum of the ranges in `dmesg | grep 'EPC section'`."
            yield Finding("warning", "SGX", unknown, remedy)

    def host_traits(self, host: Host) -> Mapping[str, int]:
        found = checks.has_aesmd(host) if host.is_device(ENCLAVE_FILE) else None
        return {} if found is None else {checks.HAS_AESMD: int(found)}

    @classmethod
    def check_pod(cls, pod: Pod) -> Iterator[Finding]:
        yield from checks.check_aesmd(pod)
        asked = {name for limits in pod.limits.values() for name in limits}
        for name in sorted(asked.intersection(EPC_IN_MIB).difference(*pod.nodes)):
            remedy = "To keep the manifest, add that name to the chart's webhook.epcAliases."
            yield Finding("warning", name, f"the webhook has not turned it into {EPC}", remedy)

    def _nodes(self, path: str) -> tuple[DeviceNode, ...]:
        legacy = DeviceNode(path, path.replace("sgx_", "sgx/"))
        return (DeviceNode(path), legacy) if self.legacy_paths else (DeviceNode(path),)


def _absence(host: Host, problem: str) -> Iterator[Finding]:
    if host.exists(ENCLAVE_FILE) or host.exists(PROVISION_FILE):
        remedy = (
            "Remove whatever stands in the device's place, and reboot: the kernel makes both files at boot."
        )
        yield Finding("failure", "SGX", problem, remedy)
    elif old := next(filter(host.is_device, ("/dev/isgx", "/dev/sgx/enclave", "/dev/sgx")), None):
        cause = f"{old} is from an out-of-tree driver, and {problem}"
        yield Finding("warning", "SGX", cause, "Remove that driver, and boot Linux 5.11 or later.")
        yield from checks.without_driver(host, problem)  # a newer kernel may not be enough
    elif host.exists("/sys/class/misc/sgx_enclave"):
        remedy = "Check that the agent sees the host's /dev. If the file was deleted there, reboot."
        yield Finding("failure", "SGX", f"the driver is running, but {problem}", remedy)
    else:
        yield from checks.without_driver(host, problem)


def _slots(kind: str, count: int, grant: Grant) -> list[Device]:
    return [Device(f"sgx-{kind}-{number}", grant) for number in range(count)]
