"""Says which containers run, while that matters: for a pod that is stopping, or whose files have changed."""

from collections.abc import Collection

from hardpoint._util.aio import in_daemon_thread, reconcile
from hardpoint.core.allocations import Allocation, Phase
from hardpoint.core.events import ContainersRead
from hardpoint.core.links import witnesses_among
from hardpoint.core.snapshot import Snapshot
from hardpoint.linux.containers import Process, is_running, running_containers
from hardpoint.linux.host import uptime
from hardpoint.loop import CoreLoop

# Nothing announces that a container has ended. A new pod may be waiting for one that is stopping.
_POLL_SECONDS = 1
_STOPPING_POLL_SECONDS = 0.2


def depends_on_containers(allocation: Allocation) -> bool:
    return allocation.phase in (Phase.UNLISTED, Phase.TERMINATING) or allocation.has_earlier_files


def read_containers(host_root: str, now: float) -> tuple[ContainersRead, dict[tuple[str, str], Process]]:
    """Blocks, and raises OSError. Also gives each container's first process."""
    containers = running_containers(host_root)
    if containers is None:
        return ContainersRead(now, None), {}
    processes = {key: container.process for key, container in containers.items()}
    started = {key: process.started for key, process in processes.items()}
    witnesses = {key: witnesses_among(container.mount_points) for key, container in containers.items()}
    return ContainersRead(now, started, witnesses), processes


def open_questions(snapshot: Snapshot) -> frozenset[tuple[float, float, frozenset[str]]]:
    """This changes whenever an allocation needs a reading that is newer than the last."""
    waiting = filter(depends_on_containers, snapshot.allocations)
    return frozenset((held.since, held.changed_at, frozenset(held.pod_uids)) for held in waiting)


class Containers:
    def __init__(self, host_root: str, core: CoreLoop) -> None:
        self._host_root = host_root
        self._core = core
        self._questions = core.select(open_questions)
        self._answered = self._questions.value
        self._watched: Collection[Process] = ()  # While these run, the last reading holds.

    async def run(self) -> None:
        await reconcile("looking for running containers", self.refresh, on=[self._questions])

    async def refresh(self) -> float | None:
        """Raises OSError. Gives the seconds until the next look."""
        questions = self._questions.value
        if not questions:
            return None
        if not (questions <= self._answered and self._files_had_settled() and await self._all_still_run()):
            asked_at = uptime()
            event, processes = await in_daemon_thread(lambda: read_containers(self._host_root, asked_at))
            pod_uids = {uid for _, _, uids in questions for uid in uids}
            self._watched = [process for (uid, _), process in processes.items() if uid in pod_uids]
            self._answered = questions
            self._core.send(event)
        stopping = any(held.phase is Phase.TERMINATING for held in self._core.snapshot.value.allocations)
        return _STOPPING_POLL_SECONDS if stopping else _POLL_SECONDS

    def _files_had_settled(self) -> bool:
        """Whether the last reading is late enough to show each container that has an earlier file."""
        state = self._core.state
        changed = (allocation for allocation in state.all_allocations if allocation.has_earlier_files)
        return all(state.containers.asked_at >= allocation.files_settle_at for allocation in changed)

    async def _all_still_run(self) -> bool:
        watched = self._watched
        return bool(watched) and await in_daemon_thread(
            lambda: all(is_running(self._host_root, process) for process in watched)
        )
