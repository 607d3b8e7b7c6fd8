import asyncio
from types import SimpleNamespace

from hardpoint import Device, Grant, Resource
from hardpoint._util.aio import Latest
from hardpoint.api.conditions import Condition, Kind
from hardpoint.controllers.node.events import raise_events
from hardpoint.core.snapshot import DeviceStatus, NodeWarning, Offer, Snapshot, WarningReason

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


async def test_a_link_that_cannot_be_written_is_an_event_of_the_node():
    told = asyncio.Queue()
    warning = NodeWarning(WarningReason.FILES_NOT_WRITTEN, "cannot write links/5f0c: No space left on device")
    recorder = SimpleNamespace(on_node=lambda *event: told.put(event))
    raising = asyncio.create_task(raise_events(recorder, Latest(Snapshot(warnings=(warning,)))))
    event = await told.get()
    raising.cancel()
    assert event == ("Warning", "DeviceFilesNotWritten", warning.message)
