"""AWS Nitro Enclaves: slots on one device file and, if asked for, the enclave CPU pool.

A slot is the right to open the driver's file, with a vsock CID that no other slot has. Only the scheduler
counts slots: the driver gives CPUs and huge pages to whichever enclave asks first.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from hardpoint._util.gosyntax import boolean
from hardpoint.api.declaration import Declaration, Pod, ResourceName
from hardpoint.api.model import Device, Finding, Grant, Held, Resource, Scan
from hardpoint.api.provider import Provider
from hardpoint.linux.host import Host
from hardpoint.providers.nitro import checks, driver
from hardpoint.providers.nitro.checks import CPUS, SECCOMP_PROFILE, SLOT_CLASS, SLOTS
from hardpoint.providers.nitro.driver import DEVICE, MAX_ENCLAVES, POOL, VSOCK

__all__ = ["CPUS", "DEVICE", "POOL", "SLOTS", "MaxEnclaves", "Nitro"]

MaxEnclaves = Annotated[int, Meta(ge=1, le=MAX_ENCLAVES)] | Literal["auto"]

# These keep clear of 16, which start scripts often have written in.
_CID_BY_SLOT = {f"nitro_enclaves_{number}": str(1000 + number) for number in range(MAX_ENCLAVES)}
_ALLOCATOR = "nitro-enclaves-allocator.service, by memory_mib in /etc/nitro_enclaves/allocator.yaml"
# Karpenter turns enclaves on only for a request of one of these, by its version.
_KARPENTER_SWITCHES = ("eks.amazonaws.com/nip-slots", "eks.amazonaws.com/nitro-sandbox")
_NO_KARPENTER_SWITCH = """\
WARNING: with this overlay, Karpenter launches instances that cannot run enclaves.
It turns them on only for pods that also ask for {} (1.14) or
{} (later), and this node offers neither. Before 1.14 it never does.
Offer one as in docs/enclaves.md#karpenter, or use a node group."""


