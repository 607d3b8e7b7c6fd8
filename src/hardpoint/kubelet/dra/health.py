"""The health stream, which shows in the status of pods. It has no say in scheduling: slices do."""

import time
from collections.abc import AsyncIterator, Iterator

from hardpoint._util.aio import Wakeup
from hardpoint.api.model import dra_device_name
from hardpoint.clients.grpc import Service
from hardpoint.clients.proto import dra_health_pb2 as wire
from hardpoint.inventory import Inventory
from hardpoint.kubelet.dra.prepared import PreparedClaims

HEALTH = Service(wire.DESCRIPTOR, "DRAResourceHealth")
_RESEND_SECONDS = 10  # the kubelet believes a report for 30
_MAX_REASON = 256
_PER_MESSAGE = 2500  # keeps a message under the kubelet's 4 MiB; it adds messages up


class Health:
    def __init__(self, pool: str, inventory: Inventory, prepared: PreparedClaims) -> None:
        self._pool = pool
        self._inventory = inventory
        self._prepared = prepared
        routes = HEALTH.routes(NodeWatchResources=self._watch)
        # Later kubelets call the same service in the package v1.
        self.routes = routes | {path.replace("v1alpha1", "v1"): route for path, route in routes.items()}

    async def _watch(
        self, _: wire.NodeWatchResourcesRequest
    ) -> AsyncIterator[wire.NodeWatchResourcesResponse]:
        wake = Wakeup()
        await self._inventory.until_ready()
        with self._inventory.snapshot.listening(wake.set), self._inventory.faults.listening(wake.set):
            while True:
                devices = list(self._devices())
                for start in range(0, len(devices) or 1, _PER_MESSAGE):
                    yield wire.NodeWatchResourcesResponse(devices=devices[start : start + _PER_MESSAGE])
                await wake.sleep(_RESEND_SECONDS)

    def _devices(self) -> Iterator[wire.DeviceHealth]:
        catalog, now = self._prepared.catalog, int(time.time())
        keys = {key for key in catalog.devices if catalog.offers[key[0]].api == "dra"}
        keys.update(*(record.held for record in (self._prepared.records.value or {}).values()))
        stale = {
            each.assignment.device: each.message
            for each in self._inventory.faults.value
            if each.kind == "stale"
        }
        for key in sorted(keys):
            problem = catalog.problem(key) or stale.get(key, "")
            yield wire.DeviceHealth(
                device=wire.DeviceIdentifier(pool_name=self._pool, device_name=dra_device_name(*key)),
                health=wire.UNHEALTHY if problem else wire.HEALTHY,
                last_updated_time=now,
                message=problem.encode(errors="backslashreplace").decode()[:_MAX_REASON],
            )
