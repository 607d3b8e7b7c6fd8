"""Runs each provider's scan on its own thread, whenever something that its last scan read has changed."""

import asyncio
import logging
import os
import threading
import time
import traceback
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from hardpoint._util.aio import Backoff, in_daemon_thread, keep_running, reconcile
from hardpoint._util.watching import Watcher
from hardpoint.api.identity import Hardware, HardwareId, function_of
from hardpoint.api.model import Held, Scan
from hardpoint.api.provider import Provider
from hardpoint.config import DEVICES, Options
from hardpoint.core.allocations import DeviceKey, Phase
from hardpoint.core.events import Configured, ScanFailed, Scanned
from hardpoint.core.snapshot import NodeWarning, Snapshot, WarningReason
from hardpoint.linux.host import UDEV_SECONDS, Host, awaits_udev
from hardpoint.loop import CoreLoop
from hardpoint.sources.cordons import locate
from hardpoint.sources.host_watch import SETTLE_SECONDS, UDEV_POLL_SECONDS, HostWatch
from hardpoint.sources.validation import well_formed

log = logging.getLogger(__name__)
T = TypeVar("T")

_MAX_PAUSE_SECONDS = 0.1
_CHECKS_PER_TIMEOUT = 5


def held_for_scan(snapshot: Snapshot, key: str) -> Held:
    """With what each ID stands for, in the resources that have a holder or are of PCI functions."""
    hardware: dict[DeviceKey, tuple[Hardware, ...]] = {}
    for resource in {resource for resource, _ in snapshot.held.devices}:
        offer = snapshot.offers.get(resource)
        if offer and offer.key == key:
            for id, device in offer.devices.items():
                hardware[resource, id] = (device.hardware or ()) if offer.present(id) else ()
    for resource, offer in snapshot.offers.items():
        # A PCI function's ID is its address, which means the same also after it has been away.
        for device in offer.resource.devices if offer.key == key else ():
            if function_of(device.hardware) != device.id:
                break
            hardware[resource, device.id] = device.hardware or ()
    for allocation in snapshot.allocations:
        if not allocation.admin:
            hardware[allocation.device] = allocation.present_hardware
    return replace(snapshot.held, hardware=hardware)


def scan_once(
    key: str, provider: Provider, host: Host, snapshot: Snapshot, checked: Scan | None = None
) -> Scanned:
    """Blocks, and raises whatever the provider does. `checked` is its last scan."""
    scan = well_formed(provider.scan(host, held_for_scan(snapshot, key)), host, checked)
    return Scanned(key, provider, scan, locate(snapshot.cordoned_hardware, scan, host))


class _Inputs(NamedTuple):
    """What scans are told besides the host. A grant counts only once the kubelet has listed it."""

    held: Mapping[DeviceKey, tuple[Hardware, ...]]
    attachments: Mapping[str, object]
    for_all: tuple[bool, tuple[str, ...], frozenset[HardwareId]]

    @classmethod
    def of(cls, snapshot: Snapshot) -> "_Inputs":
        listed = (allocation for allocation in snapshot.allocations if allocation.phase is not Phase.GRANTED)
        held = {allocation.device: allocation.present_hardware for allocation in listed}
        for_all = snapshot.held.known, snapshot.held.lifelines, snapshot.cordoned_hardware
        # A move saves its record several times, and must not compete with a round of scans for each.
        attachments = {id: replace(found, saved=None) for id, found in snapshot.held.attachments.items()}
        return cls(held, attachments, for_all)


