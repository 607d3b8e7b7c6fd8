"""AWS Nitro Enclaves: slots on one device file and, if asked for, the enclave CPU pool."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from hardpoint._util.gosyntax import boolean
from hardpoint.api.declaration import Declaration, Pod, ResourceName
from hardpoint.api.model import Device, Finding, Grant, Held, Resource, Scan
from hardpoint.api.provider import Provider
from hardpoint.linux.host import Host
from hardpoint.linux.pci import pci_functions
from hardpoint.linux.quantity import format_binary
from hardpoint.providers.nitro import pools
from hardpoint.providers.nitro.pools import DEVICE, POOL, cpu_pool, threads_per_core

SLOTS = "aws.ec2.nitro/nitro_enclaves"
CPUS = "aws.ec2.nitro/nitro_enclaves_cpus"

_SUBJECT = "Nitro Enclaves"
_SLOT_CLASS = "nitro-enclaves.dra.hardpoint"
_THREADS = "nitro.threadsPerCore"  # a trait
# By device ID. EC2 allows four enclaves to an instance. Start scripts often have 16 written in.
_CIDS = {f"nitro_enclaves_{number}": str(1000 + number) for number in range(4)}
_ALLOCATOR = "nitro-enclaves-allocator.service, by memory_mib in /etc/nitro_enclaves/allocator.yaml"
_RESERVE = "Without that service, run `hardpoint nitro reserve`, or set the chart's agent.nitroReserve."
_NO_PAGES = (
    "Add hugepages-1Gi or hugepages-2Mi to its limits. No Nitro node shows any: "
    "set memory_mib in /etc/nitro_enclaves/allocator.yaml, and restart the allocator and the kubelet."
)
_REALLOCATE = (
    "in /etc/nitro_enclaves/allocator.yaml, stop all enclaves and restart nitro-enclaves-allocator.service"
)
# Karpenter turns enclaves on only for a request of one of these, by its version.
_SWITCHES = ("eks.amazonaws.com/nip-slots", "eks.amazonaws.com/nitro-sandbox")
_NO_SWITCH = """\
WARNING: with this overlay, Karpenter launches instances that cannot run enclaves.
It turns them on only for pods that also ask for {} (1.14) or
{} (later), and this node offers neither. Before 1.14 it never does.
Offer one as in docs/enclaves.md#karpenter, or use a node group."""


