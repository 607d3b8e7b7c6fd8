"""Why a pod fits no node, as far as devices and huge pages go. Nothing here does I/O."""

from collections.abc import Iterator
from typing import NamedTuple

from hardpoint.api.model import Finding
from hardpoint.cli.cluster.fleet import Fleet
from hardpoint.cli.cluster.objects import (
    Object,
    condition,
    fits_affinity,
    full_name,
    is_extended,
    missing_labels,
    requested,
    untolerated,
)
from hardpoint.cli.cluster.usage import ClusterUsage, Usage, offered
from hardpoint.cli.doctor.absence import explain_absence, misnamed
from hardpoint.cli.doctor.agent import agent_faults
from hardpoint.cli.doctor.agent_pods import check_agent_pods
from hardpoint.cli.doctor.claims import Claims
from hardpoint.cli.doctor.findings import across_nodes, describe_command, failure, failures, warning
from hardpoint.cli.doctor.node import explain_problem, explain_shortfall
from hardpoint.cli.doctor.node_object import check_huge_pages, not_allocatable
from hardpoint.cli.doctor.workloads import check_rolling_update
from hardpoint.core.names import abridged
from hardpoint.webhook.diagnosis import origin_of_limit

_NODES_SHOWN = 8
_BY_LIMIT = frozenset({"device-plugin", "node"})
_BY_CLAIM = frozenset({"dra"})


class Demand(NamedTuple):
    resource: str
    number: int
    apis: frozenset[str]  # The APIs that can meet this way of asking.


def explain_unscheduled(
    pod: Object, claims: Claims, fleet: Fleet, usage: ClusterUsage, neighbours: list[Object]
) -> list[Finding]:
    """`neighbours` are the unfinished pods of its namespace."""
    demands = _demands(pod, claims)
    stalled_update = list(check_rolling_update(pod, _rivals(pod, demands, fleet, usage, neighbours)))
    if stalled_update:
        return stalled_update
    if fleet.nodes:
        findings = list(_explain_no_fit(pod, demands, fleet, usage))
    else:  # Without the Nodes, only a vendor's own names can be judged.
        findings = list(filter(None, (misnamed(demand.resource, fleet, usage) for demand in demands)))
    if failures([*findings, *claims.findings]):
        return findings

    scheduled = condition(pod, "PodScheduled")
    message = scheduled.get("message") or "it has not looked at the pod yet"
    cause = f"the scheduler says: {message}"
    remedy = f"See {describe_command(pod)}."
    if claims.narrowed and scheduled.get("reason") == "SchedulerError":
        cause = f"a selector of {abridged(claims.narrowed)} may fail on some device; {cause}"
        remedy = "Guard each attribute with has(), since one device that lacks it fails the whole claim."
    elif claims.narrowed:
        cause = f"{abridged(claims.narrowed)} may ask for what no free device has; {cause}"
        remedy = "Compare its selectors and capacity with `kubectl get resourceslices -o yaml`."
    elif fleet.nodes and demands and not fleet.gaps:
        cause = f"a node has its devices free, so they are not the reason; {cause}"
    return [*findings, failure(f"pod {full_name(pod)}", f"is Pending: {cause}", remedy)]


def _rivals(
    pod: Object, demands: list[Demand], fleet: Fleet, usage: ClusterUsage, neighbours: list[Object]
) -> list[Object]:
    """The neighbours whose devices would let this pod run."""
    if fleet.nodes and fleet.pods is not None:
        if not failures(_explain_no_fit(pod, demands, fleet, usage)):
            return []
        names = {
            name for node in fleet.nodes for name in _holders_in_the_way(pod, demands, node, fleet, usage)
        }
        return [other for other in neighbours if full_name(other) in names]
    # A tenant has only the scheduler's word for what is short.
    message = condition(pod, "PodScheduled").get("message", "")
    short = {name for name in requested(pod) if is_extended(name) and f"Insufficient {name}" in message}
    return [
        other for other in neighbours if other["spec"].get("nodeName") and short & requested(other).keys()
    ]


def _holders_in_the_way(
    pod: Object, demands: list[Demand], node: str, fleet: Fleet, usage: ClusterUsage
) -> Iterator[str]:
    if any(_check_placement(pod["spec"], node, fleet)):
        return
    for demand in demands:
        supply = usage[node].get(demand.resource)
        if supply and (supply.free or 0) < demand.number <= supply.total - supply.unhealthy:
            yield from (holder.name for holder in supply.holders)


def _demands(pod: Object, claims: Claims) -> list[Demand]:
    demands = []
    for name, number in requested(pod).items():
        # A class may name a resource, but the API server drops that field while its feature gate is off.
        apis = _BY_LIMIT | _BY_CLAIM if name in claims.mapped else _BY_LIMIT
        demands.append(Demand(name, number, apis))
    return demands + [Demand(name, number, _BY_CLAIM) for name, number in claims.wanted.items()]


