"""A stand-in for the SR-IOV device plugin, which does not register: the kubelet finds its socket."""

import asyncio
import contextlib
import signal
import sys
from pathlib import Path

from hardpoint.clients.grpc import Listener
from hardpoint.clients.proto import deviceplugin_pb2 as wire
from hardpoint.clients.proto import pluginregistration_pb2 as registration
from hardpoint.kubelet.deviceplugin.server import DEVICE_PLUGIN
from hardpoint.kubelet.dra.registration import REGISTRATION


@contextlib.asynccontextmanager
async def old_sriov_plugin(kubelet_root, resource, ids):
    path = Path(kubelet_root, "plugins_registry", f"{resource.replace('/', '_')}.sock")
    path.parent.mkdir(exist_ok=True)

    async def info(_):
        return registration.PluginInfo(
            type="DevicePlugin", name=resource, endpoint=str(path), supported_versions=["v1beta1"]
        )

    async def notified(_):
        return registration.RegistrationStatusResponse()

    async def options(_):
        return wire.DevicePluginOptions()

    async def listing(_):
        yield wire.ListAndWatchResponse(devices=[{"ID": id, "health": "Healthy"} for id in ids])
        await asyncio.Event().wait()

    async def allocate(_):
        return wire.AllocateResponse(container_responses=[{"envs": {"SERVED_BY": "old"}}])

    routes = DEVICE_PLUGIN.routes(GetDevicePluginOptions=options, ListAndWatch=listing, Allocate=allocate)
    listener = Listener(path, routes | REGISTRATION.routes(GetInfo=info, NotifyRegistrationStatus=notified))
    await listener.bind()
    try:
        yield
    finally:
        listener.close()


async def main(resource, *ids):
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    async with old_sriov_plugin("/var/lib/kubelet", resource, ids):
        await stop.wait()


if __name__ == "__main__":  # on the test cluster's node
    asyncio.run(main(*sys.argv[1:]))
