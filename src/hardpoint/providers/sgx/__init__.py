"""Intel SGX: slots on its two device files, and the node's enclave memory (EPC)."""

import os
import posixpath
import re
import stat
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from msgspec import Meta

from hardpoint._util.shapes import IN_BYTES, MAX_COPIES, Copies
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
from hardpoint.linux.quantity import format_binary, is_likely_mebibytes
from hardpoint.providers.sgx import hardware
from hardpoint.providers.sgx.hardware import ENCLAVE_FILE, PROVISION_FILE

DOMAIN = "sgx.intel.com"
EPC = f"{DOMAIN}/epc"
LABELS = {"intel.feature.node.kubernetes.io/sgx": "true", f"{DOMAIN}/capable": "true"}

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
_AESMD_SOCKET = "/var/run/aesmd/aesm.socket"
_AESMD_TRAIT = "sgx.aesmd"


class Sgx(Provider, frozen=True):
    declaration = Declaration(
        (
            ResourceName(EPC, EPC_IN_MIB, memory_of=f"{DOMAIN}/enclave"),
            ResourceName(
                f"{DOMAIN}/enclave",
                classes={"sgx-enclave.dra.hardpoint": f"!({_HAS_EPC})", "sgx-epc.dra.hardpoint": _HAS_EPC},
            ),
            ResourceName(f"{DOMAIN}/provision", classes={"sgx-provision.dra.hardpoint": ""}),
            ResourceName(f"{DOMAIN}/qe", setting=_DCAP, classes={"sgx-qe.dra.hardpoint": ""}),
            ResourceName(
                f"{DOMAIN}/registration", setting=_DCAP, classes={"sgx-registration.dra.hardpoint": ""}
            ),
        )
    )

    enclave_limit: Copies = 110
    provision_limit: Copies = 110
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
        pods_per_core = int(text or 0)
        if not pods_per_core:  # 0 is the kubelet's own word for "no limit", so it counts as unset.
            return {}
        # This call comes last because macOS, where doctor also runs, lacks it.
        limit = pods_per_core * len(os.sched_getaffinity(0))
        if limit > MAX_COPIES:
            warnings.append(f"PODS_PER_CORE={text} is ignored: it makes more than {MAX_COPIES:,} devices")
            return {}
        return {"enclaveLimit": limit, "provisionLimit": limit}

    def scan(self, host: Host, held: Held) -> Scan:
        devices_by_kind = self._devices_by_kind()
        problem = hardware.files_problem(host)
        if problem:
            missing = {f"{DOMAIN}/{kind}": problem for kind, devices in devices_by_kind.items() if devices}
            return Scan(
                warnings=[f"SGX: {problem}"] if hardware.has_either_file(host) else [], missing=missing
            )

        capacity, warnings = {}, []
        epc, why_unknown = (self.epc_bytes, "") if self.epc_bytes else hardware.epc_size(host)
        if why_unknown:
            warnings.append(f"SGX: {why_unknown}")
        elif self.epc_capacity:
            grant = Grant(self._nodes(ENCLAVE_FILE))
            devices_by_kind["enclave"] = [Device("sgx-epc", grant, capacities={"epc": epc})]
        else:
            capacity[EPC] = epc
        resources = [
            Resource(f"{DOMAIN}/{kind}", devices, replaces=(f"{DOMAIN}-{kind}.sock",))
            for kind, devices in devices_by_kind.items()
            if devices
        ]
        return Scan(resources, NodeFacts(capacity, LABELS), warnings)

    def _devices_by_kind(self) -> dict[str, list[Device]]:
        enclave, provision = self._nodes(ENCLAVE_FILE), self._nodes(PROVISION_FILE)
        devices = {
            "enclave": _slots("enclave", self.enclave_limit, Grant(enclave)),
            "provision": _slots("provision", self.provision_limit, Grant(provision)),
        }
        if self.dcap_infra_resources:
            both = enclave + provision
            devices["qe"] = [Device("qe-1", Grant(both))]
            devices["registration"] = [Device("registration-1", Grant(both, filesystems=(_EFIVARS,)))]
        return devices

    def _nodes(self, path: str) -> tuple[DeviceNode, ...]:
        legacy = DeviceNode(path, path.replace("sgx_", "sgx/"))
        return (DeviceNode(path), legacy) if self.legacy_paths else (DeviceNode(path),)

    def checks(self, host: Host) -> Iterator[Finding]:
        problem = hardware.files_problem(host)
        if problem:
            yield from hardware.explain_absence(host, problem)
            return
        yield from hardware.check_dev_mount(host)
        measured, why_unknown = hardware.epc_size(host)
        epc = self.epc_bytes or measured
        if not epc:
            remedy = "The size is the sum of the ranges in `dmesg | grep 'EPC section'`."
            yield Finding("warning", "SGX", why_unknown, remedy)
        elif self.epc_bytes and is_likely_mebibytes(epc):
            cause = f"sgx.epcBytes counts bytes, so the node offers only {epc} of them"
            yield Finding("warning", "SGX", cause, f"For MiB, write {epc}Mi.")
        elif measured and epc > measured:
            cause = f"sgx.epcBytes is {epc}, but the kernel has only {measured} bytes of EPC"
            yield Finding("warning", "SGX", cause, "Remove sgx.epcBytes, unless enclaves are meant to page.")
        else:
            yield Finding("ok", "SGX", f"both device files exist, with {format_binary(epc)} of EPC")

    def host_traits(self, host: Host) -> Mapping[str, int]:
        has_aesmd = _has_aesmd(host) if host.is_device(ENCLAVE_FILE) else None
        return {} if has_aesmd is None else {_AESMD_TRAIT: int(has_aesmd)}

    @classmethod
    def check_pod(cls, pod: Pod) -> Iterator[Finding]:
        if _uses_the_nodes_aesmd(pod):
            yield from _check_aesmd(pod)
        asked = {name for limits in pod.limits.values() for name in limits}
        offered = {name for resources in pod.nodes for name in resources}
        for alias in sorted(asked.intersection(EPC_IN_MIB) - offered):
            remedy = "To keep the manifest, add that name to the chart's webhook.epcAliases."
            yield Finding("warning", alias, f"the webhook has not turned it into {EPC}", remedy)


