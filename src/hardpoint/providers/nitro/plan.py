"""What `hardpoint nitro reserve` would change, or why it cannot. This module only reads.

The driver takes whole cores on one NUMA node, never CPU 0's, and an enclave's huge pages must be on that
node. A request is first fitted to the node that suits it best. If that changed it, it is refused, and the
fitted request is named as the nearest that is possible.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hardpoint._util.errors import HardpointError
from hardpoint.linux.cpulist import format_cpu_list
from hardpoint.linux.host import Host
from hardpoint.linux.quantity import format_binary
from hardpoint.providers.nitro import driver
from hardpoint.providers.nitro.driver import (
    LARGE_PAGE,
    MAX_ENCLAVE_PAGES,
    MIN_ENCLAVE_MEMORY,
    POOL,
    SMALL_PAGE,
    HugePages,
)

Cpus = int | frozenset[int]  # A request names how many, or exactly which.

_HEADROOM = 256 * 2**20  # This much free memory is left to the kernel and the kubelet.
_RECLAIMABLE = re.compile(r" (?:MemFree|Active\(file\)|Inactive\(file\)|SReclaimable): +(\d+) kB")


class Reservation(NamedTuple):
    old_pool: frozenset[int]
    cpus: Cpus
    changes_pool: bool
    old_pages: HugePages  # These are of the chosen size, on the chosen NUMA node.
    page_count: int

    @property
    def changes_pages(self) -> bool:
        """Pages are never taken away: they may be another program's, and the kubelet has counted them."""
        return self.old_pages.total < self.page_count


class _Room(NamedTuple):
    """The most that one NUMA node can give, in pages of one size."""

    pages: HugePages
    cpus: int
    memory: int