class Nitro(Provider, frozen=True):
    declaration = Declaration(
        (
            ResourceName(SLOTS, classes={_SLOT_CLASS: ""}, pages_from=_ALLOCATOR),
            ResourceName(
                CPUS, setting="nitro.advertiseCpus: true", classes={"nitro-enclaves-cpus.dra.hardpoint": ""}
            ),
        )
    )

    gives_cids: ClassVar[bool] = True

    max_enclaves: Annotated[int, Meta(ge=1, le=4)] | Literal["auto"] = 4
    advertise_cpus: bool = False

    @classmethod
    def from_environment(cls, environ: Mapping[str, str], warnings: list[str]) -> Mapping[str, Any]:
        # As in AWS's plugin, a bad value never fails the start.
        settings: dict[str, Any] = {}
        if slots := environ.get("MAX_ENCLAVES_PER_NODE"):
            if re.fullmatch(r"\+?0*[1-4]", slots):
                settings["maxEnclaves"] = int(slots[-1])
            elif slots.lower() == "auto":
                settings["maxEnclaves"] = "auto"
            else:
                warnings.append(f"MAX_ENCLAVES_PER_NODE={slots!r} is ignored: write 1, 2, 3, 4 or auto")
        if cpus := environ.get("ENCLAVE_CPU_ADVERTISEMENT"):
            try:
                settings["advertiseCpus"] = boolean(cpus)
            except ValueError as error:
                warnings.append(f"ENCLAVE_CPU_ADVERTISEMENT={cpus!r} is ignored: {error}")
        return settings

    def scan(self, host: Host, held: Held) -> Scan:
        # Only stat: a probing NE_CREATE_VM would take a real slot, and fails when a healthy pool is busy.
        if problem := host.device_problem(DEVICE):
            missing = dict.fromkeys([SLOTS, CPUS] if self.advertise_cpus else [SLOTS], problem)
            expected = host.exists(DEVICE) or host.glob("/sys/bus/pci/drivers/nitro_enclaves/*:*")
            return Scan(warnings=[f"Nitro Enclaves: {problem}"] if expected else [], missing=missing)

        pool, problem = cpu_pool(host)
        grant, cores = Grant.of(DEVICE), len(pool) // threads_per_core(host)
        slots = [Device(id, grant) for id in self._slot_ids(cores, held)]
        pages = pools.reserved_bytes(host)
        # A fixed number of slots stay healthy without a pool, since a privileged pod may set one up itself.
        unusable = problem or ("" if pages else "no huge pages are reserved")
        environment = _cids if self.gives_cids else None
        resources = [
            Resource(SLOTS, slots, environment, ("nitro_enclaves.sock",), needs=pages, unusable=unusable)
        ]
        missing, withdrawn = {}, {}
        if self.max_enclaves == "auto":
            why = problem or f"the CPU pool has {_cores(cores)}"
            withdrawn = dict.fromkeys(sorted(_CIDS.keys() - {each.id for each in slots}), why)
            missing = {} if cores else {SLOTS: why}
        if not self.advertise_cpus:
            return Scan(resources, missing=missing, withdrawn=withdrawn)

        # The suffix is a counter, not a CPU's number.
        cpus = [Device(f"nitro_enclaves_cpus_{number}") for number in range(len(pool))]
        resources.append(Resource(CPUS, cpus, _cpu_count, replaces=("nitro_enclaves_cpus.sock",)))
        return Scan(
            resources,
            warnings=[f"Nitro Enclaves: {problem}"] if problem else [],
            missing=missing | ({CPUS: problem} if problem else {}),
            withdrawn=withdrawn,
        )

    def _slot_ids(self, cores: int, held: Held) -> list[str]:
        if self.max_enclaves != "auto":
            return list(_CIDS)[: self.max_enclaves]
        # A held slot stays, whatever its number, and counts against the cores.
        kept = [id for id in _CIDS if (SLOTS, id) in held]
        return sorted(kept + [id for id in _CIDS if id not in kept][: max(cores - len(kept), 0)])

    def checks(self, host: Host) -> Iterator[Finding]:
        if problem := host.device_problem(DEVICE):
            yield from _absence(host, problem)
            return
        pool, problem = cpu_pool(host)
        if problem:
            remedy = f"Set cpu_count {_REALLOCATE}. {_RESERVE}"
            if host.read(POOL) is None:
                remedy = "Mount the host's /sys under --host-root."
            yield Finding("failure", _SUBJECT, problem, remedy)
        else:
            yield from self._check_pool(host, pool)
        yield _check_huge_pages(host, pool)

    def host_traits(self, host: Host) -> Mapping[str, int]:
        return {_THREADS: threads_per_core(host)} if host.is_device(DEVICE) else {}

    def karpenter_note(self, resources: Collection[str]) -> str:
        if SLOTS not in resources:
            return ""
        if offered := [name for name in _SWITCHES if name in resources]:
            return f"Karpenter turns enclaves on only for pods that also ask for {' or '.join(offered)}."
        return _NO_SWITCH.format(*_SWITCHES)

    @classmethod
    def check_pod(cls, pod: Pod) -> Iterator[Finding]:
        # Huge pages may also be set for the pod as a whole.
        whole = (pod.manifest["spec"].get("resources") or {}).get("limits") or {}
        for container, limits in pod.limits.items():
            subject, claimed = f"container {container}", pod.claimed.get(container, {})
            asked = Counter(limits) + Counter(claimed)
            if CPUS in asked and SLOTS not in asked and claimed is not None:
                cause = f"has enclave CPUs but no slot, which is what brings {DEVICE}"
                remedy = f"Add `{SLOTS}: 1` to its limits."
                if CPUS in claimed:
                    remedy = f"Give it a request of the class {_SLOT_CLASS} too."
                yield Finding("failure", subject, cause, remedy)
            if SLOTS in asked and not _page_sizes([*asked, *(name for name in whole if whole[name] != "0")]):
                cause = "has an enclave slot but no huge pages, so nitro-cli fails with E35"
                sizes = _page_sizes(name for node in pod.nodes if SLOTS in node for name in node)
                remedy = f"Add the enclave's memory as {sizes} to its limits, with a cpu or memory limit."
                yield Finding("failure", subject, cause, remedy if sizes else _NO_PAGES)
            yield from _check_whole_cores(subject, asked.get(CPUS, 0), pod)

    def _check_pool(self, host: Host, pool: frozenset[int]) -> Iterator[Finding]:
        cores = len(pool) // threads_per_core(host)
        has = f"the CPU pool is {_listed(pool)}: {_cores(cores)}"
        if self.max_enclaves != "auto" and cores < self.max_enclaves and not self.advertise_cpus:
            yield Finding(
                "warning",
                _SUBJECT,
                f"{has} for {self.max_enclaves} slots, so a scheduled pod may be unable to start its enclave",
                f"Set nitro.maxEnclaves to auto, or set nitro.advertiseCpus and have pods ask for {CPUS}.",
            )
        else:
            yield Finding("ok", _SUBJECT, has)
        if self.advertise_cpus and (offline := pools.cpus_in(host, "offline")) != pool:
            yield Finding(
                "warning",
                _SUBJECT,
                f"the offline CPUs ({_listed(offline)}), which AWS's plugin counts, "
                f"are not the pool ({_listed(pool)})",
                f"Expect {len(pool)} of {CPUS} on this node: only the pool can run enclaves.",
            )


