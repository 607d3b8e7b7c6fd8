"""Why a pod that has a node does not start, or has no working device. Nothing here does I/O."""

from collections.abc import Iterator

from hardpoint.agent.report import Report
from hardpoint.api.model import Finding, dra_device_name
from hardpoint.cli.cluster.fleet import Fleet
from hardpoint.cli.cluster.objects import (
    Object,
    amounts,
    container_statuses,
    dig,
    full_name,
    is_extended,
    name_of,
    namespace_of,
    phase,
    reason_and_message,
    requested,
    was_refused,
)
from hardpoint.cli.cluster.queries import last_seen
from hardpoint.cli.cluster.usage import ClusterUsage, Holder, Usage, on_node
from hardpoint.cli.doctor.absence import misnamed
from hardpoint.cli.doctor.agent import agent_faults
from hardpoint.cli.doctor.agent_pods import check_agent_pods
from hardpoint.cli.doctor.claims import Claims
from hardpoint.cli.doctor.findings import (
    across_nodes,
    delete_command,
    describe_command,
    failure,
    failures,
    faults,
    ok,
    warning,
)
from hardpoint.cli.doctor.node import stale_remedy, why_stale
from hardpoint.cli.doctor.runtime import check_access, check_cdi
from hardpoint.core.names import abridged, is_hash

_STARTING = ("ContainerCreating", "PodInitializing")
_FAULT_EVENTS = ("DeviceLost", "DeviceUnhealthy", "DeviceStale", "DeviceUnattached", "DeviceMismatch")


class ScheduledPod:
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
        node_faults = self._node_faults(is_stuck=bool(stuck))
        yield from across_nodes({self._node: node_faults}, self._fleet)
        holdings = list(self._check_devices())
        if self._report:
            yield from holdings
            return
        # Without the agent's word, nothing here shows that a device works.
        found = [*faults(holdings), *self._check_fault_events(), *self._check_kubelets_health()]
        yield from found
        if not failures([*stuck, *node_faults, *found]):
            cause = f"is on {self._node}, but whether its devices work is not checked"
            remedy = "Run this with the ClusterRole hardpoint-view, or ask someone who has it."
            if not self._fleet.gaps and self._node not in self._fleet.silent:
                remedy = f"Run `hardpoint doctor` on {self._node}."
            yield warning(self._subject, cause, remedy)

    def _check_devices(self) -> Iterator[Finding]:
        for name, number in requested(self._pod).items():
            if is_extended(name):
                yield from self._check_limit(name, number)
        for name, usage in self._resources.items():
            if is_extended(name) and (usage.api == "dra" or name in self._allocatable):
                yield from _check_holdings(usage, full_name(self._pod), self._node, self._report)
        yield from self._check_claimed_devices()

    def _check_fault_events(self) -> Iterator[Finding]:
        """No Event says that a fault is over, but a container that has started since then got its devices."""
        starts = [dig(status, "state", "running", "startedAt") for status in container_statuses(self._pod)]
        last_start = max(filter(None, starts), default="")
        for event in self._events:
            if event.get("reason") in _FAULT_EVENTS and last_seen(event) >= last_start:
                cause = f"{event['reason']} at {last_seen(event)}: {event.get('message')}"
                delete = delete_command(namespace_of(self._pod), name_of(self._pod))
                yield failure(self._subject, cause, f"Once the device on {self._node} is back, run {delete}.")
                return

    def _check_kubelets_health(self) -> Iterator[Finding]:
        """The kubelet has this with the gate ResourceHealthStatus. Unlike an Event, it does not expire."""
        for status in container_statuses(self._pod):
            for resource in status.get("allocatedResourcesStatus") or ():
                if any(device.get("health") == "Unhealthy" for device in resource.get("resources") or ()):
                    cause = f"the kubelet calls a device of container {status['name']} unhealthy"
                    yield failure(resource["name"], cause, f"Have the hardware on {self._node} checked.")

    def _explain_end(self) -> Finding:
        status = self._pod["status"]
        if was_refused(self._pod):
            cause = f"was refused by the kubelet on {self._node}: {status.get('message', status['reason'])}"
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
                yield failure(
                    f"container {status['name']}", f"is not running: {reason_and_message(waiting)}", remedy
                )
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


def _check_holdings(usage: Usage, pod_name: str, node: str, report: Report | None) -> Iterator[Finding]:
    served = report.resources.get(usage.name) if report else None
    for holder in usage.holders:
        if holder.name != pod_name:
            continue
        who = f"container {holder.container}" if holder.container else f"claim {holder.claim}"
        found = []
        for problem in usage.problems:
            ids = sorted(set(problem.devices) & set(holder.devices))
            if ids and problem.condition.is_fault:
                cause = f"{who} holds {usage.names(ids)} on {node}, unhealthy: {problem.reason}"
                remedy = "Restore the device, then delete the pod, or let `recovery` in the config do so."
                if served and served.recovery != "none":
                    remedy = f"Restore the device. `recovery: {served.recovery}` then sees to the pod."
                found.append(failure(usage.name, cause, remedy))
        if served and served.unusable:
            cause = f"{who} cannot use what it holds on {node}: {served.unusable}"
            found.append(failure(usage.name, cause, "Run doctor without --pod for the node's remedy."))
        if holder.stale:
            cause = f"{who} is stale on {node}: {why_stale(usage, holder)}"
            found.append(failure(usage.name, cause, stale_remedy(holder, served)))
        yield from found or [ok(usage.name, f"{who} holds {_describe_holding(usage, holder)} on {node}")]


def _describe_holding(usage: Usage, holder: Holder) -> str:
    names = usage.names(holder.devices) or usage.amount(holder.count)
    readable_ids = [id for id in holder.devices if not is_hash(id) and id not in names]
    if readable_ids:
        return f"{abridged(readable_ids)} ({names})"
    if len(holder.devices) > 1:
        return f"{len(holder.devices)} ({names})"
    return names


def explain_from_node(report: Report, namespace: str, name: str, why: str) -> list[Finding]:
    """All that a node can tell of a pod whose spec it cannot read, for the reason `why`."""
    pod_name = f"{namespace}/{name}"
    held: list[Finding] = []
    for usage in on_node(report).values():
        held += _check_holdings(usage, pod_name, "this node", report)
    subject = f"pod {pod_name}"
    remedy = f"Run `hardpoint doctor --pod {pod_name}` with a kubeconfig that can read pods."
    if held:
        return [*held, warning(subject, f"its spec is not checked: {why}", remedy)]
    if not report.holds_known:
        return [*check_access(report), failure(subject, f"cannot be looked up: {why}", remedy)]
    return [failure(subject, f"holds no device on this node, and its spec cannot be read: {why}", remedy)]
