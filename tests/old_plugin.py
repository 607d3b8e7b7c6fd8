"""A stand-in for a plugin that hardpoint replaces: a fixed socket name, a fixed list, one registration."""

import asyncio
import signal
import sys
from pathlib import Path

from hardpoint.clients.grpc import Listener, dial
from hardpoint.clients.proto import deviceplugin_pb2 as wire
from hardpoint.kubelet.deviceplugin.server import DEVICE_PLUGIN, REGISTRATION


class OldPlugin:
    def __init__(self, directory, socket_name, resource, ids, path="/dev/nitro_enclaves"):
        self._directory = Path(directory)
        self._request = wire.RegisterRequest(version="v1beta1", endpoint=socket_name, resource_name=resource)
        self._stopping = asyncio.Event()
        self._streams = set()

        async def options(_):
            return wire.DevicePluginOptions()

        async def listing(_):
            self._streams.add(asyncio.current_task())
            yield wire.ListAndWatchResponse(devices=[{"ID": id, "health": "Healthy"} for id in ids])
            await self._stopping.wait()

        async def allocate(request):
            node = {"host_path": path, "container_path": path, "permissions": "rw"}
            return wire.AllocateResponse(
                container_responses=[
                    {"devices": [node], "envs": {"SERVED_BY": "old"}} for _ in request.container_requests
                ]
            )

        routes = DEVICE_PLUGIN.routes(GetDevicePluginOptions=options, ListAndWatch=listing, Allocate=allocate)
        self._listener = Listener(self._directory / socket_name, routes)

    async def register(self):
        await self._listener.bind()
        with dial(self._directory / "kubelet.sock") as channel:
            await REGISTRATION.call(channel, "Register", self._request, 30)

    async def __aenter__(self):
        await self.register()
        return self

    async def __aexit__(self, *_):
        self._stopping.set()
        await asyncio.gather(*self._streams, return_exceptions=True)
        self._listener.close()


async def main(socket_name, resource, *ids):
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    async with OldPlugin("/var/lib/kubelet/device-plugins", socket_name, resource, ids):
        await stop.wait()


if __name__ == "__main__":  # on the test cluster's node
    asyncio.run(main(*sys.argv[1:]))
