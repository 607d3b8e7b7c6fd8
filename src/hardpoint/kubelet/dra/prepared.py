"""The node's prepared claims: changes them one at a time, and keeps their specs and assignments true."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Callable, Mapping
from typing import TypeVar

from hardpoint._util.aio import Latest, Wakeup, in_daemon_thread
from hardpoint._util.errors import HardpointError
from hardpoint._util.logs import ErrorLog
from hardpoint._util.state import StateError
from hardpoint._util.watching import Watcher
from hardpoint.api.model import dra_device_name
from hardpoint.clients.kube import ApiError, Client, url
from hardpoint.config import Options
from hardpoint.inventory import Assignment, Inventory
from hardpoint.kubelet.dra.allocation import allocated, reserved_for
from hardpoint.kubelet.dra.catalog import Catalog
from hardpoint.kubelet.dra.paths import DraPaths
from hardpoint.kubelet.dra.records import ClaimRecord, report
from hardpoint.kubelet.dra.store import Store
from hardpoint.linux.host import Host, trail_of, trail_to

log = logging.getLogger(__name__)
T = TypeVar("T")

CLAIM = "/apis/resource.k8s.io/v1/namespaces/{}/resourceclaims/{}"
_RESCANS_PER_SWEEP = 6
_NOTE_SECONDS = 5  # comes on top of a prepare's own limit


class PreparedClaims:
    def __init__(self, options: Options, inventory: Inventory, paths: DraPaths) -> None:
        self.records: Latest[Mapping[str, ClaimRecord] | None] = Latest(None)  # by UID; None until first read
        self._options = options
        self._inventory = inventory
        self._file = str(paths.claims)
        self._store = Store(options, paths)
        self._turn = asyncio.Lock()
        self._catalog = Catalog({})
        self._asked_about: set[Assignment] = set()

    @property
    def catalog(self) -> Catalog:
        offers = self._inventory.snapshot.value.offers
        if offers is not self._catalog.offers:
            if offers == self._catalog.offers:
                self._catalog.offers = offers  # spares the next comparison
            else:
                self._catalog = Catalog(offers)
        return self._catalog

    async def load(self) -> None:
        with contextlib.suppress(StateError):  # keep_specs reports it
            await self._in_turn(lambda _: self._store.load())

    async def prepare(self, uid: str, record: ClaimRecord) -> dict[str, str]:
        """CDI names by request. Raises HardpointError."""
        deliveries = self._inventory.handover.deliveries
        return await self._in_turn(
            lambda catalog: self._store.prepare(uid, record, catalog, deliveries.value)
        )

    async def set_pods(self, uid: str, pods: dict[str, str]) -> None:
        """Raises StateError."""
        await self._in_turn(lambda _: self._store.set_pods(uid, pods))

    async def note_refusal(self, uid: str, namespace: str, name: str) -> None:
        """Its pod cannot end without an unprepare either, so the driver has to stay for it."""
        with contextlib.suppress(StateError, TimeoutError):  # keep_specs reports the first
            async with asyncio.timeout(_NOTE_SECONDS):
                await self._in_turn(lambda _: self._store.note(uid, ClaimRecord(namespace, name, ())))

    async def unprepare(self, uid: str) -> bool:
        return await self._in_turn(lambda _: self._store.unprepare(uid))

    async def _in_turn(self, work: Callable[[Catalog], T]) -> T:
        """A caller that gives up cannot stop the thread, so neither the turn nor the report depends on it."""
        await self._turn.acquire()
        working = in_daemon_thread(functools.partial(work, self.catalog))

        def finish(_: object) -> None:
            self._turn.release()
            working.exception()  # a caller that gave up has said why
            if self._store.loaded:
                self.records.set(self._store.records)
                report(self._inventory, self._store.records)

        working.add_done_callback(finish)
        return await asyncio.shield(working)

    async def keep_specs(self, watcher: Watcher, clients: Latest[Client | None]) -> None:
        """Follows replugs, retargeted symlinks and an emptied CDI directory."""
        error_log, wake = ErrorLog(log, "keeping the CDI specs of claims"), Wakeup()
        handover = self._inventory.handover
        await self._inventory.until_ready()
        with (
            watcher.subscribe(wake.set) as watching,
            self._inventory.snapshot.listening(wake.set),
            self._inventory.holdings.listening(wake.set),
            self._inventory.assignments.listening(wake.set),
            self.records.listening(wake.set),
            handover.deliveries.listening(wake.set),
            clients.listening(wake.set),
        ):
            while True:
                host = Host(self._options.host_root)
                same = {key for key, each in self._inventory.holdings.value.items() if each.undisturbed}
                deliveries = handover.deliveries.value
                refresh = functools.partial(
                    self._store.refresh, host=host, undisturbed=same, deliveries=deliveries
                )
                try:
                    problems = await self._in_turn(refresh)
                    handover.in_specs.set(deliveries)
                    await self.recover(clients.value)
                    await self._learn_pods(clients.value)
                except HardpointError as error:
                    problems = [str(error)]
                for problem in problems:
                    error_log.report(problem)
                if not problems:
                    error_log.clear()
                trail = trail_of(host)
                if not problems:  # a write that fails would wake us for ever
                    trail.add(trail_to([self._file]))  # during an upgrade, the other agent writes it too
                    trail.add(trail_to([self._options.cdi_dir] if self.records.value else []))
                if watching.follow(trail):
                    wake.set()
                busy = self.records.value or self._store.unrecorded or problems
                wait = watching.interval if busy else watching.patience
                await wake.sleep(wait(self._options.rescan_interval))
                await asyncio.sleep(0.05)  # lets a burst of prepares go first

    async def recover(self, client: Client | None) -> None:
        """Rebuild lost records from the claims that the kubelet lists. Raises HardpointError."""
        if not (client and self._store.unrecorded):
            return
        await self._inventory.tracker.refresh()
        recorded = {(each.namespace, each.name) for each in self._store.records.values() if each.devices}
        listed = [each for each in self._inventory.assignments.value if each.claim]
        names = self.catalog.names | {dra_device_name(*each.device): each.device for each in listed}
        for namespace, name in {(each.namespace, each.claim) for each in listed} - recorded:
            claim = await client.find(url(CLAIM, namespace, name))
            if claim and (uid := claim["metadata"]["uid"]) in self._store.unrecorded:
                devices = allocated(claim, uid, self._options.node_name, names, self.catalog.attached)
                record = ClaimRecord(namespace, name, devices, moves=True, pods=reserved_for(claim))
                await self._in_turn(lambda _: self._store.restore(uid, record))  # noqa: B023 (awaited here)
                log.warning("rebuilt the record of the claim %s", record)

    async def _learn_pods(self, client: Client | None) -> None:
        """The kubelet prepares a claim only for the first of its pods. Raises HardpointError."""
        nameless = {
            each for each in self._inventory.assignments.value if each.claim and each.pod and not each.pod_uid
        }
        wanted = {(each.namespace, each.claim) for each in nameless - self._asked_about}
        for uid, record in self._store.records.items():
            if client and (record.namespace, record.name) in wanted:
                pods = reserved_for(await client.find(url(CLAIM, record.namespace, record.name)))
                await self.set_pods(uid, pods)
        self._asked_about = nameless if client else set()

    async def sweep(self, clients: Latest[Client | None]) -> None:
        """Forget claims that the kubelet has lost track of, or their devices would be held for ever."""
        gone: set[str] = set()
        while True:
            await asyncio.sleep(self._options.rescan_interval * _RESCANS_PER_SWEEP)
            # Twice in a row, which gives a force-deleted pod's containers time to stop.
            before, gone = gone, await self._deleted(clients.value)
            for uid in gone & before:
                with contextlib.suppress(StateError):  # keep_specs reports it
                    if await self.unprepare(uid):
                        log.warning("forgot the claim %s: it was deleted, and never unprepared", uid)

    async def _deleted(self, client: Client | None) -> set[str]:
        deleted: set[str] = set()
        if client and self._inventory.assignments.value.known:
            in_pods = {(each.namespace, each.claim) for each in self._inventory.assignments.value if each.pod}
            with contextlib.suppress(ApiError):
                for uid, record in (self.records.value or {}).items():
                    if (record.namespace, record.name) not in in_pods:
                        claim = await client.find(url(CLAIM, record.namespace, record.name))
                        if claim is None or claim["metadata"]["uid"] != uid:
                            deleted.add(uid)
        return deleted
