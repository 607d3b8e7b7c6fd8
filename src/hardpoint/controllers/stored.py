"""Keeps the allocations and the cordons on disk, for the next agent.

They are written behind the snapshot, so an Allocate waits for no disk. A container whose files can move does
not start until its allocation is stored, since nothing else says which hardware it was promised.
"""

import asyncio
import contextlib
import functools
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from hardpoint._util.aio import Backoff, Turns, reconcile
from hardpoint._util.errors import HardpointError
from hardpoint._util.state import StateError, StateFile
from hardpoint.api.identity import DeviceFile, Hardware
from hardpoint.core.allocations import Allocation, Holder, Phase
from hardpoint.core.claim_holders import unlisted_holders
from hardpoint.core.claims import ClaimRecord
from hardpoint.core.cordons import CordonRecord
from hardpoint.core.events import Restored
from hardpoint.core.promises import EarlierFile, Promise
from hardpoint.core.snapshot import Snapshot
from hardpoint.loop import CoreLoop

log = logging.getLogger(__name__)

HARDWARE = "hardware.json"
CORDONS = "cordons.json"
_LAST_SAVE_SECONDS = 2


class _Holding(Struct, frozen=True, omit_defaults=True):
    """What version 1 stored of an ID."""

    hardware: tuple[Hardware, ...] = ()
    paths: tuple[str, ...] = ()
    beside: tuple[tuple[str, str], ...] = ()
    earlier: tuple[Hardware, ...] = ()  # the files that a container which started before `since` may have
    since: float = 0
    away: bool = False
    pods: tuple[str, ...] = ()  # UIDs, on the device plugin API


class _Record(Struct, frozen=True, omit_defaults=True, rename="camel"):
    """Of one resource."""

    boot_id: str
    allocations: tuple[Allocation, ...] = ()
    devices: tuple[tuple[_Holding, tuple[str, ...]], ...] = ()  # Version 1 has these, each with its IDs.


class StoredState:
    """Each method blocks."""

    def __init__(self, state_dir: str, boot_id: str) -> None:
        self._hardware = StateFile(Path(state_dir, HARDWARE), _Record, version=2)  # by resource
        self._cordons = StateFile(Path(state_dir, CORDONS), CordonRecord, version=1)  # by annotation
        self._boot_id = boot_id
        # Only these keys are removed when they are no longer wanted. Others may be another agent's.
        self._resources: set[str] = set()
        self._annotations: set[str] = set()

    @property
    def has_records(self) -> bool:
        return bool(self._resources or self._annotations)

    def load(self, claims: Mapping[str, ClaimRecord]) -> Restored:
        """Devices are served without a file that cannot be read."""
        allocations: list[Allocation] = []
        cordons: Mapping[str, CordonRecord] = {}
        try:
            for resource, record in self._hardware.read().items():
                self._resources.add(resource)
                stored = [*record.allocations, *_from_version_1(resource, record, claims)]
                allocations += stored if record.boot_id == self._boot_id else _after_reboot(stored)
        except StateError as error:
            log.warning("holders' hardware is not remembered: %s", error)
        try:
            cordons = self._cordons.read()
        except StateError as error:
            log.warning("cordons are not remembered: %s", error)
        self._annotations = set(cordons)
        return Restored(allocations, cordons)

    def save(self, wanted: Restored) -> None:
        """Raises StateError."""
        try:
            if wanted.cordons or self._annotations:
                self._cordons.update({**dict.fromkeys(self._annotations), **wanted.cordons})
            self._annotations = set(wanted.cordons)
        finally:
            self._save_allocations(wanted.allocations)

    def _save_allocations(self, allocations: Sequence[Allocation]) -> None:
        by_resource = defaultdict(list)
        for allocation in allocations:
            by_resource[allocation.resource].append(allocation)
        records = {resource: _Record(self._boot_id, tuple(held)) for resource, held in by_resource.items()}
        if records or self._resources:
            self._hardware.update({**dict.fromkeys(self._resources), **records})
        self._resources = set(records)


