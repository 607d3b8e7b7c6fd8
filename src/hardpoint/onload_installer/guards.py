"""Whether the node can do without Onload and its Solarflare ports for a moment."""

import asyncio
import os
import re
import time
from collections.abc import Iterator, Sequence
from typing import Any

from hardpoint._util.errors import HardpointError
from hardpoint.api.model import DRA_DRIVER, dra_device_name
from hardpoint.clients.grpc import RpcError, dial
from hardpoint.clients.podresources import POD_RESOURCES, socket_path
from hardpoint.clients.proto import podresources_pb2 as wire
from hardpoint.linux.addresses import addresses_in_environment
from hardpoint.linux.host import Host
from hardpoint.linux.interface_use import traffic_through
from hardpoint.linux.netdev import Interface, read_interface
from hardpoint.providers.onload.ports import Port, find_ports
from hardpoint.providers.onload.settings import PORT_RESOURCE

WITHDRAWAL_SECONDS = 15  # longer than the agent's rescan interval, in case it missed the event
_CALL_SECONDS = 10
_STACKS = "/proc/driver/onload/stacks_ul"
_SLOT = re.compile(r"sfc-[0-9]+")


def check_idle(host: Host, kubelet_root: str) -> None:
    ports = find_ports(host)
    reasons = [*_uplinks(host, ports), *_holders(kubelet_root, ports)]
    if stacks := (host.read(_STACKS) or "").splitlines():
        reasons.append(f"programs hold {len(stacks)} Onload stacks, which `onload_fuser -v` lists")
    reasons += [
        f"{port} is in another network namespace"
        for port in ports
        if not port.name and port.function.driver not in ("", "vfio-pci")
    ]
    if reasons:
        raise HardpointError(f"the drivers cannot be unloaded, as {'; '.join(reasons)}")


def await_withdrawal(host: Host, kubelet_root: str) -> None:
    """Until the kubelet has heard that Onload is unhealthy, it could give it to a new pod."""
    ports, deadline = find_ports(host), time.monotonic() + WITHDRAWAL_SECONDS
    while offered := {
        entry.resource_name
        for entry in _ask(kubelet_root, "GetAllocatableResources", wire.AllocatableResourcesRequest()).devices
        if _is_onload(entry.resource_name, entry.device_ids, ports)
    }:
        if time.monotonic() > deadline:
            raise HardpointError(
                f"the kubelet still offers {', '.join(sorted(offered))}: give the agent's --state-dir, "
                "so that it sees the lock, or stop the plugin that serves it"
            )
        time.sleep(0.1)


def _uplinks(host: Host, ports: Sequence[Port]) -> Iterator[str]:
    """Unloading sfc drops every port, and whatever is built on one."""
    for port in (each for function in ports for each in function.by_interface() if each.name):
        stack = _built_on(host, port.name)
        # The agent also spares any bond's member. Here the bond itself must matter to the node.
        tops = {name: f"/sys/class/net/{name}" for name, interface in stack.items() if not interface.master}
        found = traffic_through(host, tops, addresses_in_environment())
        for name, use in found.items():
            yield f"{port} is the node's uplink: {'it' if name == port.name else name} {use}"
        if "ovs-system" in stack:  # sysfs does not say which bridge
            yield f"{port} belongs to Open vSwitch, and may be the node's uplink"


def _built_on(host: Host, name: str) -> dict[str, Interface]:
    """The interface, and the bonds, bridges and VLANs above it."""
    stack = {name: (lower := read_interface(host, name))}
    for upper in filter(None, (*lower.uppers, lower.master)):
        stack |= _built_on(host, upper)
    return stack


def _holders(kubelet_root: str, ports: Sequence[Port]) -> Iterator[str]:
    for pod in _ask(kubelet_root, "List", wire.ListPodResourcesRequest()).pod_resources:
        held = set()
        for container in pod.containers:
            held |= {
                each.resource_name
                for each in container.devices
                if _is_onload(each.resource_name, each.device_ids, ports)
            }
            held |= {
                f"the claim {claim.claim_name}"
                for claim in container.dynamic_resources
                for each in claim.claim_resources
                if each.driver_name == DRA_DRIVER and _is_claimed_onload(each.device_name, ports)
            }
        if held:
            yield f"pod {pod.namespace}/{pod.name} holds {', '.join(sorted(held))}"


def _is_onload(resource: str, ids: Sequence[str], ports: Sequence[Port]) -> bool:
    """By ID, since resources can have any name. That also finds the SR-IOV plugin's virtual functions."""
    addresses = {port.address for port in ports}
    return resource == PORT_RESOURCE or any(id in addresses or _SLOT.fullmatch(id) for id in ids)


def _is_claimed_onload(name: str, ports: Sequence[Port]) -> bool:
    """A name in a ResourceSlice is the ID, then a hash that depends on the resource."""
    ids = {dra_device_name("", port.address).rpartition("-")[0] for port in ports}
    return (id := name.rpartition("-")[0]) in ids or bool(_SLOT.fullmatch(id))


def _ask(kubelet_root: str, method: str, request: object) -> Any:
    path = socket_path(kubelet_root)
    if not os.path.exists(path):
        return wire.ListPodResourcesResponse() if method == "List" else wire.AllocatableResourcesResponse()

    async def call() -> Any:
        with dial(path) as channel:
            return await POD_RESOURCES.call(channel, method, request, _CALL_SECONDS)

    try:
        return asyncio.run(call())
    except RpcError as error:
        raise HardpointError(
            f"cannot ask {path} which pods hold Onload ({error}): start the kubelet, or remove that socket "
            "if the node runs no pods"
        ) from error
