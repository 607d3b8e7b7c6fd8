"""Turns the kernel's events into wake-ups.

A task subscribes, reads the host, and tells its subscription to follow what it read. It is then woken when
any of that may have changed. All tasks share one inotify instance. The sources for links, uevents and mounts
are open only while some subscription needs them. Where a watch cannot be had, the task's wait gets shorter.
"""

import asyncio
import contextlib
import errno
import logging
import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from asyncinotify import Event, Inotify, Mask, Watch

from hardpoint._util.kernel_events import DiskMountEvents, EventSource, LinkEvents, MountEvents, Uevents
from hardpoint._util.logs import ErrorLog
from hardpoint._util.watch_set import WatchSet

log = logging.getLogger(__name__)

UNWATCHED_SECONDS = 0.5  # how often to look while inotify cannot be had

# CLOSE_WRITE is added only where regular files matter, since /dev would report every use of /dev/null.
_ENTRIES = Mask.CREATE | Mask.DELETE | Mask.MOVE | Mask.ATTRIB | Mask.DELETE_SELF | Mask.MOVE_SELF
_ENTRIES |= Mask.ONLYDIR | Mask.MASK_ADD
_MOUNTS_SECONDS = 1  # between readings of the mount table, to which each pod adds much

_Names = set[str] | None  # the entries of a directory that matter; None stands for all of them


class _SourceType(NamedTuple):
    name: str
    open: Callable[..., EventSource]
    arguments: tuple[str, ...] = ()


_MOUNTS = _SourceType("mounts", MountEvents)


class Subscription:
    def __init__(self, watcher: "Watcher", wake: Callable[[], object]) -> None:
        self._watcher = watcher
        self.wake = wake
        self.watch_set = WatchSet()
        self.names: dict[Watch, _Names] = {}
        self.sources: set[_SourceType] = set()
        self.lacks_watches = False
        self._reading_began_at = -math.inf

    def begin_reading(self) -> None:
        """With this, the next `follow` can vouch for new names in a directory that has been watched since."""
        self._reading_began_at = time.monotonic()

    def follow(self, watch_set: WatchSet) -> bool:
        """Watch this from now on. True if some of it is new, and so may have changed unseen."""
        sources = _sources_for(watch_set)
        is_new = not (watch_set.with_files <= self.watch_set.with_files and sources <= self.sources)
        before = self.names
        self.watch_set = watch_set
        self.sources = sources
        self.names = {}
        self.lacks_watches = False
        for directory, names in watch_set.directories.items():
            try:
                watch = self._watcher.add(directory, writes=directory in watch_set.with_files)
            except (FileNotFoundError, NotADirectoryError):
                is_new = True
            except OSError as error:
                self.lacks_watches = True
                self._watcher.error_log.report(_explain(error))
            else:
                # Two paths share a watch if they are one directory, as with a bind mount.
                self.names[watch] = _union(names, self.names.get(watch, set()))
                was_quiet = self._watcher.quiet_since[watch] < self._reading_began_at
                is_new |= not (was_quiet or _covers(before.get(watch, set()), names))
        self._watcher.tidy(before.keys() - self.names.keys())
        return is_new

    def interval(self, usual: float) -> float:
        """How long to wait, for a task that looks again after `usual` seconds in any case."""
        return min(usual, UNWATCHED_SECONDS) if self.lacks_watches else usual

    def timeout(self, usual: float) -> float:
        """How long to wait, for a task that needs no timer while every change makes an event."""
        if self.hears_events and not self.watch_set.needs_polling:
            return math.inf
        return self.interval(usual)

    @property
    def hears_events(self) -> bool:
        """Whether it has every watch and every source that it asked for."""
        return self.sources <= self._watcher.sources.keys() and not self.lacks_watches

    def is_affected_by(self, event: Event) -> bool:
        if event.watch is None:
            return Mask.Q_OVERFLOW in event.mask
        if event.watch not in self.names:
            return False
        names = self.names[event.watch]
        return event.name is None or names is None or str(event.name) in names


