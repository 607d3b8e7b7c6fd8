"""Events for changes of health on the Node, and for faults on the pods that they hit."""

import asyncio
from collections import defaultdict

from hardpoint._util.aio import Backoff, Latest, reconcile
from hardpoint.controllers.node.recorder import SECONDS_PER_EVENT, Recorder
from hardpoint.core.allocations import Holder
from hardpoint.core.changes import Change, changes
from hardpoint.core.names import some
from hardpoint.core.snapshot import Fault, Snapshot, WarningReason

_DRIVER_SECONDS = 1  # A new USB device is seen before its driver has made its files.


async def raise_events(recorder: Recorder, snapshots: Latest[Snapshot]) -> None:
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(reconcile("telling pods", _PodEvents(recorder, snapshots).step, on=[snapshots]))
        await reconcile("telling the Node", _NodeEvents(recorder, snapshots).step, on=[snapshots])


class _NodeEvents:
    def __init__(self, recorder: Recorder, snapshots: Latest[Snapshot]) -> None:
        self._recorder = recorder
        self._snapshots = snapshots
        self._told = Snapshot()
        self._missing: dict[str, int] = {}  # by resource: the largest shortfall that has been told

    async def step(self) -> None:
        before, snapshot = self._told, self._snapshots.value
        if any(_arrives_broken(change, before) for change in changes(before, snapshot)):
            await asyncio.sleep(_DRIVER_SECONDS)
            snapshot = self._snapshots.value
        self._told = snapshot
        for change in changes(before, snapshot):
            if change.is_fault:
                await self._recorder.on_node("Warning", "DeviceUnhealthy", change.message(snapshot))
            elif change.recovered:
                await self._recorder.on_node("Normal", "DeviceHealthy", change.message(snapshot))
        await self._tell_shortfalls(snapshot)
        for warning in snapshot.warnings:
            if warning.reason is WarningReason.FILES_NOT_WRITTEN and warning not in before.warnings:
                await self._recorder.on_node("Warning", "DeviceFilesNotWritten", warning.message)

    async def _tell_shortfalls(self, snapshot: Snapshot) -> None:
        """A device that goes while the agent runs has an Event of its own, and is not told of again yet."""
        for name, shortfall in snapshot.shortfalls.items():
            offer = snapshot.offers.get(name)
            listed = sum(why.kind.is_fault for why in offer.conditions.values()) if offer else 0
            if shortfall.count > max(listed, self._missing.get(name, 0)):
                self._missing[name] = shortfall.count
                await self._recorder.on_node("Warning", "HardwareMissing", f"{name}: {shortfall}")
        for name in sorted(self._missing.keys() - snapshot.shortfalls.keys()):
            del self._missing[name]
            await self._recorder.on_node("Normal", "HardwareFound", f"{name}: nothing is missing any more")


def _arrives_broken(change: Change, before: Snapshot) -> bool:
    known = before.offers.get(change.resource)
    is_new = known is not None and any(device.id not in known.devices for device in change.devices)
    return change.is_fault and is_new


class _PodEvents:
    def __init__(self, recorder: Recorder, snapshots: Latest[Snapshot]) -> None:
        self._recorder = recorder
        self._snapshots = snapshots
        self._told: set[tuple[Holder, str]] = set()  # each with the kind of its fault
        self._retry = Backoff(2, SECONDS_PER_EVENT)

    async def step(self) -> float | None:
        """A pod gets one Event for all its devices of one resource that have the same kind of fault."""
        snapshot = self._snapshots.value
        faults = {
            (fault.holder, fault.kind): fault for fault in sorted(snapshot.faults) if not fault.cordoned
        }
        self._told &= faults.keys()
        grouped = defaultdict(list)
        for (holder, kind), fault in faults.items():
            if (holder, kind) not in self._told:
                grouped[holder.namespace, holder.pod, holder.pod_uid, holder.resource, kind].append(fault)
        await asyncio.gather(*(self._tell(snapshot, group) for group in grouped.values()))
        if self._told != faults.keys():
            return self._retry.next()
        self._retry.reset()
        return None

    async def _tell(self, snapshot: Snapshot, faults: list[Fault]) -> None:
        first = faults[0]
        messages = (snapshot.name_of(*fault.holder.device).within(fault.message) for fault in faults)
        message = f"{first.holder.resource}: {some(messages)}"
        if await self._recorder.on_pod(first.holder, "Warning", first.reason, message):
            self._told.update((fault.holder, fault.kind) for fault in faults)
