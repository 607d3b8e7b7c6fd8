"""What the API server, and the agents behind its proxy, say of the cluster.

Users' roles differ. A part that the role cannot read is None, and has a line in `Fleet.gaps`.
"""

import asyncio
import functools
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import asdict, replace

from hardpoint._util.errors import HardpointError
from hardpoint.agent.report import Report
from hardpoint.api.declaration import Declaration, ResourceName
from hardpoint.api.model import DRA_DRIVER
from hardpoint.api.provider import Provider, declarations
from hardpoint.cli.cluster.agents import (
    AgentPod,
    NoAnswerError,
    agent_in,
    agents_by_node,
    pods_in,
    runs_agents,
)
from hardpoint.cli.cluster.objects import (
    Object,
    containers,
    full_name,
    limits,
    name_of,
    namespace_of,
    phase,
)
from hardpoint.clients.kube import ApiError, Client, url
from hardpoint.core.snapshot import WarningReason

DRA = "/apis/resource.k8s.io/v1"

UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"
_REPORTS_AT_ONCE = 32
_REPORT_SECONDS = 10
_GIVE_UP_SECONDS = 50  # Once no agent has answered for this long, the rest are not asked.
_UNREACHED = "the API server does not reach the agent's port in time"

# This is called for each thing that has been read, with its kind and, if known, how many there are.
Progress = Callable[[str, int | None], object]
Filter = Callable[[Object], object]


def no_progress(what: str, total: int | None) -> None:
    pass


@dataclass
class Fleet:
    only_node: str = ""  # If this is set, nothing of other nodes was read.
    nodes: dict[str, Object] = field(default_factory=dict)
    pods: list[Object] | None = None  # Only unfinished agents, and pods with devices or huge pages.
    daemon_sets: list[Object] = field(default_factory=list)
    slices: list[Object] = field(default_factory=list)
    claims: list[Object] | None = None
    gaps: list[str] = field(default_factory=list)
    declarations: dict[str, Declaration] = field(default_factory=dict)  # Ours and the agents', by section.

    # These are by the node's name.
    agents: dict[str, list[AgentPod]] | None = None
    reports: dict[str, Report] = field(default_factory=dict)
    cleanups: dict[str, str] = field(default_factory=dict)  # How far the cleanup is.
    silent: dict[str, str] = field(default_factory=dict)  # Why one of its agents gave no report.

    answered: set[str] = field(default_factory=set)  # The agents that gave a report, as NAMESPACE/NAME.
    failed_mounts: dict[str, str] = field(default_factory=dict)  # By the UID of an agent's pod.
    refused_pods: dict[str, str] = field(default_factory=dict)  # By the UID of a DaemonSet.

    @property
    def declared(self) -> dict[str, ResourceName]:
        return {
            resource.name: resource
            for declaration in self.declarations.values()
            for resource in declaration.resources
        }

    @functools.cached_property
    def slices_by_node(self) -> defaultdict[str, list[Object]]:
        by_node = defaultdict(list)
        for resource_slice in self.slices:
            by_node[resource_slice["spec"].get("nodeName")].append(resource_slice)
        return by_node

    def agents_on(self, node: str) -> list[AgentPod]:
        return (self.agents or {}).get(node, [])


async def list_if_allowed(
    client: Client, path: str, gaps: list[str], keep: Filter | None = None, /, **params: str
) -> list[Object] | None:
    """None, and a line in `gaps`, if the role forbids it. A cluster without that API has no such objects."""
    try:
        return await client.list_all(path, keep, **params)
    except ApiError as error:
        if error.status == 404:
            return []
        if error.status != 403:
            raise
        gaps.append(f"your role cannot list {path.rpartition('/')[2]}")
        return None


async def warning_events(
    client: Client, namespace: str, selector: str, gaps: list[str] | None = None
) -> list[Object]:
    """The warnings that match a field selector, the newest first. An empty namespace means all."""
    path = url("/api/v1/namespaces/{}/events", namespace) if namespace else "/api/v1/events"
    warnings = f"type=Warning,{selector}"
    events = await list_if_allowed(client, path, [] if gaps is None else gaps, fieldSelector=warnings)
    return sorted(events or (), key=last_seen, reverse=True)


def last_seen(event: Object) -> str:
    return event.get("lastTimestamp") or event.get("eventTime") or ""


async def read_fleet(
    client: Client,
    kinds: Mapping[str, type[Provider]],
    node_name: str = "",
    namespace: str = "",
    progress: Progress = no_progress,
) -> Fleet:
    """Reads every node, or this one. A role that cannot see all pods looks for agents in `namespace`."""
    fleet = Fleet(node_name, declarations=declarations(kinds))
    on_node = f",spec.nodeName={node_name}" if node_name else ""

    async def read(path: str, what: str, wanted: Filter = bool, **params: str) -> list[Object] | None:
        def keep(item: Object) -> object:
            progress(what, None)
            _drop_bulk(item)
            return wanted(item)

        return await list_if_allowed(client, path, fleet.gaps, keep, **params)

    # The Nodes are read alone and first, so that a bad server or bad credentials fail only once.
    nodes = await read("/api/v1/nodes", "nodes", fieldSelector=node_name and f"metadata.name={node_name}")
    if nodes == [] and node_name:
        raise HardpointError(f"there is no Node {node_name}; see `kubectl get nodes`")
    fleet.nodes = {name_of(node): node for node in nodes or ()}
    fleet.pods, daemon_sets, slices, fleet.claims = await asyncio.gather(
        read("/api/v1/pods", "pods", _is_relevant, fieldSelector=UNFINISHED + on_node),
        list_if_allowed(client, "/apis/apps/v1/daemonsets", [], runs_agents),
        read(f"{DRA}/resourceslices", "slices", fieldSelector=f"spec.driver={DRA_DRIVER}{on_node}"),
        read(f"{DRA}/resourceclaims", "claims"),
    )
    fleet.daemon_sets = daemon_sets or []
    fleet.slices = slices or []
    fleet.gaps.sort()
    if fleet.pods is not None:
        fleet.agents = agents_by_node(fleet.pods)
    elif namespace:
        pods = await list_if_allowed(client, pods_in(namespace), [], fieldSelector=UNFINISHED + on_node)
        fleet.agents = agents_by_node(pods or ()) or None
    await _read_agent_events(client, fleet)
    return fleet


