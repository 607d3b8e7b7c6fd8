"""How each attached device is: its record, and what is wrong with it. The core hears of every change.

The node is told nothing of what happens to a device inside a pod, so its provider is asked on a timer.
"""

import asyncio
import functools
import logging
import time
from collections.abc import Collection, Iterable

from hardpoint._util.aio import Backoff, Latest, in_daemon_thread, reconcile
from hardpoint._util.errors import HardpointError
from hardpoint.api.provider import Provider
from hardpoint.config import Options
from hardpoint.core.claims import AttachOutcome
from hardpoint.core.events import AttachmentsRead
from hardpoint.loop import CoreLoop
from hardpoint.ports.attach.records import AttachmentRecord, Kinds, as_event, check, state_file

log = logging.getLogger(__name__)

CHECK_SECONDS = 0.5
STUCK_SECONDS = 30  # After this long, a device that will not come back is unhealthy.


class AttachmentHealth:
    """Each mapping is by device ID."""

    def __init__(
        self, options: Options, core: CoreLoop, kinds: Kinds, moving: Latest[frozenset[str]]
    ) -> None:
        """`moving` has the IDs of the devices that a move has locked."""
        self.watched: Latest[list[AttachmentRecord]] = Latest([])  # those that are in running pods
        self._options = options
        self._core = core
        self._kinds = kinds
        self._moving = moving
        self._file = state_file(options)
        self._loading = asyncio.Lock()
        self._reported: AttachmentsRead | None = None
        self._problems: dict[str, str] = {}
        self._accepted: dict[str, str] = {}  # those of the problems that were still there after `attach`
        self._failures: dict[str, AttachOutcome] = {}  # for claims' devices that could not be moved
        self._stuck_since: dict[str, float] = {}
        self._next_check: dict[str, float] = {}

    @property
    def in_doubt(self) -> set[str]:
        """Devices that may have left their pods. Through DRA, no call comes when a container restarts."""
        return {id for id, problem in self._problems.items() if problem != self._accepted.get(id)}

    async def load(self) -> dict[str, AttachmentRecord]:
        """From disk each time, since `hardpoint cleanup` also writes there. Raises HardpointError."""
        async with self._loading:
            records = await in_daemon_thread(self._file.read)
            claims = (self._core.snapshot.value.claims or {}).values()
            claimed = {device.id for record in claims for device in record.attached}
            self._problems = {id: problem for id, problem in self._problems.items() if id in records}
            self._accepted = {id: problem for id, problem in self._accepted.items() if id in self._problems}
            self._failures = {id: failure for id, failure in self._failures.items() if id in claimed}
            self._stuck_since = {id: since for id, since in self._stuck_since.items() if id in records}
            event = as_event(records, self._problems, self.in_doubt, self._failures)
            if event != self._reported:
                self._reported = event
                self._core.send(event)
            return records

    def note_failed_attach(self, claims: Iterable[tuple[str, str]], problem: str) -> None:
        """Takes pairs of a device's ID and its claim's UID."""
        self._failures |= {id: AttachOutcome(claim, problem=problem) for id, claim in claims}

    async def note_attached(self, ids: Collection[str], kind: type[Provider]) -> None:
        """What is still wrong after `attach`, such as a pulled cable, holds up no container."""
        for id in self._problems.keys() & ids:
            problem = await self._check((await self.load())[id], kind)
            self._set_problem(id, problem)
            self._accepted[id] = problem
        for id in ids:
            self._failures.pop(id, None)

    def note_failed_release(self, record: AttachmentRecord, problem: str) -> None:
        id, now = record.attachment.id, time.monotonic()
        if now - self._stuck_since.setdefault(id, now) >= STUCK_SECONDS:
            if self._problems.get(id) != problem:
                log.warning("%s: %s", record.attachment.resource, problem)
            self._problems[id] = problem

    async def run(self) -> None:
        retry = Backoff(CHECK_SECONDS, CHECK_SECONDS)  # One check that fails must not slow the others.
        await reconcile("checking attached devices", self._check_all, on=[self.watched], backoff=retry)

    async def _check_all(self) -> float | None:
        """It takes no lock, so that it holds up no move."""
        watched, now = self.watched.value, time.monotonic()
        ids = {record.attachment.id for record in watched}
        self._next_check = {id: due for id, due in self._next_check.items() if id in ids}
        failures = []
        for record in watched:
            id, kind = record.attachment.id, self._kinds().get(record.provider)
            if kind is None or id in self._moving.value or now < self._next_check.get(id, 0):
                continue
            try:
                await self._note_check(record, await self._check(record, kind))
            except HardpointError as error:
                failures.append(str(error))
            else:
                self._next_check[id] = now + kind.check_seconds_of(record.attachment)
        if failures:
            raise HardpointError("; ".join(failures))
        return CHECK_SECONDS if watched else None

    async def _check(self, record: AttachmentRecord, kind: type[Provider]) -> str:
        return await in_daemon_thread(functools.partial(check, self._options, record, kind))

    async def _note_check(self, record: AttachmentRecord, problem: str) -> None:
        """A finding that a move has overtaken is dropped."""
        id = record.attachment.id
        if problem == self._problems.get(id, ""):
            return
        if (await self.load()).get(id) == record and id not in self._moving.value:
            self._set_problem(id, problem)
            await self.load()

    def _set_problem(self, id: str, problem: str) -> None:
        if problem:
            self._problems[id] = problem
        else:
            self._problems.pop(id, None)
