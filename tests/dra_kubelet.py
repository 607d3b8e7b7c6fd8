"""The embedded kubelet, with the DRA side too, and what a scheduler would write into the stand-in API."""

import asyncio
import contextlib
import json

from hardpoint.api.model import DRA_DRIVER, dra_device_name
from hardpoint.clients.grpc import RpcError, dial
from hardpoint.clients.proto import dra_health_pb2, dra_pb2, pluginregistration_pb2
from hardpoint.kubelet.dra.health import HEALTH
from hardpoint.kubelet.dra.registration import REGISTRATION
from hardpoint.kubelet.dra.server import DRA_PLUGIN
from hardpoint.testing import Kubelet
from tests.fake_api import CLAIMS, NODE, SLICES
from tests.support import eventually


class DraKubelet(Kubelet):
    def __init__(self, root):
        super().__init__(root)
        self.endpoint = None
        self.claimed = {}  # for PodResources: by claim, which is also its pod's name, names in slices

    def registration_sockets(self):
        return sorted((self.root / "plugins_registry").glob("*.sock"))

    async def register(self, error="", other_than=None):
        """Wait for a driver's socket and accept it, or refuse it with `error`. Gives its endpoint."""

        async def attempt():
            for path in self.registration_sockets():
                with contextlib.suppress(RpcError), dial(path) as channel:
                    info = await REGISTRATION.call(
                        channel, "GetInfo", pluginregistration_pb2.InfoRequest(), 10
                    )
                    if info.endpoint != other_than:
                        status = pluginregistration_pb2.RegistrationStatus(
                            plugin_registered=not error, error=error
                        )
                        await REGISTRATION.call(channel, "NotifyRegistrationStatus", status, 10)
                        return info.endpoint
            return None

        self.endpoint = await eventually(attempt, 60)
        return self.endpoint

    async def prepare(self, *names):
        """Outcomes in order, for claims made by `claim`."""
        return await self._ask("NodePrepareResources", names)

    async def unprepare(self, *names):
        """Errors in order."""
        return [outcome.error for outcome in await self._ask("NodeUnprepareResources", names)]

    async def _ask(self, method, names):
        claims = [{"namespace": "default", "name": name, "uid": f"uid-{name}"} for name in names]
        with dial(self.endpoint) as channel:
            request = getattr(dra_pb2, f"{method}Request")(claims=claims)
            reply = await DRA_PLUGIN.call(channel, method, request, 45)
        assert set(reply.claims) == {claim["uid"] for claim in claims}
        return [reply.claims[claim["uid"]] for claim in claims]

    async def until_health(self, condition):
        """`condition` gets the reason by device name, empty for a healthy one."""
        with dial(self.endpoint) as channel:
            reports = HEALTH.stream(channel, "NodeWatchResources", dra_health_pb2.NodeWatchResourcesRequest())
            async with asyncio.timeout(30), contextlib.aclosing(reports):
                async for report in reports:
                    if condition({each.device.device_name: each.message for each in report.devices}):
                        return
        raise AssertionError("the health stream ended")

    async def _list_pods(self, request):
        reply = await super()._list_pods(request)
        for name, devices in self.claimed.items():
            container = reply.pod_resources.add(name=name, namespace="default").containers.add(name="app")
            listed = [{"driver_name": DRA_DRIVER, "device_name": device} for device in devices]
            container.dynamic_resources.add(claim_name=name, claim_resources=listed)
        return reply


def result(resource, id, request="main", **more):
    device = dra_device_name(resource, id)
    return {"request": request, "driver": DRA_DRIVER, "pool": NODE, "device": device, **more}


def claim(api, name, *results, config=(), uid=None):
    """Store an allocated claim."""
    allocation = {"devices": {"results": list(results), "config": list(config)}}
    metadata = {"name": name, "namespace": "default", "uid": uid or f"uid-{name}"}
    api.put(CLAIMS, {"metadata": metadata, "status": {"allocation": allocation}})


def published(api, resource=None):
    """Attributes by device ID, as a scheduler would see them: None while the pool is incomplete."""
    specs = [each["spec"] for each in api.objects(SLICES).values()]
    newest = max((spec["pool"]["generation"] for spec in specs), default=0)
    specs = [spec for spec in specs if spec["pool"]["generation"] == newest]
    if not specs or any(spec["pool"]["resourceSliceCount"] != len(specs) for spec in specs):
        return None
    devices = [
        {name: next(iter(typed.values())) for name, typed in device["attributes"].items()}
        for spec in specs
        for device in spec["devices"] or ()
    ]
    return {each["id"]: each for each in devices if resource in (None, each["resource"])}


async def until_published(api, count, resource=None):
    await eventually(lambda: (devices := published(api, resource)) is not None and len(devices) == count)
    return published(api, resource)


def cdi_devices(directory):
    """Container edits by CDI name, as a runtime reads them."""
    found = {}
    for path in [*directory.glob("*.json"), *directory.glob("*.yaml")]:
        with contextlib.suppress(FileNotFoundError):
            spec = json.loads(path.read_text().rpartition("\n")[2])
            found |= {f"{spec['kind']}={each['name']}": each["containerEdits"] for each in spec["devices"]}
    return found
