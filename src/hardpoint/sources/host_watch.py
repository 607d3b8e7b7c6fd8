"""Says when the host must be read again, from what the last reading looked at."""

import contextlib
from collections.abc import Iterator

from hardpoint._util.aio import Wakeup
from hardpoint._util.watching import Subscription, Watcher
from hardpoint.config import Options
from hardpoint.linux.host import Host
from hardpoint.linux.polling import watch_set_after_scan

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

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with self._watcher.subscribe(self._on_event) as self._subscription:
            yield

    def begin(self) -> Host:
        """The host for one reading."""
        self._reads_after_event, self._has_event = self._has_event, False
        self.wake.clear()
        return Host(self._options.host_root, self._options.state_dir)

    def end(self, host: Host) -> float:
        """Watches what was read. Gives the seconds until the next reading, if no event comes first."""
        assert self._subscription
        if self._subscription.follow(watch_set_after_scan(host)):
            self._on_event()  # It may have changed before its watch began.
        seconds = self._subscription.timeout(self._options.rescan_interval)
        return min(seconds, SETTLE_SECONDS) if self._reads_after_event else seconds

    def _on_event(self) -> None:
        self._has_event = True
        self.wake.set()
