"""Carries out the plan. Each move locks only its own devices, so a slow one holds up no other pod."""

import asyncio
import contextlib
import functools
import logging
import os
import time
from collections.abc import Awaitable, Callable, Collection
from importlib import import_module
from typing import Any, NamedTuple

from msgspec import convert, to_builtins
from msgspec.structs import replace

from hardpoint._util.aio import Backoff, Latest, Wakeup, in_daemon_thread, reconcile
from hardpoint._util.errors import HardpointError
from hardpoint._util.logs import ErrorLog
from hardpoint.api.model import Attachment, Device, NetworkData, Sandbox
from hardpoint.clients.cri import ContainerRuntime, sandbox_at
from hardpoint.clients.proto.cri_pb2 import PodSandbox
from hardpoint.config import Options
from hardpoint.core.snapshot import Snapshot
from hardpoint.linux.host import Host, boot_id
from hardpoint.loop import CoreLoop
from hardpoint.ports.attach.health import AttachmentHealth
from hardpoint.ports.attach.plan import Attach, Move, NodeState, plan, plan_sandbox, plan_start
from hardpoint.ports.attach.records import AttachmentRecord, Kinds, describe, release, state_file
from hardpoint.ports.provider import PortProvider
from hardpoint.sources.kubelet import KubeletSource

log = logging.getLogger(__name__)

POLL_SECONDS = 1  # The kubelet says when a container starts, and never when a pod ends.
RETURN_SECONDS = 10  # The kernel hands back a dead namespace's devices a little later.
SKIPPED_SECONDS = 10  # A kubelet skips PreStartContainer between its own start and the plugin's registration.
RETRY_SECONDS = 10  # For a claim's device, no call comes when its container is tried again.
LISTED_SECONDS = 30  # The runtime lists a sandbox only some time after NRI has announced it.
_RETURN_POLL_SECONDS = 0.1

_Moving = asyncio.Task[HardpointError | None]


class _Announced(NamedTuple):
    sandbox: PodSandbox
    netns: str
    when: float


