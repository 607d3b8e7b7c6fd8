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
from hardpoint.core.snapshot import Offer
from hardpoint.linux.host import Host

log = logging.getLogger(__name__)

_PCI_ADDRESS = r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]"
# The Go plugins write no spaces, so a file that starts like this is an agent's.
_SIGNATURE = b'{"type": "pci", "version": "1.1.0", "pci": {'
_PARTIAL_PREFIX = ".hardpoint-"


class DeviceInfo:
    """Keeps the files of one resource."""

    def __init__(self, host_root: str, resource: str) -> None:
        self._host_root = host_root
        self._resource = resource
        self._error_log = ErrorLog(log, resource)
        self._lock = threading.Lock()
        # This has the text of each file that was written, by name.
        self._written: dict[str, str] = {}

    async def keep(self, offer: Offer | None) -> None:
        """Leave one file for each device."""
        devices = offer.resource.devices if offer and offer.resource.for_multus else ()
        if not devices and not self._written:
            return
        try:
            await in_daemon_thread(lambda: self._update(devices))
        except OSError as error:
            # Multus attaches a device without its file too.
            self._error_log.report(f"Multus gets no device information: {error.filename}: {error.strerror}")
        else:
            self._error_log.clear()

    def _update(self, devices: Sequence[Device]) -> None:
        wanted = {_file_name(self._resource, device.id): _describe(device) for device in devices}
        with self._lock:
            directory = _directory(self._host_root)
            present = _files_of(self._resource, directory)
            for name in present - wanted.keys():
                (directory / name).unlink(missing_ok=True)
            kept = present & wanted.keys()
            self._written = {name: text for name, text in self._written.items() if name in kept}
            for name, text in wanted.items():
                if self._written.get(name) != text:
                    self._write(directory / name, text)
                    self._written[name] = text

    def _write(self, path: Path, text: str) -> None:
        """This needs no fsync, since /run does not outlast a reboot."""
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(_PARTIAL_PREFIX + _file_name(self._resource, "partial"))
        partial.write_text(text)
        partial.replace(path)


def left_behind(host_root: str, held: Collection[tuple[str, str]]) -> Iterator[Path]:
    """The files that an agent wrote under any config, but for those of the devices that pods hold."""
    needed = {_file_name(resource, device_id) for resource, device_id in held}
    for path in sorted(_directory(host_root).glob("*-device.json")):
        with contextlib.suppress(OSError):
            is_ours = path.name.startswith(_PARTIAL_PREFIX) or path.read_bytes().startswith(_SIGNATURE)
            if is_ours and path.name not in needed:
                yield path


def _describe(device: Device) -> str:
    pci = {"pci-address": device.id}
    rdma_device = device.attributes.get("rdmaDevice")
    if rdma_device:
        pci["rdma-device"] = str(rdma_device)
    return json.dumps({"type": "pci", "version": "1.1.0", "pci": pci})


def _files_of(resource: str, directory: Path) -> set[str]:
    if not os.path.isdir(directory):
        return set()
    pattern = re.escape(_file_name(resource, "@")).replace("@", _PCI_ADDRESS)
    return {name for name in os.listdir(directory) if re.fullmatch(pattern, name)}


def _directory(host_root: str) -> Path:
    # On most hosts /var/run is an absolute link, which must be followed inside the host's root.
    run = Host(host_root).resolve("/var/run") or "/var/run"
    return Path(host_root, run.lstrip("/"), "k8s.cni.cncf.io/devinfo/dp")


def _file_name(resource: str, device_id: str) -> str:
    return f"{resource.replace('/', '-')}-{device_id}-device.json"
