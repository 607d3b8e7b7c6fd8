"""The kubelet's PodResources API. Each call raises RpcError."""

import os
from collections.abc import Sequence

from grpclib.client import Channel

from hardpoint.clients.grpc import Service, dial
from hardpoint.clients.proto import podresources_pb2 as wire

POD_RESOURCES = Service(wire.DESCRIPTOR, "PodResourcesLister")
CALL_SECONDS = 5


def socket_path(kubelet_root: str) -> str:
    return os.path.join(kubelet_root, "pod-resources", "kubelet.sock")


async def list_pods(kubelet_root: str, seconds: float = CALL_SECONDS) -> Sequence[wire.PodResources]:
    with dial(socket_path(kubelet_root)) as channel:
        return await list_pods_over(channel, seconds)


async def list_pods_over(channel: Channel, seconds: float) -> Sequence[wire.PodResources]:
    """Every pod, without its ordinary init containers. Up to Kubernetes 1.33, finished pods too."""
    reply = await POD_RESOURCES.call(channel, "List", wire.ListPodResourcesRequest(), seconds)
    return list(reply.pod_resources)


async def list_allocatable(kubelet_root: str, seconds: float = CALL_SECONDS) -> dict[str, set[str]]:
    """The healthy device IDs that the kubelet has now, by resource."""
    with dial(socket_path(kubelet_root)) as channel:
        request = wire.AllocatableResourcesRequest()
        reply = await POD_RESOURCES.call(channel, "GetAllocatableResources", request, seconds)
    found: dict[str, set[str]] = {}
    for entry in reply.devices:
        found.setdefault(entry.resource_name, set()).update(entry.device_ids)
    return found
