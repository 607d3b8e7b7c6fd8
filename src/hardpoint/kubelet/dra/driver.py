"""Joins the driver's parts, and decides what is offered and for how long the sockets stay."""

import asyncio
import contextlib
import logging
from collections.abc import Mapping

from hardpoint._util import metrics
from hardpoint._util.aio import Latest, reconcile
from hardpoint._util.watching import Watcher
from hardpoint.api.model import DRA_DRIVER
from hardpoint.config import Options
from hardpoint.controllers.node.connection import Connection
from hardpoint.controllers.stored import StateKeeper
from hardpoint.core.snapshot import Offer, Snapshot
from hardpoint.kubelet.deviceplugin.directory import POLL_SECONDS, PluginDirectory
from hardpoint.kubelet.deviceplugin.replaced import ReplacedPlugin
from hardpoint.kubelet.dra.health import Health
from hardpoint.kubelet.dra.paths import DraPaths
from hardpoint.kubelet.dra.prepared import PreparedClaims
from hardpoint.kubelet.dra.registration import Registrar
from hardpoint.kubelet.dra.server import DraServer
from hardpoint.kubelet.dra.slices import SliceReconciler
from hardpoint.kubelet.dra.status import ClaimStatus
from hardpoint.kubelet.dra.store import ClaimStore
from hardpoint.kubelet.writer import GrantWriter
from hardpoint.loop import CoreLoop
from hardpoint.sources.all import Sources

log = logging.getLogger(__name__)

_SLICES = "ResourceSlices"  # as /readyz calls them
_HOLDERS_SECONDS = 3
_LINGER_SECONDS = 2  # The answer to the last unprepare has to get out.


class Driver:
    def __init__(
        self,
        options: Options,
        core: CoreLoop,
        sources: Sources,
        store: ClaimStore,
        writer: GrantWriter,
        keeper: StateKeeper,
        directory: PluginDirectory,
        connection: Connection,
        unready: dict[str, str],
        why_no_api_server: str,
    ) -> None:
        pool, paths, clients = options.node_name, DraPaths(options), connection.client
        self._core = core
        self._directory = directory
        self._connection = connection
        self._unready = unready
        self._why_no_api_server = why_no_api_server
        self._offered: Latest[Mapping[str, Offer] | None] = Latest(None)  # what new claims may get
        self._replaced: dict[str, ReplacedPlugin] = {}
        # This stays true when the hardware goes: a pod whose prepare failed cannot end without an unprepare.
        self._has_served = options.api == "dra"
        self._prepared = PreparedClaims(options, core, sources.kubelet, store, clients)
        self._status = ClaimStatus(pool, core, self._prepared, clients)
        self._slices = SliceReconciler(options, paths, self._offered, connection.node_uid)
        server = DraServer(
            pool, core, sources, self._prepared, writer, keeper, self._offered, clients, why_no_api_server
        )
        self._registrar = Registrar(paths, server.routes | Health(pool, core).routes, unready)

    async def run(self, watcher: Watcher) -> None:
        accepted = self._registrar.accepted
        await self._prepared.load()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follow_offers())
            tasks.create_task(self._prepared.run(watcher))
            tasks.create_task(self._status.run())
            tasks.create_task(self._connection.with_each_client(self._slices.run))
            with (
                accepted.listening(self._slices.doubt),  # A kubelet that starts deletes every slice.
                accepted.listening(self._report),
                self._slices.problem.listening(self._report),
                self._offered.listening(self._report),
            ):
                await self._serve_while_needed(watcher)

    def _report(self) -> None:
        problem = self._why_no_api_server or self._slices.problem.value
        self._connection.sliced.set(bool(self._registrar.accepted.value) and not problem)
        if problem and self._core.snapshot.value.served_by("dra"):
            self._unready[_SLICES] = problem
        else:
            self._unready.pop(_SLICES, None)

    async def _follow_offers(self) -> None:
        if (await self._core.until_ready()).served_by("dra"):
            if self._why_no_api_server:
                log.error("DRA needs the API server, but %s", self._why_no_api_server)
            self._report()
            # What pods hold through the device plugin API must not be offered even for a moment.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_HOLDERS_SECONDS):
                    await self._core.snapshot.until(lambda snapshot: snapshot.held.known)
        on = self._core.snapshot, self._directory.sockets
        await reconcile("offering devices through DRA", self._offer, on)

    async def _offer(self) -> float | None:
        """All but the resources that a replaced plugin still serves."""
        offers = self._core.snapshot.value.served_by("dra")
        for name in self._replaced.keys() - offers.keys():
            del self._replaced[name]
            metrics.YIELDED.pop(name, None)
        ours = {}
        for name, offer in offers.items():
            replaced = self._replaced.setdefault(name, ReplacedPlugin(self._directory))
            metrics.YIELDED[name] = replaced.serves(offer.resource)
            if not metrics.YIELDED[name]:
                ours[name] = offer
        self._offered.set(ours)
        # A replaced plugin's socket shows before it answers, and stays when it is killed.
        has_sockets = any(self._directory.named(offer.resource.replaces) for offer in offers.values())
        return POLL_SECONDS / 2 if has_sockets or len(ours) < len(offers) else None

    def _is_needed(self, snapshot: Snapshot) -> bool:
        self._has_served = self._has_served or bool(snapshot.served_by("dra"))
        is_held = any(allocation.api == "dra" for allocation in snapshot.allocations)
        return self._has_served or snapshot.claims != {} or is_held

    async def _serve_while_needed(self, watcher: Watcher) -> None:
        snapshots = self._core.snapshot
        while True:
            if not self._is_needed(snapshots.value):
                self._unready.pop(DRA_DRIVER, None)
            await snapshots.until(self._is_needed)
            async with asyncio.TaskGroup() as tasks:
                serving = tasks.create_task(self._registrar.run(watcher))
                while self._is_needed(snapshots.value):
                    await snapshots.until(lambda snapshot: not self._is_needed(snapshot))
                    await asyncio.sleep(_LINGER_SECONDS)
                serving.cancel()
            log.info("%s: the last claim is unprepared, so the driver leaves the kubelet", DRA_DRIVER)
