"""Pods' sandboxes, network namespaces and containers, from containerd or CRI-O."""

import os
import time
from typing import Any

import msgspec

from hardpoint._util.errors import HardpointError
from hardpoint.api.model import Sandbox
from hardpoint.clients.grpc import RpcError, Service, dial
from hardpoint.clients.proto import cri_pb2 as wire
from hardpoint.linux.host import uptime

RUNTIME = Service(wire.DESCRIPTOR, "RuntimeService")
SOCKETS = ("/run/containerd/containerd.sock", "/var/run/crio/crio.sock")

_CALL_SECONDS = 5
_KILL_SECONDS = 120  # as the kubelet allows


class _Namespace(msgspec.Struct):
    type: str = ""
    path: str = ""


class _Linux(msgspec.Struct):
    namespaces: list[_Namespace] | None = None


class _Spec(msgspec.Struct):
    linux: _Linux | None = None


class _Info(msgspec.Struct, rename="camel"):
    runtime_spec: _Spec | None = None
    pid: int = 0  # CRI-O leaves it out when it runs no pause process
    net_namespace_closed: bool = False  # containerd only


class ContainerRuntime:
    def __init__(self, socket: str) -> None:
        self._sockets = (socket,) if socket else SOCKETS

    async def ready_sandboxes(self) -> list[wire.PodSandbox]:
        """Newest first. Raises RpcError."""
        reply = await self._call("ListPodSandbox", wire.ListPodSandboxRequest())
        ready = [sandbox for sandbox in reply.items if sandbox.state == wire.SANDBOX_READY]
        return sorted(ready, key=lambda sandbox: sandbox.created_at, reverse=True)

    async def sandbox(self, listed: wire.PodSandbox) -> Sandbox | None:
        """None for a pod on the node's network. Raises HardpointError."""
        request = wire.PodSandboxStatusRequest(pod_sandbox_id=listed.id, verbose=True)
        reply = await self._call("PodSandboxStatus", request)
        if reply.status.linux.namespaces.options.network == wire.NODE:
            return None
        return sandbox_at(listed, netns_path(reply.info.get("info", "{}")))

    async def running(self, pod_uid: str, name: str) -> list[wire.Container]:
        """The pod's running container of that name, if there is one. Raises RpcError."""
        labels = {"io.kubernetes.pod.uid": pod_uid, "io.kubernetes.container.name": name}
        request = wire.ListContainersRequest(filter=wire.ContainerFilter(label_selector=labels))
        reply = await self._call("ListContainers", request)
        return [container for container in reply.containers if container.state == wire.CONTAINER_RUNNING]

    async def stop(self, container_id: str, grace_seconds: int) -> None:
        """Returns once it has ended. Raises RpcError."""
        request = wire.StopContainerRequest(container_id=container_id, timeout=grace_seconds)
        await self._call("StopContainer", request, grace_seconds + _KILL_SECONDS)

    async def _call(self, method: str, request: object, seconds: float = _CALL_SECONDS) -> Any:
        path = next(filter(os.path.exists, self._sockets), self._sockets[0])
        try:
            with dial(path) as channel:
                return await RUNTIME.call(channel, method, request, seconds)
        except RpcError as error:
            raise RpcError(f"asking the container runtime at {path}: {error}; check --cri-socket") from error


def pod_of(container: wire.Container) -> tuple[str, str]:
    """Its pod's namespace and name."""
    return container.labels["io.kubernetes.pod.namespace"], container.labels["io.kubernetes.pod.name"]


def created_at(container: wire.Container) -> float:
    """In seconds after boot."""
    return uptime() - (time.time() - container.created_at / 1e9)


def sandbox_at(listed: wire.PodSandbox, path: str) -> Sandbox | None:
    """None if the network namespace at `path` is the node's. Raises HardpointError."""
    ours = os.stat("/proc/self/ns/net")
    try:
        theirs = os.stat(path)
    except OSError as error:
        raise HardpointError(f"cannot reach the pod's {path}: {error.strerror}; {_remedy(path)}") from error
    if theirs.st_dev != ours.st_dev:  # the empty file that the namespace is mounted on
        raise HardpointError(f"the pod's {path} is not a network namespace here; {_remedy(path)}")
    if theirs.st_ino == ours.st_ino:
        return None
    pod = listed.metadata
    return Sandbox(listed.id, pod.namespace, pod.name, pod.uid, path, theirs.st_ino)


def netns_path(verbose_info: str) -> str:
    try:
        info = msgspec.json.decode(verbose_info, type=_Info)
    except (msgspec.DecodeError, RecursionError) as error:
        raise HardpointError(
            f"the container runtime's account of the sandbox is unreadable: {error}"
        ) from error
    if info.net_namespace_closed:
        raise HardpointError("the pod's network namespace is closed")
    linux = info.runtime_spec.linux if info.runtime_spec else None
    for namespace in (linux.namespaces if linux else None) or ():
        if namespace.type == "network" and namespace.path:
            return namespace.path
    if info.pid > 0:
        return f"/proc/{info.pid}/ns/net"
    raise HardpointError("the container runtime names no network namespace for the pod; upgrade the runtime")


def _remedy(path: str) -> str:
    if path.startswith("/proc/"):
        return "give the agent hostPID"
    return f"mount the node's {os.path.dirname(path)} into the agent with mountPropagation: HostToContainer"
