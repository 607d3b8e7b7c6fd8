"""Whether pods can get the seccomp profile that their hardware needs.

Only a kubelet can tell whether it has `seccompDefault`, wherever its distribution keeps its config. Asking
it takes `nodes/proxy`, which also lets its holder run commands in any pod, so no role of the chart has it.
"""

import asyncio
from collections import defaultdict
from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from hardpoint.agent.report import Report
from hardpoint.api.declaration import SECCOMP_DEFAULT_TRAIT, SECCOMP_DIRECTORY, Pod
from hardpoint.api.model import Finding
from hardpoint.cli.cluster.fleet import Fleet
from hardpoint.cli.cluster.objects import Object, containers, dig, selects
from hardpoint.cli.cluster.usage import ClusterUsage
from hardpoint.cli.doctor.findings import NODE, across_nodes, warning
from hardpoint.clients.kube import ApiError, Client, url
from hardpoint.core.names import abridged

_NODES_ASKED = 8
_ANSWER_SECONDS = 10


def check_profile_directory(report: Report) -> list[Finding]:
    directory = report.missing_seccomp_dir
    if not directory or report.observing or report.kubelet.root_error:  # A wrong root has its own finding.
        return []
    cause = f"the agent sees no {directory}, so it keeps no profile for pods that cannot use RuntimeDefault"
    remedy = f"Run `mkdir -p {directory}` on {NODE}. If the agent is a pod, mount that directory there too."
    return [warning("seccomp", cause, remedy)]


def check_named_profiles(pod: Pod, reports: Mapping[str, Report], fleet: Fleet) -> list[Finding]:
    """`reports` are of the nodes that the pod has or could have."""
    paths = (_profile_of(pod, container).get("localhostProfile", "") for container in _confined(pod))
    if not any(path.startswith(f"{SECCOMP_DIRECTORY}/") for path in paths):
        return []
    return across_nodes({node: check_profile_directory(report) for node, report in reports.items()}, fleet)


async def with_kubelet_defaults(
    client: Client, pod: Pod, fleet: Fleet, usage: ClusterUsage
) -> tuple[Pod, list[Finding]]:
    """Adds each kubelet's `seccompDefault` to the traits, if that decides whether the pod can work.

    Also gives a warning of the nodes on which that stays unknown.
    """
    profiles = dict(_profiles_not_named(pod, fleet))
    if not profiles:
        return pod, []
    nodes = _possible_nodes(pod, set(profiles), fleet, usage)
    asked = nodes[:_NODES_ASKED]
    answers = await asyncio.gather(*(_ask_kubelet(client, node) for node in asked))
    traits = dict(pod.traits)
    unknown_by_reason = defaultdict(list)
    for node, answer in zip(asked, answers, strict=True):
        if isinstance(answer, bool):
            traits[node] = {**traits.get(node, {}), SECCOMP_DEFAULT_TRAIT: int(answer)}
        else:
            unknown_by_reason[answer].append(node)
    if nodes != asked:
        unknown_by_reason[f"doctor asks only {_NODES_ASKED} kubelets"] = nodes[_NODES_ASKED:]
    return replace(pod, traits=traits), _warn_of_unknown(unknown_by_reason, min(profiles.values()))


def _confined(pod: Pod) -> Iterator[Object]:
    """The runtime applies no profile to a privileged container."""
    for container in containers(dict(pod.manifest)):
        if not dig(container, "securityContext", "privileged"):
            yield container


def _profile_of(pod: Pod, container: Object) -> Object:
    own = dig(container, "securityContext", "seccompProfile")
    return own or dig(pod.manifest, "spec", "securityContext", "seccompProfile") or {}


def _profiles_not_named(pod: Pod, fleet: Fleet) -> Iterator[tuple[str, str]]:
    """Each resource that has a profile and goes to a container that names none, with that profile."""
    for container in _confined(pod):
        if _profile_of(pod, container):
            continue
        name = container["name"]
        for resource in [*pod.limits[name], *(pod.claimed.get(name) or ())]:
            declared = fleet.declared.get(resource)
            if declared and declared.seccomp_profile:
                yield resource, declared.seccomp_profile


def _possible_nodes(pod: Pod, resources: set[str], fleet: Fleet, usage: ClusterUsage) -> list[str]:
    spec = pod.manifest["spec"]
    if spec.get("nodeName"):
        return [spec["nodeName"]]
    offering = (node for node in fleet.nodes if resources & usage.get(node, {}).keys())
    return sorted(node for node in offering if selects(spec, fleet.nodes[node]))


async def _ask_kubelet(client: Client, node: str) -> bool | str:
    """Whether it has `seccompDefault`, or why that is unknown."""
    try:
        async with asyncio.timeout(_ANSWER_SECONDS):
            answer = await client.get(url("/api/v1/nodes/{}/proxy/configz", node))
    except ApiError as error:
        if error.status == 403:
            return "your role cannot get nodes/proxy"
        answer = None
    except TimeoutError:
        answer = None
    config = dig(answer, "kubeletconfig")
    return "the kubelet does not give its config" if config is None else bool(config.get("seccompDefault"))


def _warn_of_unknown(nodes_by_reason: Mapping[str, list[str]], profile: str) -> list[Finding]:
    if not nodes_by_reason:
        return []
    where = "; ".join(f"on {abridged(nodes)}, {reason}" for reason, nodes in nodes_by_reason.items())
    cause = f"the pod names no profile, and whether seccompDefault would stop it is not checked: {where}"
    line = f"seccompProfile: {{type: Localhost, localhostProfile: {SECCOMP_DIRECTORY}/{profile}}}"
    return [warning("seccomp", cause, f"In the pod's securityContext, set `{line}`, which works either way.")]
