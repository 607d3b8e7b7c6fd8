"""Who holds what, and what is left. These structs are the JSON of `hardpoint status`.

There are two sources. An agent's report has the kubelet's own record, with IDs and reasons. The API server
has what the scheduler counts. `on_node` uses the first alone, and `in_cluster` adds it to the second.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct

from hardpoint.agent.report import Report, Served
from hardpoint.api.conditions import Kind
from hardpoint.api.model import Api, dra_device_name, natural_order
from hardpoint.cli.cluster.fleet import Fleet
from hardpoint.cli.cluster.objects import (
    Object,
    allocated,
    amounts,
    attribute,
    dig,
    holding_containers,
    is_extended,
    limits,
    name_of,
    namespace_of,
    requested,
    sliced_devices,
)
from hardpoint.core.names import abridged, some, unnamed
from hardpoint.linux.quantity import format_binary

_HOLDERS_SHOWN = 8


class Holder(Struct, frozen=True, order=True, rename="camel"):
    namespace: str
    pod: str  # This is empty for a claim that no pod uses, or a device that is on its way back.
    container: str
    claim: str
    count: int
    devices: list[str]  # This is empty if only the API server could be asked.
    host_paths: list[str]
    stale: str = ""  # Why its container has a dead device file.
    addresses: list[str] = []  # Those that its ports were given.

    @property
    def name(self) -> str:
        if self.pod:
            return f"{self.namespace}/{self.pod}"
        return f"claim {self.namespace}/{self.claim}" if self.claim else "no pod"


class Problem(Struct, frozen=True):
    reason: str
    devices: list[str]
    condition: Kind


class NamedDevice(Struct, frozen=True):
    """A device as people know it, with those of its replicas that are in the same condition."""

    name: str
    ids: list[str]
    condition: Kind = Kind.HEALTHY
    reason: str = ""


class Usage(Struct, frozen=True, dict=True):
    """One resource on one node. `free` and `held` are None if the holders are unknown."""

    name: str
    api: str  # "device-plugin", "dra", or "node" for a mere figure on the Node.
    total: int
    free: int | None
    held: int | None
    unhealthy: int
    holders: list[Holder] = []
    problems: list[Problem] = []
    devices: list[NamedDevice] = []
    missing: str = ""  # What the node lacks of what it has had or is expected to have, in words.

    @cached_property
    def by_id(self) -> dict[str, NamedDevice]:
        return {id: device for device in self.devices for id in device.ids}

    def names(self, ids: Iterable[str]) -> str:
        return some(self.by_id[id].name if id in self.by_id else unnamed(id) for id in ids)

    @property
    def set_aside(self) -> int:
        """How many cannot be given out, though nothing is wrong with them."""
        return sum(len(problem.devices) for problem in self.problems if not problem.condition.is_fault)

    def amount(self, number: int) -> str:
        return format_binary(number) if self.api == "node" else str(number)

    @property
    def holder_names(self) -> str:
        names = list(dict.fromkeys(holder.name for holder in self.holders))
        return ", ".join(names) if len(names) <= _HOLDERS_SHOWN else abridged(names)


ClusterUsage = Mapping[str, Mapping[str, Usage]]  # By node, then by resource.


class _Who(NamedTuple):
    namespace: str
    pod: str
    container: str = ""
    claim: str = ""


def offered(usage: ClusterUsage) -> set[str]:
    """The resources of which some node has any."""
    return {name for resources in usage.values() for name, resource in resources.items() if resource.total}


def on_node(report: Report) -> dict[str, Usage]:
    resources = dict.fromkeys(report.shortfalls, Served()) | report.resources
    return {name: _from_report(name, served, report) for name, served in sorted(resources.items())}


def _from_report(name: str, served: Served, report: Report) -> Usage:
    held = {hold.id for hold in report.holds if hold.resource == name}
    free = served.healthy if served.shared else served.healthy - held
    problems = [Problem(reason, ids, kind) for (kind, reason), ids in served.problems.items()]
    return Usage(
        name,
        served.api,
        total=sum(len(replicas.ids) for replicas in served.replicas),
        free=len(free) if report.holds_known else None,
        held=len(held) if report.holds_known else None,
        unhealthy=sum(len(problem.devices) for problem in problems if problem.condition.is_fault),
        holders=_reported_holders(name, report),
        problems=problems,
        devices=_reported_devices(served),
        missing=str(report.shortfalls.get(name, "")),
    )


def _reported_devices(served: Served) -> list[NamedDevice]:
    devices = []
    for replicas in served.replicas:
        condition = replicas.kind if replicas.problem else Kind.HEALTHY
        devices.append(NamedDevice(replicas.name, replicas.ids, condition, replicas.problem))
    return sorted(devices, key=lambda device: natural_order(device.name.partition(",")[0]))


def _reported_holders(resource: str, report: Report) -> list[Holder]:
    holds = [hold for hold in report.holds if hold.resource == resource]
    # The agent's own records repeat what the kubelet says, with less detail.
    in_containers = {hold.id for hold in holds if hold.container}
    grouped = defaultdict(list)
    for hold in holds:
        if hold.container or hold.id not in in_containers:
            grouped[_Who(hold.namespace, hold.pod, hold.container, hold.claim)].append(hold.id)
    return sorted(_holder(who, len(ids), ids, resource, report) for who, ids in grouped.items())


def _holder(who: _Who, count: int, ids: list[str], resource: str, report: Report) -> Holder:
    held = set(ids)
    paths: set[str] = set()
    for replicas in report.resources.get(resource, Served()).replicas:
        if not held.isdisjoint(replicas.ids):
            paths.update(replicas.files)
    stale = _why_stale(who, held, resource, report)
    ordered = sorted(ids, key=natural_order)
    addresses = [address for id in ordered for address in report.addresses.get(id, ())]
    return Holder(*who, count, ordered, sorted(paths), stale, addresses)


def _why_stale(who: _Who, ids: set[str], resource: str, report: Report) -> str:
    for fault in report.stale:
        hold = fault.holder
        same_device = hold.resource == resource and hold.id in ids
        same_pod = (hold.namespace, hold.pod) == (who.namespace, who.pod)
        if same_device and same_pod and who.container in ("", hold.container):
            return fault.message
    return ""


def in_cluster(fleet: Fleet) -> dict[str, dict[str, Usage]]:
    """By node and resource, as the scheduler counts, with IDs and reasons where the agent gave them."""
    pods_by_node = defaultdict(list)
    for pod in fleet.pods or ():
        pods_by_node[pod["spec"].get("nodeName")].append(pod)
    allocations_by_node = defaultdict(list)
    for claim in fleet.claims or ():
        for result in allocated(claim):
            allocations_by_node[result["pool"]].append((claim, result["device"]))
    figures = {name for name, resource in fleet.declared.items() if resource.memory_of}

    usage = {}
    for name, node in sorted(fleet.nodes.items()):
        counter = _NodeCounter(fleet.reports.get(name, Report()), figures)
        pods = None if fleet.pods is None else pods_by_node[name]
        allocations = None if fleet.claims is None else allocations_by_node[name]
        resources = counter.reported | counter.by_limits(node, pods)
        resources |= counter.by_claims(fleet.slices_by_node[name], allocations)
        usage[name] = dict(sorted(resources.items()))
    return usage


class _NodeCounter:
    """Counts one node's resources from the API server's objects. None stands for those it may not read."""

    def __init__(self, report: Report, figures: set[str]) -> None:
        self._report = report
        self._figures = figures | report.capacity.keys()
        self.reported = on_node(report)

    def by_limits(self, node: Object, pods: list[Object] | None) -> dict[str, Usage]:
        allocatable = amounts(dig(node, "status", "allocatable"))
        capacity = dict.fromkeys(self.reported, 0) | amounts(dig(node, "status", "capacity"))
        requests = [(pod, requested(pod)) for pod in pods or ()]
        found = {}
        for name, total in capacity.items():
            reported = self.reported.get(name)
            users = [pod for pod, asked in requests if name in asked]
            if reported and reported.api == "dra":
                continue
            if not (total or users or reported):
                continue  # The kubelet leaves a 0 behind for ever.
            usable = allocatable.get(name, 0)
            held = sum(asked[name] for _, asked in requests)
            found[name] = Usage(
                name,
                "node" if self._is_figure(name) else "device-plugin",
                total,
                free=None if pods is None else max(usable - held, 0),
                held=None if pods is None else held + len(self._held_through("dra", name)),
                unhealthy=self._unhealthy(name, total, usable),
                holders=self._limit_holders(name, None if pods is None else users),
                problems=reported.problems if reported else [],
                devices=reported.devices if reported else [],
                missing=reported.missing if reported else "",
            )
        return found

    def _held_through(self, api: Api, name: str) -> set[str]:
        """After a change of API, only the agent knows of the IDs that pods have through the other one."""
        return {hold.id for hold in self._report.holds if (hold.resource, hold.api) == (name, api)}

    def _is_figure(self, name: str) -> bool:
        return name in self._figures or not is_extended(name)

    def _unhealthy(self, name: str, total: int, usable: int) -> int:
        unusable = max(total - usable, 0)
        reported = self.reported.get(name)
        if reported:
            # A held device that is unhealthy may be allocatable, so that it blocks no free one.
            return max(unusable - reported.set_aside, min(reported.unhealthy, total))
        agent_answered = bool(self._report.kubelet.plugin_socket)
        if agent_answered and not usable and not self._is_figure(name):
            return 0  # The resource is withdrawn, and the kubelet lists it for five minutes more.
        return unusable

    def _limit_holders(self, name: str, pods: list[Object] | None) -> list[Holder]:
        reported = _reported_holders(name, self._report)
        if pods is None:
            return reported
        ids = {_Who(holder.namespace, holder.pod, holder.container): holder.devices for holder in reported}
        # After a change of API, pods keep what they got through the other one.
        holders = [holder for holder in reported if holder.claim]
        for pod in pods:
            for container in holding_containers(pod, name):
                who = _Who(namespace_of(pod), name_of(pod), container["name"])
                holders.append(_holder(who, limits(container)[name], ids.get(who, []), name, self._report))
        return sorted(holders)

    def by_claims(
        self, slices: list[Object], allocations: list[tuple[Object, str]] | None
    ) -> dict[str, Usage]:
        """`allocations` has each claim with the name of one of its devices."""
        published = sliced_devices(slices)
        names = published.keys() | {name for name, usage in self.reported.items() if usage.api == "dra"}
        return {name: self._claimed(name, published.get(name, []), allocations) for name in names}

    def _claimed(
        self, name: str, devices: list[Object], allocations: list[tuple[Object, str]] | None
    ) -> Usage:
        reported = self.reported.get(name)
        # An unhealthy device is withdrawn from its slice, so only the agent can still name it.
        ids = {dra_device_name(name, id): id for id in reported.by_id} if reported else {}
        ids |= {device["name"]: attribute(device, "id") or device["name"] for device in devices}
        usable = {device["name"] for device in devices if not device.get("taints")}
        shared = {device["name"] for device in devices if device.get("allowMultipleAllocations")}
        ours = [(claim, device) for claim, device in allocations or () if device in ids]
        held = {device for _, device in ours}
        set_aside = reported.set_aside if reported else 0
        return Usage(
            name,
            "dra",
            total=len(ids),
            free=None if allocations is None else len(usable - (held - shared)),
            held=None if allocations is None else len(held) + len(self._held_through("device-plugin", name)),
            unhealthy=max(len(ids.keys() - usable) - set_aside, 0),
            holders=self._claim_holders(name, [(claim, ids[device]) for claim, device in ours]),
            problems=reported.problems if reported else [],
            devices=reported.devices if reported else _published_devices(devices),
            missing=reported.missing if reported else "",
        )

    def _claim_holders(self, name: str, allocations: list[tuple[Object, str]]) -> list[Holder]:
        grouped = defaultdict(list)
        for claim, id in allocations:
            for user in dig(claim, "status", "reservedFor") or [{"name": ""}]:
                grouped[_Who(namespace_of(claim), user["name"], claim=name_of(claim))].append(id)
        holders = [_holder(who, len(ids), ids, name, self._report) for who, ids in grouped.items()]
        # After a change of API, pods keep what they got through the other one.
        holders += [holder for holder in _reported_holders(name, self._report) if not holder.claim]
        return sorted(holders)


def _published_devices(devices: list[Object]) -> list[NamedDevice]:
    """What the slices alone tell of each device, when its agent cannot be asked."""
    grouped = defaultdict(list)
    for device in devices:
        id = attribute(device, "id") or device["name"]
        places = (attribute(device, key) for key in ("interface", "hostPath", "pciAddress"))
        name = next(filter(None, places), unnamed(id))
        taints = ", ".join(taint["key"] for taint in device.get("taints") or ())
        grouped[name, taints].append(id)
    return [
        NamedDevice(name, ids, Kind.CORDONED, f"tainted {taints}") if taints else NamedDevice(name, ids)
        for (name, taints), ids in sorted(grouped.items())
    ]
