"""Pods that the cluster has refused or left waiting, and the controllers that they belong to."""

from collections.abc import Iterator
from typing import NamedTuple

from hardpoint.api.model import Finding
from hardpoint.cli.cluster.fleet import Fleet, lacks_pods
from hardpoint.cli.cluster.objects import (
    Object,
    asks_for_devices,
    condition,
    container_statuses,
    controller_of,
    dig,
    full_name,
    labels_of,
    matches,
    name_of,
    namespace_of,
    phase,
    was_refused,
)
from hardpoint.cli.cluster.queries import list_if_allowed, pods_in, warning_events
from hardpoint.cli.doctor.findings import delete_command, failure, warning
from hardpoint.clients.kube import ApiError, Client, url
from hardpoint.core.names import abridged

_CONTROLLERS_CHECKED = 50
# The kubelet gives these reasons when a plugin or the runtime cannot give a container its device.
_NOT_PLACED = ("Unschedulable", "SchedulerError")  # The second is for a claim whose selector fails.
_DEVICE_WAITS = ("CreateContainerError", "PreStartHookError", "CreateContainerConfigError")


class ControllerKind(NamedTuple):
    kind: str
    group: str
    short_names: tuple[str, ...] = ()

    def path(self, namespace: str, name: str) -> str:
        return url(f"/apis/{self.group}/v1/namespaces/{{}}/{self.kind.lower()}s/{{}}", namespace, name)


_KINDS = (
    ControllerKind("Deployment", "apps", ("deploy",)),
    ControllerKind("ReplicaSet", "apps", ("rs",)),
    ControllerKind("StatefulSet", "apps", ("sts",)),
    ControllerKind("DaemonSet", "apps", ("ds",)),
    ControllerKind("Job", "batch"),
)


def controller_kind(word: str) -> ControllerKind | None:
    """The kind that kubectl takes this word for, as with `deploy` or `deployments.apps`."""
    word = word.lower().partition(".")[0]
    for kind in _KINDS:
        if word in (kind.kind.lower(), f"{kind.kind.lower()}s", *kind.short_names):
            return kind
    return None


async def pods_of(client: Client, controller: Object) -> list[Object]:
    selector = controller["spec"]["selector"]

    def is_selected(pod: Object) -> bool:
        labels = labels_of(pod)
        has_labels = (selector.get("matchLabels") or {}).items() <= labels.items()
        return has_labels and all(matches(test, labels) for test in selector.get("matchExpressions") or ())

    return await client.list_all(pods_in(namespace_of(controller)), is_selected)


async def check_workloads(client: Client, fleet: Fleet, namespace: str) -> list[Finding]:
    """Those of one namespace, or of all if it is empty. Only workloads that ask for devices count."""
    pods = [pod for pod in fleet.pods or () if namespace in ("", namespace_of(pod))]
    findings = list(_check_waiting([pod for pod in pods if asks_for_devices(pod)]))
    selector = "status.phase=Failed" + (f",spec.nodeName={fleet.only_node}" if fleet.only_node else "")
    path = pods_in(namespace) if namespace else "/api/v1/pods"
    failed = await list_if_allowed(client, path, was_refused, gaps=fleet.gaps, selector=selector)
    findings += _check_refused([pod for pod in failed or () if asks_for_devices(pod)], pods)
    if not fleet.only_node:
        findings += await check_controllers(client, namespace)
    return findings


def _check_waiting(pods: list[Object]) -> Iterator[Finding]:
    unscheduled = [pod for pod in pods if condition(pod, "PodScheduled").get("reason") in _NOT_PLACED]
    groups = {"Pending": unscheduled, "not starting": list(filter(_waits_on_its_node, pods))}
    for state, group in groups.items():
        names = list(map(full_name, group))
        if names:
            cause = f"asking for devices and {state}: {abridged(names)}"
            yield warning("pods", cause, f"Run `hardpoint doctor --pod {names[0]}`.")


def _waits_on_its_node(pod: Object) -> bool:
    reasons = [dig(status, "state", "waiting", "reason") for status in container_statuses(pod)]
    # The kubelet makes no sandbox for a pod until its claims are prepared.
    lacks_sandbox = condition(pod, "PodReadyToStartContainers").get("status") == "False"
    waits_for_claims = bool(pod["spec"].get("resourceClaims")) and lacks_sandbox and phase(pod) == "Pending"
    return waits_for_claims or any(reason in _DEVICE_WAITS for reason in reasons)


