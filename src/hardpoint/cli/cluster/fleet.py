"""What the API server says of the cluster. `reports.py` adds what the agents say.

Users' roles differ. A part that the role cannot read is None, and has a line in `Fleet.gaps`.
"""

import asyncio
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from hardpoint.agent.report import Report
from hardpoint.api.declaration import Declaration, ResourceName
from hardpoint.api.model import DRA_DRIVER
from hardpoint.api.provider import Provider, declarations
from hardpoint.cli.cluster.agents import AgentPod, agent_in, agents_by_node, runs_agents
from hardpoint.cli.cluster.objects import (
    Object,
    containers,
    limits,
    name_of,
    namespace_of,
    phase,
)
from hardpoint.cli.cluster.queries import (
    DRA,
    UNFINISHED,
    NoSuchNodeError,
    list_if_allowed,
    pods_in,
    warning_events,
)
from hardpoint.clients.kube import Client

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
    slices: list[Object] | None = None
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
        for resource_slice in self.slices or ():
            by_node[resource_slice["spec"].get("nodeName")].append(resource_slice)
        return by_node

    def agents_on(self, node: str) -> list[AgentPod]:
        return (self.agents or {}).get(node, [])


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

    async def read(path: str, what: str, wanted: Filter = bool, selector: str = "") -> list[Object] | None:
        def keep(item: Object) -> object:
            progress(what, None)
            _drop_bulk(item)
            return wanted(item)

        return await list_if_allowed(client, path, keep, gaps=fleet.gaps, selector=selector)

    # The Nodes are read alone and first, so that a bad server or bad credentials fail only once.
    nodes = await read("/api/v1/nodes", "nodes", selector=node_name and f"metadata.name={node_name}")
    if nodes == [] and node_name:
        raise NoSuchNodeError(node_name)
    fleet.nodes = {name_of(node): node for node in nodes or ()}
    fleet.pods, daemon_sets, fleet.slices, fleet.claims = await asyncio.gather(
        read("/api/v1/pods", "pods", _is_relevant, selector=UNFINISHED + on_node),
        list_if_allowed(client, "/apis/apps/v1/daemonsets", runs_agents),
        read(f"{DRA}/resourceslices", "slices", selector=f"spec.driver={DRA_DRIVER}{on_node}"),
        read(f"{DRA}/resourceclaims", "claims"),
    )
    fleet.daemon_sets = daemon_sets or []
    fleet.gaps.sort()
    if fleet.pods is not None:
        fleet.agents = agents_by_node(fleet.pods)
    elif namespace:
        pods = await list_if_allowed(client, pods_in(namespace), selector=UNFINISHED + on_node)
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
