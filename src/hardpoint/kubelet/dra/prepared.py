"""The node's prepared claims: changes their records one at a time, and tells the core of each change.

It also mends the records, with the API server's help. That is apart from the writing of CDI specs, so a slow
API server holds up no replug.
"""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Callable, Mapping
from typing import TypeVar

from msgspec.structs import replace

from hardpoint._util.aio import Latest, Turns, Wakeup, reconcile
from hardpoint._util.state import StateError
from hardpoint._util.watching import Subscription, Watcher
from hardpoint.clients.kube import ApiError, Client, Object, url
from hardpoint.config import Options
from hardpoint.core.allocations import Holder
from hardpoint.core.claims import ClaimRecord
from hardpoint.core.events import ClaimsRead
from hardpoint.core.snapshot import Snapshot
from hardpoint.kubelet.dra.allocation import claim_record, reserved_for
from hardpoint.kubelet.dra.store import ClaimStore
from hardpoint.linux.host import watch_set_for
from hardpoint.loop import CoreLoop
from hardpoint.sources.kubelet import KubeletSource

log = logging.getLogger(__name__)
T = TypeVar("T")

CLAIM = "/apis/resource.k8s.io/v1/namespaces/{}/resourceclaims/{}"
_RESCANS_PER_SWEEP = 6
_BURST_SECONDS = 0.05  # A burst of prepares goes first.
_NOTE_SECONDS = 5  # This comes on top of a prepare's own limit.


def _without_uid(snapshot: Snapshot) -> frozenset[Holder]:
    return frozenset(
        holder for holder in snapshot.holders if holder.claim and holder.pod and not holder.pod_uid
    )


def claims_without_record(snapshot: Snapshot) -> list[tuple[str, str]]:
    """The namespace and name of each claim that is known only from the kubelet's list."""
    records = (snapshot.claims or {}).values()
    recorded = {(record.namespace, record.name) for record in records if record.devices}
    listed = {(holder.namespace, holder.claim) for holder in snapshot.holders if holder.claim}
    return sorted(listed - recorded)


class PreparedClaims:
    def __init__(
        self,
        options: Options,
        core: CoreLoop,
        kubelet: KubeletSource,
        store: ClaimStore,
        clients: Latest[Client | None],
    ) -> None:
        self._options = options
        self._core = core
        self._kubelet = kubelet
        self._store = store
        self._clients = clients
        self._turns = Turns()
        self._reported: ClaimsRead | None = None
        self._unrecorded = Latest(frozenset[str]())
        self._without_uid = core.select(_without_uid)
        self._asked_about = frozenset[Holder]()

    async def load(self) -> None:
        with contextlib.suppress(StateError):  # `run` reports it.
            await self._in_turn(self._store.peek)

    async def put(self, uid: str, record: ClaimRecord) -> None:
        """Raises StateError."""
        await self._in_turn(lambda: self._store.put(uid, record))

    async def set_pods(self, uid: str, pods: Mapping[str, str]) -> None:
        """Raises StateError."""
        await self._in_turn(lambda: self._store.set_pods(uid, pods))

    async def note_refusal(self, uid: str, namespace: str, name: str) -> None:
        """Its pod cannot end without an unprepare either, so the driver has to stay for it."""
        with contextlib.suppress(StateError, OSError):  # `run` reports the first.
            async with asyncio.timeout(_NOTE_SECONDS):
                await self._in_turn(lambda: self._store.note_refusal(uid, ClaimRecord(namespace, name, ())))

    async def unprepare(self, uid: str) -> bool:
        """Gives whether the claim was prepared. Raises StateError."""
        return await self._in_turn(lambda: self._store.remove(uid))

    async def _in_turn(self, work: Callable[[], T]) -> T:
        return await self._turns.run(lambda: work, then=self._report)

    def _report(self) -> None:
        contents = self._store.contents
        if contents is not None and contents != self._reported:
            self._reported = contents
            self._unrecorded.set(contents.unrecorded)
            self._core.send(contents)

    async def run(self, watcher: Watcher) -> None:
        await self._core.until_ready()
        wake = Wakeup()
        with watcher.subscribe(wake.set) as subscription:
            async with asyncio.TaskGroup() as tasks:
                reread = functools.partial(self._reread, subscription)
                tasks.create_task(reconcile("reading the records of claims", reread, wake=wake))
                on = self._clients, self._unrecorded, self._without_uid
                tasks.create_task(reconcile("mending the records of claims", self._mend, on))
                await self._sweep()

    async def _reread(self, subscription: Subscription) -> float:
        """During an upgrade, the other agent writes the file too."""
        subscription.follow(watch_set_for([str(self._store.path)]))
        await asyncio.sleep(_BURST_SECONDS)
        await self._in_turn(self._store.reload)
        return subscription.timeout(self._options.rescan_interval)

    async def _mend(self) -> float | None:
        await self.rebuild_lost_records()
        await self._learn_pods()
        return self._options.rescan_interval if self._unrecorded.value else None

    async def rebuild_lost_records(self) -> None:
        """From the claims that the kubelet lists. Raises HardpointError."""
        if not (self._clients.value and self._unrecorded.value):
            return
        await self._kubelet.refresh()
        snapshot = self._core.latest()
        for namespace, name in claims_without_record(snapshot):
            claim = await self._fetch(namespace, name)
            uid = claim["metadata"]["uid"] if claim else ""
            if uid in self._unrecorded.value:
                record = claim_record(claim, uid, namespace, name, self._options.node_name, snapshot)
                await self._in_turn(functools.partial(self._store.restore, uid, replace(record, moves=True)))
                log.warning("rebuilt the record of the claim %s", record)

    async def _learn_pods(self) -> None:
        """The kubelet prepares a claim only for the first of its pods. Raises HardpointError."""
        if not self._clients.value:
            return
        without_uid = self._without_uid.value
        wanted = {(holder.namespace, holder.claim) for holder in without_uid - self._asked_about}
        for uid, record in (self._core.snapshot.value.claims or {}).items():
            if (record.namespace, record.name) in wanted:
                await self.set_pods(uid, reserved_for(await self._fetch(record.namespace, record.name)))
        self._asked_about = without_uid

    async def _sweep(self) -> None:
        """Forget claims that the kubelet has lost track of, or their devices would be held for ever."""
        deleted: set[str] = set()
        while True:
            await asyncio.sleep(self._options.rescan_interval * _RESCANS_PER_SWEEP)
            # It must be so twice in a row, which gives a force-deleted pod's containers time to stop.
            before, deleted = deleted, await self._deleted()
            for uid in deleted & before:
                with contextlib.suppress(StateError):  # `run` reports it.
                    if await self.unprepare(uid):
                        log.warning("forgot the claim %s: it was deleted, and never unprepared", uid)

    async def _deleted(self) -> set[str]:
        snapshot = self._core.snapshot.value
        if not (self._clients.value and snapshot.held.known):
            return set()
        in_pods = {(holder.namespace, holder.claim) for holder in snapshot.holders if holder.pod}
        deleted = set()
        with contextlib.suppress(ApiError):
            for uid, record in (snapshot.claims or {}).items():
                if (record.namespace, record.name) not in in_pods:
                    claim = await self._fetch(record.namespace, record.name)
                    if claim is None or claim["metadata"]["uid"] != uid:
                        deleted.add(uid)
        return deleted

    async def _fetch(self, namespace: str, name: str) -> Object | None:
        client = self._clients.value
        assert client
        return await client.find(url(CLAIM, namespace, name))
