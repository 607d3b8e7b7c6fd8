"""Carries out the plan. Each container or pod has a task of its own, since a stop can take minutes."""

import asyncio
import logging
import time
from typing import NamedTuple

from hardpoint._util.aio import RateLimiter, Wakeup
from hardpoint._util.errors import HardpointError
from hardpoint.clients.cri import ContainerRuntime
from hardpoint.clients.kube import ApiError, Client, Object, url
from hardpoint.controllers.node.recorder import Recorder
from hardpoint.controllers.recovery.plan import Remedy, is_current, is_timed, obstacle, plan
from hardpoint.inventory import Assignment, Inventory
from hardpoint.inventory.names import Name
from hardpoint.linux.host import uptime

log = logging.getLogger(__name__)

RESTARTS, SECONDS_PER_RESTART = 3, 600  # of one container: at once, and after those
RETRY_SECONDS = 10

_Target = tuple[str, str]


class _Attempt(NamedTuple):
    remedy: Remedy
    task: "asyncio.Task[None]"


class Executor:
    def __init__(
        self, inventory: Inventory, client: Client, runtime: ContainerRuntime, node_name: str
    ) -> None:
        self._inventory = inventory
        self._client = client
        self._runtime = runtime
        self._recorder = Recorder(client, node_name)
        self._began: dict[tuple[Assignment, bool], float] = {}  # by holder, and whether its hardware fails
        self._restarts: dict[_Target, RateLimiter] = {}
        self._busy: set[_Target] = set()
        self._attempts: dict[_Target, _Attempt] = {}
        self._wake = Wakeup()

    async def run(self) -> None:
        inventory, wake = self._inventory, self._wake
        async with asyncio.TaskGroup() as tasks:
            with (
                inventory.faults.listening(wake.set),
                inventory.snapshot.listening(wake.set),
                inventory.holdings.listening(wake.set),
                inventory.assignments.listening(wake.set),
            ):
                while True:
                    remedies, now = self._plan(), uptime()
                    for target, attempt in list(self._attempts.items()):
                        if remedies.get(target) != attempt.remedy and target not in self._busy:
                            self._attempts.pop(target).task.cancel()
                    for target, remedy in remedies.items():
                        if remedy.due <= now and target not in self._attempts:
                            self._attempts[target] = _Attempt(
                                remedy, tasks.create_task(self._persist(remedy))
                            )
                    await wake.sleep(
                        min((e.due - now for e in remedies.values() if e.due > now), default=None)
                    )

    def _plan(self) -> dict[_Target, Remedy]:
        inventory, now = self._inventory, uptime()
        table, snapshot = inventory.assignments.value, inventory.snapshot.value
        keys = {each: (each.assignment, each.of_hardware) for each in sorted(inventory.faults.value)}
        timed = (key for fault, key in keys.items() if is_timed(fault, snapshot))
        self._began = {key: self._began.get(key, now) for key in timed}
        self._restarts = {target: each for target, each in self._restarts.items() if target[0] in table.pods}
        lasting = {fault: self._began.get(key, now) for fault, key in keys.items()}
        remedies = plan(lasting, table, snapshot, inventory.holdings.value)
        return {each.target: each for each in sorted(remedies, key=lambda each: -each.due)}

    async def _persist(self, remedy: Remedy) -> None:
        """Until it is done, or cancelled because the plan has changed."""
        said, holder = "", remedy.fault.assignment
        what = (
            f"container {holder.container} is not restarted"
            if remedy.target[1]
            else "the pod is not replaced"
        )
        path = url("/api/v1/namespaces/{}/pods/{}", holder.namespace, holder.pod)
        while True:
            reason, why = "DeviceRecoveryBlocked", ""
            try:
                pod = await self._client.find(path)
                if not (pod and is_current(pod, holder.pod_uid)):
                    return None
                if why := obstacle(pod, remedy):
                    return await self._tell(holder, "Warning", reason, f"{what}: {why}")
                if remedy.action == "replace":
                    return await self._replace(remedy, path)
                if await self._restart(remedy, pod):
                    return None
                reason = "DeviceFlapping"
                why = f"the device keeps coming and going, so it gets one restart in {SECONDS_PER_RESTART} s"
            except HardpointError as error:
                why = str(error)
            if why != said:
                await self._tell(holder, "Warning", reason, f"{what}: {(said := why)}")
            await asyncio.sleep(RETRY_SECONDS)

    async def _restart(self, remedy: Remedy, pod: Object) -> bool:
        """False if it has to wait its turn."""
        holder, grace = remedy.fault.assignment, pod["spec"].get("terminationGracePeriodSeconds", 30)
        for container in await self._runtime.running(holder.pod_uid, holder.container):
            created = uptime() - (time.time() - container.created_at / 1e9)
            if (
                self._plan().get(remedy.target) != remedy
                or created > self._inventory.holdings.value[holder.device].since
            ):
                break  # it has restarted by itself, or the device has gone again
            if not self._restarts.setdefault(
                remedy.target, RateLimiter(RESTARTS, SECONDS_PER_RESTART)
            ).take():
                return False
            message = (
                f"restarting container {holder.container}, to give it its device again: {self._name(holder)}"
            )
            self._busy.add(remedy.target)  # to hang up would spare it the SIGKILL
            try:
                telling = self._tell(holder, "Normal", "DeviceRecovering", message)
                await asyncio.gather(self._runtime.stop(container.id, grace), telling)
            finally:
                self._busy.discard(remedy.target)
                self._wake.set()
        return True

    async def _replace(self, remedy: Remedy, path: str) -> None:
        holder, fault = remedy.fault.assignment, remedy.fault
        if self._plan().get(remedy.target) != remedy:  # it came back while the pod was read
            return
        try:
            await self._client.delete(path, holder.pod_uid)
        except ApiError as error:
            if error.status != 409:  # another pod has the name by now
                raise
        else:
            why = self._name(holder).within(fault.message)
            message = f"deleted the pod, since its device has stayed {fault.kind}: {why}"
            await asyncio.shield(self._tell(holder, "Normal", "DeviceRecovering", message))

    def _name(self, holder: Assignment) -> Name:
        return self._inventory.naming.of(*holder.device)

    async def _tell(self, holder: Assignment, level: str, reason: str, message: str) -> None:
        log.warning("%s: %s: %s", holder.resource, holder.holder, message)
        await self._recorder.on_pod(holder, level, reason, f"{holder.resource}: {message}")
