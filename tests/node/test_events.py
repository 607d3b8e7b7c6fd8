import asyncio
from types import SimpleNamespace

from hardpoint import Device, Grant, Resource
from hardpoint._util.aio import Latest
from hardpoint.api.conditions import Condition, Kind
from hardpoint.controllers.node.events import raise_events
from hardpoint.inventory import Offer, Snapshot

NAME = "devic.es/stick"


def snapshot(ids, broken):
    resource = Resource(NAME, tuple(Device(each, Grant()) for each in ids))
    conditions = dict.fromkeys(broken, Condition(Kind.UNHEALTHY, "Unhealthy", "it has no tty"))
    return Snapshot({NAME: Offer(resource, "device-plugin", "devices", None, conditions)})


async def test_a_new_device_raises_an_alarm_only_if_its_driver_does_not_come():
    told = asyncio.Queue()
    naming = SimpleNamespace(
        learn=lambda: asyncio.sleep(0), of_all=lambda _, devices: [d.id for d in devices]
    )
    inventory = SimpleNamespace(snapshot=Latest(snapshot("", "")), faults=Latest(frozenset()), naming=naming)
    raising = asyncio.create_task(
        raise_events(SimpleNamespace(on_node=lambda *event: told.put(event)), inventory)
    )
    for broken in ("ab", "b"):
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        inventory.snapshot.set(snapshot("ab", broken))
    _, reason, message = await told.get()
    raising.cancel()
    assert reason == "DeviceUnhealthy" and "['b']" in message and told.empty()
