"""What doctor, cleanup and the chart know of Onload."""

from collections.abc import Iterator

from hardpoint.api.declaration import Declaration, Pod, ResourceName
from hardpoint.api.model import Finding
from hardpoint.ports.requests import ANNOTATION
from hardpoint.providers.onload.settings import PORT_RESOURCE, SHARED_RESOURCE

_NETWORKS = "k8s.v1.cni.cncf.io/networks"

DECLARATION = Declaration(
    (
        ResourceName(SHARED_RESOURCE, classes={"onload.dra.hardpoint": ""}),
        ResourceName(PORT_RESOURCE, setting="onload.mode: exclusive or multus"),
    ),
    dict.fromkeys(
        ("onload-build", "onload.lock", "onload-installer.lock", "onload-install.log"), "hardpoint onload"
    ),
    domains=(PORT_RESOURCE.partition("/")[0],),
)


def mistakes(pod: Pod) -> Iterator[Finding]:
    from difflib import get_close_matches

    host_network = pod.manifest["spec"].get("hostNetwork")
    keys = {key.lower(): key for key in sorted(pod.annotations)}
    near = get_close_matches(ANNOTATION, keys, n=1, cutoff=0.8)
    if ANNOTATION in pod.annotations and host_network:
        cause = "is ignored: a hostNetwork pod sees its port where it is"
        yield Finding("warning", ANNOTATION, cause, "Remove hostNetwork, or set the address on the node.")
    elif ANNOTATION not in pod.annotations and near:
        cause = f"the annotation {keys[near[0]]} gives the port no address"
        yield Finding("warning", ANNOTATION, cause, f"Write {ANNOTATION}, and create the pod again.")
    for container, asked in pod.limits.items():
        if SHARED_RESOURCE in asked and not (_NETWORKS in pod.annotations or host_network):
            cause = "has Onload but only the ordinary pod network, which is not accelerated"
            remedy = f"Name a macvlan or ipvlan network of the NIC in the annotation {_NETWORKS}."
            yield Finding("warning", f"container {container}", cause, remedy)
