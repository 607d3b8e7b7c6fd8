"""Gathers the status of a node or a cluster, and narrows it to the part that was asked for."""

from collections.abc import Collection, Iterator

from msgspec import Struct
from msgspec.structs import replace

from hardpoint.agent.report import Report
from hardpoint.api.conditions import Kind
from hardpoint.cli.cluster.fleet import Fleet
from hardpoint.cli.cluster.objects import is_extended
from hardpoint.cli.cluster.usage import Usage, in_cluster, on_node
from hardpoint.cli.doctor.agent_pods import check_agent_pods
from hardpoint.cli.doctor.findings import across_nodes, closest, failures, faults, warning, with_names
from hardpoint.cli.doctor.local import check_registration
from hardpoint.cli.doctor.runtime import check_access
from hardpoint.cli.scope import Scope, report_here
from hardpoint.core.snapshot import WarningReason


class NodeStatus(Struct):
    name: str
    resources: list[Usage]


class Status(Struct):
    nodes: list[NodeStatus]
    warnings: list[str]


async def gather(scope: Scope) -> Status:
    """The status of the nodes that were named, or of all that can be seen from here."""
    if scope.on_node:
        return await _of_this_node(scope)
    async with scope.connect() as client:
        return status_of_fleet(await scope.read_fleet(client))


async def _of_this_node(scope: Scope) -> Status:
    report = await report_here(scope.config)
    warnings = []
    if not report.holds_known:
        reasons = [f"{fault.cause}. {fault.remedy}" for fault in faults(check_access(report))]
        warnings += reasons or ["the kubelet does not say who holds devices"]
    # The counts are of this command's own scan, so it says where the kubelet has others.
    for fault in faults(await check_registration(report, scope.options)):
        warnings.append(f"{fault.subject}: {fault.cause}. {with_names(fault, scope.node_name).remedy}")
    warnings += _cordon_warnings(report)
    return Status([NodeStatus(scope.node_name, list(on_node(report).values()))], warnings)


def status_of_fleet(fleet: Fleet) -> Status:
    nodes = []
    for node, resources in in_cluster(fleet).items():
        ours = [usage for usage in resources.values() if _is_ours(usage, fleet, node)]
        nodes.append(NodeStatus(node, ours))
    down = {node: failures(check_agent_pods(fleet, node)) for node in fleet.nodes}
    silent = {node: [warning("", why, "")] for node, why in fleet.silent.items() if not down[node]}
    warnings = list(fleet.gaps)
    warnings += [f"{finding.subject}: {finding.cause}" for finding in across_nodes(down)]
    warnings += [f"no IDs or reasons {finding.cause}" for finding in across_nodes(silent)]
    for node, report in sorted(fleet.reports.items()):
        warnings += [f"{node}: {text}" for text in _cordon_warnings(report)]
    return Status(nodes, warnings)


def _cordon_warnings(report: Report) -> list[str]:
    """These cordons are in no row, since they are not valid or their hardware is away."""
    return [warning.message for warning in report.warnings if warning.reason is WarningReason.CORDON]


def _is_ours(usage: Usage, fleet: Fleet, node: str) -> bool:
    """Without the agent's word, any extended resource may be a device file."""
    report = fleet.reports.get(node)
    if report is None or node in fleet.silent or usage.api == "dra" or usage.missing:
        return is_extended(usage.name)
    return usage.name in report.resources or usage.name in report.capacity or usage.name in fleet.declared


def narrow(status: Status, resources: Collection[str], namespace: str, trouble: bool) -> Status:
    """Leaves out devices and holders. The counts stay those of the whole resource."""
    if not (resources or namespace or trouble):
        return status
    nodes = []
    for node in status.nodes:
        kept = node.resources
        if resources:
            kept = [usage for usage in kept if any(_means(typed, usage.name) for typed in resources)]
        if trouble:
            kept = [_in_trouble(usage) for usage in kept if _has_trouble(usage)]
        if namespace:
            kept = [_held_in(usage, namespace) for usage in kept]
            kept = [usage for usage in kept if usage.holders]
        if kept:
            nodes.append(NodeStatus(node.name, kept))
    return Status(nodes, [*status.warnings, *_unknown_resources(resources, status)])


def _means(typed: str, resource: str) -> bool:
    """A resource may be typed in any case, and without its domain."""
    return typed.lower() in (resource.lower(), resource.lower().partition("/")[2])


def _unknown_resources(resources: Collection[str], status: Status) -> Iterator[str]:
    known = {usage.name for node in status.nodes for usage in node.resources}
    short_names = {name.partition("/")[2] for name in known}
    for typed in resources:
        if not any(_means(typed, name) for name in known):
            near = closest(typed, known | short_names)
            yield f"no node has the resource {typed}" + (f"; try {near}" if near else "")


def _has_trouble(usage: Usage) -> bool:
    has_stale_holder = any(holder.stale for holder in usage.holders)
    return bool(usage.unhealthy or usage.problems or usage.missing or has_stale_holder)


def _in_trouble(usage: Usage) -> Usage:
    ids = {id for device in usage.devices if device.condition is not Kind.HEALTHY for id in device.ids}
    holders = [holder for holder in usage.holders if holder.stale or not ids.isdisjoint(holder.devices)]
    ids.update(id for holder in holders if holder.stale for id in holder.devices)
    return _only_devices(replace(usage, holders=holders), ids)


def _held_in(usage: Usage, namespace: str) -> Usage:
    holders = [holder for holder in usage.holders if holder.namespace == namespace]
    ids = {id for holder in holders for id in holder.devices}
    return _only_devices(replace(usage, holders=holders), ids)


def _only_devices(usage: Usage, ids: set[str]) -> Usage:
    def kept(among: list[str]) -> list[str]:
        return [id for id in among if id in ids]

    devices = [replace(device, ids=kept(device.ids)) for device in usage.devices]
    problems = [replace(problem, devices=kept(problem.devices)) for problem in usage.problems]
    return replace(
        usage,
        devices=[device for device in devices if device.ids],
        problems=[problem for problem in problems if problem.devices],
    )
