"""IDs for hardware that has taken the name of a held device.

Many IDs are a hash of a path, and a held ID stands for what its pod was given. So when two sticks trade names,
the one that a scan finds under a held ID is offered under a spare. It keeps that for as long as it stays, even
after the holder has ended, since the scheduler may just have chosen it.
"""

import hashlib
from collections.abc import Mapping

from hardpoint.api.model import Device
from hardpoint.core.allocations import DeviceKey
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
        if device and allocation.is_active and not stands_for(allocation, device):
            spare[allocation.device] = _spare_id(device)
    return spare


def _spare_id(device: Device) -> str:
    hardware = sorted(str(file.hardware) for file in device.files.values())
    text = "\0".join([device.id, *hardware]).encode(errors="replace")
    return hashlib.sha1(text, usedforsecurity=False).hexdigest()
