import asyncio
from types import SimpleNamespace

from hardpoint import Device, Grant, Resource
from hardpoint._util.aio import Latest
from hardpoint.api.conditions import Condition, Kind
from hardpoint.controllers.node.events import raise_events
from hardpoint.core.snapshot import DeviceStatus, Offer, Snapshot

NAME = "devic.es/stick"


def snapshot(ids, broken):
    resource = Resource(NAME, tuple(Device(each, Grant()) for each in ids))
    statuses = dict.fromkeys(broken, DeviceStatus(Condition(Kind.UNHEALTHY, "Unhealthy", "it has no tty")))
    return Snapshot({NAME: Offer(resource, "device-plugin", "devices", None, statuses)})


async def test_a_new_device_raises_an_alarm_only_if_its_driver_does_not_come():
    told = asyncio.Queue()
    snapshots = Latest(snapshot("", ""))
    raising = asyncio.create_task(
        raise_events(SimpleNamespace(on_node=lambda *event: told.put(event)), snapshots)
    )
    for broken in ("ab", "b"):
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        snapshots.set(snapshot("ab", broken))
    _, reason, message = await told.get()
    raising.cancel()
    assert reason == "DeviceUnhealthy" and "(b)" in message and told.empty()