class Watcher:
    def __init__(self) -> None:
        self.error_log = ErrorLog(log, "watching for changes")
        self.sources: dict[_SourceType, EventSource] = {}
        self.quiet_since: dict[Watch, float] = {}  # the time of each watch's last event, or of its start
        self._source_errors: dict[_SourceType, ErrorLog] = {}
        self._subscriptions: list[Subscription] = []
        self._inotify: Inotify | None = None
        self._reader: asyncio.Task[None] | None = None
        self._reader_failed_at = -math.inf
        self._mounts_changed = False
        self._mounts_paused = False

    @contextlib.contextmanager
    def subscribe(self, wake: Callable[[], object]) -> Iterator[Subscription]:
        subscription = Subscription(self, wake)
        self._subscriptions.append(subscription)
        try:
            yield subscription
        finally:
            self._subscriptions.remove(subscription)
            self.tidy(set(subscription.names))

    def add(self, directory: str, writes: bool) -> Watch:
        """Raises OSError."""
        if self._inotify is None:
            # A reader that failed at every start would otherwise keep its subscribers spinning.
            if time.monotonic() - self._reader_failed_at < UNWATCHED_SECONDS:
                raise OSError(errno.EIO, "its events could not be read")
            self._inotify = Inotify()
            self._reader = asyncio.create_task(self._read(self._inotify))
            self._reader.add_done_callback(self._reader_ended)
        watch = self._inotify.add_watch(directory, _ENTRIES | Mask.CLOSE_WRITE if writes else _ENTRIES)
        self.quiet_since.setdefault(watch, time.monotonic())
        return watch

    def tidy(self, dropped: set[Watch]) -> None:
        """Close those of `dropped` and of the sources that nobody needs, and open the missing sources."""
        for watch in dropped:
            is_needed = any(watch in subscription.names for subscription in self._subscriptions)
            if self._inotify and not is_needed:
                self.quiet_since.pop(watch, None)
                # The kernel may have removed it already, with its directory.
                with contextlib.suppress(OSError):
                    self._inotify.rm_watch(watch)
        wanted = {kind for subscription in self._subscriptions for kind in subscription.sources}
        for kind in self.sources.keys() - wanted:
            source = self.sources.pop(kind)
            asyncio.get_running_loop().remove_reader(source)
            source.close()
        for kind in wanted - self.sources.keys():
            self._open(kind)
        if not any(subscription.lacks_watches for subscription in self._subscriptions):
            self.error_log.clear()

    async def _read(self, inotify: Inotify) -> None:
        async for event in inotify:
            if event.watch in self.quiet_since:
                self.quiet_since[event.watch] = time.monotonic()
            for subscription in self._subscriptions:
                if subscription.is_affected_by(event):
                    subscription.wake()

    def _reader_ended(self, reader: "asyncio.Task[None]") -> None:
        """Every watch has gone with it. Each subscriber reads again, and its next `follow` gets new ones."""
        if self._inotify:
            self._inotify.close()
        self._inotify = None
        self.quiet_since.clear()
        if reader.cancelled():
            return
        self._reader_failed_at = time.monotonic()
        self.error_log.report(f"reading inotify failed, and starts again: {reader.exception()!r}")
        for subscription in self._subscriptions:
            subscription.names = {}
            subscription.lacks_watches = True
            subscription.wake()

    def _open(self, kind: _SourceType) -> None:
        error_log = self._source_errors.setdefault(kind, ErrorLog(log, f"watching {kind.name}"))
        try:
            source = self.sources[kind] = kind.open(*kind.arguments)
        except OSError as error:
            error_log.report(f"{error.strerror}; they are checked on the timer")
        else:
            error_log.clear()
            asyncio.get_running_loop().add_reader(source, self._drain, kind, source)

    def _drain(self, kind: _SourceType, source: EventSource) -> None:
        if not source.drain():
            return
        if kind is _MOUNTS:
            # The source stays in the event loop during a pause, since adding it again would clear its mark.
            self._mounts_changed = True
            if not self._mounts_paused:
                self._compare_mounts()
            return
        for subscription in self._subscriptions:
            if kind in subscription.sources:
                subscription.wake()

    def _compare_mounts(self) -> None:
        """Read the mount table if it has changed, and then not again until a pause is over."""
        self._mounts_paused = self._mounts_changed
        if not self._mounts_changed:
            return
        self._mounts_changed = False
        asyncio.get_running_loop().call_later(_MOUNTS_SECONDS, self._compare_mounts)
        mounts = self.sources.get(_MOUNTS)
        points = mounts.changed() if isinstance(mounts, MountEvents) else ()
        for subscription in self._subscriptions:
            if any(map(subscription.watch_set.leads_through, points)):
                subscription.wake()


def _sources_for(watch_set: WatchSet) -> set[_SourceType]:
    sources: set[_SourceType] = set()
    if watch_set.links:
        sources.add(_SourceType("links", LinkEvents))
    if watch_set.uevents:
        sources.add(_SourceType("uevents", Uevents))
    if watch_set.mount_table:
        sources.add(_SourceType("the node's disks", DiskMountEvents, (watch_set.mount_table,)))
    # What is polled anyway needs no word of a new mount.
    if watch_set.directories and not watch_set.needs_polling:
        sources.add(_MOUNTS)
    return sources


def _union(first: _Names, second: _Names) -> _Names:
    return None if first is None or second is None else first | second


def _covers(watched: _Names, wanted: _Names) -> bool:
    return watched is None or (wanted is not None and wanted <= watched)


def _explain(error: OSError) -> str:
    limit = {errno.ENOSPC: "max_user_watches", errno.EMFILE: "max_user_instances"}.get(error.errno or 0)
    remedy = f"; raise the sysctl fs.inotify.{limit}" if limit else ""
    return f"inotify failed ({error.strerror}), so polling every {UNWATCHED_SECONDS} s{remedy}"
