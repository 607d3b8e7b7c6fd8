"""One server, with one socket, for each resource that the snapshot lists on the device plugin API."""

import asyncio
import contextlib
from collections.abc import Mapping

from hardpoint._util.aio import Latest, Wakeup, reconcile
from hardpoint._util.errors import HardpointError
from hardpoint.config import Options
from hardpoint.controllers.node.connection import Told
from hardpoint.core.snapshot import Listing, Snapshot
from hardpoint.kubelet.deviceplugin.admission import Admissions
from hardpoint.kubelet.deviceplugin.device_info import DeviceInfo
from hardpoint.kubelet.deviceplugin.directory import POLL_SECONDS, PluginDirectory, answers
from hardpoint.kubelet.deviceplugin.registration import Registration
from hardpoint.kubelet.deviceplugin.server import DevicePluginServer
from hardpoint.kubelet.writer import GrantWriter
from hardpoint.loop import CoreLoop
from hardpoint.sources.kubelet import KubeletSource


class Manager:
    def __init__(
        self,
        options: Options,
        core: CoreLoop,
        kubelet: KubeletSource,
        directory: PluginDirectory,
        writer: GrantWriter,
        admissions: Admissions,
        unready: dict[str, str],
        told: Latest[Mapping[str, Told]],
    ) -> None:
        self._options = options
        self._core = core
        self._kubelet = kubelet
        self._directory = directory
        self._writer = writer
        self._admissions = admissions
        self._unready = unready
        self._told = told
        # By resource. Each follows the snapshot at once, so that no list is older than the last event.
        self._listings: dict[str, Latest[Listing]] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._retiring: set[str] = set()
        self._wake = Wakeup()

    async def run(self) -> None:
        self._directory.sweep()
        async with asyncio.TaskGroup() as tasks:

            async def step() -> float | None:
                return self._start_and_stop(tasks)

            with self._core.snapshot.listening(self._pass_on_listings):
                await reconcile("serving the device plugin API", step, [self._directory.sockets], self._wake)

    def _pass_on_listings(self) -> None:
        listings = self._core.snapshot.value.listings
        for name, served in self._listings.items():
            if name in listings:
                served.set(listings[name])
        if listings.keys() != self._listings.keys() or any(listing.retained for listing in listings.values()):
            self._wake.set()

    def _start_and_stop(self, tasks: asyncio.TaskGroup) -> float | None:
        snapshot = self._core.snapshot.value
        wanted = {name for name in snapshot.listings if not self._is_another_agents(snapshot, name)}
        for name, task in list(self._tasks.items()):
            if task.done():
                del self._tasks[name], self._listings[name]
                self._retiring.discard(name)
            elif name not in wanted and name not in self._retiring:
                self._retiring.add(name)
                task.cancel()
        for name in wanted - self._tasks.keys():
            self._unready[name] = "registering"
            self._listings[name] = Latest(snapshot.listings[name])
            self._tasks[name] = tasks.create_task(self._serve(name))
            self._tasks[name].add_done_callback(lambda _: self._wake.set())
        for name in self._unready.keys() & self._retiring:
            del self._unready[name]
        # An agent that is killed leaves its socket, so its end makes no event.
        return POLL_SECONDS if len(wanted) < len(snapshot.listings) else None

    def _is_another_agents(self, snapshot: Snapshot, name: str) -> bool:
        return snapshot.listings[name].retained and any(map(answers, self._directory.siblings(name)))

    async def _serve(self, name: str) -> None:
        """Until it is cancelled."""
        listing, info = self._listings[name], DeviceInfo(self._options.host_root, name)

        async def write_files(current: Listing) -> None:
            if current.offer.has_grant_files:
                # After a failure, the writer makes its devices unhealthy.
                with contextlib.suppress(HardpointError, OSError):
                    await self._writer.write_resource(name)
            await info.keep(current.offer)

        async def keep_device_info() -> float | None:
            registration.wake.set()
            if server.streams.value:  # A replaced plugin removes them as its last act.
                await info.keep(listing.value.offer)
            return self._options.rescan_interval if listing.value.offer.resource.for_multus else None

        server = DevicePluginServer(listing, self._admissions, write_files, self._told)
        self._kubelet.rely_on(server.streams)
        registration = Registration(server, self._directory, self._unready)
        was_serving = False
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(registration.run())
                try:
                    await reconcile(name, keep_device_info, on=[listing])
                finally:
                    was_serving = bool(server.streams.value)
        finally:
            if was_serving and name in self._retiring:
                await info.keep(None)