class Scans:
    def __init__(self, options: Options, watcher: Watcher, core: CoreLoop) -> None:
        self._options = options
        self._watcher = watcher
        self._core = core
        self._scanners: dict[str, tuple[_Scanner, asyncio.Task[None]]] = {}
        self._rescans = Rescans(core.snapshot.value)
        core.snapshot.listen(self._rescan_what_is_affected)

    def configure(self, providers: Mapping[str, Provider]) -> None:
        """Scan with these. Those that are unchanged are not disturbed."""
        for key, (scanner, task) in list(self._scanners.items()):
            if providers.get(key) != scanner.provider:
                task.cancel()  # Its scan may hang, on what the new settings leave out.
                del self._scanners[key]
        self._core.send(Configured(providers))
        for key, provider in providers.items():
            if key not in self._scanners:
                scanner = _Scanner(self._options, self._watcher, self._core, key, provider)
                self._scanners[key] = (
                    scanner,
                    asyncio.create_task(keep_running(f"scanning {key}", scanner.run)),
                )

    def _rescan_what_is_affected(self) -> None:
        for key in self._rescans.due(self._core.snapshot.value, self._scanners):
            self._scanners[key][0].watch.wake.set()


class Rescans:
    """Says which providers must scan again because of what has changed in the snapshot. It does no I/O."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._inputs = _Inputs.of(snapshot)
        self._seen_granted: set[DeviceKey] = set()

    def due(self, snapshot: Snapshot, keys: Collection[str]) -> set[str]:
        """Call it with each snapshot in turn."""
        before, self._inputs = self._inputs, _Inputs.of(snapshot)
        # A scan that ran meanwhile took as held a grant that may come to nothing.
        come_to_nothing = self._seen_granted - snapshot.held.devices
        self._seen_granted = set(snapshot.held.devices - self._inputs.held.keys())
        if before.for_all != self._inputs.for_all:
            return set(keys)
        return _affected(snapshot, keys, before, self._inputs, come_to_nothing).intersection(keys)


def _affected(
    snapshot: Snapshot,
    scanned: Collection[str],
    before: _Inputs,
    after: _Inputs,
    released: Collection[DeviceKey],
) -> set[str]:
    """The providers whose scans could come out differently.

    A new holder has what the last scan listed, so it changes nothing unless it takes a PCI function away.
    """
    changed = {device for device, hardware in before.held.items() if after.held.get(device) != hardware}
    changed.update(released)
    new = after.held.keys() - before.held.keys()
    resources = {resource for resource, _ in changed}
    resources.update(resource for resource, id in new if not _is_listed(snapshot, resource, id))
    functions_changed = before.attachments != after.attachments or any(
        function_of(after.held.get(device) or before.held.get(device, ())) for device in changed | new
    )
    keys = {snapshot.offers[resource].key for resource in resources if resource in snapshot.offers}
    if functions_changed:
        for offer in snapshot.offers.values():
            first = offer.resource.devices[:1]
            if offer.resource.attached or not first or function_of(first[0].hardware):
                keys.add(offer.key)
        # One that offers nothing may have left out all of its functions for a holder's sake.
        offering = {offer.key for offer in snapshot.offers.values()}
        keys.update(key for key in scanned if key not in offering and not key.startswith(f"{DEVICES}/"))
    return keys


def _is_listed(snapshot: Snapshot, resource: str, id: str) -> bool:
    return resource in snapshot.offers and snapshot.offers[resource].present(id)


class _Scanner:
    def __init__(
        self, options: Options, watcher: Watcher, core: CoreLoop, key: str, provider: Provider
    ) -> None:
        self.provider = provider
        self.watch = HostWatch(options, watcher)
        self._key = key
        self._core = core
        self._timeout = options.scan_timeout
        self._retry = Backoff(SETTLE_SECONDS, options.rescan_interval)
        self._sent: Scanned | ScanFailed | None = None
        self._last_scan: Scan | None = None
        self._scanned_with: Held | None = None
        self._udev_deadline: float | None = None

    async def run(self) -> None:
        with self.watch.watching():
            await reconcile(f"scanning {self._key}", self._step, wake=self.watch.wake)

    async def _step(self) -> float:
        host = self.watch.begin()
        began = time.monotonic()
        await self._scan(host)
        took = time.monotonic() - began
        seconds = self.watch.end(host)
        del host  # It is large, and the wait below can be long.
        if self.watch.wake.is_set():
            await asyncio.sleep(min(took, _MAX_PAUSE_SECONDS))  # A burst of events gets half a core at most.
        if self._udev_deadline is not None:
            return min(seconds, max(took, UDEV_POLL_SECONDS))
        if isinstance(self._sent, ScanFailed):  # Its cause may pass with no event.
            return min(seconds, self._retry.next())
        self._retry.reset()
        await self.watch.until_stale(seconds, self._is_stale)
        return 0

    async def _is_stale(self, finds_change: Callable[[], bool]) -> bool:
        # `Rescans` leaves some changes of what is held to the timer.
        if held_for_scan(self._core.latest(), self._key) != self._scanned_with:
            return True
        try:
            return await self._in_thread(finds_change) or isinstance(self._sent, ScanFailed)
        except Exception:  # The scan meets the same error, and reports it.
            return True

    async def _scan(self, host: Host) -> None:
        snapshot = self._core.latest()
        self._scanned_with = held_for_scan(snapshot, self._key)
        udev_deadline = self._udev_deadline or time.monotonic() + UDEV_SECONDS
        self._udev_deadline = None

        def scan() -> tuple[Scanned, bool]:
            scanned = scan_once(self._key, self.provider, host, snapshot, self._last_scan)
            return scanned, scanned.scan != self._last_scan and awaits_udev(host)

        try:
            scanned, waits_for_udev = await self._in_thread(scan)
        except Exception as error:
            log.debug("the %s scan failed", self._key, exc_info=True)
            denied = isinstance(error, PermissionError)
            reason = WarningReason.SCAN_NOT_PERMITTED if denied else WarningReason.SCAN_FAILED
            self._fail(reason, f"failed: {type(error).__name__}: {error}{_origin(error)}")
            return
        if waits_for_udev and time.monotonic() < udev_deadline:
            self._udev_deadline = udev_deadline  # A container would keep the mode that the file has now.
        else:
            self._last_scan = scanned.scan
            self._send(scanned)

    async def _in_thread(self, read: Callable[[], T]) -> T:
        """The provider's devices are unhealthy while `read` hangs."""
        progress = _Progress()

        def followed() -> T:
            progress.follow_this_thread()
            return read()

        reading = in_daemon_thread(followed)
        try:
            while not (await asyncio.wait([reading], timeout=self._timeout / _CHECKS_PER_TIMEOUT))[0]:
                if progress.is_stuck(self._timeout):
                    cause = f"has not finished in {self._timeout:g} s: a read of the host hangs"
                    self._fail(WarningReason.SCAN_FAILED, cause)
            return reading.result()
        finally:
            reading.cancel()

    def _fail(self, reason: WarningReason, cause: str) -> None:
        self._send(ScanFailed(self._key, self.provider, NodeWarning(reason, f"the {self._key} scan {cause}")))

    def _send(self, event: Scanned | ScanFailed) -> None:
        if event != self._sent:
            self._sent = event
            self._core.send(event)


class _Progress:
    """Tells a scan that hangs from one that only waits for CPU, by its thread's own clock."""

    def __init__(self) -> None:
        self._clock: int | None = None
        self._used = 0.0
        self._advanced_at = time.monotonic()

    def follow_this_thread(self) -> None:
        self._clock = time.pthread_getcpuclockid(threading.get_ident())

    def is_stuck(self, seconds: float) -> bool:
        """Whether it has been blocked for that long, or has computed for that long."""
        if self._clock is None:
            self._advanced_at = time.monotonic()
            return False
        try:
            used = time.clock_gettime(self._clock)
        except OSError:  # The thread has just ended.
            return False
        if used > self._used:
            self._used, self._advanced_at = used, time.monotonic()
        return used >= seconds or time.monotonic() - self._advanced_at >= seconds


def _origin(error: Exception) -> str:
    """Where a provider's bug is. Errors that providers raise on purpose explain themselves."""
    if isinstance(error, OSError | ValueError | RuntimeError):
        return ""
    frame, line = list(traceback.walk_tb(error.__traceback__))[-1]
    return f" ({os.path.basename(frame.f_code.co_filename)}, line {line})"
