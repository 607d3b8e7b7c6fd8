"""The kubelet's side of the device plugin and PodResources APIs, over real gRPC."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import msgspec
from grpclib.client import Channel
from grpclib.const import Status
from grpclib.exceptions import GRPCError

from hardpoint._util.aio import Latest
from hardpoint._util.state import write_atomically
from hardpoint.api.model import DeviceNode, Grant, Mount, natural_order
from hardpoint.clients.checkpoint import CHECKPOINT, PodDevicesEntry, read_checkpoint
from hardpoint.clients.grpc import Listener, RpcError
from hardpoint.clients.podresources import POD_RESOURCES, socket_path
from hardpoint.clients.proto import deviceplugin_pb2 as wire
from hardpoint.clients.proto import podresources_pb2 as pods_wire
from hardpoint.inventory.limits import MAX_LIST_BYTES
from hardpoint.kubelet.deviceplugin.server import DEVICE_PLUGIN, REGISTRATION

_CALL_SECONDS = 30


class AdmissionError(Exception):
    """A pod or an allocation was refused."""


class Kubelet:
    """Use as `async with Kubelet(directory) as kubelet`. Keep the directory's path short, for its sockets.

    It keeps the real one's habits: it dials back inside Register, never dials again by itself, knows
    connections by resource name alone, drops a list over 4 MiB, and deletes every socket when it starts.
    """

    def __init__(self, root: str | Path) -> None:
        self.root = Path(root)
        self.plugin_directory = self.root / "device-plugins"
        self.devices: dict[str, dict[str, bool]] = {}  # by resource: whether each ID is healthy
        self.registrations: list[str] = []  # resource names, in order
        self.pods: dict[str, dict[str, list[str]]] = {}  # by name: IDs by resource
        self._uids: dict[str, str] = {}  # by pod name, where it is not uid-<name>
        self._responses: dict[tuple[str, str], bytes] = {}  # by resource and ID
        self._plugins: dict[str, tuple[Channel, wire.DevicePluginOptions]] = {}
        self._streams: set[asyncio.Task[None]] = set()
        self._changes = Latest(0)
        self._listeners = [
            Listener(self.plugin_directory / "kubelet.sock", REGISTRATION.routes(Register=self._register)),
            Listener(
                socket_path(str(self.root)),
                POD_RESOURCES.routes(List=self._list_pods, GetAllocatableResources=self._list_allocatable),
            ),
        ]

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def start(self) -> None:
        for listener in self._listeners:
            Path(listener.path).parent.mkdir(parents=True, exist_ok=True)
        for entry in self.plugin_directory.iterdir():
            if entry.is_socket():
                entry.unlink(missing_ok=True)
        for listener in reversed(self._listeners):
            await listener.bind()

    async def stop(self) -> None:
        for listener in self._listeners:
            listener.close()
        for stream in self._streams:
            stream.cancel()
        await asyncio.gather(*self._streams, return_exceptions=True)

    async def restart(self) -> None:
        await self.stop()
        await self.start()

    def allocatable(self, resource: str) -> int:
        """Healthy devices, held or not, as on the Node."""
        return sum(self.devices.get(resource, {}).values())

    async def until(self, condition: Callable[[], object], timeout: float = 30) -> None:
        """Wait for something about this kubelet to become true."""
        try:
            async with asyncio.timeout(timeout):
                await self._changes.until(lambda _: condition())
        except TimeoutError:
            have = {resource: self.allocatable(resource) for resource in self.devices}
            raise TimeoutError(f"gave up after {timeout} s; allocatable is {have}") from None

    async def until_allocatable(self, resource: str, count: int) -> None:
        await self.until(lambda: resource in self.devices and self.allocatable(resource) == count)

    async def allocate(self, resource: str, ids: Sequence[str]) -> Grant:
        """One Allocate call for one container, with no bookkeeping."""
        request = wire.AllocateRequest(container_requests=[wire.ContainerAllocateRequest(devices_ids=ids)])
        (given,) = (await self._call(resource, "Allocate", request)).container_responses
        self._responses |= dict.fromkeys(((resource, id) for id in ids), given.SerializeToString())
        return Grant(
            tuple(
                DeviceNode(node.host_path, node.container_path, node.permissions) for node in given.devices
            ),
            tuple(Mount(mount.host_path, mount.container_path, mount.read_only) for mount in given.mounts),
            dict(given.envs),
        )

    async def admit(self, pod: str, resource: str, count: int = 1) -> Grant:
        """Give a one-container pod in the namespace `default` free devices, and start it."""
        held = {id for each in self.pods.values() for id in each.get(resource, ())}
        healthy = {id for id, healthy in self.devices.get(resource, {}).items() if healthy}
        free = sorted(healthy - held, key=natural_order)
        if len(free) < count:
            raise AdmissionError(f"Insufficient {resource}")
        options = self._plugins[resource][1]
        if options.get_preferred_allocation_available:
            choice = wire.ContainerPreferredAllocationRequest(available_deviceIDs=free, allocation_size=count)
            request = wire.PreferredAllocationRequest(container_requests=[choice])
            (preferred,) = (await self._call(resource, "GetPreferredAllocation", request)).container_responses
            free = list(dict.fromkeys([id for id in preferred.deviceIDs if id in free] + free))
        grant = await self.allocate(resource, free[:count])
        self.pods.setdefault(pod, {})[resource] = free[:count]
        self._checkpoint()
        if options.pre_start_required:
            await self._call(
                resource, "PreStartContainer", wire.PreStartContainerRequest(devices_ids=free[:count])
            )
        return grant

    def delete(self, pod: str) -> None:
        """Like the real one, it tells no plugin."""
        del self.pods[pod]

    async def _call(self, resource: str, method: str, request: object) -> Any:
        if resource not in self._plugins:
            raise AdmissionError(f"no plugin serves {resource}")
        try:
            return await DEVICE_PLUGIN.call(self._plugins[resource][0], method, request, _CALL_SECONDS)
        except RpcError as error:
            raise AdmissionError(str(error)) from error

    async def _register(self, request: wire.RegisterRequest) -> wire.Empty:
        if request.version != "v1beta1":
            raise GRPCError(Status.UNKNOWN, f"unsupported version {request.version}")
        channel = Channel(path=str(self.plugin_directory / request.endpoint))
        with contextlib.ExitStack() as failing:
            failing.callback(channel.close)
            try:
                options = await DEVICE_PLUGIN.call(channel, "GetDevicePluginOptions", wire.Empty(), 10)
            except RpcError as error:
                raise GRPCError(Status.UNKNOWN, f"failed to dial device plugin: {error}") from error
            failing.pop_all()
        self._plugins[request.resource_name] = channel, options
        self.registrations.append(request.resource_name)
        stream = asyncio.create_task(self._listen(request.resource_name, channel))
        self._streams.add(stream)
        stream.add_done_callback(lambda _: self._disconnected(request.resource_name, channel, stream))
        return wire.Empty()

    async def _listen(self, resource: str, channel: Channel) -> None:
        with contextlib.suppress(RpcError):
            async with contextlib.aclosing(
                DEVICE_PLUGIN.stream(channel, "ListAndWatch", wire.Empty())
            ) as lists:
                async for listed in lists:
                    if listed.ByteSize() > MAX_LIST_BYTES:
                        return
                    self.devices[resource] = {
                        device.ID: device.health == "Healthy" for device in listed.devices
                    }
                    self._changes.set(self._changes.value + 1)

    def _disconnected(self, resource: str, channel: Channel, stream: "asyncio.Task[None]") -> None:
        self._streams.discard(stream)
        channel.close()
        if newest := self._plugins.pop(resource, None):
            newest[0].close()  # even if it is another plugin's, as in Kubernetes 1.34
        if resource in self.devices:
            self.devices[resource] = dict.fromkeys(self.devices[resource], False)
        self._changes.set(self._changes.value + 1)

    def _checkpoint(self) -> None:
        entries = [
            PodDevicesEntry(
                self._uids.get(pod, f"uid-{pod}"),
                "app",
                resource,
                {"-1": ids},
                b"".join(dict.fromkeys(self._responses.get((resource, id), b"") for id in ids)),
            )
            for pod, held in self.pods.items()
            for resource, ids in held.items()
        ]
        if entries != (read_checkpoint(str(self.plugin_directory)) or []):
            content = msgspec.json.encode({"Data": {"PodDeviceEntries": entries}})
            write_atomically(self.plugin_directory / CHECKPOINT, content)

    async def _list_pods(self, _: object) -> pods_wire.ListPodResourcesResponse:
        self._checkpoint()
        reply = pods_wire.ListPodResourcesResponse()
        for name, held in self.pods.items():
            container = reply.pod_resources.add(name=name, namespace="default").containers.add(name="app")
            for resource, ids in held.items():
                container.devices.add(resource_name=resource, device_ids=ids)
        return reply

    async def _list_allocatable(self, _: object) -> pods_wire.AllocatableResourcesResponse:
        reply = pods_wire.AllocatableResourcesResponse()
        for resource, devices in self.devices.items():
            for id in filter(devices.get, devices):
                reply.devices.add(resource_name=resource, device_ids=[id])
        return reply
