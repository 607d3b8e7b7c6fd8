"""Carries out the plan. Each container or pod has a task of its own, since a stop can take minutes."""

import asyncio
import logging
from typing import NamedTuple

from hardpoint._util.aio import RateLimiter, Wakeup, reconcile
from hardpoint._util.errors import HardpointError
from hardpoint.clients.cri import ContainerRuntime, created_at
from hardpoint.clients.kube import ApiError, Client, Object, url
from hardpoint.controllers.node.recorder import Recorder
from hardpoint.controllers.recovery.plan import Remedy, Target, Waits, is_current, obstacle, plan, waits
from hardpoint.core.allocations import Holder
from hardpoint.linux.host import uptime
from hardpoint.loop import CoreLoop

log = logging.getLogger(__name__)

# The chart's admission policy wants this, so that its costly check need not look at anyone else's evictions.
_EVICTION_LABELS = {"hardpoint/eviction": "recovery"}

# A container gets this many restarts at once, and then one in each such period.
RESTARTS, SECONDS_PER_RESTART = 3, 600
RETRY_SECONDS = 10

_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"


class _Attempt(NamedTuple):
    remedy: Remedy
    task: "asyncio.Task[None]"


class _Blocked(HardpointError):
    """The remedy has to wait. The pod gets an Event with this reason."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


async def missing_rights(client: Client, replacing: bool) -> list[str]:
    """What recovery lacks at the API server, found out before a device fails."""
    needed = {"get pods": {"verb": "get", "resource": "pods"}}
    if replacing:
        needed["evict pods"] = {"verb": "create", "resource": "pods", "subresource": "eviction"}
    missing = []
    try:
        for words, attributes in needed.items():
            review = await client.create(
                _REVIEWS, {"metadata": {}, "spec": {"resourceAttributes": attributes}}
            )
            if not review.get("status", {}).get("allowed"):
                missing.append(f"the agent may not {words}")
    except ApiError as error:
        missing.append(f"asking the API server: {error}")
    return missing


class Executor:
    def __init__(self, core: CoreLoop, client: Client, runtime: ContainerRuntime, node_name: str) -> None:
        self._core = core
        self._client = client
        self._runtime = runtime
        self._recorder = Recorder(client, node_name)
        self._waits: Waits = {}
        self._restarts: dict[Target, RateLimiter] = {}
        self._stopping: set[Target] = set()  # To cancel one of these would spare its container the SIGKILL.
        self._attempts: dict[Target, _Attempt] = {}
        self._wake = Wakeup()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:

            async def step() -> float | None:
                return self._follow_plan(tasks)

            await reconcile("recovering", step, on=[self._core.snapshot], wake=self._wake)

    def _follow_plan(self, tasks: asyncio.TaskGroup) -> float | None:
        """Gives the seconds until the next remedy is due."""
        remedies, now = self._plan(), uptime()
        for target, attempt in list(self._attempts.items()):
            if remedies.get(target) != attempt.remedy and target not in self._stopping:
                self._attempts.pop(target).task.cancel()
        for target, remedy in remedies.items():
            if remedy.due <= now and target not in self._attempts:
                self._attempts[target] = _Attempt(remedy, tasks.create_task(self._persist(remedy)))
        pod_uids = {holder.pod_uid for holder in self._core.snapshot.value.holders}
        self._restarts = {target: limit for target, limit in self._restarts.items() if target[0] in pod_uids}
        return min((remedy.due - now for remedy in remedies.values() if remedy.due > now), default=None)

    def _plan(self) -> dict[Target, Remedy]:
        snapshot = self._core.snapshot.value
        self._waits = waits(self._waits, snapshot, uptime())
        return plan(snapshot, self._waits)

    def _is_still_wanted(self, remedy: Remedy) -> bool:
        return self._plan().get(remedy.target) == remedy

    async def _persist(self, remedy: Remedy) -> None:
        """Until it is done, or is cancelled because the plan has changed. Each obstacle is told once."""
        told = ""
        while True:
            try:
                return await self._try(remedy)
            except HardpointError as error:
                if str(error) != told:
                    told = str(error)
                    reason = error.reason if isinstance(error, _Blocked) else "DeviceRecoveryBlocked"
                    await self._tell_blocked(remedy, reason, told)
            await asyncio.sleep(RETRY_SECONDS)

    async def _try(self, remedy: Remedy) -> None:
        holder = remedy.fault.holder
        path = url("/api/v1/namespaces/{}/pods/{}", holder.namespace, holder.pod)
        pod = await self._client.find(path)
        if not (pod and is_current(pod, holder.pod_uid)):
            return
        why_not = obstacle(pod, remedy)
        if why_not:
            await self._tell_blocked(remedy, "DeviceRecoveryBlocked", why_not)
        elif remedy.action == "replace":
            await self._evict(remedy, path)
        else:
            await self._restart(remedy, pod)

    async def _restart(self, remedy: Remedy, pod: Object) -> None:
        holder = remedy.fault.holder
        grace_seconds = pod["spec"].get("terminationGracePeriodSeconds", 30)
        for container in await self._runtime.running(holder.pod_uid, holder.container):
            if not self._is_still_wanted(remedy) or created_at(container) > remedy.files_changed_at:
                return  # The device has gone again, or the container has restarted by itself.
            limit = self._restarts.setdefault(remedy.target, RateLimiter(RESTARTS, SECONDS_PER_RESTART))
            if not limit.take():
                why = f"the device keeps coming and going, so it gets one restart in {SECONDS_PER_RESTART} s"
                raise _Blocked("DeviceFlapping", why)
            name = self._core.snapshot.value.name_of(*holder.device)
            message = f"restarting container {holder.container}, to give it its device again: {name}"
            self._stopping.add(remedy.target)
            try:
                telling = self._tell(holder, "Normal", "DeviceRecovering", message)
                await asyncio.gather(self._runtime.stop(container.id, grace_seconds), telling)
            finally:
                self._stopping.discard(remedy.target)
                self._wake.set()

    async def _evict(self, remedy: Remedy, path: str) -> None:
        """The API server refuses this for as long as a disruption budget needs the pod."""
        holder, fault = remedy.fault.holder, remedy.fault
        if not self._is_still_wanted(remedy):  # The device came back while the pod was read.
            return
        why = self._core.snapshot.value.name_of(*holder.device).within(fault.message)
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"namespace": holder.namespace, "name": holder.pod, "labels": _EVICTION_LABELS},
            "deleteOptions": {"preconditions": {"uid": holder.pod_uid}},
        }
        try:
            await self._client.create(f"{path}/eviction", eviction)
        except ApiError as error:
            if error.status in (404, 409):  # It has gone, or another pod has its name by now.
                return
            raise
        message = f"evicted the pod, since its device has stayed {fault.kind}: {why}"
        await asyncio.shield(self._tell(holder, "Normal", "DeviceRecovering", message))

    async def _tell_blocked(self, remedy: Remedy, reason: str, why: str) -> None:
        holder = remedy.fault.holder
        what = f"container {holder.container} is not restarted"
        if remedy.action == "replace":
            what = "the pod is not replaced"
        await self._tell(holder, "Warning", reason, f"{what}: {why}")

    async def _tell(self, holder: Holder, level: str, reason: str, message: str) -> None:
        log.warning("%s: %s: %s", holder.resource, holder, message)
        await self._recorder.on_pod(holder, level, reason, f"{holder.resource}: {message}")
