"""Which devices the kubelet should pick, when it asks."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterable, Mapping, Sequence

from hardpoint.api.identity import function_of
from hardpoint.api.model import Device, Hardware
from hardpoint.core.snapshot import Offer

HostPaths = tuple[str, ...]  # The replicas of one physical device grant the same host paths.
Groups = dict[Hardware, list[str]]  # The IDs of the free functions in each IOMMU group.


def prefer(
    offer: Offer,
    available: Iterable[str],
    required: Sequence[str],
    size: int,
    beside: Collection[Hardware] = (),
    lent: Container[str] = (),
) -> list[str]:
    """Up to `size` IDs, beginning with the required ones.

    `beside` is what the container has just been given of other resources. `lent` are the IDs of devices that
    have not been taken back from their last pods.
    """
    devices, required = offer.devices, list(dict.fromkeys(required))
    begun = [devices[device_id] for device_id in required if device_id in devices]
    free_ids = set(available).difference(required, offer.statuses)
    wanted = size - len(required)
    first = next((device for device in devices.values() if device.id in free_ids), None)
    if first is None or not (_is_function(first) or "bondCard" in first.attributes):
        return required + _spread_replicas(begun, free_ids, wanted, offer)
    free = [device for device in devices.values() if device.id in free_ids]
    if all("bondCard" in device.attributes for device in free):
        return required + _spread_bond(begun, free, wanted)
    # The other devices do not count, since a holder's ID that has left the config is listed with no hardware.
    if all(_is_function(device) for device in (*begun, *free)):
        # The kubelet frees a function when its pod ends, which can be long before its interface is back.
        away = {device.id for device in free if device.id in lent or _is_away(device)}
        # A card's other functions are of no use to any other pod, and another card's would withhold that.
        companions = [device for device in free if _group_of(device) in beside]
        chosen = [device.id for device in companions[: max(wanted, 0)]]
        begun += companions
        for is_away in (False, True):
            rest = [device for device in free if (device.id in away) == is_away and device.id not in chosen]
            chosen += _pack_functions(begun, rest, wanted - len(chosen))
        return required + chosen
    return required + _spread_replicas(begun, free_ids, wanted, offer)


def _spread_bond(begun: Sequence[Device], free: Sequence[Device], wanted: int) -> list[str]:
    """A bond is there to outlast a failure, so its members are of different cards, or at least ports."""
    members, rest = list(begun), list(free)

    def shared(device: Device) -> list[int]:
        return [
            sum(member.attributes.get(key) == device.attributes[key] for member in members)
            for key in ("bondCard", "bondPort")
        ]

    for _ in range(min(wanted, len(rest))):
        members.append(min(rest, key=shared))
        rest.remove(members[-1])
    return [member.id for member in members[len(begun) :]]


def _spread_replicas(begun: Sequence[Device], free: Container[str], wanted: int, offer: Offer) -> list[str]:
    """Hardware that this container lacks comes first, and then the hardware that is least used."""
    in_container = Counter(device.grant.host_paths for device in begun)
    placed = {target: source for device in begun for target, source in _placements(device)}
    queue: list[tuple[int, int, HostPaths, list[Device]]] = []
    chosen: list[str] = []

    def take_best() -> None:
        times_chosen, in_use, paths, (device, *spare) = heapq.heappop(queue)
        # Two units with one fixed container path would fail in Allocate.
        if any(placed.get(target, source) != source for target, source in _placements(device)):
            return
        placed.update(_placements(device))
        chosen.append(device.id)
        if spare:
            heapq.heappush(queue, (times_chosen + 1, in_use + 1, paths, spare))

    for paths, replicas in offer.replicas.items():
        if len(chosen) >= wanted:
            break
        spare = [device for device in replicas if device.id in free]
        if spare:
            heapq.heappush(queue, (in_container[paths], len(replicas) - len(spare), paths, spare))
        # Nothing further on can beat unused hardware, so a long list is seldom read to its end.
        if len(spare) == len(replicas) and not in_container[paths]:
            take_best()
    while queue and len(chosen) < wanted:
        take_best()
    return chosen


def _placements(device: Device) -> list[tuple[str, str]]:
    """Each of its fixed paths in a container, with the host path behind it."""
    nodes = [(node.target, node.host_path) for node in device.grant.nodes if not node.series]
    mounts = [(mount.target, mount.host_path) for mount in device.grant.mounts]
    return nodes + mounts


def _is_function(device: Device) -> bool:
    return device.exclusive and bool(function_of(device.hardware))


def _is_away(device: Device) -> bool:
    """Whether a function lacks the interface that Multus would move."""
    return not device.attributes.get("interface") and "iommuGroup" not in device.attributes


def _pack_functions(begun: Sequence[Device], free: Sequence[Device], wanted: int) -> list[str]:
    """As few NUMA nodes as can be, and there as few IOMMU groups, since the rest of a group is withheld."""
    nodes: dict[int | None, Groups] = defaultdict(lambda: defaultdict(list))
    for device in free:
        nodes[device.numa_node][_group_of(device)].append(device.id)
    begun_nodes = {device.numa_node for device in begun}
    begun_groups = {_group_of(device) for device in begun}

    chosen: list[str] = []
    while nodes and len(chosen) < wanted:
        groups = nodes.pop(_best_node(nodes, begun_nodes, wanted - len(chosen)))
        while groups and len(chosen) < wanted:
            short = wanted - len(chosen)
            chosen += groups.pop(_best_group(groups, begun_groups, short))[:short]
    return chosen


def _best_node(nodes: Mapping[int | None, Groups], begun: Container[int | None], wanted: int) -> int | None:
    def rank(node: int | None) -> tuple[bool, bool, int]:
        """The smallest node that has enough comes first, or else the largest."""
        count = sum(len(ids) for ids in nodes[node].values())
        return node not in begun, count < wanted, abs(count - wanted)

    return min(nodes, key=rank)


def _best_group(groups: Groups, begun: Container[Hardware], wanted: int) -> Hardware:
    def rank(group: Hardware) -> tuple[bool, bool, int]:
        """A larger group than is needed would waste its other functions."""
        count = len(groups[group])
        return group not in begun, count > wanted, abs(count - wanted)

    return min(groups, key=rank)


def _group_of(device: Device) -> Hardware:
    """Functions that go to one pod together have the same, since a group comes last in their hardware."""
    return (device.hardware or ())[-1]
