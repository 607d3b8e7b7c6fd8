"""Keeps a virtual function's settings in the function's one record, beside the fields of its link."""

import threading
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from hardpoint.api.model import Attachment, Device, Held
from hardpoint.linux.host import Host
from hardpoint.linux.interface_use import used_by_node
from hardpoint.linux.pci import PciFunction, pci_function
from hardpoint.ports import vf
from hardpoint.ports.vf import SavedVf, VfSettings

_KEY = "vf"

# By device ID. Pods start side by side, and each knows the records only as they were when it began.
_recorded: dict[str, SavedVf] = {}
_lock = threading.Lock()


class Records:
    """For one start of a container."""

    def __init__(self, held: Held, save: Callable[[Device, Any], None]) -> None:
        self._held = held
        self._save = save
        self._saved: dict[str, SavedVf] = {}
        for device_id, attachment in held.attachments.items():
            saved = _load(attachment)
            if saved:
                self._saved[device_id] = saved

    def set_up(self, host: Host, device: Device, wanted: VfSettings | None) -> None:
        """A function that has a record keeps the settings in it. Raises OSError or ValueError."""
        attachment = self._held.attachments.get(device.id)
        if device.id not in self._saved and (attachment or wanted is None):
            return
        function = pci_function(host, device.id)
        if function is None:
            raise ValueError(f"{device.id} is no longer in the node")
        if device.id not in self._saved and wanted:
            self._check_unused(host, function)
            with _lock:
                self._check_mac(device.id, wanted)
                saved = self._saved[device.id] = vf.capture(function, wanted)
                self._save(device, {_KEY: saved})
                _recorded[device.id] = saved
        vf.apply(function, self._saved[device.id], link_is_here=not (attachment and has_link(attachment)))

    def held_links(self) -> Held:
        """What is held, for the code that moves links, to which a record without a link is none."""
        attachments = self._held.attachments.values()
        links = {attachment.id: attachment for attachment in attachments if has_link(attachment)}
        return replace(self._held, attachments=links)

    def save_link(self, device: Device, link: Any) -> None:
        settings = {_KEY: self._saved[device.id]} if device.id in self._saved else {}
        self._save(device, {**msgspec.to_builtins(link), **settings})

    def _check_unused(self, host: Host, function: PciFunction) -> None:
        use = used_by_node(host, [function], self._held.lifelines).get(function.address)
        if use:
            raise ValueError(f"{function} is not changed: it {use}")

    def _check_mac(self, device_id: str, wanted: VfSettings) -> None:
        for other, saved in (self._saved | _recorded).items():
            if other != device_id and wanted.mac and saved.wanted.mac == wanted.mac.lower():
                raise ValueError(f"vf.mac: {other} already has {wanted.mac}; give each function its own")


def take_back(host: Host, attachment: Attachment) -> None:
    """Call it once the function's link is back. Raises OSError while a later call may do more."""
    saved = _load(attachment)
    if saved:
        vf.restore(host, attachment.id, saved)
        _recorded.pop(attachment.id, None)


def has_link(attachment: Attachment) -> bool:
    return not isinstance(attachment.saved, dict) or attachment.saved.keys() != {_KEY}


def _load(attachment: Attachment) -> SavedVf | None:
    stored = attachment.saved.get(_KEY) if isinstance(attachment.saved, dict) else None
    return None if stored is None else msgspec.convert(stored, SavedVf)
