"""Says when the host must be read again, from what the last reading looked at."""

import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator

from hardpoint._util.aio import Wakeup, in_daemon_thread
from hardpoint._util.watching import Subscription, Watcher
from hardpoint.config import Options
from hardpoint.linux.host import Host, questions_of
from hardpoint.linux.polling import Recheck, watch_set_after_scan

SETTLE_SECONDS = 0.5  # sysfs can lag behind an event in /dev, so each event gets a second reading.
UDEV_POLL_SECONDS = 0.1


class HostWatch:
    def __init__(self, options: Options, watcher: Watcher) -> None:
        self.wake = Wakeup()
        self._options = options
        self._watcher = watcher
        self._subscription: Subscription | None = None
        self._has_event = False
        self._reads_after_event = False
        self._recheck: Recheck | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with self._watcher.subscribe(self._on_event) as self._subscription:
            yield

    def begin(self) -> Host:
        """The host for one reading."""
        assert self._subscription
        self._subscription.begin_reading()
        self._reads_after_event, self._has_event = self._has_event, False
        self.wake.clear()
        return Host(self._options.host_root, self._options.state_dir)

    def end(self, host: Host) -> float:
        """Watches what was read. Gives the seconds until the next reading, if no event comes first."""
        assert self._subscription
        watch_set = watch_set_after_scan(host)
        if self._subscription.follow(watch_set):
            self._on_event()  # It may have changed before its watch began.
        is_enough = self._subscription.hears_events and questions_of(host).are_repeatable
        is_wanted = watch_set.needs_polling and not self._reads_after_event
        self._recheck = Recheck(host) if is_wanted and is_enough else None
        seconds = self._subscription.timeout(self._options.rescan_interval)
        return min(seconds, SETTLE_SECONDS) if self._reads_after_event else seconds

    async def until_stale(
        self, seconds: float, run: Callable[[Callable[[], bool]], Awaitable[bool]] = in_daemon_thread
    ) -> None:
        """Waits until the next reading is due. `seconds` is from `end`, and `run` makes a blocking call."""
        if self._recheck is None:
            await self.wake.sleep(seconds)
            return
        # All rechecks fall on the same moments, since waking up costs as much as a recheck does.
        while not await self.wake.sleep(seconds - time.monotonic() % seconds):
            if await run(self._recheck.finds_change):
                return

    def _on_event(self) -> None:
        self._has_event = True
        self.wake.set()
