"""Whether the node can do without Onload and its Solarflare ports for a moment."""

import asyncio
import os
import re
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from typing import TypeVar

from hardpoint._util.errors import HardpointError
from hardpoint.api.model import DRA_DRIVER, dra_device_name
from hardpoint.clients.grpc import RpcError
from hardpoint.clients.podresources import list_allocatable, list_pods, socket_path
from hardpoint.clients.proto.podresources_pb2 import ContainerResources
from hardpoint.linux.addresses import addresses_in_environment
from hardpoint.linux.host import Host
from hardpoint.linux.interface_use import traffic_through
from hardpoint.linux.netdev import Interface, read_interface
from hardpoint.providers.onload.ports import Port, find_ports
from hardpoint.providers.onload.settings import PORT_RESOURCE

T = TypeVar("T")

WITHDRAWAL_SECONDS = 15  # longer than the agent's rescan interval, in case it missed the event
_CALL_SECONDS = 10
_STACKS = "/proc/driver/onload/stacks_ul"
_SLOT = re.compile(r"sfc-(.+-)?[0-9]+")  # a child link has its parent in the middle


def check_idle(host: Host, kubelet_root: str) -> None:
    ports = find_ports(host)
    reasons = [*_uplinks(host, ports), *_holders(kubelet_root, ports)]
    stacks = (host.read(_STACKS) or "").splitlines()
    if stacks:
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
    ports = find_ports(host)
    deadline = time.monotonic() + WITHDRAWAL_SECONDS
    while True:
        allocatable = _ask(kubelet_root, list_allocatable) or {}
        offered = [resource for resource, ids in allocatable.items() if _is_onload(resource, ids, ports)]
        if not offered:
            return
        if time.monotonic() > deadline:
            raise HardpointError(
                f"the kubelet still offers {', '.join(sorted(offered))}: give the agent's --state-dir, "
                "so that it sees the lock, or stop the plugin that serves it"
            )
        time.sleep(0.1)


def _uplinks(host: Host, ports: Sequence[Port]) -> Iterator[str]:
    """Unloading sfc drops every port, and whatever is built on one."""
    on_node = [port for function in ports for port in function.by_interface() if port.name]
    for port in on_node:
        stack = _built_on(host, port.name)
        # The agent also spares any bond's member. Here the bond itself must matter to the node.
        tops = {name: f"/sys/class/net/{name}" for name, interface in stack.items() if not interface.master}
        found = traffic_through(host, tops, addresses_in_environment())
        for name, use in found.items():
            yield f"{port} is the node's uplink: {'it' if name == port.name else name} {use}"
        # sysfs does not say which of Open vSwitch's bridges has the port.
        if "ovs-system" in stack:
            yield f"{port} belongs to Open vSwitch, and may be the node's uplink"


def _built_on(host: Host, name: str) -> dict[str, Interface]:
    """The interface, and the bonds, bridges and VLANs above it."""
    lower = read_interface(host, name)
    stack = {name: lower}
    for upper in filter(None, (*lower.uppers, lower.master)):
        stack |= _built_on(host, upper)
    return stack


def _holders(kubelet_root: str, ports: Sequence[Port]) -> Iterator[str]:
    for pod in _ask(kubelet_root, list_pods) or ():
        held = {name for container in pod.containers for name in _held_by(container, ports)}
        if held:
            yield f"pod {pod.namespace}/{pod.name} holds {', '.join(sorted(held))}"


def _held_by(container: ContainerResources, ports: Sequence[Port]) -> Iterator[str]:
    for devices in container.devices:
        if _is_onload(devices.resource_name, devices.device_ids, ports):
            yield devices.resource_name
    for claim in container.dynamic_resources:
        for device in claim.claim_resources:
            if device.driver_name == DRA_DRIVER and _is_claimed_onload(device.device_name, ports):
                yield f"the claim {claim.claim_name}"


def _is_onload(resource: str, ids: Iterable[str], ports: Sequence[Port]) -> bool:
    """By ID, since resources can have any name. That also finds the SR-IOV plugin's virtual functions."""
    addresses = {port.address for port in ports}
    return resource == PORT_RESOURCE or any(id in addresses or _SLOT.fullmatch(id) for id in ids)


def _is_claimed_onload(name: str, ports: Sequence[Port]) -> bool:
    """A name in a ResourceSlice is the ID, then a hash that depends on the resource."""
    id = name.rpartition("-")[0]
    port_ids = {dra_device_name("", port.address).rpartition("-")[0] for port in ports}
    return id in port_ids or bool(_SLOT.fullmatch(id))


def _ask(kubelet_root: str, question: Callable[[str, float], Coroutine[None, None, T]]) -> T | None:
    """None on a node that has no kubelet."""
    path = socket_path(kubelet_root)
    if not os.path.exists(path):
        return None
    try:
        return asyncio.run(question(kubelet_root, _CALL_SECONDS))
    except RpcError as error:
        raise HardpointError(
            f"cannot ask {path} which pods hold Onload ({error}): start the kubelet, or remove that socket "
            "if the node runs no pods"
        ) from error