def _slots(kind: str, count: int, grant: Grant) -> list[Device]:
    return [Device(f"sgx-{kind}-{number}", grant) for number in range(count)]


def _has_aesmd(host: Host) -> bool | None:
    """None if the host does not show it."""
    if host.exists(posixpath.dirname(_AESMD_SOCKET)):
        status = host.stat(_AESMD_SOCKET)
        return status is not None and stat.S_ISSOCK(status.st_mode)
    # The chart's agent sees only processes, and an aesmd that runs may be some pod's sidecar.
    programs = {host.read(f"/proc/{pid}/comm") for pid in host.listdir("/proc") if pid.isdigit()}
    if "aesm_service" in programs or not host.exists("/proc/1/comm"):
        return None
    return False


def _uses_the_nodes_aesmd(pod: Pod) -> bool:
    if "aesmd" in pod.limits:  # It has a container of that name.
        return False
    volumes = pod.manifest["spec"].get("volumes") or ()
    host_paths = [volume["hostPath"]["path"] for volume in volumes if volume.get("hostPath")]
    under_run = {posixpath.normpath(path).removeprefix("/var") for path in host_paths}
    return not under_run.isdisjoint({"/run/aesmd", "/run/aesmd/aesm.socket"})


def _check_aesmd(pod: Pod) -> Iterator[Finding]:
    lacking = sorted(node for node, traits in pod.traits.items() if traits.get(_AESMD_TRAIT) == 0)
    if not lacking:
        return
    nodes = lacking[0] if len(lacking) == 1 else f"{lacking[0]} and {len(lacking) - 1} more"
    cause = f"the pod gets its quotes from the node's aesmd, but there is no {_AESMD_SOCKET} on {nodes}"
    remedy = "Run aesmd there, as a DaemonSet or a service, or give the pod an aesmd sidecar."
    is_scheduled = pod.manifest["spec"].get("nodeName")
    yield Finding("failure" if is_scheduled else "warning", "SGX", cause, remedy)
