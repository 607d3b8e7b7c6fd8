"""Follows the files that holders were promised. It needs no provider, so the config has no say in it."""

import contextlib
import time
from collections.abc import Collection, Iterable

from hardpoint._util.aio import in_daemon_thread, reconcile
from hardpoint._util.watching import Watcher
from hardpoint.api.file_finder import FileFinder
from hardpoint.api.identity import DeviceFile
from hardpoint.config import Options
from hardpoint.core.allocations import Allocation
from hardpoint.core.events import FilesRead
from hardpoint.core.following import FileQuery, FileReading, query_for
from hardpoint.linux.host import Host, awaits_udev, root_of, uptime
from hardpoint.loop import CoreLoop
from hardpoint.sources.host_watch import UDEV_POLL_SECONDS, HostWatch


def file_query(allocations: Iterable[Allocation]) -> FileQuery:
    return query_for([promise for allocation in allocations for promise in allocation.promises])


def read_files(host: Host, query: FileQuery, booted_at: float) -> FileReading:
    """Blocks, and raises OSError. `booted_at` is on the clock of files' times."""
    finder = FileFinder(host)
    at_path = {path: _identify(finder, path) for path in query.paths}
    in_role = {role: finder.candidates(*role) for role in query.roles}
    with_numbers = {str(file.numbers): finder.with_numbers_of(file) for file in query.given}
    found = [*filter(None, at_path.values()), *(file for files in in_role.values() for file in files)]
    made_at, awaiting_udev = {}, set()
    for path in {file.path for file in found}:
        alone = Host(root_of(host))
        status = alone.stat(path)
        if status:
            made_at[path] = status.st_ctime - booted_at
        if awaits_udev(alone):
            awaiting_udev.add(path)
    return FileReading(at_path, in_role, with_numbers, made_at, frozenset(awaiting_udev))


def _identify(finder: FileFinder, path: str) -> DeviceFile | None:
    """The path may be from another plugin's grant, and so can be anything."""
    with contextlib.suppress(PermissionError, ValueError):
        return finder.identify(path)
    return None


class PromisedFiles:
    def __init__(self, options: Options, watcher: Watcher, core: CoreLoop) -> None:
        self._core = core
        self._host_root = options.host_root
        self._watch = HostWatch(options, watcher)
        self._query = core.select(lambda snapshot: file_query(snapshot.allocations))

    async def run(self) -> None:
        with self._watch.watching():
            await reconcile("following held files", self._step, on=[self._query], wake=self._watch.wake)

    async def refresh(self, allocations: Collection[Allocation]) -> None:
        """Look at the files of these now. Raises OSError."""
        await self._read(Host(self._host_root), file_query(allocations))

    async def _step(self) -> float | None:
        host, query = self._watch.begin(), self._query.value
        reading = await self._read(host, query)
        seconds = self._watch.end(host)
        if reading is None:
            return None
        if reading.awaiting_udev:
            return min(seconds, UDEV_POLL_SECONDS)
        await self._watch.until_stale(seconds)
        return 0

    async def _read(self, host: Host, query: FileQuery) -> FileReading | None:
        if query == FileQuery():
            return None
        asked_at = uptime()
        booted_at = time.time() - asked_at
        reading = await in_daemon_thread(lambda: read_files(host, query, booted_at))
        self._core.send(FilesRead(asked_at, reading))
        return reading