class Nitro(Provider, frozen=True):
    declaration = Declaration(
        (
            ResourceName(
                SLOTS, classes={SLOT_CLASS: ""}, pages_from=_ALLOCATOR, seccomp_profile=SECCOMP_PROFILE
            ),
            ResourceName(
                CPUS, setting="nitro.advertiseCpus: true", classes={"nitro-enclaves-cpus.dra.hardpoint": ""}
            ),
        )
    )

    # AWS's plugin gives a container the device file and nothing more.
    grants_vsock_and_cid: ClassVar[bool] = True

    max_enclaves: MaxEnclaves | None = None
    advertise_cpus: bool = False

    @classmethod
    def from_environment(cls, environ: Mapping[str, str], warnings: list[str]) -> Mapping[str, Any]:
        """As in AWS's plugin, a bad value never fails the start."""
        settings: dict[str, Any] = {}
        slots = environ.get("MAX_ENCLAVES_PER_NODE", "")
        if re.fullmatch(r"\+?0*[1-4]", slots):
            settings["maxEnclaves"] = int(slots[-1])
        elif slots.lower() == "auto":
            settings["maxEnclaves"] = "auto"
        elif slots:
            warnings.append(f"MAX_ENCLAVES_PER_NODE={slots!r} is ignored: write 1, 2, 3, 4 or auto")

        advertise = environ.get("ENCLAVE_CPU_ADVERTISEMENT")
        if advertise:
            try:
                settings["advertiseCpus"] = boolean(advertise)
            except ValueError as error:
                warnings.append(f"ENCLAVE_CPU_ADVERTISEMENT={advertise!r} is ignored: {error}")
        return settings

    def scan(self, host: Host, held: Held) -> Scan:
        # The file is never opened: a test enclave would take a real slot, and fails on a healthy, busy pool.
        absence = host.device_problem(DEVICE)
        if absence:
            return self._without_device(host, absence)

        pool = driver.cpu_pool(host)
        slot_ids = self._slot_ids(pool, held)
        resources = [self._slots(host, pool, slot_ids)]
        missing: dict[str, str] = {}
        withdrawn: dict[str, str] = {}
        warnings = []
        if not isinstance(self.max_enclaves, int):
            reason = pool.problem or f"the CPU pool has {pool.cores_in_words}"
            withdrawn = {slot: reason for slot in _CID_BY_SLOT if slot not in slot_ids}
            if not self._slot_count(pool):
                missing[SLOTS] = reason
        if self.advertise_cpus:
            resources.append(_cpus(pool))
            if pool.problem:
                warnings.append(f"Nitro Enclaves: {pool.problem}")
                missing[CPUS] = pool.problem
        return Scan(resources, warnings=warnings, missing=missing, withdrawn=withdrawn)

    def _without_device(self, host: Host, problem: str) -> Scan:
        names = [SLOTS, CPUS] if self.advertise_cpus else [SLOTS]
        is_expected = host.exists(DEVICE) or host.glob("/sys/bus/pci/drivers/nitro_enclaves/*:*")
        warnings = [f"Nitro Enclaves: {problem}"] if is_expected else []
        return Scan(warnings=warnings, missing=dict.fromkeys(names, problem))

    def _slot_count(self, pool: driver.CpuPool) -> int:
        if isinstance(self.max_enclaves, int):
            return self.max_enclaves
        if self.max_enclaves is None and not pool.cpus:
            return MAX_ENCLAVES  # A privileged pod may set the pool up itself.
        return min(pool.cores, MAX_ENCLAVES)

    def _slot_ids(self, pool: driver.CpuPool, held: Held) -> list[str]:
        count = self._slot_count(pool)
        if isinstance(self.max_enclaves, int):
            return list(_CID_BY_SLOT)[:count]
        # A held slot stays, whatever its number, and counts against the cores.
        taken = [slot for slot in _CID_BY_SLOT if (SLOTS, slot) in held]
        free = [slot for slot in _CID_BY_SLOT if slot not in taken]
        return sorted(taken + free[: max(count - len(taken), 0)])

    def _slots(self, host: Host, pool: driver.CpuPool, slot_ids: Sequence[str]) -> Resource:
        has_vsock = self.grants_vsock_and_cid and host.is_device(VSOCK)
        grant = Grant.of(DEVICE, VSOCK) if has_vsock else Grant.of(DEVICE)
        pages = driver.reserved_bytes(host)
        return Resource(
            SLOTS,
            [Device(slot, grant) for slot in slot_ids],
            environment=_cid_variables if self.grants_vsock_and_cid else None,
            replaces=("nitro_enclaves.sock",),
            needs=pages,
            unusable=pool.problem or ("" if pages else "no huge pages are reserved"),
        )

    def checks(self, host: Host) -> Iterator[Finding]:
        fixed_slots = self.max_enclaves if isinstance(self.max_enclaves, int) else 0
        return checks.check_node(host, fixed_slots, self.advertise_cpus)

    def host_traits(self, host: Host) -> Mapping[str, int]:
        return {checks.THREADS_TRAIT: driver.threads_per_core(host)} if host.is_device(DEVICE) else {}

    @classmethod
    def check_pod(cls, pod: Pod) -> Iterator[Finding]:
        return checks.check_pod(pod)

    def seccomp_profile(self, name: str) -> str:
        from hardpoint.providers.nitro.seccomp import profile  # Only Nitro nodes load it.

        return profile()

    def karpenter_note(self, resources: Collection[str]) -> str:
        if SLOTS not in resources:
            return ""
        offered = [name for name in _KARPENTER_SWITCHES if name in resources]
        if offered:
            return f"Karpenter turns enclaves on only for pods that also ask for {' or '.join(offered)}."
        return _NO_KARPENTER_SWITCH.format(*_KARPENTER_SWITCHES)


def _cpus(pool: driver.CpuPool) -> Resource:
    # As in AWS's plugin, the suffix is a counter and not a CPU's number.
    devices = [Device(f"nitro_enclaves_cpus_{number}") for number in range(len(pool.cpus))]
    return Resource(CPUS, devices, environment=_cpu_variables, replaces=("nitro_enclaves_cpus.sock",))


def _cid_variables(slots: Sequence[Device]) -> Mapping[str, str]:
    """NITRO_ENCLAVES_CID is always one number, so that it can be passed to --enclave-cid as it is."""
    cids = [_CID_BY_SLOT[slot.id] for slot in slots]
    variables = {}
    if cids:
        variables["NITRO_ENCLAVES_CID"] = cids[0]
    if len(cids) > 1:
        variables["NITRO_ENCLAVES_CIDS"] = ",".join(cids)
    return variables


def _cpu_variables(cpus: Sequence[Device]) -> Mapping[str, str]:
    return {"NITRO_ENCLAVES_CPUS": str(len(cpus))}
