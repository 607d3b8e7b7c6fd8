"""CDI specs for `owner: container`, one to a resource.

Allocate names each device file twice: as usual, which grants the access, and by a CDI name, which
replaces its node with one of the container's user. So the kubelet's checkpoint has all that a spec is
made from, and a pod's spec outlives its config entry with no record of ours.
"""

import asyncio
import contextlib
import functools
import logging
import os
import threading
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from hardpoint._util.aio import Wakeup, in_daemon_thread
from hardpoint._util.errors import HardpointError
from hardpoint._util.logs import ErrorLog
from hardpoint._util.watching import Watcher
from hardpoint.api.model import Grant, short_hash
from hardpoint.clients.cdi import remove_spec, write_spec
from hardpoint.clients.cdi_edits import OwnedNode, container_edits
from hardpoint.clients.checkpoint import PodDevicesEntry
from hardpoint.config import Options
from hardpoint.inventory import Inventory
from hardpoint.kubelet.deviceplugin.directory import PluginDirectory, answers
from hardpoint.kubelet.deviceplugin.links import Links
from hardpoint.linux.host import Host, trail_of

log = logging.getLogger(__name__)

SPEC_PREFIX = "hardpoint-owner-"
_KIND = "deviceplugin.hardpoint/owner"
# Every container may mknod already. So numbers that went out of date while no agent ran open nothing.
_NO_ACCESS = "m"
_USB = "/dev/bus/usb/"  # libusb looks for a device here under its present number only
_IN_ADVANCE = 32  # paths of a series. A container that gets a later one starts at its second try


def cdi_name(resource: str, host_path: str, container_path: str) -> str:
    return f"{_KIND}={short_hash(resource, host_path, container_path)}"


def names_specs(entry: PodDevicesEntry) -> bool:
    """Whether it was granted under `owner: container`."""
    return f"{_KIND}=".encode() in (entry.alloc_resp or b"")


class OwnerSpecs:
    def __init__(self, options: Options, inventory: Inventory, directory: PluginDirectory) -> None:
        self._options = options
        self._inventory = inventory
        self._directory = directory
        self._turn = threading.Lock()
        self._written = frozenset[str]()  # resources

    async def keep(self, watcher: Watcher) -> None:
        """Follows replugs, changed modes and an emptied CDI directory."""
        inventory, error_log, wake = self._inventory, ErrorLog(log, "keeping CDI specs"), Wakeup()
        await inventory.until_ready()
        with (
            watcher.subscribe(wake.set) as watching,
            inventory.snapshot.listening(wake.set),
            inventory.holdings.listening(wake.set),
            inventory.tracker.checkpoint.listening(wake.set),
        ):
            while True:
                host, outside, resources = Host(self._options.host_root), Host(), self._resources()
                try:
                    if resources:
                        await in_daemon_thread(functools.partial(self._write_all, resources, host))
                        outside.listdir(os.path.abspath(self._options.cdi_dir))
                    error_log.clear()
                except OSError as error:  # the directory is not watched, or each try would cause the next
                    error_log.report(f"cannot write {error.filename}: {error.strerror}")
                trail = trail_of(host)
                trail.directories |= trail_of(outside).directories
                if watching.follow(trail):
                    wake.set()
                await wake.sleep(watching.interval(self._options.rescan_interval) if resources else None)
                if resources:
                    await asyncio.sleep(0.02)  # a burst of events is one change

    def _write_all(self, resources: set[str], host: Host) -> None:
        for resource in resources:
            self.write(resource, host)

    def write(self, resource: str, host: Host) -> None:
        """Blocks, and raises OSError."""
        with self._turn:  # and only then look, so that an older view cannot replace a newer one
            if resource not in self._resources():
                return
            if resource not in self._offered() and any(map(answers, self._directory.siblings(resource))):
                return  # the other agent's
            links, edits = Links(self._options, resource), {}
            for source, target in sorted({*self._free(resource, links), *self._held(resource, links)}):
                with contextlib.suppress(HardpointError, FileNotFoundError):  # unhealthy, or lost
                    path = links.follow(source)
                    renumbered = path.startswith(_USB) and target.startswith(_USB)
                    node = OwnedNode(path, path if renumbered else target, _NO_ACCESS)
                    if each := container_edits(Grant((node,)), host):
                        edits[cdi_name(resource, source, target).partition("=")[2]] = each
            file = Path(self._options.cdi_dir, f"{SPEC_PREFIX}{short_hash(resource)}.json")
            if edits:
                write_spec(file, _KIND, edits)
                self._written |= {resource}
            else:
                remove_spec(file)
                self._written -= {resource}

    def _offered(self) -> set[str]:
        offers = self._inventory.snapshot.value.served_by("device-plugin")
        return {name for name, offer in offers.items() if offer.container_owns}

    def _resources(self) -> set[str]:
        held = (each.resource_name for each in self._inventory.tracker.checkpoint.value if names_specs(each))
        return {*self._offered(), *held, *self._written}

    def _free(self, resource: str, links: Links) -> Iterator[tuple[str, str]]:
        """The host path and container path of each file that Allocate could name."""
        offer = self._inventory.snapshot.value.offers.get(resource)
        devices = offer.resource.devices if offer and resource in self._offered() else ()
        files = Counter(
            series for series, _ in {(n.series, n.host_path) for d in devices for n in d.grant.nodes}
        )
        for device in devices:
            for node in device.grant.nodes:
                source = links.link(device, node) if node.moves else node.host_path
                yield source, node.target
                for number in range(1, min(files[node.series], _IN_ADVANCE)) if node.series else ():
                    yield source, f"{node.series}{number}"

    def _held(self, resource: str, links: Links) -> Iterator[tuple[str, str]]:
        """The same, of each that the kubelet will name again when a container restarts."""
        holdings = self._inventory.holdings.value
        for entry in self._inventory.tracker.checkpoint.value:
            if entry.resource_name == resource and names_specs(entry):
                # Its link may go only a moment later, and the next stick may have that path.
                away = any((holding := holdings.get((resource, id))) and holding.away for id in entry.ids)
                for each in entry.devices:
                    if not (away and links.is_link(each.host_path)):
                        yield each.host_path, each.container_path
