"""Joins the driver's parts, and decides what is offered and for how long the sockets stay."""

import asyncio
import contextlib
import logging
from collections.abc import Mapping

from hardpoint._util import metrics
from hardpoint._util.aio import Latest, Wakeup
from hardpoint._util.watching import Watcher
from hardpoint.api.model import DRA_DRIVER
from hardpoint.config import Options
from hardpoint.controllers.node.connection import Connection
from hardpoint.inventory import Inventory, Offer
from hardpoint.kubelet.deviceplugin.directory import POLL_SECONDS, PluginDirectory
from hardpoint.kubelet.deviceplugin.replaced import ReplacedPlugin
from hardpoint.kubelet.dra.health import Health
from hardpoint.kubelet.dra.paths import DraPaths
from hardpoint.kubelet.dra.prepared import PreparedClaims
from hardpoint.kubelet.dra.registration import Registrar
from hardpoint.kubelet.dra.server import DraServer
from hardpoint.kubelet.dra.slices import SliceReconciler
from hardpoint.kubelet.dra.status import keep_status

log = logging.getLogger(__name__)

_SLICES = "ResourceSlices"  # as /readyz calls them
_HOLDERS_SECONDS = 3
_LINGER_SECONDS = 2  # the answer to the last unprepare has to get out


class Driver:
    def __init__(
        self,
        options: Options,
        inventory: Inventory,
        directory: PluginDirectory,
        connection: Connection,
        unready: dict[str, str],
        paths: DraPaths,
        why_no_api_server: str,
    ) -> None:
        self._pool = options.node_name
        self._inventory = inventory
        self._directory = directory
        self._connection = connection
        self._unready = unready
        self._why_no_api_server = why_no_api_server
        self._offered: Latest[Mapping[str, Offer] | None] = Latest(None)  # what new claims may get
        # Stays true when the hardware goes: a pod whose prepare failed cannot end without an unprepare.
        self._in_use = options.api == "dra"
        self._prepared = PreparedClaims(options, inventory, paths)
        self._slices = SliceReconciler(options, paths, self._offered, connection.node_uid)
        server = DraServer(
            options, inventory, self._prepared, self._offered, connection.client, why_no_api_server
        )
        health = Health(options.node_name, inventory, self._prepared)
        self._registration = Registrar(paths, server.routes | health.routes, unready)

    async def run(self, watcher: Watcher) -> None:
        accepted = self._registration.accepted
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follow_offers())
            tasks.create_task(self._prepared.keep_specs(watcher, self._connection.client))
            tasks.create_task(self._prepared.sweep(self._connection.client))
            tasks.create_task(
                keep_status(self._pool, self._prepared, self._inventory.handover, self._connection.client)
            )
            tasks.create_task(self._publish())
            with (
                accepted.listening(self._slices.doubt),  # a kubelet that starts deletes every slice
                accepted.listening(self._report),
                self._slices.problem.listening(self._report),
                self._offered.listening(self._report),
            ):
                await self._serve_while_needed(watcher)

    async def _publish(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            publishing = None
            async for client in self._connection.client.values():  # a new one, if that part starts again
                if publishing:
                    publishing.cancel()
                publishing = tasks.create_task(self._slices.run(client)) if client else None

    def _report(self) -> None:
        problem = self._why_no_api_server or self._slices.problem.value
        self._connection.sliced.set(bool(self._registration.accepted.value) and not problem)
        if problem and self._inventory.snapshot.value.served_by("dra"):
            self._unready[_SLICES] = problem
        else:
            self._unready.pop(_SLICES, None)

    async def _follow_offers(self) -> None:
        inventory, directory, wake = self._inventory, self._directory, Wakeup()
        if (await inventory.until_ready()).served_by("dra"):
            if self._why_no_api_server:
                log.error("DRA needs the API server, but %s", self._why_no_api_server)
            self._report()
            # What pods hold through the device plugin API must not be offered even for a moment.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_HOLDERS_SECONDS):
                    await inventory.assignments.until(lambda table: table.known)
        replaced: dict[str, ReplacedPlugin] = {}
        with inventory.snapshot.listening(wake.set), directory.sockets.listening(wake.set):
            while True:
                offers = inventory.snapshot.value.served_by("dra")
                for name in replaced.keys() - offers.keys():
                    metrics.YIELDED.pop(name, None)
                replaced = {name: replaced.get(name) or ReplacedPlugin(directory) for name in offers}
                ours = {
                    name: each for name, each in offers.items() if not replaced[name].serves(each.resource)
                }
                for name in offers:
                    metrics.YIELDED[name] = name not in ours
                self._offered.set(ours)
                # A replaced plugin's socket shows before it answers, and stays when it is killed.
                named = any(directory.named(each.resource.replaces) for each in offers.values())
                await wake.sleep(POLL_SECONDS / 2 if named or ours != offers else None)

    def _needed(self) -> bool:
        inventory, records = self._inventory, self._prepared.records.value
        self._in_use = self._in_use or bool(inventory.snapshot.value.served_by("dra"))
        claimed = records is None or records or any(each.api == "dra" for each in inventory.assignments.value)
        return self._in_use or bool(claimed)

    async def _serve_while_needed(self, watcher: Watcher) -> None:
        inventory, wake = self._inventory, Wakeup()
        with (
            inventory.snapshot.listening(wake.set),
            inventory.assignments.listening(wake.set),
            self._prepared.records.listening(wake.set),
        ):
            await self._prepared.load()
            while True:
                while not self._needed():
                    self._unready.pop(DRA_DRIVER, None)
                    await wake.sleep()
                async with asyncio.TaskGroup() as tasks:
                    serving = tasks.create_task(self._registration.run(watcher))
                    while self._needed():
                        await wake.sleep()
                        if not self._needed():
                            await asyncio.sleep(_LINGER_SECONDS)
                    serving.cancel()
                log.info("%s: the last claim is unprepared, so the driver leaves the kubelet", DRA_DRIVER)
