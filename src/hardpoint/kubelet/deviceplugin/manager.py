"""One server, with one socket, for each resource in the inventory."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Mapping

from msgspec.structs import replace

from hardpoint._util.aio import Latest, Wakeup, in_daemon_thread
from hardpoint._util.logs import ErrorLog
from hardpoint.api.conditions import Condition, Kind
from hardpoint.config import Options
from hardpoint.controllers.node.connection import Told
from hardpoint.inventory import Inventory, Offer
from hardpoint.inventory.holdings import Holding
from hardpoint.kubelet.deviceplugin.device_info import DeviceInfo
from hardpoint.kubelet.deviceplugin.directory import PluginDirectory
from hardpoint.kubelet.deviceplugin.links import Links, needs_files
from hardpoint.kubelet.deviceplugin.registration import Registration
from hardpoint.kubelet.deviceplugin.server import DevicePluginServer, PreStart
from hardpoint.kubelet.deviceplugin.specs import OwnerSpecs
from hardpoint.linux.host import Host

log = logging.getLogger(__name__)


class Manager:
    def __init__(
        self,
        options: Options,
        inventory: Inventory,
        directory: PluginDirectory,
        unready: dict[str, str],
        pre_start: PreStart,
        told: Latest[Mapping[str, Told]],
    ) -> None:
        self.specs = OwnerSpecs(options, inventory, directory)
        self._options = options
        self._inventory = inventory
        self._directory = directory
        self._unready = unready
        self._pre_start = pre_start
        self._told = told

    async def run(self) -> None:
        self._directory.sweep()
        serving: dict[str, asyncio.Task[None]] = {}
        wake = Wakeup()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_earlier_links())
            with self._inventory.snapshot.listening(wake.set):
                while True:
                    serving = {name: task for name, task in serving.items() if not task.done()}
                    for name in (
                        self._inventory.snapshot.value.served_by("device-plugin").keys() - serving.keys()
                    ):
                        self._unready[name] = "registering"
                        serving[name] = tasks.create_task(self._serve(name))
                        serving[name].add_done_callback(lambda _: wake.set())
                    await wake.sleep()

    def _holdings(self, name: str) -> list[Holding]:
        return [each for (resource, _), each in self._inventory.holdings.value.items() if resource == name]

    async def _keep_earlier_links(self) -> None:
        """Those of resources that have left the config or this API, and still have holders."""
        inventory, error_log, wake = self._inventory, ErrorLog(log, "keeping links"), Wakeup()
        earlier: set[str] = set()
        await inventory.until_ready()
        with inventory.holdings.listening(wake.set), inventory.snapshot.listening(wake.set):
            while True:
                before = earlier
                earlier = {name for (name, _), each in inventory.holdings.value.items() if not each.inferred}
                for name in before | earlier:
                    links, snapshot = Links(self._options, name), inventory.snapshot.value
                    if (
                        snapshot.complete
                        and name not in snapshot.served_by("device-plugin")
                        and links.exist()
                    ):
                        offer = snapshot.offers.get(name) if name in earlier else None
                        try:
                            await in_daemon_thread(
                                functools.partial(links.update, offer, self._holdings(name))
                            )
                        except OSError as error:
                            error_log.report(error)
                await wake.sleep()

    async def _serve(self, name: str) -> None:
        """Follow one resource until it leaves the inventory."""
        links, error_log, wake = Links(self._options, name), ErrorLog(log, name), Wakeup()
        server: DevicePluginServer | None = None
        with_files = links.exist()
        last, info = None, DeviceInfo(self._options.host_root, name)
        async with asyncio.TaskGroup() as tasks:
            with self._inventory.snapshot.listening(wake.set), self._inventory.holdings.listening(wake.set):
                while offer := self._inventory.snapshot.value.served_by("device-plugin").get(name):
                    if offer is not last or with_files:
                        last = offer
                        devices = offer.resource.devices
                        if with_files := with_files or any(needs_files(offer, each) for each in devices):
                            offer = await self._with_files(offer, links, error_log)
                        if server is None:
                            server = DevicePluginServer(
                                offer, links, self._pre_start, self._inventory, info.keep, self._told
                            )
                            self._inventory.tracker.rely_on(server.streams)
                            registration = Registration(server, self._directory, self._unready)
                            registering = tasks.create_task(registration.run())
                        else:
                            server.update(offer)
                            registration.wake.set()
                    if server and server.streams.value:  # a replaced plugin removes them as its last act
                        await info.keep(offer)
                    timed = with_files or offer.resource.for_multus
                    await wake.sleep(self._options.rescan_interval if timed else None)
            if server:
                registering.cancel()
                if server.streams.value:
                    await info.keep(None)
        self._unready.pop(name, None)

    async def _with_files(self, offer: Offer, links: Links, error_log: ErrorLog) -> Offer:
        """Make the files that the offer's grants name. Devices whose files cannot be made are unhealthy."""

        holdings = self._holdings(offer.resource.name)

        def write() -> None:
            links.update(offer, holdings)
            # Under `owner: host` only earlier holders have a spec, and its keeper reports a failure.
            with contextlib.nullcontext() if offer.container_owns else contextlib.suppress(OSError):
                self.specs.write(offer.resource.name, Host(self._options.host_root))

        try:
            await in_daemon_thread(write)
        except OSError as error:
            problem = f"cannot write {error.filename}: {error.strerror}"
            error_log.report(f"unhealthy: {problem}")
            unwritten = Condition(Kind.UNHEALTHY, "FilesNotWritten", problem)
            needing = {id: unwritten for id, device in offer.devices.items() if needs_files(offer, device)}
            return replace(offer, conditions={**needing, **offer.conditions})
        error_log.clear()
        return offer
