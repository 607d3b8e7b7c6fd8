"""IDs for hardware that has taken the name of a held device.

Many IDs are a hash of a path, and a held ID stands for what its pod was given. So when two sticks trade
names, the one that a scan finds under a held ID is offered under a spare. It keeps that for as long as it
stays, even after the holder has ended, since the scheduler may just have chosen it. A new agent knows only
the spares that are held.
"""

import hashlib
from collections.abc import Iterator, Mapping

from hardpoint.api.model import Device
from hardpoint.core.allocations import Allocation, DeviceKey
from hardpoint.core.binding import stands_for
from hardpoint.core.state import State


def spare_ids(state: State) -> Mapping[DeviceKey, str]:
    """By the resource and the ID that the scan has."""
    spare = {}
    for key, spare_id in state.spare_ids.items():
        device = state.catalog.device(*key)
        if device and _spare_id(device) == spare_id:
            spare[key] = spare_id
    for allocation in state.holding:
        device = state.catalog.device(*allocation.device)
        if device is None:
            spare.update(_held_as_spare(state, allocation))
        elif allocation.is_active and not stands_for(allocation, device):
            spare[allocation.device] = _spare_id(device)
    return spare


def _held_as_spare(state: State, allocation: Allocation) -> Iterator[tuple[DeviceKey, str]]:
    offer = state.catalog.offers.get(allocation.resource)
    for promise in allocation.promises:
        if offer and promise.file:
            for device in offer.by_hardware.get(str(promise.file.numbers), ()):
                if _spare_id(device) == allocation.id:
                    yield (allocation.resource, device.id), allocation.id


def _spare_id(device: Device) -> str:
    hardware = sorted(str(file.hardware) for file in device.files.values())
    text = "\0".join([device.id, *hardware]).encode(errors="replace")
    return hashlib.sha1(text, usedforsecurity=False).hexdigest()
