"""The kubelet's side of the device plugin and PodResources APIs, over real gRPC."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping, Sequence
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
from hardpoint.core.limits import MAX_LIST_BYTES
from hardpoint.kubelet.deviceplugin.server import DEVICE_PLUGIN, REGISTRATION

_CALL_SECONDS = 30


class AdmissionError(Exception):
    """A pod or an allocation was refused."""


class Kubelet:
    """Use as `async with Kubelet(directory) as kubelet`. Keep the directory's path short, for its sockets.

    It keeps the real one's habits:

    - It dials back inside Register, and never dials again by itself.
    - It knows connections by resource name alone, and drops a list over 4 MiB.
    - As after Kubernetes 1.34, it refuses a socket that is still connected, and then until it restarts.
    - It deletes every socket in the plugin directory when it starts.
    - It admits one pod at a time.
    - It writes its checkpoint once for each container, and again at every list from any plugin.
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
        self._connected_sockets: set[str] = set()
        self._refused_sockets: set[str] = set()
        self._changes = Latest(0)
        self._admitting = asyncio.Lock()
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
        self._refused_sockets.clear()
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
        """Make one Allocate call for one container, with no bookkeeping."""
        request = wire.AllocateRequest(container_requests=[wire.ContainerAllocateRequest(devices_ids=ids)])
        reply = await self._call(resource, "Allocate", request)
        (response,) = reply.container_responses
        for id in ids:
            self._responses[resource, id] = response.SerializeToString()
        nodes = [
            DeviceNode(node.host_path, node.container_path, node.permissions) for node in response.devices
        ]
        mounts = [Mount(mount.host_path, mount.container_path, mount.read_only) for mount in response.mounts]
        return Grant(tuple(nodes), tuple(mounts), dict(response.envs))

    async def admit(self, pod: str, resource: str, count: int = 1) -> Grant:
        """Give a one-container pod in the namespace `default` free devices, and start it."""
        grants = await self.admit_limits(pod, {resource: count})
        return grants[resource]

    async def admit_limits(self, pod: str, limits: Mapping[str, int], pause: float = 0) -> dict[str, Grant]:
        """Like `admit`, for a container that asks for several resources. Gives the grants by resource.

        `pause` is the time in seconds between two Allocate calls, which a busy node can stretch.
        """
        async with self._admitting:
            grants = await self._allocate_container(pod, limits, pause)
        for resource in limits:
            _, options = self._plugin(resource)
            if options.pre_start_required:
                request = wire.PreStartContainerRequest(devices_ids=self.pods[pod][resource])
                await self._call(resource, "PreStartContainer", request)
        return grants

    async def _allocate_container(
        self, pod: str, limits: Mapping[str, int], pause: float
    ) -> dict[str, Grant]:
        """Each resource counts as the pod's once its Allocate returns, before the checkpoint says so."""
        grants: dict[str, Grant] = {}
        try:
            for resource, count in limits.items():
                if grants:
                    await asyncio.sleep(pause)
                ids = await self._choose(resource, count)
                grants[resource] = await self.allocate(resource, ids)
                self.pods.setdefault(pod, {})[resource] = ids
        except AdmissionError:
            # The pod has failed, which frees what it was given so far.
            if grants:
                del self.pods[pod]
            raise
        self._write_checkpoint()
        return grants

    async def _choose(self, resource: str, count: int) -> list[str]:
        held = {id for resources in self.pods.values() for id in resources.get(resource, ())}
        healthy = {id for id, is_healthy in self.devices.get(resource, {}).items() if is_healthy}
        free = sorted(healthy - held, key=natural_order)
        if len(free) < count:
            raise AdmissionError(f"Insufficient {resource}")
        _, options = self._plugin(resource)
        if not options.get_preferred_allocation_available:
            return free[:count]
        choice = wire.ContainerPreferredAllocationRequest(available_deviceIDs=free, allocation_size=count)
        request = wire.PreferredAllocationRequest(container_requests=[choice])
        reply = await self._call(resource, "GetPreferredAllocation", request)
        (response,) = reply.container_responses
        preferred = [id for id in response.deviceIDs if id in free]
        return list(dict.fromkeys(preferred + free))[:count]

    def delete(self, pod: str) -> None:
        """Like the real one, it tells no plugin."""
        del self.pods[pod]

    def _plugin(self, resource: str) -> tuple[Channel, wire.DevicePluginOptions]:
        if resource not in self._plugins:
            raise AdmissionError(f"no plugin serves {resource}")
        return self._plugins[resource]

    async def _call(self, resource: str, method: str, request: object) -> Any:
        channel, _ = self._plugin(resource)
        try:
            return await DEVICE_PLUGIN.call(channel, method, request, _CALL_SECONDS)
        except RpcError as error:
            raise AdmissionError(str(error)) from error

    async def _register(self, request: wire.RegisterRequest) -> wire.Empty:
        if request.version != "v1beta1":
            raise GRPCError(Status.UNKNOWN, f"unsupported version {request.version}")
        if request.endpoint in self._connected_sockets | self._refused_sockets:
            self._refused_sockets.add(request.endpoint)
            raise GRPCError(Status.UNKNOWN, f"device plugin already connected: {request.endpoint}")
        channel = Channel(path=str(self.plugin_directory / request.endpoint))
        with contextlib.ExitStack() as failing:
            failing.callback(channel.close)
            try:
                options = await DEVICE_PLUGIN.call(channel, "GetDevicePluginOptions", wire.Empty(), 10)
            except RpcError as error:
                raise GRPCError(Status.UNKNOWN, f"failed to dial device plugin: {error}") from error
            failing.pop_all()
        self._plugins[request.resource_name] = channel, options
        self._connected_sockets.add(request.endpoint)
        self.registrations.append(request.resource_name)
        stream = asyncio.create_task(self._listen(request.resource_name, channel))
        self._streams.add(stream)
        stream.add_done_callback(lambda _: self._disconnected(request, channel, stream))
        return wire.Empty()

    async def _listen(self, resource: str, channel: Channel) -> None:
        lists = DEVICE_PLUGIN.stream(channel, "ListAndWatch", wire.Empty())
        with contextlib.suppress(RpcError):
            async with contextlib.aclosing(lists):
                async for listed in lists:
                    if listed.ByteSize() > MAX_LIST_BYTES:
                        return
                    self.devices[resource] = {
                        device.ID: device.health == "Healthy" for device in listed.devices
                    }
                    self._write_checkpoint()
                    self._announce_change()

    def _disconnected(
        self, registration: wire.RegisterRequest, channel: Channel, stream: "asyncio.Task[None]"
    ) -> None:
        resource = registration.resource_name
        self._streams.discard(stream)
        self._connected_sockets.discard(registration.endpoint)
        channel.close()
        if resource in self._plugins:
            # As in Kubernetes 1.34, this closes the newest connection, even if it is another plugin's.
            newest, _ = self._plugins.pop(resource)
            newest.close()
        if resource in self.devices:
            self.devices[resource] = dict.fromkeys(self.devices[resource], False)
        self._announce_change()

    def _announce_change(self) -> None:
        self._changes.set(self._changes.value + 1)

    def _checkpoint_entries(self) -> list[PodDevicesEntry]:
        entries = []
        for pod, resources in self.pods.items():
            uid = self._uids.get(pod, f"uid-{pod}")
            for resource, ids in resources.items():
                responses = dict.fromkeys(self._responses.get((resource, id), b"") for id in ids)
                entries.append(PodDevicesEntry(uid, "app", resource, {"-1": ids}, b"".join(responses)))
        return entries

    def _write_checkpoint(self) -> None:
        registered = {
            resource: [id for id, is_healthy in devices.items() if is_healthy]
            for resource, devices in self.devices.items()
        }
        data = {"PodDeviceEntries": self._checkpoint_entries() or None, "RegisteredDevices": registered}
        write_atomically(self.plugin_directory / CHECKPOINT, msgspec.json.encode({"Data": data}))

    def _record_added_pods(self) -> None:
        """Record the pods that a test has put straight into `pods`, as their admission would have."""
        if self._admitting.locked():
            return
        if self._checkpoint_entries() != (read_checkpoint(str(self.plugin_directory)) or []):
            self._write_checkpoint()

    async def _list_pods(self, _: object) -> pods_wire.ListPodResourcesResponse:
        self._record_added_pods()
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
