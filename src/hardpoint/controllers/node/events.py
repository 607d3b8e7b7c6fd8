"""Events for changes of health on the Node, and for faults on the pods that they hit."""

import asyncio
from collections import defaultdict

from hardpoint._util.aio import Backoff, Wakeup
from hardpoint.controllers.node.recorder import SECONDS_PER_EVENT, Recorder
from hardpoint.inventory import Assignment, Inventory, Snapshot
from hardpoint.inventory.changes import Change, changes
from hardpoint.inventory.faults import Fault
from hardpoint.inventory.names import some

_DRIVER_SECONDS = 1  # a new USB device is seen before its driver has made its files


async def raise_events(recorder: Recorder, inventory: Inventory) -> None:
    async def tell_node(level: str, reason: str, change: Change) -> None:
        await inventory.naming.learn()
        names = inventory.naming.of_all(change.resource, change.devices)
        await recorder.on_node(level, reason, change.message(names))

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(_tell_pods(recorder, inventory))
        before = Snapshot()
        async for snapshot in inventory.snapshot.values():
            if any(_arrives_broken(each, before) for each in changes(before, snapshot)):
                await asyncio.sleep(_DRIVER_SECONDS)
                snapshot = inventory.snapshot.value
            for change in changes(before, snapshot):
                if change.is_fault:
                    await tell_node("Warning", "DeviceUnhealthy", change)
                elif change.recovered:
                    await tell_node("Normal", "DeviceHealthy", change)
            before = snapshot


def _arrives_broken(change: Change, before: Snapshot) -> bool:
    known = before.offers.get(change.resource)
    return change.is_fault and bool(known and any(each.id not in known.devices for each in change.devices))


async def _tell_pods(recorder: Recorder, inventory: Inventory) -> None:
    told: set[tuple[Assignment, str]] = set()
    wake, retry = Wakeup(), Backoff(2, SECONDS_PER_EVENT)

    async def tell(faults: list[Fault]) -> None:
        await inventory.naming.learn()
        messages = (inventory.naming.of(*each.assignment.device).within(each.message) for each in faults)
        first = faults[0]
        message = f"{first.assignment.resource}: {some(messages)}"
        if await recorder.on_pod(first.assignment, "Warning", first.reason, message):
            told.update((each.assignment, each.kind) for each in faults)

    with inventory.faults.listening(wake.set):
        while True:
            faults = sorted(each for each in inventory.faults.value if not each.cordoned)
            present = {(each.assignment, each.kind): each for each in faults}
            told &= present.keys()
            grouped = defaultdict(list)
            for (holder, kind), fault in present.items():
                if (holder, kind) not in told:
                    grouped[holder.namespace, holder.pod, holder.pod_uid, holder.resource, kind].append(fault)
            await asyncio.gather(*map(tell, grouped.values()))
            if told == present.keys():
                retry.reset()
            await wake.sleep(None if told == present.keys() else retry.next())
