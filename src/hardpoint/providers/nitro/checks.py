"""Why a node cannot run enclaves, or a pod cannot start its own.

The chart's admission policy makes those checks of a pod that need no node, in the same words.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from hardpoint.api.declaration import SECCOMP_DEFAULT_TRAIT, SECCOMP_DIRECTORY, Pod
from hardpoint.api.model import Finding
from hardpoint.linux.host import Host
from hardpoint.linux.pci import pci_functions
from hardpoint.linux.quantity import format_binary, parse_quantity
from hardpoint.providers.nitro import driver
from hardpoint.providers.nitro.driver import DEVICE, POOL

SLOTS = "aws.ec2.nitro/nitro_enclaves"
CPUS = "aws.ec2.nitro/nitro_enclaves_cpus"
SLOT_CLASS = "nitro-enclaves.dra.hardpoint"
THREADS_TRAIT = "nitro.threadsPerCore"
SECCOMP_PROFILE = "nitro-enclaves.json"

_SUBJECT = "Nitro Enclaves"
_PCI_VENDOR, _PCI_DEVICE = 0x1D0F, 0xE4C1
_IN_ALLOCATOR = (
    "in /etc/nitro_enclaves/allocator.yaml, stop all enclaves and restart nitro-enclaves-allocator.service"
)
_OR_RESERVE = "Without that service, run `hardpoint nitro reserve`, or set the chart's agent.nitroReserve."
_NO_NODE_HAS_PAGES = (
    "Add hugepages-1Gi or hugepages-2Mi to its limits. No Nitro node shows any: "
    "set memory_mib in /etc/nitro_enclaves/allocator.yaml, and restart the allocator and the kubelet."
)


def check_node(host: Host, fixed_slots: int, advertises_cpus: bool) -> Iterator[Finding]:
    """`fixed_slots` is 0 if the slots follow the pool."""
    absence = host.device_problem(DEVICE)
    if absence:
        yield from _explain_absence(host, absence)
        return
    pool = driver.cpu_pool(host)
    if not pool.problem:
        yield _check_cores(pool, 0 if advertises_cpus else fixed_slots)
        if advertises_cpus:
            yield from _check_offline_cpus(host, pool)
    elif host.read(POOL) is None:
        yield Finding("failure", _SUBJECT, pool.problem, "Mount the host's /sys under --host-root.")
    else:
        yield Finding("failure", _SUBJECT, pool.problem, f"Set cpu_count {_IN_ALLOCATOR}. {_OR_RESERVE}")
    yield _check_reserved_pages(host, pool)


def _explain_absence(host: Host, problem: str) -> Iterator[Finding]:
    """This is silent where nothing suggests that the node should run enclaves."""
    driver_is_loaded = host.exists(POOL)
    if host.exists(DEVICE):
        remedy = f"Remove {DEVICE}, then run `modprobe -r nitro_enclaves && modprobe nitro_enclaves`."
        yield Finding("failure", _SUBJECT, problem, remedy)
    elif not any(function.device == _PCI_DEVICE for function in pci_functions(host, [_PCI_VENDOR])):
        if driver_is_loaded or host.read("/sys/class/dmi/id/sys_vendor") == "Amazon EC2":
            cause = "off for this instance, which has no PCI device 1d0f:e4c1"
            remedy = "To run enclaves, launch the instance with EnclaveOptions enabled."
            yield Finding("warning" if driver_is_loaded else "ok", _SUBJECT, cause, remedy)
    elif driver_is_loaded:
        remedy = "Check that the agent sees the host's /dev, and look in `dmesg | grep nitro_enclaves`."
        yield Finding("failure", _SUBJECT, f"the driver is loaded, but {problem}", remedy)
    else:
        cause = "the instance has enclaves enabled, but the nitro_enclaves driver is not loaded"
        remedy = "Run `modprobe nitro_enclaves`, then restart nitro-enclaves-allocator.service."
        yield Finding("failure", _SUBJECT, cause, remedy)


def _check_cores(pool: driver.CpuPool, slots: int) -> Finding:
    summary = f"the CPU pool is {_each_cpu(pool.cpus)}: {pool.cores_in_words}"
    if pool.cores >= slots:
        return Finding("ok", _SUBJECT, summary)
    cause = f"{summary} for {slots} slots, so a scheduled pod may be unable to start its enclave"
    remedy = f"Set nitro.maxEnclaves to auto, or set nitro.advertiseCpus and have pods ask for {CPUS}."
    return Finding("warning", _SUBJECT, cause, remedy)


def _check_offline_cpus(host: Host, pool: driver.CpuPool) -> Iterator[Finding]:
    offline = driver.cpus_in(host, "offline")
    if offline != pool.cpus:
        cause = (
            f"the offline CPUs ({_each_cpu(offline)}), which AWS's plugin counts, "
            f"are not the pool ({_each_cpu(pool.cpus)})"
        )
        remedy = f"Expect {len(pool.cpus)} of {CPUS} on this node: only the pool can run enclaves."
        yield Finding("warning", _SUBJECT, cause, remedy)


def _check_reserved_pages(host: Host, pool: driver.CpuPool) -> Finding:
    """An enclave's memory must be on its CPUs' NUMA node."""
    pool_node = driver.numa_node_of(host, pool.cpus)
    reserved = [pages for pages in driver.huge_pages(host) if pages.total]
    usable = [pages for pages in reserved if pages.node == pool_node] if pool_node else reserved
    summary = ", ".join(
        f"{pages.node} has {pages.total} of {format_binary(pages.size)} ({pages.free} free)"
        for pages in reserved
    )
    if sum(pages.total_bytes for pages in usable) >= driver.MIN_ENCLAVE_MEMORY:
        return Finding("ok", _SUBJECT, f"huge pages: {summary}")
    cause = "no huge pages are reserved"
    if reserved:
        cause = f"an enclave needs 64Mi of huge pages on {pool_node or 'one NUMA node'}, but {summary}"
    remedy = f"Raise memory_mib {_IN_ALLOCATOR}. {_OR_RESERVE} Then restart the kubelet."
    return Finding("failure", _SUBJECT, cause, remedy)


def _each_cpu(cpus: frozenset[int]) -> str:
    return ",".join(map(str, sorted(cpus))) or "none"


def check_pod(pod: Pod) -> Iterator[Finding]:
    for container, limits in pod.limits.items():
        subject = f"container {container}"
        claimed = pod.claimed.get(container, {})
        asked = Counter(limits) + Counter(claimed)
        if SLOTS in asked:
            yield from _check_page_limits(subject, asked, pod)
            yield from _check_seccomp(subject, container, pod)
        if CPUS in asked:
            yield from _check_whole_cores(subject, asked[CPUS], pod)
        if claimed is not None:  # Otherwise its claims may bring what its limits lack.
            yield from _check_slot_and_cpus(subject, asked, claimed, pod)


def _check_page_limits(subject: str, asked: Mapping[str, int], pod: Pod) -> Iterator[Finding]:
    pages = _pod_level_pages(pod) | {name: asked[name] for name in _page_sizes(asked)}
    offered = _page_sizes(name for resources in pod.nodes if SLOTS in resources for name in resources)
    small_pages = pages.get("hugepages-2Mi", 0) // driver.SMALL_PAGE
    if not pages:
        cause = "has an enclave slot but no huge pages, so nitro-cli fails with E35"
        remedy = (
            f"Add the enclave's memory as {' or '.join(offered)} to its limits, with a cpu or memory limit."
        )
        yield Finding("failure", subject, cause, remedy if offered else _NO_NODE_HAS_PAGES)
    elif offered and pages.keys().isdisjoint(offered):
        cause = f"asks for {' and '.join(pages)}, but the Nitro nodes have only {' and '.join(offered)}"
        yield Finding("failure", subject, cause, f"Ask for the enclave's memory as {' or '.join(offered)}.")
    elif sum(pages.values()) < driver.MIN_ENCLAVE_MEMORY:
        cause = f"has {format_binary(sum(pages.values()))} of huge pages, but an enclave needs 64Mi"
        yield Finding("failure", subject, cause, "Ask for 64Mi or more, and four times the enclave's image.")
    elif small_pages > driver.MAX_ENCLAVE_PAGES * asked[SLOTS]:
        cause = f"has {small_pages:,} pages of 2Mi, but an enclave takes {driver.MAX_ENCLAVE_PAGES:,} at most"
        yield Finding("warning", subject, cause, "For an enclave of more than 8Gi, ask for hugepages-1Gi.")


def _pod_level_pages(pod: Pod) -> dict[str, int]:
    """Huge pages may also be set for the pod as a whole."""
    resources: Mapping[str, Any] = pod.manifest["spec"].get("resources") or {}
    limits = resources.get("limits") or {}
    amounts = {name: int(parse_quantity(str(limits[name]))) for name in _page_sizes(limits)}
    return {name: amount for name, amount in amounts.items() if amount}


def _page_sizes(resources: Iterable[str]) -> list[str]:
    return sorted({name for name in resources if name.startswith("hugepages-")})


def _check_seccomp(subject: str, container: str, pod: Pod) -> Iterator[Finding]:
    spec = pod.manifest["spec"]
    containers = [*(spec.get("initContainers") or ()), *spec["containers"]]
    context = next(
        fields.get("securityContext") or {} for fields in containers if fields["name"] == container
    )
    if context.get("privileged"):  # The runtime applies no profile to it.
        return
    own_profile = context.get("seccompProfile")
    profile = own_profile or (spec.get("securityContext") or {}).get("seccompProfile")
    strict_nodes = sorted(node for node, traits in pod.traits.items() if traits.get(SECCOMP_DEFAULT_TRAIT))
    if profile and profile["type"] == "RuntimeDefault":
        origin = ""
    elif not profile and strict_nodes:
        origin = f", by the kubelet's seccompDefault on {_first_and_count(strict_nodes)}"
    else:
        return
    cause = f"has the seccomp profile RuntimeDefault{origin}, which blocks the vsock that nitro-cli needs"
    line = f"seccompProfile: {{type: Localhost, localhostProfile: {SECCOMP_DIRECTORY}/{SECCOMP_PROFILE}}}"
    owner = "the container's" if own_profile else "the pod's"
    yield Finding("warning", subject, cause, f"In {owner} securityContext, set `{line}`.")


def _check_whole_cores(subject: str, cpus: int, pod: Pod) -> Iterator[Finding]:
    mismatch = f"asks for {cpus} of {CPUS}, but an enclave takes whole cores"
    threads_by_node = {
        node: traits[THREADS_TRAIT] for node, traits in pod.traits.items() if traits.get(THREADS_TRAIT)
    }
    unfit = sorted(node for node, threads in threads_by_node.items() if cpus % threads)
    if unfit:
        threads = threads_by_node[unfit[0]]
        cause = f"{mismatch}, which have {threads} CPUs on {_first_and_count(unfit)}"
        remedy = f"Ask for {cpus + threads - cpus % threads}."
        fits_nowhere = len(unfit) == len(threads_by_node)
        yield Finding("failure" if fits_nowhere else "warning", subject, cause, remedy)
    elif cpus % 2 and not threads_by_node:
        remedy = f"Ask for {cpus + 1}, unless its nodes have one CPU to a core."
        yield Finding("warning", subject, f"{mismatch}, which on most nodes have 2 CPUs", remedy)


def _check_slot_and_cpus(
    subject: str, asked: Mapping[str, int], claimed: Mapping[str, int], pod: Pod
) -> Iterator[Finding]:
    if CPUS in asked and SLOTS not in asked:
        cause = f"has enclave CPUs but no slot, which is what brings {DEVICE}"
        remedy = f"Add `{SLOTS}: 1` to its limits."
        if CPUS in claimed:
            remedy = f"Give it a request of the class {SLOT_CLASS} too."
        yield Finding("failure", subject, cause, remedy)
    elif SLOTS in asked and CPUS not in asked and any(CPUS in resources for resources in pod.nodes):
        cause = (
            "has an enclave slot but no enclave CPUs, so other pods may be promised the cores that it takes"
        )
        yield Finding("warning", subject, cause, f"Ask for its enclave's CPUs too, as in `{CPUS}: 2`.")


def _first_and_count(nodes: Sequence[str]) -> str:
    return nodes[0] if len(nodes) == 1 else f"{nodes[0]} and {len(nodes) - 1} more"
