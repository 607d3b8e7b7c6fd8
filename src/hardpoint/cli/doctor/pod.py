"""Why one pod is Pending, or has no device."""

from collections.abc import Awaitable, Callable, Iterator, Mapping

from hardpoint.agent.report import Report
from hardpoint.api.model import EMPTY, Finding, dra_device_name
from hardpoint.api.provider import Provider
from hardpoint.cli.cluster.agents import pods_in
from hardpoint.cli.cluster.fleet import (
    Fleet,
    Progress,
    fetch_reports,
    list_if_allowed,
    no_progress,
    read_fleet,
    warning_events,
)
from hardpoint.cli.cluster.objects import (
    Object,
    amounts,
    asks_for_devices,
    container_statuses,
    dig,
    full_name,
    is_extended,
    name_of,
    phase,
    requested,
    selects,
)
from hardpoint.cli.cluster.usage import ClusterUsage, Holder, Usage, in_cluster, on_node
from hardpoint.cli.doctor import workload
from hardpoint.cli.doctor.absence import misnamed
from hardpoint.cli.doctor.agent_pods import check_agent_pods
from hardpoint.cli.doctor.claims import Claims, read_claims
from hardpoint.cli.doctor.findings import (
    access_gaps,
    across_nodes,
    closest,
    describe_command,
    failure,
    faults,
    ok,
    warning,
)
from hardpoint.cli.doctor.node import STALE_REMEDY, agent_faults, why_stale
from hardpoint.cli.doctor.runtime import check_access, check_cdi
from hardpoint.cli.doctor.scheduling import explain_unscheduled
from hardpoint.cli.scope import Scope, report_here
from hardpoint.clients.credentials import NoClusterError
from hardpoint.clients.kube import ApiError, Client, url
from hardpoint.inventory.changes import abridged
from hardpoint.inventory.names import is_hash
from hardpoint.webhook import diagnosis

_STARTING = ("ContainerCreating", "PodInitializing")


async def check_pod(scope: Scope, namespace: str, name: str) -> list[Finding]:
    """On a node that cannot read the pod, this tells what the kubelet has given it."""
    namespace = namespace or scope.namespace
    local_reports = {scope.node_name: lambda: report_here(scope.config)} if scope.on_node else {}
    try:
        async with scope.connect() as client:
            namespace = namespace or client.namespace
            return await explain_pod(
                client, scope.config.kinds, namespace, name, local_reports, scope.progress
            )
    except (ApiError, NoClusterError) as error:
        if not scope.on_node:
            raise
        forbidden = isinstance(error, ApiError) and error.status == 403
        why = "this role cannot read pods" if forbidden else str(error)
        return _explain_from_node(await report_here(scope.config), namespace or "default", name, why)


async def explain_pod(
    client: Client,
    kinds: Mapping[str, type[Provider]],
    namespace: str,
    name: str,
    local_reports: Mapping[str, Callable[[], Awaitable[Report]]] = EMPTY,
    progress: Progress = no_progress,
) -> list[Finding]:
    """`local_reports` has the node that this runs on, for when its agent is no pod. Raises ApiError."""
    pod = await client.find(url("/api/v1/namespaces/{}/pods/{}", namespace, name))
    if pod is None:
        return await _explain_absent_pod(client, namespace, name)
    if not asks_for_devices(pod):
        remedy = "Name a resource from `hardpoint status` in its limits: a hostPath mount gives no access."
        return [failure(f"pod {namespace}/{name}", "asks for no device", remedy)]

    node = pod["spec"].get("nodeName")
    fleet = await read_fleet(client, kinds, node or "", progress=progress)
    await fetch_reports(client, fleet, [node] if node else fleet.nodes, progress)
    if node in local_reports and node not in fleet.reports:
        fleet.reports[node] = await local_reports[node]()
    claims = await read_claims(client, pod, fleet.gaps)
    usage = in_cluster(fleet)

    findings = list(claims.findings)
    reports = fleet.reports
    if node:
        events = await warning_events(client, namespace, f"involvedObject.uid={pod['metadata']['uid']}")
        findings += _ScheduledPod(pod, claims, events, fleet, usage).check()
    else:
        findings += explain_unscheduled(pod, claims, fleet, usage)
        reports = {at: report for at, report in reports.items() if selects(pod["spec"], fleet.nodes[at])}
    summary = workload.summarise_for_providers(pod, claims, reports, usage)
    findings += diagnosis.check_pod(summary)
    findings += workload.ask_providers(summary, kinds)
    findings += across_nodes({at: workload.check_modes(pod, report) for at, report in reports.items()})
    if diagnosis.unmutated(summary):
        findings.append(await diagnosis.check_webhook(client, namespace))
    return findings + access_gaps(fleet.gaps)


