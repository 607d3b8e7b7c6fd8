"""Which devices the kubelet should pick, when it asks."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from hardpoint.api.model import Device, Hardware, natural_order

HostPaths = tuple[str, ...]  # replicas of one physical device grant the same host paths


def prefer(
    devices: Mapping[str, Device], available: Sequence[str], required: Sequence[str], size: int
) -> list[str]:
    """Spread replicas: first over hardware that this container lacks, then over the least used."""
    chosen = list(dict.fromkeys(required))
    # Not by all the devices: a holder's ID that has left the config is listed with no hardware.
    if all(_is_function(devices[id]) for id in devices.keys() & {*available, *chosen}):
        return _functions(devices, available, chosen, size)
    free: dict[HostPaths, list[str]] = defaultdict(list)
    for id in sorted(set(available) - set(chosen), key=natural_order, reverse=True):
        if id in devices:
            free[devices[id].grant.host_paths].append(id)
    replicas = Counter(device.grant.host_paths for device in devices.values())
    taken = Counter(devices[id].grant.host_paths for id in chosen if id in devices)
    placed = {path: source for id in chosen if id in devices for path, source in _placements(devices[id])}

    queue = [(taken[each], replicas[each] - len(ids), each) for each, ids in free.items()]
    heapq.heapify(queue)
    while queue and len(chosen) < size:
        times, in_use, hardware = heapq.heappop(queue)
        device = devices[free[hardware].pop()]
        # Two units with one fixed container path would fail in Allocate.
        if any(placed.get(path, source) != source for path, source in _placements(device)):
            continue
        placed.update(_placements(device))
        chosen.append(device.id)
        if free[hardware]:
            heapq.heappush(queue, (times + 1, in_use + 1, hardware))
    return chosen


def _is_function(device: Device) -> bool:
    return device.exclusive and any(each.kind == "pci" for each in device.hardware or ())


def _functions(
    devices: Mapping[str, Device], available: Sequence[str], chosen: list[str], size: int
) -> list[str]:
    """As few NUMA nodes as can be, and there as few IOMMU groups: the rest of a group is withheld."""
    free: dict[int | None, dict[Hardware, list[str]]] = defaultdict(lambda: defaultdict(list))
    for id in sorted((devices.keys() & available) - set(chosen), key=natural_order):
        free[devices[id].numa_node][_unit(devices[id])].append(id)
    begun = [devices[id] for id in chosen if id in devices]
    nodes, units = {each.numa_node for each in begun}, set(map(_unit, begun))

    def misfit(have: int) -> tuple[bool, int]:
        """The smallest that is enough comes first, or else the largest."""
        return have < size - len(chosen), abs(have - size + len(chosen))

    while free and len(chosen) < size:
        here = free.pop(min(free, key=lambda it: (it not in nodes, misfit(sum(map(len, free[it].values()))))))
        while here and len(chosen) < size:
            # A larger group than is needed would waste its other functions.
            wanted = size - len(chosen)
            best = min(here, key=lambda it: (it not in units, len(here[it]) > wanted, misfit(len(here[it]))))
            chosen += here.pop(best)[:wanted]
    return chosen


def _unit(device: Device) -> Hardware:
    """The same for functions that go to one pod together: a group comes last in their hardware."""
    return (device.hardware or ())[-1]


def _placements(device: Device) -> list[tuple[str, str]]:
    nodes = [(node.target, node.host_path) for node in device.grant.nodes if not node.series]
    return nodes + [(mount.target, mount.host_path) for mount in device.grant.mounts]