def make_plan(host: Host, cpus: Cpus, memory: int, page_size: int | None) -> Reservation:
    """Raises HardpointError, with the nearest request that is possible."""
    if host.read(POOL) is None:
        raise HardpointError(f"{POOL} does not exist: run `modprobe nitro_enclaves` on the node")
    pool = driver.cpu_pool(host).cpus
    pool_node = driver.numa_node_of(host, pool)
    keeps_cpus = cpus in (pool, len(pool))

    # Each enclave's descriptor holds a reference to the module.
    if pool and host.read_int(f"{driver.MODULE}/refcnt"):
        if not keeps_cpus:
            raise pool_in_use(pool)
        required_node = pool_node
    elif isinstance(cpus, frozenset):
        check_cpu_list(host, cpus)
        required_node = driver.numa_node_of(host, cpus)
    else:
        required_node = ""

    rooms = _rooms(host, pool, required_node)
    size, obstacles = _choose_page_size(rooms, memory, page_size)
    threads = driver.threads_per_core(host)
    count = cpus if isinstance(cpus, int) else len(cpus)
    room = _choose_room(rooms, size, _round_up(count, threads), memory, pool_node)

    fitted_count = min(_round_up(count, threads), room.cpus)
    cores = fitted_count // threads
    fitted_memory = min(_whole_pages(memory, size), room.memory, _most_for_enclaves(cores, size))
    obstacles += _cpu_obstacles(count, threads, room)
    obstacles += _memory_obstacles(memory, cores, room)
    if obstacles:
        nearest = as_flags(fitted_count if isinstance(cpus, int) else cpus, fitted_memory, size)
        raise HardpointError(f"not possible: {'; '.join(obstacles)}. The nearest is {nearest}")
    changes_pool = not keeps_cpus or room.pages.node != pool_node
    return Reservation(pool, cpus, changes_pool, room.pages, fitted_memory // size)


def as_flags(cpus: Cpus, memory: int, page_size: int) -> str:
    cpu_flag = f"--cpus {cpus}" if isinstance(cpus, int) else f"--cpu-pool {format_cpu_list(cpus)}"
    return f"{cpu_flag} --memory {format_binary(memory)} --page-size {format_binary(page_size)}"


def pool_in_use(pool: frozenset[int]) -> HardpointError:
    return HardpointError(
        f"enclaves use the CPU pool {format_cpu_list(pool)}, so it is left alone: stop them first"
    )


def choose_cpus(host: Host, plan: Reservation) -> frozenset[int] | None:
    """None if part of the pool has to go first: offline CPUs do not show which of them share a core."""
    pool = driver.cpu_pool(host).cpus
    if isinstance(plan.cpus, frozenset):
        splits_pool = pool & plan.cpus and pool - plan.cpus
        return None if splits_pool else plan.cpus
    chosen = _on_node(host, pool, plan.old_pages.node)
    for core in _free_cores(host, plan.old_pages.node):
        if len(chosen) < plan.cpus:
            chosen |= core
    return chosen if len(chosen) == plan.cpus else None


def check_cpu_list(host: Host, cpus: frozenset[int]) -> None:
    """Raise HardpointError for a list that the driver would refuse, as far as the online CPUs show."""
    available = driver.cpus_in(host, "online") | driver.cpu_pool(host).cpus
    first_core = driver.core_of(host, 0) | {0}
    if not cpus <= available:
        raise HardpointError(
            f"not possible: this node has no CPU {format_cpu_list(cpus - available)} online. "
            f"Choose from {format_cpu_list(available - first_core) or 'a larger instance'}"
        )
    if cpus & first_core:
        raise HardpointError(f"not possible: CPU 0's core ({format_cpu_list(first_core)}) must stay")
    node = driver.numa_node_of(host, cpus)
    elsewhere = cpus - _on_node(host, cpus, node)
    if elsewhere:
        lack = f"{node} lacks CPU {format_cpu_list(elsewhere)}"
        raise HardpointError(f"not possible: the pool must be on one NUMA node, and {lack}")
    whole_cores = cpus.union(*(driver.core_of(host, cpu) for cpu in cpus))
    if whole_cores != cpus:
        nearest = f"--cpu-pool {format_cpu_list(whole_cores)}"
        raise HardpointError(f"not possible: enclaves take whole cores. The nearest is {nearest}")
    threads = driver.threads_per_core(host)
    if len(cpus) % threads:
        raise HardpointError(f"not possible: enclaves take whole cores, which have {threads} CPUs here")


def _rooms(host: Host, pool: frozenset[int], required_node: str) -> list[_Room]:
    """One for each page size on each NUMA node that has a core to give."""
    usable = [pages for pages in driver.huge_pages(host) if pages.size % SMALL_PAGE == 0]
    if not usable:
        raise HardpointError(f"the kernel shows no huge pages of 2Mi or more under {driver.NODE_DIRECTORY}")
    rooms = []
    for pages in usable:
        cpus = _on_node(host, pool, pages.node).union(*_free_cores(host, pages.node))
        if cpus and required_node in ("", pages.node):
            spare_pages = _spare_memory(host, pages.node) // pages.size
            rooms.append(_Room(pages, len(cpus), (pages.total + spare_pages) * pages.size))
    if not rooms:
        raise HardpointError(
            "this node has no whole core but CPU 0's, which must stay: use a larger instance"
        )
    return rooms


def _choose_page_size(rooms: Sequence[_Room], memory: int, asked: int | None) -> tuple[int, list[str]]:
    """The size to use, and what stands in the way of the one that was asked for or preferred."""
    sizes = sorted({room.pages.size for room in rooms})
    wanted = asked or _default_page_size(rooms, memory, sizes)
    size = min(sizes, key=lambda other: abs(other - wanted))
    obstacles = []
    if size != wanted:
        obstacles.append(f"the kernel has only pages of {' and '.join(map(format_binary, sizes))}")
    if size > sizes[0] and not _rooms_for_an_enclave(rooms, size):
        obstacles.append(f"no page of {format_binary(size)} is free")
        size = sizes[0]
    return size, obstacles


def _default_page_size(rooms: Sequence[_Room], memory: int, sizes: Sequence[int]) -> int:
    """Pages that are reserved already come first, then pages that there is room for."""
    in_order = [sizes[0]]
    if LARGE_PAGE in sizes and _suits_large_pages(rooms, memory):
        in_order.insert(0, LARGE_PAGE)
    reserved = {room.pages.size for room in rooms if room.pages.total_bytes >= memory}
    possible = {room.pages.size for room in rooms if room.memory >= memory}
    return min(in_order, key=lambda size: (size not in reserved, size not in possible))


def _suits_large_pages(rooms: Sequence[_Room], memory: int) -> bool:
    if memory < LARGE_PAGE:
        return False
    are_reserved = any(room.pages.size == LARGE_PAGE and room.pages.total for room in rooms)
    return are_reserved or memory % LARGE_PAGE == 0 or memory > MAX_ENCLAVE_PAGES * SMALL_PAGE


def _rooms_for_an_enclave(rooms: Sequence[_Room], size: int) -> list[_Room]:
    return [room for room in rooms if room.pages.size == size and room.memory >= MIN_ENCLAVE_MEMORY]


def _choose_room(rooms: Sequence[_Room], size: int, cpus: int, memory: int, pool_node: str) -> _Room:
    candidates = _rooms_for_an_enclave(rooms, size)
    if not candidates:
        least = format_binary(_whole_pages(0, size))
        raise HardpointError(f"no NUMA node has the {least} free that an enclave needs")

    def rank(room: _Room) -> tuple[float, bool, int]:
        """Among those that fit, the pool's own comes first, so that a second run changes nothing."""
        share_of_cpus = min(room.cpus / cpus, 1)
        share_of_memory = min(room.memory / _whole_pages(memory, size), 1)
        return share_of_cpus * share_of_memory, room.pages.node == pool_node, room.pages.total

    return max(candidates, key=rank)


def _cpu_obstacles(count: int, threads: int, room: _Room) -> Iterator[str]:
    if count > room.cpus:
        yield f"{room.pages.node} has {room.cpus} CPUs to give, in whole cores other than CPU 0's"
    elif count % threads:
        yield f"enclaves take whole cores, which have {threads} CPUs here"


def _memory_obstacles(memory: int, cores: int, room: _Room) -> Iterator[str]:
    size = room.pages.size
    if memory > room.memory:
        yield f"{room.pages.node} has {format_binary(room.memory)} to give"
    elif memory > _most_for_enclaves(cores, size):
        yield f"an enclave takes at most {MAX_ENCLAVE_PAGES:,} pages, here of {format_binary(size)}"
    elif memory < MIN_ENCLAVE_MEMORY:
        yield f"an enclave needs {format_binary(MIN_ENCLAVE_MEMORY)}"
    elif memory % size and memory > room.pages.total_bytes:
        yield f"memory comes in pages of {format_binary(size)}"


def _most_for_enclaves(cores: int, size: int) -> int:
    """What as many enclaves as these cores can run could use together."""
    return min(cores, driver.MAX_ENCLAVES) * MAX_ENCLAVE_PAGES * size


def _whole_pages(memory: int, size: int) -> int:
    return _round_up(max(memory, MIN_ENCLAVE_MEMORY), size)


def _round_up(number: int, step: int) -> int:
    return (number + step - 1) // step * step


def _on_node(host: Host, cpus: frozenset[int], node: str) -> frozenset[int]:
    return frozenset(cpu for cpu in cpus if host.exists(f"{driver.CPU_DIRECTORY}/cpu{cpu}/{node}"))


def _free_cores(host: Host, node: str) -> list[frozenset[int]]:
    """The cores of this NUMA node that are wholly online, but for CPU 0's."""
    online = _on_node(host, driver.cpus_in(host, "online"), node)
    threads = driver.threads_per_core(host)
    cores = {driver.core_of(host, cpu) for cpu in online}
    return sorted((core for core in cores if len(core) == threads and 0 not in core), key=min)


def _spare_memory(host: Host, node: str) -> int:
    meminfo = host.read(f"{driver.NODE_DIRECTORY}/{node}/meminfo") or ""
    reclaimable = sum(int(kibibytes) * 1024 for kibibytes in _RECLAIMABLE.findall(meminfo))
    return max(reclaimable - _HEADROOM, 0)