async def _explain_absent_pod(client: Client, namespace: str, name: str) -> list[Finding]:
    """A pod that the webhook's absence keeps out leaves a trace only on its controller."""
    names = list(map(name_of, await list_if_allowed(client, pods_in(namespace), []) or ()))
    generated = [other for other in names if other.startswith(f"{name}-")]
    near = generated[0] if generated else closest(name, names)
    remedy = f"Try --pod {namespace}/{near}." if near else f"See `kubectl -n {namespace} get pods`."
    findings = [failure(f"pod {namespace}/{name}", "does not exist", remedy)]
    for event in await warning_events(client, namespace, "reason=FailedCreate"):
        owner = event["involvedObject"]
        if not (owner["name"].startswith(name) or name.startswith(owner["name"])):
            continue
        message = event.get("message", "")
        remedy = "Put that right: the controller tries again by itself."
        findings.append(
            failure(f"{owner['kind']} {owner['name']}", f"could not create a pod: {message}", remedy)
        )
        if diagnosis.NAME in message:
            findings.append(await diagnosis.check_webhook(client, namespace))
        break
    return findings


class _ScheduledPod:
    """The checks of a pod that has a node."""

    def __init__(
        self, pod: Object, claims: Claims, events: list[Object], fleet: Fleet, usage: ClusterUsage
    ) -> None:
        self._pod = pod
        self._claims = claims
        self._events = events
        self._fleet = fleet
        self._cluster_usage = usage
        self._subject = f"pod {full_name(pod)}"
        self._node: str = pod["spec"]["nodeName"]
        self._report = fleet.reports.get(self._node)
        self._resources = usage.get(self._node, {})
        self._allocatable = amounts(dig(fleet.nodes.get(self._node), "status", "allocatable"))

    def check(self) -> Iterator[Finding]:
        if phase(self._pod) in ("Succeeded", "Failed"):
            yield self._explain_end()
            return
        stuck = list(self._check_containers())
        yield from stuck
        yield from across_nodes({self._node: self._node_faults(is_stuck=bool(stuck))})
        for name, number in requested(self._pod).items():
            if is_extended(name):
                yield from self._check_limit(name, number)
        for name, usage in self._resources.items():
            if is_extended(name) and (usage.api == "dra" or name in self._allocatable):
                yield from _check_holdings(usage, full_name(self._pod), self._node)
        if self._report is None and self._node not in self._fleet.silent and self._fleet.agents is not None:
            cause = f"device health and modes on {self._node} are not checked"
            yield warning("agent", cause, "Run `hardpoint doctor` there.")
        yield from self._check_claimed_devices()

    def _explain_end(self) -> Finding:
        status = self._pod["status"]
        reason = status.get("reason", "")
        if reason == "UnexpectedAdmissionError" or reason.startswith("OutOf"):
            cause = f"was refused by the kubelet on {self._node}: {status.get('message', reason)}"
            remedy = (
                "That is final: delete the pod. It befalls pods that come before the agent after a reboot, "
                "or that set nodeName; a controller replaces them."
            )
            return failure(self._subject, cause, remedy)
        cause = f"has ended ({status['phase']}), so it holds no device"
        return warning(self._subject, cause, f"See {describe_command(self._pod)}.")

    def _check_containers(self) -> Iterator[Finding]:
        describe = describe_command(self._pod)
        remedy = f"See {describe}. If that names a device, `hardpoint doctor` checks the node."
        any_blocked = False
        for status in container_statuses(self._pod):
            waiting = dig(status, "state", "waiting")
            if waiting and waiting.get("reason") not in _STARTING:
                any_blocked = True
                cause = ": ".join(filter(None, (waiting.get("reason"), waiting.get("message"))))
                yield failure(f"container {status['name']}", f"is not running: {cause}", remedy)
        if any_blocked or phase(self._pod) != "Pending":
            return
        events = [event for event in self._events if event.get("reason") != "FailedScheduling"]
        if events:
            cause = f"cannot start: {events[0].get('reason')}: {events[0].get('message')}"
            yield failure(self._subject, cause, remedy)
        else:
            yield warning(
                self._subject, "is scheduled, and still starting", f"If that lasts, see {describe}."
            )

    def _node_faults(self, is_stuck: bool) -> list[Finding]:
        node = self._fleet.nodes.get(self._node)
        found = list(check_agent_pods(self._fleet, self._node)) if node else []
        report = self._report
        if report is None:
            return found
        if is_stuck:
            found += agent_faults(report)
        asked = report.resources.keys() & requested(self._pod)
        if self._claims.devices or any(report.resources[name].cdi for name in asked):
            found += faults(check_cdi(report, node))
        return found

    def _check_limit(self, name: str, number: int) -> Iterator[Finding]:
        usage = self._resources.get(name)
        if usage and usage.api == "dra":
            holds_some = any(holder.name == full_name(self._pod) for holder in usage.holders)
            has_claim = self._pod["status"].get("extendedResourceClaimStatus")
            if self._report and not holds_some and not has_claim:
                cause = f"{self._node} serves it through DRA, and no claim was made for the pod's limit"
                yield failure(
                    name, cause, "Ask through a ResourceClaim, and leave nodeName to the scheduler."
                )
        elif self._node in self._fleet.nodes and name not in self._allocatable:
            cause = f"{self._node} does not offer it, and its kubelet starts such a pod without the device"
            wrong_name = misnamed(name, self._fleet, self._cluster_usage)
            yield wrong_name or failure(name, cause, "Leave nodeName to the scheduler.")
        elif not (usage and usage.holders):
            yield ok(name, f"the pod has {usage.amount(number) if usage else number} on {self._node}")

    def _check_claimed_devices(self) -> Iterator[Finding]:
        """A device that has left its slice is in nobody's usage, unless the agent names it."""
        if self._fleet.gaps:
            return
        known = set()
        for name, usage in self._resources.items():
            if usage.api == "dra":
                ids = {id for holder in usage.holders for id in holder.devices}
                known |= ids | {dra_device_name(name, id) for id in ids}
        withdrawn = [device for device in self._claims.devices if device not in known]
        if withdrawn:
            cause = f"{self._node} no longer publishes {len(withdrawn)} of the devices that its claims hold"
            remedy = "The device is unhealthy or the agent is down: run `hardpoint doctor`."
            yield failure(self._subject, cause, remedy)