def _check_refused(refused: list[Object], unfinished: list[Object]) -> Iterator[Finding]:
    running = {controller_of(pod).get("uid") for pod in unfinished if phase(pod) == "Running"} - {None}
    replaced = [pod for pod in refused if controller_of(pod).get("uid") in running]
    stranded = [pod for pod in refused if controller_of(pod).get("uid") not in running]
    if stranded:
        cause = f"refused by their kubelets, which is final: {abridged(list(map(full_name, stranded)))}"
        delete = delete_command(namespace_of(stranded[0]), name_of(stranded[0]))
        yield failure("pods", cause, f"Delete them, as with {delete}, and run such pods under a controller.")
    if replaced:
        cause = f"refused by their kubelets, and since replaced: {abridged(list(map(full_name, replaced)))}"
        delete = delete_command(namespace_of(replaced[0]), name_of(replaced[0]))
        yield warning("pods", cause, f"Delete them, as with {delete}.")


async def check_controllers(client: Client, namespace: str, name: str = "") -> list[Finding]:
    """Only an Event tells of a pod that was never created. `name` is a controller's, or its owner's."""
    newest: dict[tuple[str, str, str], str] = {}
    gaps: list[str] = []
    for event in await warning_events(client, namespace, "reason=FailedCreate", gaps):
        owner = event["involvedObject"]
        if owner["name"].startswith(name):
            newest.setdefault((owner["kind"], owner["namespace"], owner["name"]), event.get("message", ""))
    findings = []
    for (kind, its_namespace, its_name), message in list(newest.items())[:_CONTROLLERS_CHECKED]:
        controller = await _find_controller(client, kind, its_namespace, its_name, gaps)
        if not controller or name not in ("", its_name, controller_of(controller).get("name")):
            continue
        if asks_for_devices(controller["spec"]["template"]) and _is_short(kind, controller):
            findings.append(cannot_create(kind, f"{its_namespace}/{its_name}", message))
    if gaps:
        cause = f"controllers that cannot create pods are not all checked: {gaps[0]}"
        findings.append(warning("access", cause, "Bind the ClusterRole hardpoint-view."))
    return findings


def cannot_create(kind: str, name: str, message: str) -> Finding:
    remedy = "Put that right: the controller tries again by itself."
    return failure(f"{kind} {name}", f"could not create a pod: {message}", remedy)


async def _find_controller(
    client: Client, kind: str, namespace: str, name: str, gaps: list[str]
) -> Object | None:
    known_kind = controller_kind(kind)
    try:
        return await client.find(known_kind.path(namespace, name)) if known_kind else None
    except ApiError as error:
        if error.status != 403:
            raise
        gaps.append(f"your role cannot get a {kind}")
        return None


def _is_short(kind: str, controller: Object) -> bool:
    """An Event stays for an hour after its cause is put right."""
    status = controller.get("status") or {}
    if kind == "DaemonSet":
        return lacks_pods(controller)
    if kind == "Job":
        return not status.get("active") and not status.get("conditions")
    return bool(status.get("replicas", 0) < controller["spec"].get("replicas", 1))


def check_rolling_update(pod: Object, others: list[Object]) -> Iterator[Finding]:
    """`others` hold what this Pending pod asks for. A rolling update ends no old pod until a new one runs."""
    deployment = _deployment_of(pod)
    if not deployment:
        return
    for other in others:
        is_sibling = namespace_of(other) == namespace_of(pod) and _deployment_of(other) == deployment
        is_older = controller_of(other).get("name") != controller_of(pod)["name"]
        if is_sibling and is_older and "deletionTimestamp" not in other["metadata"]:
            patch = """'{"spec":{"strategy":{"type":"Recreate","rollingUpdate":null}}}'"""
            command = f"kubectl -n {namespace_of(pod)} patch deployment {deployment} -p {patch}"
            cause = f"its rolling update waits for the device that its own old pod {name_of(other)} holds"
            yield failure(f"Deployment {deployment}", cause, f"Set its strategy to Recreate: `{command}`.")
            return


def _deployment_of(pod: Object) -> str:
    """A Deployment names each ReplicaSet for itself and its template's hash."""
    template_hash = labels_of(pod).get("pod-template-hash")
    controller = controller_of(pod)
    if not template_hash or controller.get("kind") != "ReplicaSet":
        return ""
    return str(controller["name"].removesuffix(f"-{template_hash}"))