def _drop_bulk(item: Object) -> None:
    """These two fields are most of an object's size."""
    item["metadata"].pop("managedFields", None)
    (item.get("status") or {}).pop("images", None)


def _is_relevant(pod: Object) -> bool:
    asks_in_limits = any(map(limits, containers(pod)))
    return bool(asks_in_limits or pod["spec"].get("resourceClaims") or agent_in(pod))


async def _read_agent_events(client: Client, fleet: Fleet) -> None:
    """Only Events say why an agent's pod cannot start, or was never created."""
    pods = [agent.pod for agents in (fleet.agents or {}).values() for agent in agents]
    starting = [pod for pod in pods if phase(pod) == "Pending"]
    fleet.failed_mounts = await _last_warnings(client, starting, "FailedMount")
    fleet.refused_pods = await _last_warnings(client, filter(lacks_pods, fleet.daemon_sets), "FailedCreate")


async def _last_warnings(client: Client, subjects: Iterable[Object], reason: str) -> dict[str, str]:
    """The newest message with this reason, by UID, in these objects' namespaces."""
    messages: dict[str, str] = {}
    for namespace in set(map(namespace_of, subjects)):
        for event in await warning_events(client, namespace, f"reason={reason}"):
            messages.setdefault(event["involvedObject"].get("uid", ""), event.get("message", ""))
    return messages


def lacks_pods(daemon_set: Object) -> bool:
    status = daemon_set.get("status") or {}
    desired = status.get("desiredNumberScheduled", 0)
    # The controller writes no status until it has made its first pods.
    return not desired or bool(status.get("currentNumberScheduled", 0) < desired)


async def fetch_reports(
    client: Client, fleet: Fleet, nodes: Collection[str], progress: Progress = no_progress
) -> None:
    """Adds to `fleet` what the agents of these nodes say."""
    turns = asyncio.Semaphore(_REPORTS_AT_ONCE)
    last_answer = time.monotonic()

    async def ask(agent: AgentPod, node: str) -> Report | str:
        """Gives the report, or the reason why there is none."""
        nonlocal last_answer
        try:
            endpoint = agent.endpoint(fleet.nodes.get(node))
            async with turns, asyncio.timeout(_REPORT_SECONDS):
                if time.monotonic() - last_answer > _GIVE_UP_SECONDS:
                    return _UNREACHED
                report = await endpoint.ask(client, "report", Report)
        except TimeoutError:
            return _UNREACHED
        except NoAnswerError as error:
            return str(error)
        last_answer = time.monotonic()
        return report

    async def ask_node(node: str) -> None:
        running = [agent for agent in fleet.agents_on(node) if phase(agent.pod) == "Running"]
        answers = await asyncio.gather(*(ask(agent, node) for agent in running))
        _record_answers(fleet, node, zip(running, answers, strict=True))
        progress("agents", len(nodes))

    await asyncio.gather(*map(ask_node, nodes))
    for _, report in sorted(fleet.reports.items()):
        fleet.declarations |= report.declarations


def _record_answers(fleet: Fleet, node: str, answers: Iterable[tuple[AgentPod, Report | str]]) -> None:
    reports = []
    reasons = []
    for agent, answer in answers:
        if isinstance(answer, str):
            reasons.append(answer)
        elif answer.cleanup:
            fleet.cleanups[node] = answer.cleanup
        else:
            reports.append(answer)
            fleet.answered.add(full_name(agent.pod))
    if reports:
        fleet.reports[node] = _merge_reports(reports)
    if reasons:
        fleet.silent[node] = "; ".join(dict.fromkeys(reasons))


def _merge_reports(reports: Sequence[Report]) -> Report:
    """One report for a node with several agents. One that only observes adds nothing to one that serves."""
    serving = [report for report in reports if not report.observing]
    return functools.reduce(_merge_pair, serving or reports)


def _merge_pair(first: Report, second: Report) -> Report:
    second_fields = asdict(second)
    both = Report(**{name: _merge_field(value, second_fields[name]) for name, value in asdict(first).items()})
    resources = dict(both.resources)
    for name, served in second.resources.items():
        if resources[name].left_to and not served.left_to:
            resources[name] = served
    # Each agent reads all of the Node's cordons, and warns of those whose hardware is the other's.
    of_one_only = set(first.warnings) ^ set(second.warnings)
    mistaken = {warning for warning in of_one_only if warning.reason is WarningReason.CORDON}
    first_has_error = first.kubelet.plugin_error or first.kubelet.root_error
    return replace(
        both,
        warnings=[warning for warning in both.warnings if warning not in mistaken],
        resources=resources,
        holds_known=first.holds_known and second.holds_known,
        kubelet=first.kubelet if first_has_error else second.kubelet,
        containerd=first.containerd if first.containerd.config else second.containerd,
    )


def _merge_field(first: Any, second: Any) -> Any:
    if isinstance(first, dict):
        return second | first
    if isinstance(first, list):
        return list(dict.fromkeys(first + second))
    return first or second
