"""Starts the parts that only some nodes need: DRA, attaching and recovery. Each is imported on first use."""

import asyncio
import functools
import logging
import os
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from hardpoint._util.aio import Backoff, Wakeup, in_daemon_thread, reconcile
from hardpoint.agent.api_server import why_no_api_server
from hardpoint.agent.context import Context
from hardpoint.api.model import DRA_DRIVER
from hardpoint.api.provider import Provider
from hardpoint.clients.grpc import RpcError
from hardpoint.controllers.stored import StateKeeper
from hardpoint.core.allocations import Holder
from hardpoint.core.offers import needs_nri
from hardpoint.core.snapshot import Snapshot
from hardpoint.kubelet.dra.paths import DraPaths
from hardpoint.kubelet.writer import GrantWriter
from hardpoint.ports.attach.records import state_file
from hardpoint.providers import installed

if TYPE_CHECKING:
    from hardpoint.clients.cri import ContainerRuntime
    from hardpoint.clients.kube import Client
    from hardpoint.kubelet.dra.driver import Driver
    from hardpoint.ports.attach.executor import Executor

log = logging.getLogger(__name__)

_SIBLING_SECONDS = 2
_EVENT_SECONDS = 60  # An Event waits this long for the API client, which loads after the first scan.


async def serve_dra(context: Context, writer: GrantWriter, keeper: StateKeeper) -> None:
    await _until_dra_is_needed(context)
    context.unready[DRA_DRIVER] = "starting"

    def load() -> "type[Driver]":
        from hardpoint.kubelet.dra.driver import Driver

        return Driver

    driver_class = await in_daemon_thread(load)  # That takes long enough to hold up the other API's calls.
    driver = driver_class(
        context.options,
        context.core,
        context.sources,
        context.claims,
        writer,
        keeper,
        context.directory,
        context.connection,
        context.unready,
        why_no_api_server(context.options),
    )
    await driver.run(context.watcher)


async def _until_dra_is_needed(context: Context) -> None:
    snapshots, paths, wake = context.core.snapshot, DraPaths(context.options), Wakeup()
    with snapshots.listening(wake.set):
        while not snapshots.value.served_by("dra"):
            is_held = any(allocation.api == "dra" for allocation in snapshots.value.allocations)
            is_left_behind = is_held or os.path.exists(paths.claims) or os.path.exists(paths.sliced)
            # While another agent on this node serves DRA, the claims and slices are its own.
            if is_left_behind and not paths.served():
                return
            await wake.sleep(_SIBLING_SECONDS if is_left_behind else None)


class Attaching:
    def __init__(self, context: Context, writer: GrantWriter) -> None:
        self._context = context
        self._writer = writer

    async def pre_start(self, resource: str, ids: Collection[str]) -> None:
        await self._executor.pre_start(resource, ids)

    async def run(self) -> None:
        core = self._context.core
        await core.until_ready()
        if not os.path.exists(state_file(self._context.options).path):
            await core.snapshot.until(_has_attached_resources)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._executor.run())
            await core.snapshot.until(_has_claims_to_attach)
            from hardpoint.ports.attach.sandboxes import Sandboxes

            await Sandboxes(
                self._context.options.nri_socket, core, self._executor, self._writer.write_claim
            ).run()

    @functools.cached_property
    def _executor(self) -> "Executor":
        from hardpoint.ports.attach.executor import Executor

        context = self._context
        return Executor(context.options, context.core, context.sources.kubelet, self._kinds)

    def _kinds(self) -> Mapping[str, type[Provider]]:
        """Those in the config, and those that a record may still name."""
        in_use = self._context.core.state.catalog.providers or {}
        return {**_installed_kinds(), **{key.partition("/")[0]: type(in_use[key]) for key in in_use}}


@functools.cache
def _installed_kinds() -> Mapping[str, type[Provider]]:
    return installed([])


def _has_attached_resources(snapshot: Snapshot) -> bool:
    return any(offer.resource.attached for offer in snapshot.offers.values())


def _has_claims_to_attach(snapshot: Snapshot) -> bool:
    """A claim outlives a change of API."""
    is_claimed = any(record.attached for record in (snapshot.claims or {}).values())
    return is_claimed or any(map(needs_nri, snapshot.offers.values()))


def _recovery_modes(snapshot: Snapshot) -> frozenset[str]:
    return frozenset(offer.provider.device_recovery for offer in snapshot.offers.values()) - {"none"}


def _has_files_that_move(snapshot: Snapshot) -> bool:
    is_held = any(allocation.ours and allocation.has_files_that_move for allocation in snapshot.allocations)
    return is_held or any(offer.has_files_that_move for offer in snapshot.offers.values())


class Recovery:
    """A node with a file that can move must be able to stop containers. The rest is for configs that ask."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._modes = context.core.select(_recovery_modes)
        self._can_move = context.core.select(_has_files_that_move)
        self._recheck = Backoff(5, 300)

    async def run(self) -> None:
        context = self._context
        await context.core.snapshot.until(lambda _: self._modes.value or self._can_move.value)
        from hardpoint.controllers.recovery.wrong_hardware import WrongHardwareStopper

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(WrongHardwareStopper(context.core, self._runtime, self._tell_stopped).run())
            on = self._modes, self._can_move, context.connection.client
            tasks.create_task(reconcile("checking recovery's privileges", self._check_privileges, on))
            await self._modes.until(bool)
            await context.connection.with_each_client(self._recover)

    @functools.cached_property
    def _runtime(self) -> "ContainerRuntime":
        from hardpoint.clients.cri import ContainerRuntime

        return ContainerRuntime(self._context.options.cri_socket)

    async def _recover(self, client: "Client") -> None:
        from hardpoint.controllers.recovery.executor import Executor

        await Executor(self._context.core, client, self._runtime, self._context.options.node_name).run()

    async def _tell_stopped(self, holder: Holder, message: str) -> None:
        if why_no_api_server(self._context.options):
            return
        try:
            client = await asyncio.wait_for(self._context.connection.client.until(bool), _EVENT_SECONDS)
        except TimeoutError:
            return
        from hardpoint.controllers.node.recorder import Recorder

        assert client
        await Recorder(client, self._context.options.node_name).on_pod(
            holder, "Warning", "DeviceMismatch", message
        )

    async def _check_privileges(self) -> float | None:
        obstacle = "; ".join([*await self._missing_at_runtime(), *await self._missing_at_api_server()])
        if obstacle and obstacle != self._context.recovery_obstacle.value:
            log.warning("recovery may only be able to report: %s", obstacle)
        self._context.recovery_obstacle.set(obstacle)
        return self._recheck.next() if obstacle else None

    async def _missing_at_runtime(self) -> list[str]:
        try:
            if self._modes.value or self._can_move.value:
                await self._runtime.ready_sandboxes()
        except RpcError as error:
            effect = "a container whose file comes to lead to other hardware cannot be stopped: "
            return [f"{effect if self._can_move.value else ''}{error}"]
        return []

    async def _missing_at_api_server(self) -> list[str]:
        modes, client = self._modes.value, self._context.connection.client.value
        why_not = why_no_api_server(self._context.options)
        if modes and why_not:
            return [f"it reads pods from the API server, but {why_not}"]
        if not (modes and client):
            return []
        from hardpoint.controllers.recovery.executor import missing_rights

        return await missing_rights(client, "replace" in modes)
