"""The files from which Multus learns of a device: the Network Plumbing Working Group's device information."""

import contextlib
import json
import logging
import os
import re
import threading
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from hardpoint._util.aio import in_daemon_thread
from hardpoint._util.logs import ErrorLog
from hardpoint.api.model import Device
from hardpoint.inventory import Offer
from hardpoint.linux.host import Host

log = logging.getLogger(__name__)

_ADDRESS = r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]"
_SIGNATURE = b'{"type": "pci", "version": "1.1.0", "pci": {'  # the Go plugins write no spaces
_PARTIAL = ".hardpoint-"


class DeviceInfo:
    """Of one resource."""

    def __init__(self, host_root: str, resource: str) -> None:
        self._host_root = host_root
        self._resource = resource
        self._error_log = ErrorLog(log, resource)
        self._turn = threading.Lock()
        self._written: dict[str, object] = {}  # by file: its RDMA device

    async def keep(self, offer: Offer | None) -> None:
        """Leaves one file for each device."""
        devices = offer.resource.devices if offer and offer.resource.for_multus else ()
        if not (devices or self._written):
            return
        try:
            await in_daemon_thread(lambda: self._update(devices))
            self._error_log.clear()
        except OSError as error:  # Multus attaches a device without one
            self._error_log.report(f"Multus gets no device information: {error.filename}: {error.strerror}")

    def _update(self, devices: Sequence[Device]) -> None:
        with self._turn:
            directory = _directory(self._host_root)
            there = _names(directory, self._resource)
            wanted = {_name(self._resource, each.id): each for each in devices}
            for name in there - wanted.keys():
                (directory / name).unlink(missing_ok=True)
            self._written = {
                name: it for name, it in self._written.items() if name in there and name in wanted
            }
            for name, device in wanted.items():
                if self._written.get(name) != (rdma := device.attributes.get("rdmaDevice", "")):
                    pci = {"pci-address": device.id} | ({"rdma-device": str(rdma)} if rdma else {})
                    directory.mkdir(parents=True, exist_ok=True)
                    partial = directory / f"{_PARTIAL}{_name(self._resource, 'partial')}"
                    partial.write_text(json.dumps({"type": "pci", "version": "1.1.0", "pci": pci}))
                    partial.replace(directory / name)  # with no fsync: /run does not outlast a reboot
                    self._written[name] = rdma


def left_behind(host_root: str, held: Collection[tuple[str, str]]) -> Iterator[Path]:
    """Those that an agent wrote, whatever its config was, but for the devices that pods hold."""
    needed = {_name(*each) for each in held}
    for path in sorted(_directory(host_root).glob("*-device.json")):
        with contextlib.suppress(OSError):
            ours = path.name.startswith(_PARTIAL) or path.read_bytes().startswith(_SIGNATURE)
            if ours and path.name not in needed:
                yield path


def _names(directory: Path, resource: str) -> set[str]:
    own = re.compile(re.escape(_name(resource, "@")).replace("@", _ADDRESS))
    return set(filter(own.fullmatch, os.listdir(directory) if os.path.isdir(directory) else ()))


def _directory(host_root: str) -> Path:
    run = Host(host_root).resolve("/var/run") or "/var/run"  # mostly an absolute link
    return Path(host_root, run.lstrip("/"), "k8s.cni.cncf.io/devinfo/dp")


def _name(resource: str, id: str) -> str:
    return f"{resource.replace('/', '-')}-{id}-device.json"