def worth_storing(snapshot: Snapshot) -> Restored:
    ours = (allocation for allocation in snapshot.allocations if allocation.ours)
    return Restored([replace(allocation, admitting_until=0) for allocation in ours], snapshot.cordons)


def _after_reboot(allocations: Sequence[Allocation]) -> Iterator[Allocation]:
    """A pod that outlasts a reboot keeps its hardware. Times and device numbers mean nothing any more."""
    for allocation in allocations:
        # One that was adopted by its links knows its hardware too, though no scan has had its ID since.
        is_followed = allocation.api == "device-plugin" and allocation.has_files_that_move
        if allocation.phase is Phase.RUNNING and (allocation.bound or is_followed):
            promises = tuple(replace(promise, away=True, earlier=()) for promise in allocation.promises)
            hardware = tuple(piece for piece in allocation.hardware if piece.kind in ("pci", "usb"))
            times = {"since": 0, "granted_at": 0, "changed_at": 0, "admitted_at": 0}
            yield replace(allocation, promises=promises, hardware=hardware, checkpoint="", **times)


def _from_version_1(
    resource: str, record: _Record, claims: Mapping[str, ClaimRecord]
) -> Iterator[Allocation]:
    """It also has devices that were free, which need no allocation. It has paths, and no lasting names."""
    for holding, ids in record.devices:
        promises = _promises_from_version_1(holding)
        of_promises = {str(promise.last.numbers) for promise in promises if promise.last}
        hardware = tuple(piece for piece in holding.hardware if str(piece) not in of_promises)
        for id in ids:
            adopted = Allocation(resource, id, "device-plugin", Phase.RUNNING, bound=False)
            adopted = replace(adopted, promises=promises, hardware=hardware, beside=holding.beside)
            for uid in holding.pods:
                yield replace(adopted, holders=(Holder(resource, id, "device-plugin", pod_uid=uid),))
            for uid, claim in claims.items():
                for claimed in claim.devices:
                    if claimed.device == adopted.device and not claimed.admin:
                        holders = unlisted_holders(claim, claimed.device)
                        yield replace(
                            adopted, api="dra", holders=holders, claim_uid=uid, request=claimed.request
                        )


def _promises_from_version_1(holding: _Holding) -> tuple[Promise, ...]:
    """The granted files come first in its hardware, in the order of its paths."""
    granted = [piece for piece in holding.hardware if piece.inode]
    until = None if holding.away else holding.since
    promises = []
    for index, path in enumerate(holding.paths):
        # It does not say which path each earlier file had, so the first promise takes them all.
        earlier = tuple(
            EarlierFile(DeviceFile(path, piece), until) for piece in holding.earlier if index == 0
        )
        promise = Promise(path, path, away=holding.away, earlier=earlier)
        piece = granted[index] if index < len(granted) else next(iter(holding.earlier), None)
        if piece:
            promise = replace(promise, last=DeviceFile(path, piece), shareable=piece.shareable)
        promises.append(replace(promise, companion=bool(piece and piece.companion)))
    return tuple(promises)


class StateKeeper:
    def __init__(self, stored: StoredState, core: CoreLoop) -> None:
        self._stored = stored
        self._core = core
        self._wanted = core.select(worth_storing)
        self._turn = Turns()

    async def run(self) -> None:
        try:
            await self._core.until_ready()
            await reconcile(
                "storing holders and cordons", self.save, on=[self._wanted], backoff=Backoff(1, 300)
            )
        except asyncio.CancelledError:
            with contextlib.suppress(HardpointError, OSError):
                async with asyncio.timeout(_LAST_SAVE_SECONDS):
                    await self.save()
            raise

    async def save(self) -> None:
        """Returns once the present state is on disk. Raises HardpointError or OSError."""
        self._core.latest()
        wanted = self._wanted.value
        if wanted.allocations or wanted.cordons or self._stored.has_records:
            await self._turn.run(lambda: functools.partial(self._stored.save, self._wanted.value))
