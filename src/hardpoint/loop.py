"""The one loop around the core: it keeps the state, gives it a clock, and publishes each snapshot."""

import asyncio
import math
import os
from collections.abc import Callable
from typing import TypeVar

from hardpoint._util.aio import Latest, Wakeup
from hardpoint.config import Options
from hardpoint.core.apply import apply
from hardpoint.core.baselines import Expectations
from hardpoint.core.derive import derive, next_deadline
from hardpoint.core.events import DeadlinePassed, Event, Granted
from hardpoint.core.grants import NotVacatedError
from hardpoint.core.snapshot import Snapshot
from hardpoint.core.state import State
from hardpoint.linux.host import uptime

T = TypeVar("T")

LINKS = "links"  # in the state directory
# The kubelet admits one pod at a time, so it gets its answer before anything follows a grant. Within this
# time it has usually said whose grant that was, and the followers then work once for both.
_AFTER_GRANT_SECONDS = 0.15


def first_state(options: Options) -> State:
    return State(
        links=f"{os.path.abspath(options.state_dir)}/{LINKS}",
        nri_socket=options.nri_socket,
        expectations=Expectations(options.expected, may_be_foreign=bool(options.startup_taint)),
    )


class CoreLoop:
    """Use it from the event loop only. Other threads may read `snapshot.value`."""

    def __init__(self, options: Options) -> None:
        self.state = first_state(options)
        self.snapshot = Latest(Snapshot())
        self._published = self.state
        self._timer: asyncio.TimerHandle | None = None
        self._deadline = math.inf

    def send(self, event: Event) -> None:
        now = uptime()
        self.state = apply(self.state, event, now)
        if isinstance(event, Granted):
            self._wake_at(min(self._deadline, now + _AFTER_GRANT_SECONDS), now)
            return
        self._published = self.state
        self._wake_at(next_deadline(self.state, now), now)
        self.snapshot.set(derive(self.state, now, self.snapshot.value))

    def latest(self) -> Snapshot:
        """The snapshot, with even the grants of the last moment in it."""
        if self._published is not self.state:
            self.send(DeadlinePassed())
        return self.snapshot.value

    def select(self, part: Callable[[Snapshot], T]) -> Latest[T]:
        """A value that follows one part of the snapshot, for those that need not wake for the rest."""
        selected = Latest(part(self.snapshot.value))
        self.snapshot.listen(lambda: selected.set(part(self.snapshot.value)))
        return selected

    async def until_ready(self) -> Snapshot:
        return await self.snapshot.until(lambda snapshot: snapshot.ready)

    async def once_vacated(self, grant: Callable[[], T], seconds: float) -> T:
        """Calls `grant` again at each change, for as long as only a holder that is stopping is in its way."""
        deadline, changed = uptime() + seconds, Wakeup()
        with self.snapshot.listening(changed.set):
            while True:
                try:
                    return grant()
                except NotVacatedError:
                    if not await changed.sleep(max(deadline - uptime(), 0)):
                        raise

    def _wake_at(self, deadline: float, now: float) -> None:
        if deadline == self._deadline:
            return
        if self._timer:
            self._timer.cancel()
        self._timer, self._deadline = None, deadline
        if deadline < math.inf:
            self._timer = asyncio.get_running_loop().call_later(deadline - now, self._deadline_passed)

    def _deadline_passed(self) -> None:
        self._timer, self._deadline = None, math.inf
        self.send(DeadlinePassed())
