"""The Nitro Enclaves driver's files and limits, and the CPUs and huge pages that a node has set aside."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from hardpoint.linux.cpulist import parse_cpu_list
from hardpoint.linux.host import Host
from hardpoint.linux.quantity import format_binary

DEVICE = "/dev/nitro_enclaves"
VSOCK = "/dev/vsock"
MODULE = "/sys/module/nitro_enclaves"
POOL = f"{MODULE}/parameters/ne_cpus"
CPU_DIRECTORY = "/sys/devices/system/cpu"
NODE_DIRECTORY = "/sys/devices/system/node"

MAX_ENCLAVES = 4  # This is EC2's limit for an instance.
MIN_ENCLAVE_MEMORY = 64 * 2**20
# The hypervisor limits an enclave's memory regions, and nitro-cli makes a region of each page.
MAX_ENCLAVE_PAGES = 4096
SMALL_PAGE, LARGE_PAGE = 2 * 2**20, 2**30


class CpuPool(NamedTuple):
    """The CPUs that the driver has taken offline for enclaves."""

    cpus: frozenset[int] = frozenset()
    cores: int = 0
    problem: str = ""  # This says why there are none.

    @property
    def cores_in_words(self) -> str:
        return "1 core" if self.cores == 1 else f"{self.cores} cores"


class HugePages(NamedTuple):
    """The huge pages of one size on one NUMA node, such as node0."""

    node: str
    size: int
    total: int
    free: int
    directory: str

    @property
    def resource(self) -> str:
        return f"hugepages-{format_binary(self.size)}"

    @property
    def total_bytes(self) -> int:
        return self.total * self.size

    @property
    def count_file(self) -> str:
        return f"{self.directory}/nr_hugepages"


def cpu_pool(host: Host) -> CpuPool:
    text = host.read(POOL)
    if text is None:
        return CpuPool(problem=f"{POOL} does not exist: check that the agent sees the host's /sys")
    try:
        cpus = parse_cpu_list(text)
    except ValueError as error:
        return CpuPool(problem=f"{POOL}: {error}")
    if not cpus:
        return CpuPool(problem="the CPU pool is empty: start nitro-enclaves-allocator.service")
    return CpuPool(cpus, len(cpus) // threads_per_core(host))


def cpus_in(host: Host, name: str) -> frozenset[int]:
    """The CPU list in a file of the kernel's CPU directory, such as `online`."""
    try:
        return parse_cpu_list(host.read(f"{CPU_DIRECTORY}/{name}") or "")
    except ValueError:
        return frozenset()


def core_of(host: Host, cpu: int) -> frozenset[int]:
    """The CPUs that share its core. That is empty for an offline CPU, which shows no topology."""
    return cpus_in(host, f"cpu{cpu}/topology/thread_siblings_list")


def threads_per_core(host: Host) -> int:
    """The pool's CPUs are offline, so CPU 0 speaks for them."""
    return len(core_of(host, 0)) or 1


def numa_node_of(host: Host, cpus: frozenset[int]) -> str:
    """The NUMA node of the first of these CPUs, or empty if there is none."""
    links = host.glob(f"{CPU_DIRECTORY}/cpu{min(cpus)}/node[0-9]*") if cpus else []
    return links[0].rpartition("/")[2] if links else ""


def huge_pages(host: Host) -> Iterator[HugePages]:
    """Each size that the kernel has on each NUMA node, also where none is reserved."""
    for directory in host.glob(f"{NODE_DIRECTORY}/node*/hugepages/hugepages-*kB"):
        match = re.search(r"(?P<node>node\d+)/hugepages/hugepages-(?P<kibibytes>[1-9]\d*)kB", directory)
        if match:
            total = host.read_int(f"{directory}/nr_hugepages") or 0
            free = host.read_int(f"{directory}/free_hugepages") or 0
            yield HugePages(match["node"], int(match["kibibytes"]) * 1024, total, free, directory)


def reserved_bytes(host: Host) -> dict[str, int]:
    """The reserved memory, by the kubelet's name for each page size."""
    reserved: Counter[str] = Counter()
    for pages in huge_pages(host):
        if pages.total:
            reserved[pages.resource] += pages.total_bytes
    return dict(reserved)
