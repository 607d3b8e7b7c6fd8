"""Carries out the plan. Each move locks only its own devices, so a slow one holds up no other pod."""

import asyncio
import functools
import logging
import os
import time
from collections.abc import Awaitable, Callable, Collection
from typing import Any, NamedTuple

from msgspec import convert, to_builtins
from msgspec.structs import replace

from hardpoint._util.aio import Latest, Wakeup, in_daemon_thread
from hardpoint._util.errors import HardpointError
from hardpoint._util.logs import ErrorLog
from hardpoint.api.model import Attachment, Device, NetworkData, Sandbox
from hardpoint.api.provider import Provider
from hardpoint.clients.cri import ContainerRuntime, sandbox_at
from hardpoint.clients.proto.cri_pb2 import PodSandbox
from hardpoint.config import Options
from hardpoint.inventory import Inventory
from hardpoint.inventory.table import Delivery
from hardpoint.linux.host import Host, boot_id
from hardpoint.ports.attach.plan import Attach, Move, NodeState, plan, plan_sandbox, plan_start
from hardpoint.ports.attach.records import (
    AttachmentRecord,
    Kinds,
    check,
    describe,
    release,
    state_file,
)
from hardpoint.ports.attach.reporting import report

log = logging.getLogger(__name__)

POLL_SECONDS = 1  # the kubelet says when a container starts, and never when a pod ends
RETURN_SECONDS = 10  # the kernel hands back a dead namespace's devices a little later
SKIPPED_SECONDS = 10  # a kubelet skips PreStartContainer between its own start and the plugin's registration
CHECK_SECONDS = 0.5  # the node hears nothing of what happens to a device inside a pod
STUCK_SECONDS = 30  # after this long, a device that will not come back is unhealthy
RETRY_SECONDS = 10  # for a claim's device: no call comes when its container is tried again
LISTED_SECONDS = 30  # the runtime lists a sandbox only some time after NRI has announced it


class _Announced(NamedTuple):
    sandbox: PodSandbox
    netns: str
    when: float