def _check_whole_cores(subject: str, cpus: int, pod: Pod) -> Iterator[Finding]:
    threads = {node: traits[_THREADS] for node, traits in pod.traits.items() if traits.get(_THREADS)}
    if uneven := sorted(node for node in threads if cpus % threads[node]):
        each, nodes = threads[uneven[0]], uneven[0] + (f" and {len(uneven) - 1} more" if uneven[1:] else "")
        cause = (
            f"asks for {cpus} of {CPUS}, but an enclave takes whole cores, which have {each} CPUs on {nodes}"
        )
        level: Literal["failure", "warning"] = "failure" if len(uneven) == len(threads) else "warning"
        yield Finding(level, subject, cause, f"Ask for {cpus + -cpus % each}.")
    elif cpus % 2 and not threads:
        cause = (
            f"asks for {cpus} of {CPUS}, but an enclave takes whole cores, which on most nodes have 2 CPUs"
        )
        yield Finding(
            "warning", subject, cause, f"Ask for {cpus + 1}, unless its nodes have one CPU to a core."
        )


def _cores(count: int) -> str:
    return f"{count} core{'s' * (count != 1)}"


def _page_sizes(resources: Iterable[str]) -> str:
    return " or ".join(sorted({name for name in resources if name.startswith("hugepages-")}))


def _absence(host: Host, problem: str) -> Iterator[Finding]:
    """Silent where nothing suggests that the node is meant to run enclaves."""
    if host.exists(DEVICE):
        remedy = f"Remove {DEVICE}, then run `modprobe -r nitro_enclaves && modprobe nitro_enclaves`."
        yield Finding("failure", _SUBJECT, problem, remedy)
    elif not any(function.device == 0xE4C1 for function in pci_functions(host, [0x1D0F])):
        if host.exists(POOL) or host.read("/sys/class/dmi/id/sys_vendor") == "Amazon EC2":
            yield Finding(
                "warning" if host.exists(POOL) else "ok",
                _SUBJECT,
                "off for this instance, which has no PCI device 1d0f:e4c1",
                "To run enclaves, launch the instance with EnclaveOptions enabled.",
            )
    elif host.exists(POOL):
        remedy = "Check that the agent sees the host's /dev, and look in `dmesg | grep nitro_enclaves`."
        yield Finding("failure", _SUBJECT, f"the driver is loaded, but {problem}", remedy)
    else:
        cause = "the instance has enclaves enabled, but the nitro_enclaves driver is not loaded"
        remedy = "Run `modprobe nitro_enclaves`, then restart nitro-enclaves-allocator.service."
        yield Finding("failure", _SUBJECT, cause, remedy)


def _check_huge_pages(host: Host, pool: frozenset[int]) -> Finding:
    """An enclave's memory must be on its CPUs' NUMA node."""
    home = pools.node_of(host, min(pool)) if pool else ""
    reserved = [each for each in pools.huge_pages(host) if each.total]
    listing = [f"{it.node} has {it.total} of {format_binary(it.size)} ({it.free} free)" for it in reserved]
    if sum(each.size * each.total for each in reserved if home in ("", each.node)) >= pools.LEAST_MEMORY:
        return Finding("ok", _SUBJECT, f"huge pages: {', '.join(listing)}")
    cause = "no huge pages are reserved"
    if listing:
        cause = f"an enclave needs 64Mi of huge pages on {home or 'one NUMA node'}, but {', '.join(listing)}"
    remedy = f"Raise memory_mib {_REALLOCATE}. {_RESERVE} Then restart the kubelet."
    return Finding("failure", _SUBJECT, cause, remedy)


def _listed(cpus: frozenset[int]) -> str:
    return ",".join(map(str, sorted(cpus))) or "none"


def _cids(devices: Sequence[Device]) -> Mapping[str, str]:
    """The first can always be passed to --enclave-cid as it is."""
    cids = [_CIDS[device.id] for device in devices]
    env = {"NITRO_ENCLAVES_CID": cids[0]} if cids else {}
    return env | {"NITRO_ENCLAVES_CIDS": ",".join(cids)} if len(cids) > 1 else env


def _cpu_count(devices: Sequence[Device]) -> Mapping[str, str]:
    return {"NITRO_ENCLAVES_CPUS": str(len(devices))}
