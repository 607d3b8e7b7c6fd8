"""The health stream, which shows in the status of pods. It has no say in scheduling: slices do."""

import time
from collections.abc import AsyncIterator

from hardpoint._util.aio import Wakeup
from hardpoint.api.conditions import Kind
from hardpoint.api.model import dra_device_name
from hardpoint.clients.grpc import Service
from hardpoint.clients.proto import dra_health_pb2 as wire
from hardpoint.core.allocations import DeviceKey
from hardpoint.core.snapshot import Snapshot
from hardpoint.loop import CoreLoop

HEALTH = Service(wire.DESCRIPTOR, "DRAResourceHealth")
_RESEND_SECONDS = 20  # The kubelet believes a report for 30.
_MAX_REASON = 256
_PER_MESSAGE = 2500  # This keeps a message under the kubelet's 4 MiB. It adds messages up.


def problems(snapshot: Snapshot) -> dict[DeviceKey, str]:
    """For each device that is offered or held through DRA: why its holder could not use it, or nothing."""
    offered = snapshot.served_by("dra")
    found = {(name, id): "" for name, offer in offered.items() for id in offer.devices}
    held = [
        allocation for allocation in snapshot.allocations if allocation.api == "dra" and not allocation.admin
    ]
    found |= {
        allocation.device: "it is no longer found" if allocation.missing_files else "" for allocation in held
    }
    held_devices = {allocation.device for allocation in held}
    for name, offer in snapshot.offers.items():
        for id, status in offer.statuses.items():
            is_withdrawn = status.condition.kind is Kind.WITHDRAWN and (name, id) not in held_devices
            if (name, id) in found and (status.condition.kind.is_fault or is_withdrawn):
                found[name, id] = status.condition.message
    for fault in snapshot.faults:
        if fault.kind == "stale" and found.get(fault.holder.device) == "":
            found[fault.holder.device] = fault.message
    return found


class Health:
    def __init__(self, pool: str, core: CoreLoop) -> None:
        self._pool = pool
        self._core = core
        routes = HEALTH.routes(NodeWatchResources=self._watch)
        # Later kubelets call the same service in the package v1.
        self.routes = routes | {path.replace("v1alpha1", "v1"): route for path, route in routes.items()}

    async def _watch(
        self, _: wire.NodeWatchResourcesRequest
    ) -> AsyncIterator[wire.NodeWatchResourcesResponse]:
        await self._core.until_ready()
        wake, sent, resend_at = Wakeup(), None, 0.0
        with self._core.snapshot.listening(wake.set):
            while True:
                current = problems(self._core.snapshot.value)
                if current != sent or time.monotonic() >= resend_at:
                    sent, resend_at = current, time.monotonic() + _RESEND_SECONDS
                    devices = [self._report(device, problem) for device, problem in sorted(current.items())]
                    for start in range(0, len(devices) or 1, _PER_MESSAGE):
                        yield wire.NodeWatchResourcesResponse(devices=devices[start : start + _PER_MESSAGE])
                await wake.sleep(max(resend_at - time.monotonic(), 0))

    def _report(self, device: DeviceKey, problem: str) -> wire.DeviceHealth:
        return wire.DeviceHealth(
            device=wire.DeviceIdentifier(pool_name=self._pool, device_name=dra_device_name(*device)),
            health=wire.UNHEALTHY if problem else wire.HEALTHY,
            last_updated_time=int(time.time()),
            message=problem.encode(errors="backslashreplace").decode()[:_MAX_REASON],
        )
