"""Settings that only a node's kubelet can tell, wherever its distribution keeps them."""

import asyncio
from collections.abc import Iterator

from msgspec.structs import replace

from hardpoint.api.declaration import SECCOMP_DEFAULT_TRAIT, Pod
from hardpoint.cli.cluster.fleet import Fleet
from hardpoint.cli.cluster.objects import containers, dig
from hardpoint.cli.cluster.usage import ClusterUsage
from hardpoint.clients.kube import ApiError, Client, url

_NODES_ASKED = 8  # The nodes that have one kind of hardware are mostly set up alike.
_ANSWER_SECONDS = 10


async def with_seccomp_default(client: Client, pod: Pod, fleet: Fleet, usage: ClusterUsage) -> Pod:
    """Adds each kubelet's `seccompDefault` to the traits, if that decides whether the pod can work."""
    resources = set(_used_without_a_profile(pod, fleet))
    if not resources:
        return pod
    own_node = pod.manifest["spec"].get("nodeName")
    nodes = [own_node] if own_node else sorted(node for node in usage if resources & usage[node].keys())
    nodes = nodes[:_NODES_ASKED]
    answers = await asyncio.gather(*(_has_seccomp_default(client, node, fleet.gaps) for node in nodes))
    traits = dict(pod.traits)
    for node, is_set in zip(nodes, answers, strict=True):
        traits[node] = {**traits.get(node, {}), SECCOMP_DEFAULT_TRAIT: int(is_set)}
    return replace(pod, traits=traits)


def _used_without_a_profile(pod: Pod, fleet: Fleet) -> Iterator[str]:
    """The resources with a seccomp profile of their own that containers use without naming any."""
    if dig(pod.manifest, "spec", "securityContext", "seccompProfile"):
        return
    with_profile = {name for name, resource in fleet.declared.items() if resource.seccomp_profile}
    for container in containers(dict(pod.manifest)):
        if not dig(container, "securityContext", "seccompProfile"):
            name = container["name"]
            yield from with_profile.intersection([*pod.limits[name], *(pod.claimed.get(name) or ())])


async def _has_seccomp_default(client: Client, node: str, gaps: list[str]) -> bool:
    try:
        async with asyncio.timeout(_ANSWER_SECONDS):
            answer = await client.get(url("/api/v1/nodes/{}/proxy/configz", node))
    except ApiError as error:
        if error.status == 403:
            gaps.append("your role cannot get nodes/proxy, to see whether the kubelet has seccompDefault")
        return False
    except TimeoutError:
        return False  # A kubelet that does not answer is a finding of its own.
    return bool(dig(answer, "kubeletconfig", "seccompDefault"))