class Executor:
    def __init__(self, options: Options, core: CoreLoop, kubelet: KubeletSource, kinds: Kinds) -> None:
        self._options = options
        self._core = core
        self._kubelet = kubelet
        self._kinds = kinds
        self._file = state_file(options)
        self._runtime = ContainerRuntime(options.cri_socket)
        self._wake = Wakeup()
        self._locked = Latest(frozenset[str]())  # device IDs
        self._health = AttachmentHealth(options, core, kinds, self._locked)
        self._moving: set[_Moving] = set()
        self._move_errors = ErrorLog(log, "moving attached devices")
        # By sandbox and device: when it was tried. A failure must not repeat each second.
        self._tried: dict[tuple[str, str], float] = {}
        self._announced: dict[str, _Announced] = {}  # by the sandbox's ID
        self._first_seen: dict[str, float] = {}  # likewise

    async def pre_start(self, resource: str, ids: Collection[str]) -> None:
        """Raises HardpointError."""

        async def choose() -> Move:
            await self._kubelet.refresh()
            return plan_start(await self._look(), resource, ids)

        await self._finish(self._start(frozenset(ids), choose))

    async def run_sandbox(self, sandbox: PodSandbox, netns: str, ids: Collection[str]) -> None:
        """Put claims' devices into a sandbox that is being made. Asks nobody. Raises HardpointError."""
        if not netns:
            raise _on_host_network(ids)
        self._announced[sandbox.id] = _Announced(sandbox, netns, time.monotonic())
        self._note_tried(sandbox, ids)
        moved: set[str] = set()

        async def choose(id: str) -> Move:
            move = plan_sandbox(self._node([sandbox], await self._health.load()), id)
            moved.update(move.ids)
            return move

        for id in sorted(ids):
            if id not in moved:  # One move takes all that are of one provider.
                await self._finish(self._start(frozenset(ids), functools.partial(choose, id)))

    async def stop_sandbox(self, sandbox_id: str) -> None:
        """Take its devices back while its namespace is still there. Raises HardpointError."""
        self._announced.pop(sandbox_id, None)

        async def choose() -> Move:
            records = (await self._health.load()).values()
            return Move([record for record in records if record.attachment.sandbox.id == sandbox_id])

        attachments = self._core.snapshot.value.held.attachments
        ids = frozenset(id for id, attachment in attachments.items() if attachment.sandbox.id == sandbox_id)
        if ids:
            await self._finish(self._start(ids, choose))

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._health.run())
            tasks.create_task(self._load_ahead())
            retry = Backoff(POLL_SECONDS, POLL_SECONDS)
            demand = self._core.select(_demand)
            await reconcile("looking after attached devices", self._step, [demand], self._wake, retry)

    async def _load_ahead(self) -> None:
        """The code that moves links is slow to load, so it loads while the first holder's sandbox is made."""
        await self._core.snapshot.until(_has_holder_of_a_link)
        with contextlib.suppress(OSError):  # The move tries again, and says why it fails.
            await in_daemon_thread(functools.partial(import_module, "hardpoint.ports.lending"))

    async def _step(self) -> float | None:
        """It looks even with nothing to do, so that a wrong --cri-socket is logged before a pod needs it."""
        try:
            node = await self._look()
        except HardpointError as error:
            if self._is_in_use() or os.path.exists(self._file.path):
                raise
            self._move_errors.report(error)
            return None
        moves = self._plan(node)
        for move in moves:
            if not move.ids & self._locked.value:
                moving = self._start(move.ids, functools.partial(self._plan_again, move))
                moving.add_done_callback(self._log_failure)
        if not moves:
            self._move_errors.clear()
        complete = (record for record in node.records.values() if record.complete)
        self._health.watched.set(
            [record for record in complete if record.attachment.sandbox.id in node.ready]
        )
        return POLL_SECONDS if moves or self._is_in_use() else None

    def _log_failure(self, moving: _Moving) -> None:
        if not moving.cancelled() and moving.result():
            self._move_errors.report(moving.result())

    def _is_in_use(self) -> bool:
        snapshot = self._core.snapshot.value
        attached = {name for name, offer in snapshot.offers.items() if offer.resource.attached}
        return bool(snapshot.held.attachments) or any(name in attached for name, _ in snapshot.held.devices)

    async def _look(self) -> NodeState:
        # The records come first: one that was written after the sandboxes were listed would look abandoned.
        records = await self._health.load()
        announced = list(self._announced.values())
        listed = await self._runtime.ready_sandboxes()
        listed_ids = {sandbox.id for sandbox in listed}
        unlisted = []
        for sandbox, _, when in reversed(announced):
            if sandbox.id in listed_ids or time.monotonic() - when > LISTED_SECONDS:
                self._announced.pop(sandbox.id, None)
            else:
                unlisted.append(sandbox)
        return self._node([*unlisted, *listed], records)

    def _node(self, sandboxes: list[PodSandbox], records: dict[str, AttachmentRecord]) -> NodeState:
        return NodeState(self._core.latest(), sandboxes, records, self._health.in_doubt)

    def _plan(self, node: NodeState) -> list[Move]:
        now = time.monotonic()
        self._first_seen = {sandbox.id: self._first_seen.get(sandbox.id, now) for sandbox in node.sandboxes}
        claimed = {
            device.id for record in (node.snapshot.claims or {}).values() for device in record.attached
        }
        self._tried = {
            (sandbox_id, id): when
            for (sandbox_id, id), when in self._tried.items()
            if (now - when < RETRY_SECONDS if id in claimed else sandbox_id in self._first_seen)
        }
        overdue = {id for id, since in self._first_seen.items() if now - since >= SKIPPED_SECONDS}
        return plan(node, overdue, self._tried)

    async def _plan_again(self, before: Move) -> Move:
        if before.attach and not before.attach.claims:
            await self._kubelet.refresh()
        moves = self._plan(await self._look())
        return next((move for move in moves if move.ids & before.ids), Move(()))

    def _note_tried(self, sandbox: PodSandbox, ids: Collection[str]) -> None:
        self._tried |= {(sandbox.id, id): time.monotonic() for id in ids}

    def _start(self, ids: frozenset[str], choose: Callable[[], Awaitable[Move]]) -> _Moving:
        moving = asyncio.create_task(self._move_under_lock(ids, choose))
        self._moving.add(moving)
        moving.add_done_callback(self._moving.discard)
        return moving

    async def _finish(self, moving: _Moving) -> None:
        moving.add_done_callback(lambda _: self._wake.set())
        # The caller may hang up, but a thread cannot be stopped, so the lock must last as long as it does.
        error = await asyncio.shield(moving)
        if error:
            raise error

    async def _move_under_lock(
        self, ids: frozenset[str], choose: Callable[[], Awaitable[Move]]
    ) -> HardpointError | None:
        """The move is chosen under the lock, since the one before it may have changed the node."""
        while True:
            await self._locked.until(ids.isdisjoint)
            self._locked.set(self._locked.value | ids)
            try:
                move = await choose()
                if move.ids <= ids:
                    await self._execute(move)
                    return None
            except HardpointError as error:
                return error
            finally:
                self._locked.set(self._locked.value - ids)
            ids |= move.ids

    async def _execute(self, move: Move) -> None:
        attach = move.attach
        if attach is None:
            for record in move.release:
                await self._release(record)
            return
        self._note_tried(attach.sandbox, attach.devices)
        await self._until_released(move.release)
        if attach.claims:
            await self._attach_claimed(attach)
            return
        sandbox = await self._runtime.sandbox(attach.sandbox)
        if sandbox:  # A pod on the node's network sees its devices where they are.
            await self._attach(attach, sandbox)
            return
        for offer, device in attach.devices.values():
            obstacle = offer.provider.host_network_obstacle()
            if obstacle:
                raise HardpointError(f"{device.id} {obstacle}")

    async def _until_released(self, records: Collection[AttachmentRecord]) -> None:
        deadline = time.monotonic() + RETURN_SECONDS
        while True:
            outcomes = [(record, await self._release(record)) for record in records]
            problems = [problem for _, problem in outcomes if problem]
            if not problems:
                return
            if time.monotonic() > deadline:
                raise HardpointError(problems[0])
            records = [record for record, problem in outcomes if problem]
            await asyncio.sleep(_RETURN_POLL_SECONDS)

    async def _attach_claimed(self, attach: Attach) -> None:
        try:
            announced = self._announced.get(attach.sandbox.id)
            if announced:
                sandbox = sandbox_at(attach.sandbox, announced.netns)
            else:
                sandbox = await self._runtime.sandbox(attach.sandbox)
            if sandbox is None:
                raise _on_host_network(attach.devices)
            await self._attach(attach, sandbox)
            offer, _ = next(iter(attach.devices.values()))
            await self._health.note_attached(attach.devices, type(offer.provider))
        except HardpointError as error:
            self._health.note_failed_attach(attach.claims.items(), str(error))
            raise
        finally:
            await self._health.load()

    async def _attach(self, attach: Attach, sandbox: Sandbox) -> None:
        try:
            networks = await self._call_provider(attach, sandbox)
        except Exception as error:
            for record in await self._records_of(attach):
                if not record.complete:
                    await self._release(record)
            if isinstance(error, OSError | ValueError):
                raise HardpointError(describe(error)) from error
            raise
        records = await self._records_of(attach)
        for record in records:
            resource, id = record.attachment.resource, record.attachment.id
            done = replace(record, complete=True, network=networks.get(id, record.network))
            if done != record:
                await in_daemon_thread(functools.partial(self._file.put, id, done))
                log.info("%s: %s is in pod %s", resource, id, sandbox)
        unsaved = attach.claims.keys() - {record.attachment.id for record in records}
        if unsaved:
            raise HardpointError(f"there is no record of moving {min(unsaved)}; create the pod again")

    async def _call_provider(self, attach: Attach, sandbox: Sandbox) -> dict[str, NetworkData]:
        """Gives how each device of a claim shows in its pod."""
        loop = asyncio.get_running_loop()
        attaching = tuple((offer.resource.name, device) for offer, device in attach.of_any_provider.values())
        held = replace(self._core.snapshot.value.held, attaching=attaching)
        host = Host(self._options.host_root, cni_bin_dir=self._options.cni_bin_dir)
        offers, devices = zip(*attach.devices.values(), strict=True)
        annotations = dict(attach.sandbox.annotations)

        def save(device: Device, saved: Any) -> None:
            offer, _ = attach.devices[device.id]
            claim = attach.claims.get(device.id, "")
            attachment = Attachment(offer.resource.name, device.id, sandbox, to_builtins(saved), claim=claim)
            section = offer.key.partition("/")[0]  # That outlasts an entry of a list.
            self._file.put(device.id, AttachmentRecord(section, boot_id(), attachment))
            # The core hears of it before the device leaves the node, so that no scan takes it for lost.
            asyncio.run_coroutine_threadsafe(self._health.load(), loop).result()

        returned = await in_daemon_thread(
            lambda: offers[0].provider.attach(host, held, list(devices), sandbox, annotations, save)
        )
        return convert(to_builtins(dict(returned or {})), dict[str, NetworkData]) if attach.claims else {}

    async def _records_of(self, attach: Attach) -> list[AttachmentRecord]:
        return [record for id, record in (await self._health.load()).items() if id in attach.devices]

    async def _release(self, record: AttachmentRecord) -> str:
        """Gives why it failed; empty if the device is back."""
        attachment, problem = record.attachment, ""
        try:
            await in_daemon_thread(lambda: release(self._options, record, self._kinds))
        except HardpointError as error:
            problem = f"{attachment.id} has not come back from pod {attachment.sandbox}: {error}"
            self._health.note_failed_release(record, problem)
        else:
            log.info("%s: %s is back from pod %s", attachment.resource, attachment.id, attachment.sandbox)
        await self._health.load()
        return problem


def _demand(snapshot: Snapshot) -> object:
    """What decides where devices belong. The records are left out, since each step reads them anyway."""
    return snapshot.offers, snapshot.allocations, snapshot.claims


def _has_holder_of_a_link(snapshot: Snapshot) -> bool:
    offers = [offer for offer in snapshot.offers.values() if offer.resource.attached]
    with_links = {
        offer.resource.name
        for offer in offers
        if isinstance(offer.provider, PortProvider) and offer.provider.gives_links
    }
    return bool(with_links) and any(name in with_links for name, _ in snapshot.held.devices)


def _on_host_network(ids: Collection[str]) -> HardpointError:
    named = ", ".join(sorted(ids))
    return HardpointError(
        f"{named} cannot move into a pod on the node's network; remove hostNetwork, or the claim"
    )
