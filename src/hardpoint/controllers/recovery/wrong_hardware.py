"""Stops each container with a device file that has come to lead to hardware that it was not given.

This needs no setting, and no API server. The container gets no grace period, since its last writes would go
to that hardware. The kubelet starts it again, as its pod's policy says, and then it has its own.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine

from hardpoint._util.aio import Backoff, reconcile
from hardpoint.clients.cri import ContainerRuntime, created_at, pod_of
from hardpoint.core.allocations import Holder
from hardpoint.core.snapshot import WrongHardware
from hardpoint.loop import CoreLoop

log = logging.getLogger(__name__)

# It raises an Event on the holder's pod, with this message.
Tell = Callable[[Holder, str], Coroutine[None, None, None]]


class WrongHardwareStopper:
    def __init__(self, core: CoreLoop, runtime: ContainerRuntime, tell: Tell) -> None:
        self._core = core
        self._runtime = runtime
        self._tell = tell
        self._cases = core.select(lambda snapshot: snapshot.wrong_hardware)
        self._recheck = Backoff(0.25, 60)
        self._cases.listen(self._recheck.reset)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as self._tasks:
            name = "stopping containers that have the wrong hardware"
            await reconcile(name, self._step, on=[self._cases], backoff=Backoff(0.5, 5))

    async def _step(self) -> float | None:
        """It looks again while a case lasts, since its container may have been about to start."""
        by_container: dict[tuple[str, str], list[WrongHardware]] = {}
        for case in sorted(self._cases.value):
            by_container.setdefault(case.container, []).append(case)
        # A hub reset hits several containers, and none must wait for another.
        outcomes = await asyncio.gather(*map(self._stop, by_container.values()), return_exceptions=True)
        for error in filter(None, outcomes):
            raise error
        return self._recheck.next() if by_container else None

    async def _stop(self, cases: list[WrongHardware]) -> None:
        """`cases` are of one container."""
        pod_uid, name = cases[0].container
        for container in await self._runtime.running(pod_uid, name):
            case = next((case for case in cases if case.covers(created_at(container))), None)
            if case is None:  # It has restarted by itself.
                continue
            await self._runtime.stop(container.id, grace_seconds=0)
            own = self._core.snapshot.value.name_of(*case.device)
            # The kubelet may have named no pod for it, but the runtime always can.
            holder = Holder(*case.device, case.api, *pod_of(container), name, pod_uid=pod_uid)
            message = (
                f"{holder.resource}: stopped container {name}, since its {case.path} has come to lead "
                f"to other hardware. It starts again only with its own: {own}"
            )
            log.warning("%s: %s", holder, message)
            self._tasks.create_task(self._tell(holder, message))
