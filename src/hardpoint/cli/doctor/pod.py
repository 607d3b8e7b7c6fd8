"""Reads what the cluster has on one pod, and runs the checks that apply to it."""

from collections.abc import Awaitable, Callable, Mapping

from hardpoint.agent.report import Report
from hardpoint.api.model import EMPTY, Finding
from hardpoint.api.provider import Provider
from hardpoint.cli.cluster.fleet import Fleet, Progress, no_progress, read_fleet
from hardpoint.cli.cluster.objects import (
    Object,
    asks_for_devices,
    name_of,
    namespace_of,
    selects,
)
from hardpoint.cli.cluster.queries import UNFINISHED, list_if_allowed, pod_path, pods_in, warning_events
from hardpoint.cli.cluster.reports import fetch_reports
from hardpoint.cli.cluster.usage import in_cluster
from hardpoint.cli.doctor import seccomp
from hardpoint.cli.doctor.claims import read_claims
from hardpoint.cli.doctor.findings import (
    access_gaps,
    across_nodes,
    closest,
    failure,
)
from hardpoint.cli.doctor.modes import check_modes
from hardpoint.cli.doctor.provider_checks import ask_providers, summarise_for_providers
from hardpoint.cli.doctor.scheduled import ScheduledPod
from hardpoint.cli.doctor.unscheduled import explain_unscheduled
from hardpoint.cli.doctor.workloads import cannot_create
from hardpoint.clients.kube import Client
from hardpoint.webhook import diagnosis

LocalReports = Mapping[str, Callable[[], Awaitable[Report]]]  # By the node's name.


async def explain_pod(
    client: Client,
    kinds: Mapping[str, type[Provider]],
    namespace: str,
    name: str,
    local_reports: LocalReports = EMPTY,
    progress: Progress = no_progress,
) -> list[Finding]:
    """`local_reports` has the node that this runs on, for when its agent is no pod. Raises ApiError."""
    pod = await client.find(pod_path(namespace, name))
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
        findings += ScheduledPod(pod, claims, events, fleet, usage).check()
    else:
        neighbours = await _neighbours(client, fleet, namespace)
        findings += explain_unscheduled(pod, claims, fleet, usage, neighbours)
        reports = {at: report for at, report in reports.items() if selects(pod["spec"], fleet.nodes[at])}
    summary = summarise_for_providers(pod, claims, reports, usage)
    summary, unanswered = await seccomp.with_kubelet_defaults(client, summary, fleet, usage)
    findings += unanswered
    findings += seccomp.check_named_profiles(summary, reports, fleet)
    findings += diagnosis.check_pod(summary)
    findings += ask_providers(summary, kinds)
    findings += across_nodes({at: check_modes(pod, report) for at, report in reports.items()}, fleet)
    if diagnosis.unmutated(summary):
        findings.append(await diagnosis.check_webhook(client, namespace))
    return findings + access_gaps(fleet.gaps)


async def _neighbours(client: Client, fleet: Fleet, namespace: str) -> list[Object]:
    """A tenant cannot list all pods, but can list these."""
    if fleet.pods is not None:
        return [pod for pod in fleet.pods if namespace_of(pod) == namespace]
    return await list_if_allowed(client, pods_in(namespace), selector=UNFINISHED) or []


async def _explain_absent_pod(client: Client, namespace: str, name: str) -> list[Finding]:
    """A pod that the webhook's absence keeps out leaves a trace only on its controller."""
    pods = await list_if_allowed(client, pods_in(namespace))
    names = [name_of(pod) for pod in pods or ()]
    generated = [other for other in names if other.startswith(f"{name}-")]
    near = generated[0] if generated else closest(name, names)
    remedy = f"Try --pod {namespace}/{near}." if near else f"See `kubectl -n {namespace} get pods`."
    findings = [failure(f"pod {namespace}/{name}", "does not exist", remedy)]
    for event in await warning_events(client, namespace, "reason=FailedCreate"):
        owner = event["involvedObject"]
        if not (owner["name"].startswith(name) or name.startswith(owner["name"])):
            continue
        message = event.get("message", "")
        findings.append(cannot_create(owner["kind"], owner["name"], message))
        if diagnosis.NAME in message:
            findings.append(await diagnosis.check_webhook(client, namespace))
        break
    return findings