def _explain_no_fit(
    pod: Object, demands: list[Demand], fleet: Fleet, usage: ClusterUsage
) -> Iterator[Finding]:
    """Yields nothing if some node has all that the pod asks for."""
    available = offered(usage)
    absent = [demand.resource for demand in demands if demand.resource not in available]
    if absent:
        for name in absent:
            yield from explain_absence(name, fleet, usage)
        return

    devices = {demand.resource for demand in demands if is_extended(demand.resource)}
    obstacles: dict[str, list[Finding]] = {}
    selected = []
    for node, resources in usage.items():
        if devices.isdisjoint(resources):
            continue
        obstacles[node] = list(_check_placement(pod["spec"], node, fleet))
        if not obstacles[node]:
            selected.append(node)
        for demand in demands:
            obstacles[node] += _check_supply(demand, resources.get(demand.resource), node, fleet)
        if not obstacles[node]:
            return
    # The nodes that the pod selects tell its story. The others matter only if there is no such node.
    nearest = sorted(selected or obstacles, key=lambda node: (len(obstacles[node]), node))
    yield from across_nodes({node: obstacles[node] for node in nearest[:_NODES_SHOWN]}, fleet)
    if len(nearest) > _NODES_SHOWN:
        cause = f"{len(nearest) - _NODES_SHOWN} more have no room for it either"
        yield warning("nodes", cause, "See `hardpoint status`.")


def _check_placement(spec: Object, name: str, fleet: Fleet) -> Iterator[Finding]:
    node = fleet.nodes[name]
    labels = missing_labels(spec, node)
    if labels:
        command = f"kubectl label --overwrite node {name} {' '.join(labels)}"
        cause = f"the Node lacks the label {', '.join(labels)}"
        yield failure("nodeSelector", cause, f"Run `{command}`, or change the nodeSelector.")
    if not fits_affinity(spec, node):
        cause = "the pod's node affinity leaves this node out"
        yield failure("affinity", cause, "Change it, or the Node's labels.")
    for taint in untolerated(spec, node):
        cause = f"the pod does not tolerate {taint['key']}:{taint['effect']}"
        yield failure("taint", cause, _taint_remedy(taint["key"], name, fleet))


def _taint_remedy(key: str, node: str, fleet: Fleet) -> str:
    if key == "node.kubernetes.io/unschedulable":
        return f"The node is cordoned: run `kubectl uncordon {node}`."
    if key.startswith("node.kubernetes.io/"):
        return f"The node is in trouble: see `kubectl describe node {node}`."
    if node in fleet.reports and key == fleet.reports[node].startup_taint:
        return f"The agent removes it once the hardware is ready: see `hardpoint doctor --node {node}`."
    return f"Add a toleration to the pod: `{{key: {key}, operator: Exists}}`."


def _check_supply(demand: Demand, supply: Usage | None, node: str, fleet: Fleet) -> Iterator[Finding]:
    if supply is None or not supply.total:
        yield from _explain_none(demand.resource, node, fleet)
        return
    if supply.api not in demand.apis:
        yield _explain_wrong_api(supply)
        return
    if demand.number > supply.total:
        asked, total = supply.amount(demand.number), supply.amount(supply.total)
        cause = f"the pod asks for {asked}, and the node has only {total}"
        yield failure(supply.name, cause, "Ask for less, or add a larger node.")
        return
    healthy = supply.total - supply.unhealthy
    free = healthy if supply.free is None else supply.free
    if demand.number <= free:
        return
    if supply.api != "node" and (supply.unhealthy or supply.problems):
        yield from _explain_unhealthy(supply, node, fleet)
    if healthy and supply.held and supply.held + demand.number > healthy:
        yield _explain_held(demand, supply, supply.held)


def _explain_none(name: str, node: str, fleet: Fleet) -> list[Finding]:
    report = fleet.reports.get(node)
    if report and name in report.shortfalls:
        return [explain_shortfall(name, report.shortfalls[name])]
    page_faults = check_huge_pages(report, fleet.nodes[node]) if report else ()
    uncounted = [finding for finding in page_faults if finding.subject == name]
    remedy = "Ask only for what one node has: see `hardpoint status`."
    return uncounted or [failure(name, "the node has none", remedy)]


def _explain_wrong_api(supply: Usage) -> Finding:
    if supply.api != "dra":
        remedy = "Ask in the container's limits, or set `api: dra` for it in the config."
        return failure(
            supply.name, "served through the device plugin API, and the pod asks by a claim", remedy
        )
    remedy = "Ask through a ResourceClaim, or set `api: device-plugin` for it in the config."
    remedy += origin_of_limit(supply.name)
    return failure(supply.name, "served through DRA, and the pod asks in its limits", remedy)


def _explain_held(demand: Demand, supply: Usage, held: int) -> Finding:
    if held < supply.total:
        which = f"{supply.amount(held)} of {supply.amount(supply.total)} are"
    elif supply.total > 1:
        which = f"all {supply.amount(supply.total)} are"
    else:
        which = "the only one is"
    cause = f"the pod asks for {supply.amount(demand.number)}, and {which} held by {supply.holder_names}"
    return failure(supply.name, cause, "Wait for a holder to end, delete one, or add a node.")


def _explain_unhealthy(supply: Usage, node: str, fleet: Fleet) -> list[Finding]:
    if supply.problems:
        return [failure(supply.name, *explain_problem(supply, problem)) for problem in supply.problems]
    # The kubelet also calls every device unhealthy while it has no plugin for them.
    report = fleet.reports.get(node)
    causes = agent_faults(report) if report else list(check_agent_pods(fleet, node))
    return causes if failures(causes) else [*causes, not_allocatable(supply)]