def _check_holdings(usage: Usage, pod_name: str, node: str) -> Iterator[Finding]:
    for holder in usage.holders:
        if holder.name != pod_name:
            continue
        who = f"container {holder.container}" if holder.container else f"claim {holder.claim}"
        found = []
        for problem in usage.problems:
            ids = sorted(set(problem.devices) & set(holder.devices))
            if ids and problem.condition.is_fault:
                cause = f"{who} holds {usage.names(ids)} on {node}, unhealthy: {problem.reason}"
                remedy = (
                    "Restore the device, then delete the pod. `recovery` in the config can do that for you."
                )
                found.append(failure(usage.name, cause, remedy))
        if holder.stale:
            cause = f"{who} is stale on {node}: {why_stale(usage, holder)}"
            found.append(failure(usage.name, cause, STALE_REMEDY))
        yield from found or [ok(usage.name, f"{who} holds {_describe_holding(usage, holder)} on {node}")]


def _describe_holding(usage: Usage, holder: Holder) -> str:
    names = usage.names(holder.devices) or usage.amount(holder.count)
    readable_ids = [id for id in holder.devices if not is_hash(id) and id not in names]
    if readable_ids:
        return f"{abridged(readable_ids)} ({names})"
    if len(holder.devices) > 1:
        return f"{len(holder.devices)} ({names})"
    return names


def _explain_from_node(report: Report, namespace: str, name: str, why: str) -> list[Finding]:
    pod_name = f"{namespace}/{name}"
    held: list[Finding] = []
    for usage in on_node(report).values():
        held += _check_holdings(usage, pod_name, "this node")
    subject = f"pod {pod_name}"
    remedy = f"Run `hardpoint doctor --pod {pod_name}` with a kubeconfig that can read pods."
    if held:
        return [*held, warning(subject, f"its spec is not checked: {why}", remedy)]
    if not report.holds_known:
        return [*check_access(report), failure(subject, f"cannot be looked up: {why}", remedy)]
    return [failure(subject, f"holds no device on this node, and its spec cannot be read: {why}", remedy)]
