"""The container runtime's calls at each step of a pod's life.

They are serial across the node, and one that takes 2 s is skipped: a handler must not wait long.
"""

import asyncio
from collections.abc import Sequence
from typing import NoReturn, Protocol

from hardpoint.clients.grpc import RpcError
from hardpoint.clients.proto import nri_pb2 as wire
from hardpoint.clients.ttrpc import Connection, Handler

_SERVICES = wire.DESCRIPTOR.services_by_name
_EVENTS = wire.RUN_POD_SANDBOX, wire.STOP_POD_SANDBOX, wire.CREATE_CONTAINER
_REGISTER_SECONDS = 10


class Plugin(Protocol):
    """A HardpointError fails that step of the pod, and its text reaches the pod's events."""

    def connected(self) -> None:
        """Events follow. Those that were missed are not replayed."""

    async def run_sandbox(self, pod: wire.PodSandbox) -> None: ...

    async def stop_sandbox(self, pod: wire.PodSandbox) -> None: ...

    def create_container(self, pod: wire.PodSandbox, mounts: Sequence[str]) -> None:
        """`mounts` are paths in the container, with those from CDI."""


def netns_path(pod: wire.PodSandbox) -> str:
    """Empty for a pod on the node's network."""
    paths = (namespace.path for namespace in pod.linux.namespaces if namespace.type == "network")
    return next(paths, "")


async def serve(socket: str, plugin: Plugin) -> NoReturn:
    """For as long as one connection lasts. Raises RpcError."""
    try:
        reader, writer = await asyncio.open_unix_connection(socket)
    except OSError as error:
        raise RpcError(error.strerror or str(error)) from error
    connection = Connection(reader, writer, _SERVICES["Plugin"], _handlers(plugin))
    # Both run at once, since Configure can overtake the answer to the registration. They are not in a
    # TaskGroup, because Python 3.11's drops a cancellation that comes just as the connection ends.
    tasks = asyncio.create_task(connection.serve()), asyncio.create_task(_register(connection))
    try:
        for finished in asyncio.as_completed(tasks):
            await finished
    finally:
        writer.close()
        for task in tasks:
            task.cancel()
            task.add_done_callback(_discard_error)
    raise AssertionError("serving ends only by an error")


def _discard_error(task: "asyncio.Task[None]") -> None:
    """One error is raised already, and asyncio would log a second one that nobody has asked for."""
    if not task.cancelled():
        task.exception()


async def _register(connection: Connection) -> None:
    request = wire.RegisterPluginRequest(plugin_name="hardpoint", plugin_idx="10")
    try:
        async with asyncio.timeout(_REGISTER_SECONDS):
            await connection.call(_SERVICES["Runtime"].methods_by_name["RegisterPlugin"], request)
    except TimeoutError:
        raise RpcError(f"no answer in {_REGISTER_SECONDS} s") from None


def _handlers(plugin: Plugin) -> dict[str, Handler]:
    async def configure(_: wire.Empty) -> wire.ConfigureResponse:
        return wire.ConfigureResponse(events=sum(1 << (event - 1) for event in _EVENTS))

    async def synchronize(request: wire.SynchronizeRequest) -> wire.SynchronizeResponse:
        if not request.more:
            plugin.connected()
        return wire.SynchronizeResponse(more=request.more)

    async def run(request: wire.PodRequest | wire.StateChangeEvent) -> wire.Empty:
        await plugin.run_sandbox(request.pod)
        return wire.Empty()

    async def stop(request: wire.PodRequest | wire.StateChangeEvent) -> wire.Empty:
        await plugin.stop_sandbox(request.pod)
        return wire.Empty()

    async def change(request: wire.StateChangeEvent) -> wire.Empty:
        handler = {wire.RUN_POD_SANDBOX: run, wire.STOP_POD_SANDBOX: stop}.get(request.event)
        return await handler(request) if handler else wire.Empty()

    async def create(request: wire.PodRequest) -> wire.Empty:
        plugin.create_container(request.pod, [mount.destination for mount in request.container.mounts])
        return wire.Empty()

    return {
        "Configure": configure,
        "Synchronize": synchronize,
        "StateChange": change,
        "RunPodSandbox": run,
        "StopPodSandbox": stop,
        "CreateContainer": create,
    }