class Executor:
    def __init__(self, options: Options, inventory: Inventory, kinds: Kinds) -> None:
        self._options = options
        self._inventory = inventory
        self._kinds = kinds
        self._file = state_file(options)
        self._runtime = ContainerRuntime(options.cri_socket)
        self._wake = Wakeup()
        self._loading = asyncio.Lock()
        self._locked = Latest(frozenset[str]())  # device IDs
        self._moving: set[asyncio.Task[HardpointError | None]] = set()
        self._failing_since: dict[str, float] = {}
        self._problems: dict[str, str] = {}
        self._checking: asyncio.Task[None] | None = None
        self._watched: list[AttachmentRecord] = []
        self._check_errors = ErrorLog(log, "checking attached devices")
        # When, by sandbox and device: a failure must not repeat each second.
        self._tried: dict[tuple[str, str], float] = {}
        self._failures: dict[str, Delivery] = {}  # of claims' devices
        self._accepted: dict[str, str] = {}  # of the problems
        self._announced: dict[str, _Announced] = {}  # by ID
        self._first_seen: dict[str, float] = {}  # by sandbox

    async def pre_start(self, resource: str, ids: Collection[str]) -> None:
        """Raises HardpointError."""

        async def choose() -> Move:
            await self._inventory.tracker.refresh()
            return plan_start(await self._look(), resource, ids)

        await self._finish(self._start(frozenset(ids), choose))

    async def run_sandbox(self, sandbox: PodSandbox, netns: str, ids: Collection[str]) -> None:
        """Put claims' devices into a sandbox that is being made. Asks nobody. Raises HardpointError."""
        if not netns:
            raise _on_host_network(ids)
        self._announced[sandbox.id] = _Announced(sandbox, netns, time.monotonic())
        self._tried |= {(sandbox.id, id): time.monotonic() for id in ids}
        moved: set[str] = set()

        async def choose(id: str) -> Move:
            move = plan_sandbox(self._state([sandbox], await self._load()), id)
            moved.update(move.ids)
            return move

        for id in sorted(ids):
            if id not in moved:  # one move takes all that are of one provider
                await self._finish(self._start(frozenset(ids), functools.partial(choose, id)))

    async def stop_sandbox(self, sandbox: str) -> None:
        """Take its devices back while its namespace is still there. Raises HardpointError."""
        self._announced.pop(sandbox, None)
        attachments = self._inventory.assignments.value.attachments

        async def choose() -> Move:
            records = (await self._load()).values()
            return Move([each for each in records if each.attachment.sandbox.id == sandbox])

        if ids := frozenset(id for id, each in attachments.items() if each.sandbox.id == sandbox):
            await self._finish(self._start(ids, choose))

    async def _finish(self, moving: "asyncio.Task[HardpointError | None]") -> None:
        moving.add_done_callback(lambda _: self._wake.set())
        # The caller may hang up, but a thread cannot be stopped, so the lock must last as long as it does.
        if error := await asyncio.shield(moving):
            raise error

    async def run(self) -> None:
        inventory, error_log = self._inventory, ErrorLog(log, "looking after attached devices")

        def log_failure(moving: "asyncio.Task[HardpointError | None]") -> None:
            if not moving.cancelled() and (error := moving.result()):
                error_log.report(error)

        with (
            inventory.assignments.listening(self._wake.set),
            inventory.snapshot.listening(self._wake.set),
            inventory.handover.orders.listening(self._wake.set),
        ):
            while True:
                try:
                    # Also with nothing to do, so that a wrong --cri-socket is logged before a pod needs it.
                    moves = self._plan(node := await self._look())
                except HardpointError as error:
                    error_log.report(error)
                    await self._wake.sleep(
                        POLL_SECONDS if self._in_use() or os.path.exists(self._file.path) else None
                    )
                    continue
                for move in (move for move in moves if not move.ids & self._locked.value):
                    again = functools.partial(self._plan_again, move)
                    self._start(move.ids, again).add_done_callback(log_failure)
                self._watch(node)
                if not moves:
                    error_log.clear()
                await self._wake.sleep(POLL_SECONDS if moves or self._in_use() else None)

    def _watch(self, node: NodeState) -> None:
        ready = {sandbox.id for sandbox in node.sandboxes}
        self._watched = [
            it for it in node.records.values() if it.complete and it.attachment.sandbox.id in ready
        ]
        if self._watched and (self._checking is None or self._checking.done()):
            self._checking = asyncio.create_task(self._check())

    async def _check(self) -> None:
        """Takes no lock, so that it holds up no move. A finding that a move has overtaken is dropped."""
        due: dict[str, float] = {}
        while self._watched:
            now, failed = time.monotonic(), False
            for record in self._watched:
                id, kind = record.attachment.id, self._kinds().get(record.provider)
                if kind is None or id in self._locked.value or now < due.get(id, 0):
                    continue
                due[id] = now + kind.check_seconds
                try:
                    problem = await in_daemon_thread(functools.partial(check, self._options, record, kind))
                    if problem != self._problems.get(id, ""):
                        await self._note(record, problem)
                except HardpointError as error:
                    self._check_errors.report(error)
                    failed, due[id] = True, 0
            if not failed:
                self._check_errors.clear()
            await asyncio.sleep(CHECK_SECONDS)

    async def _note(self, record: AttachmentRecord, problem: str) -> None:
        id = record.attachment.id
        if (await self._load()).get(id) == record and id not in self._locked.value:
            self._problems.pop(id, None)
            self._problems |= {id: problem} if problem else {}
            await self._load()

    def _in_use(self) -> bool:
        table, offers = self._inventory.assignments.value, self._inventory.snapshot.value.offers
        attached = {name for name, offer in offers.items() if offer.resource.attached}
        return bool(table.attachments) or any(each.resource in attached for each in table)

    async def _look(self) -> NodeState:
        # Records first: one that was written after the sandboxes were listed would look abandoned.
        records = await self._load()
        announced = dict(self._announced)
        listed = await self._runtime.ready_sandboxes()
        for id, each in list(announced.items()):
            if time.monotonic() - each.when > LISTED_SECONDS or any(other.id == id for other in listed):
                del announced[id]
                self._announced.pop(id, None)
        return self._state([*(each.sandbox for each in reversed(announced.values())), *listed], records)

    def _state(self, sandboxes: list[PodSandbox], records: dict[str, AttachmentRecord]) -> NodeState:
        inventory = self._inventory
        table, offers = inventory.assignments.value, inventory.snapshot.value.offers
        return NodeState(table, offers, sandboxes, records, inventory.handover.orders.value, self._in_doubt)

    def _plan(self, node: NodeState) -> list[Move]:
        now = time.monotonic()
        self._first_seen = {each.id: self._first_seen.get(each.id, now) for each in node.sandboxes}
        self._tried = {
            (sandbox, id): when
            for (sandbox, id), when in self._tried.items()
            if (now - when < RETRY_SECONDS if id in node.orders else sandbox in self._first_seen)
        }
        overdue = {id for id, since in self._first_seen.items() if now - since >= SKIPPED_SECONDS}
        return plan(node, overdue, self._tried)

    async def _plan_again(self, before: Move) -> Move:
        if before.attach and not before.attach.claims:
            await self._inventory.tracker.refresh()
        return next((move for move in self._plan(await self._look()) if move.ids & before.ids), Move(()))

    def _start(
        self, ids: frozenset[str], choose: Callable[[], Awaitable[Move]]
    ) -> "asyncio.Task[HardpointError | None]":
        """The move is chosen under the lock, since the one before it may have changed the node."""

        async def locked(ids: frozenset[str]) -> HardpointError | None:
            await self._locked.until(ids.isdisjoint)
            self._locked.set(self._locked.value | ids)
            try:
                if (move := await choose()).ids <= ids:
                    await self._execute(move)
                    return None
            except HardpointError as error:
                return error
            finally:
                self._locked.set(self._locked.value - ids)
            return await locked(ids | move.ids)

        self._moving.add(task := asyncio.create_task(locked(ids)))
        task.add_done_callback(self._moving.discard)
        return task

    async def _execute(self, move: Move) -> None:
        if move.attach:
            self._tried |= {(move.attach.sandbox.id, id): time.monotonic() for id in move.attach.devices}
        deadline, waiting = time.monotonic() + RETURN_SECONDS, move.release
        while waiting:
            problems = {each.attachment.id: await self._release(each) for each in waiting}
            waiting = [each for each in waiting if move.attach and problems[each.attachment.id]]
            if waiting and time.monotonic() > deadline:
                raise HardpointError(problems[waiting[0].attachment.id])
            await asyncio.sleep(0.1 if waiting else 0)
        if move.attach and move.attach.claims:
            await self._deliver(move.attach)
        # A pod on the node's network sees them where they are.
        elif move.attach and (sandbox := await self._runtime.sandbox(move.attach.sandbox)):
            await self._attach(move.attach, sandbox)

    async def _deliver(self, attach: Attach) -> None:
        try:
            if announced := self._announced.get(attach.sandbox.id):
                sandbox = sandbox_at(attach.sandbox, announced.netns)
            else:
                sandbox = await self._runtime.sandbox(attach.sandbox)
            if sandbox is None:
                raise _on_host_network(attach.devices)
            await self._attach(attach, sandbox)
            for id in attach.devices.keys() & self._problems.keys():
                await self._accept(id, type(attach.devices[id][0].provider))
        except HardpointError as error:
            self._failures |= {id: Delivery(claim, problem=str(error)) for id, claim in attach.claims.items()}
            raise
        else:
            for id in attach.devices:
                self._failures.pop(id, None)
        finally:
            await self._load()

    async def _accept(self, id: str, kind: type[Provider]) -> None:
        """What is still wrong after `attach`, such as a pulled cable, holds up no container."""
        record = (await self._load())[id]
        if problem := await in_daemon_thread(lambda: check(self._options, record, kind)):
            self._problems[id] = self._accepted[id] = problem
        else:
            self._problems.pop(id, None)

    @property
    def _in_doubt(self) -> set[str]:
        """Devices that may have left their pods. Through DRA, no call comes when a container restarts."""
        return {id for id, problem in self._problems.items() if problem != self._accepted.get(id)}

    async def _attach(self, attach: Attach, sandbox: Sandbox) -> None:
        loop, held = asyncio.get_running_loop(), self._inventory.held()
        host = Host(self._options.host_root, cni_bin_dir=self._options.cni_bin_dir)
        offers, devices = zip(*attach.devices.values(), strict=True)

        def save(device: Device, saved: Any) -> None:
            offer, _ = attach.devices[device.id]
            claim = attach.claims.get(device.id, "")
            attachment = Attachment(offer.resource.name, device.id, sandbox, to_builtins(saved), claim=claim)
            section = offer.key.partition("/")[0]  # which outlasts an entry of a list
            self._file.put(device.id, AttachmentRecord(section, boot_id(), attachment))
            # Before the device leaves the node, so that no scan takes it for lost.
            asyncio.run_coroutine_threadsafe(self._load(), loop).result()

        async def recorded() -> list[AttachmentRecord]:
            return [each for id, each in (await self._load()).items() if id in attach.devices]

        annotations = dict(attach.sandbox.annotations)
        try:
            returned = await in_daemon_thread(
                lambda: offers[0].provider.attach(host, held, list(devices), sandbox, annotations, save)
            )
            networks = (
                convert(to_builtins(dict(returned or {})), dict[str, NetworkData]) if attach.claims else {}
            )
        except Exception as error:
            for record in await recorded():
                if not record.complete:
                    await self._release(record)
            if isinstance(error, OSError | ValueError):
                raise HardpointError(describe(error)) from error
            raise
        for record in (records := await recorded()):
            resource, id = record.attachment.resource, record.attachment.id
            if (done := replace(record, complete=True, network=networks.get(id, record.network))) != record:
                await in_daemon_thread(functools.partial(self._file.put, id, done))
                log.info("%s: %s is in pod %s/%s", resource, id, sandbox.namespace, sandbox.pod)
        if unsaved := attach.claims.keys() - {each.attachment.id for each in records}:
            raise HardpointError(f"there is no record of moving {min(unsaved)}; create the pod again")

    async def _release(self, record: AttachmentRecord) -> str:
        """Gives why it failed; empty if the device is back."""
        attachment, problem = record.attachment, ""
        id, pod = attachment.id, f"{attachment.sandbox.namespace}/{attachment.sandbox.pod}"
        try:
            await in_daemon_thread(lambda: release(self._options, record, self._kinds))
        except HardpointError as error:
            problem = f"{id} has not come back from pod {pod}: {error}"
            if time.monotonic() - self._failing_since.setdefault(id, time.monotonic()) >= STUCK_SECONDS:
                if self._problems.get(id) != problem:
                    log.warning("%s: %s", attachment.resource, problem)
                self._problems[id] = problem
        else:
            log.info("%s: %s is back from pod %s", attachment.resource, id, pod)
        await self._load()
        return problem

    async def _load(self) -> dict[str, AttachmentRecord]:
        """From disk each time, since `hardpoint cleanup` also writes there."""
        async with self._loading:
            records = await in_daemon_thread(self._file.read)
            for id in {*self._failing_since, *self._problems} - records.keys():
                self._failing_since.pop(id, None)
                self._problems.pop(id, None)
            orders = self._inventory.handover.orders.value
            self._failures = {id: each for id, each in self._failures.items() if id in orders}
            self._accepted = {id: each for id, each in self._accepted.items() if id in self._problems}
            report(self._inventory, records, self._problems, self._in_doubt, self._failures)
            return records


def _on_host_network(ids: Collection[str]) -> HardpointError:
    named = ", ".join(sorted(ids))
    return HardpointError(
        f"{named} cannot move into a pod on the node's network; remove hostNetwork, or the claim"
    )
