"""Whether each node has a working agent, as seen from the API server. Nothing here does I/O."""

import re
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from hardpoint.api.model import Finding
from hardpoint.cli.cluster.agents import AGENTS
from hardpoint.cli.cluster.fleet import Fleet
from hardpoint.cli.cluster.objects import (
    Object,
    amounts,
    condition,
    container_statuses,
    containers,
    dig,
    fits_affinity,
    full_name,
    is_ready,
    missing_labels,
    name_of,
    namespace_of,
    reason_and_message,
    untolerated,
)
from hardpoint.cli.doctor.findings import IN_AGENT, NODE, describe_command, failure, logs_command, warning
from hardpoint.controllers.node.facts import served_resources
from hardpoint.core.names import abridged

_UNDER_ROOT = re.compile(r"(/\S*)/(pod-resources|plugins_registry) is not a directory")
_ROOT_REMEDY = (
    "Set the chart's host.kubeletRoot to the kubelet's --root-dir. "
    "k0s has /var/lib/k0s/kubelet, and MicroK8s /var/snap/microk8s/common/var/lib/kubelet."
)
_QUOTA_REMEDY = "Set the chart's priorityQuota to true, as distributions/gke.yaml does."


def check_installed(fleet: Fleet) -> Iterator[Finding]:
    if fleet.agents == {} and not fleet.daemon_sets:
        remedy = "Install the chart. If the agents run some other way, run `hardpoint doctor` on their nodes."
        yield warning("agent", f"no pod or DaemonSet has the labels {AGENTS}, or runs `compat`", remedy)


def runs_cleanup(fleet: Fleet, node: str) -> bool:
    """The pod shows this too, for a role that cannot ask it."""
    if node in fleet.cleanups:
        return True
    agents = fleet.agents_on(node)
    if not agents:
        return False
    pod = agents[0].pod
    commands = [container["args"][0] for container in containers(pod) if container.get("args")]
    running = any(dig(status, "state", "running") for status in container_statuses(pod))
    return "cleanup" in commands and running


def cleanup_warning(progress: str) -> Finding:
    remedy = "Uninstall once it is done, or turn the chart's agent.cleanup off to serve devices again."
    return warning("cleanup", f"runs in place of the agent, so nothing is served: {progress}", remedy)


def check_agent_pods(fleet: Fleet, node: str) -> Iterator[Finding]:
    """Why an agent of this node gave no report."""
    pods = [agent.pod for agent in fleet.agents_on(node)]
    if runs_cleanup(fleet, node):
        done = bool(pods) and is_ready(pods[0])
        yield cleanup_warning("done" if done else fleet.cleanups.get(node, "not done yet"))
    elif not pods:
        installed = fleet.agents is not None and (fleet.daemon_sets or fleet.agents)
        if installed and node not in fleet.reports:
            yield _explain_no_pod(fleet, fleet.nodes[node])
    elif node not in fleet.reports or len(pods) > 1:
        silent = [pod for pod in pods if full_name(pod) not in fleet.answered]
        yield from _check_silent_pods(fleet, node, silent)


def _check_silent_pods(fleet: Fleet, node: str, pods: list[Object]) -> Iterator[Finding]:
    for pod in pods:
        if not is_ready(pod):
            yield _explain_unready(fleet, pod)
    ready = list(filter(is_ready, pods))
    if ready and node in fleet.silent:
        cause = f"the host is not checked: {fleet.silent[node]}"
        yield warning("agent", cause, f"Run `{IN_AGENT}hardpoint doctor`.")


def _explain_unready(fleet: Fleet, pod: Object) -> Finding:
    failed_mount = fleet.failed_mounts.get(pod["metadata"]["uid"])
    if failed_mount:
        return _explain_failed_mount(failed_mount)
    status = next(iter(container_statuses(pod)), {})
    last_run = dig(status, "lastState", "terminated") or {}
    if last_run.get("reason") == "OOMKilled":
        remedy = "Raise its memory limit: a replaced plugin's is too low."
        return failure("agent", f"{full_name(pod)} is not ready: it ran out of memory", remedy)
    waiting = dig(status, "state", "waiting") or condition(pod, "PodScheduled")
    why = reason_and_message(waiting) or "see its log"
    last_words = (last_run.get("message") or "").strip()
    if last_words:
        why += f"; it last said: {last_words.splitlines()[-1]}"
    remedy = f"See {describe_command(pod)} and {logs_command(pod)}."
    return failure("agent", f"{full_name(pod)} is not ready: {why}", remedy)


def _explain_failed_mount(message: str) -> Finding:
    absent = _UNDER_ROOT.search(message)
    if absent:
        root, directory = absent.groups()
        cause = f"the agent cannot start: there is no {root}/{directory}, so {root} is not the root"
        return failure("kubelet root", cause, _ROOT_REMEDY)
    remedy = "Correct that path in the chart's `host` values, or in extraHostPaths."
    return failure("agent", f"cannot start: {message}", remedy)


class _Distance(IntEnum):
    """How far a DaemonSet is from covering a node."""

    COVERS = 0
    TAINTS = 1
    LABELS = 2
    AFFINITY = 3
    NO_DAEMON_SET = 4


class _Obstacle(NamedTuple):
    distance: _Distance
    cause: str
    remedy: str


def _explain_no_pod(fleet: Fleet, node: Object) -> Finding:
    """The DaemonSet that comes nearest to covering the node says what is missing."""
    obstacles = [_obstacle(daemon_set, node, fleet) for daemon_set in fleet.daemon_sets]
    no_daemon_set = _Obstacle(
        _Distance.NO_DAEMON_SET, "no pod has its labels", "Install the chart for every node."
    )
    nearest = min(obstacles, default=no_daemon_set)
    allocatable = amounts(dig(node, "status", "allocatable"))
    abandoned = sorted(name for name in served_resources(node) if not allocatable.get(name))
    if abandoned:
        cause = f"no agent runs, so nothing serves {abridged(abandoned)}: {nearest.cause}"
        return failure("agent", cause, nearest.remedy)
    level = failure if nearest.distance is _Distance.COVERS else warning
    return level("agent", f"no agent runs: {nearest.cause}", nearest.remedy)


def _obstacle(daemon_set: Object, node: Object, fleet: Fleet) -> _Obstacle:
    spec = daemon_set["spec"]["template"]["spec"]
    subject = f"DaemonSet {full_name(daemon_set)}"
    labels = missing_labels(spec, node)
    if labels:
        remedy = f"If it has such hardware, run `kubectl label --overwrite node {NODE} {' '.join(labels)}`."
        return _Obstacle(_Distance.LABELS, f"{subject} selects nodes with {', '.join(labels)}", remedy)
    if not fits_affinity(spec, node):
        cause = f"the affinity of {subject} leaves it out"
        return _Obstacle(_Distance.AFFINITY, cause, "Add the node to a pool.")
    # The controller adds tolerations of the kubelet's own taints.
    taints = [taint["key"] for taint in untolerated(spec, node)]
    taints = [key for key in taints if not key.startswith("node.kubernetes.io/")]
    if taints:
        cause = f"{subject} does not tolerate {', '.join(taints)}"
        return _Obstacle(
            _Distance.TAINTS,
            cause,
            f"Add `{{key: {taints[0]}, operator: Exists}}` to its pool's tolerations.",
        )
    refusal = fleet.refused_pods.get(daemon_set["metadata"].get("uid", ""))
    if refusal:
        lacks_quota = "insufficient quota to match" in refusal
        remedy = _QUOTA_REMEDY if lacks_quota else "Put that right, and it tries again."
        return _Obstacle(_Distance.COVERS, f"{subject} cannot create its pod: {refusal}", remedy)
    command = f"kubectl -n {namespace_of(daemon_set)} describe daemonset {name_of(daemon_set)}"
    return _Obstacle(_Distance.COVERS, f"{subject} has made no pod for it", f"See the events of `{command}`.")
