"""Keeps this node's ResourceSlices true: watches them, and writes only when they differ."""

import asyncio
import contextlib
import logging
import os
import random
from collections.abc import Mapping

from hardpoint._util.aio import Backoff, Latest, RateLimiter, Wakeup, in_daemon_thread
from hardpoint._util.logs import ErrorLog
from hardpoint.clients.kube import ApiError, Client, Object, url
from hardpoint.config import Options
from hardpoint.inventory import Offer
from hardpoint.kubelet.dra.devices import Entry, pages, untainted
from hardpoint.kubelet.dra.paths import DraPaths
from hardpoint.kubelet.dra.pool import SLICES, plan, selector
from hardpoint.linux.host import Host

log = logging.getLogger(__name__)

_RELIST_SECONDS = 900, 1800
_BURST, _SECONDS_PER_ROUND = 30, 2  # bounds flapping hardware, and a fight with another writer


class SliceReconciler:
    def __init__(
        self,
        options: Options,
        paths: DraPaths,
        offered: Latest[Mapping[str, Offer] | None],
        node_uid: Latest[str],
    ) -> None:
        self.problem = Latest("not published yet")  # empty while the slices are known to be true
        self._options = options
        self._marker = paths.sliced
        self._offered = offered
        self._node_uid = node_uid
        self._selector = selector(options.node_name)
        self._seen: Latest[Mapping[str, Object] | None] = Latest(None)
        self._wake = Wakeup()
        self._doubted = False
        self._has_taints = True  # the API server, when it was last tried
        self._dropped_taints = False  # in spite of that: one of several API servers lacks the gate
        self._rounds = RateLimiter(_BURST, _SECONDS_PER_ROUND)
        self._rendered: tuple[Mapping[str, Offer], list[list[Entry]]] = {}, []
        self._warned: set[str] = set()
        # By slice: the devices as the API server stored them and as we sent them, where the two differ.
        self._altered: dict[str, tuple[list[Entry], list[Entry]]] = {}

    def doubt(self) -> None:
        """List the slices again, whatever the watch says."""
        self._doubted = True
        self._wake.set()

    async def run(self, client: Client) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch(client))
            tasks.create_task(self._reconcile(client))
            while True:
                await asyncio.sleep(random.uniform(*_RELIST_SECONDS))
                self.doubt()

    async def _watch(self, client: Client) -> None:
        error_log = ErrorLog(log, "watching ResourceSlices")
        async for slices in client.mirror(SLICES, error_log, fieldSelector=self._selector):
            self._seen.set(slices)

    async def _reconcile(self, client: Client) -> None:
        error_log, backoff, wake = ErrorLog(log, "publishing ResourceSlices"), Backoff(0.5, 60), self._wake
        with (
            self._seen.listening(wake.set),
            self._offered.listening(wake.set),
            self._node_uid.listening(wake.set),
        ):
            while True:
                offers, seen = self._offered.value, self._seen.value
                try:
                    if offers is not None and seen is not None and self._node_uid.value:
                        await self._publish(client, await self._render(offers), seen)
                        self.problem.set("")
                        backoff.reset()
                        error_log.clear()
                except ApiError as error:
                    self.problem.set(str(error))
                    if error.status != 409:  # the kubelet or another agent wrote first
                        error_log.report(error)
                    self._doubted = True
                    await asyncio.sleep(error.retry_after + backoff.next())
                    continue
                await wake.sleep()

    async def _render(self, offers: Mapping[str, Offer]) -> list[list[Entry]]:
        if offers != self._rendered[0]:
            made, warnings = await in_daemon_thread(lambda: pages(offers, Host(self._options.host_root)))
            for warning in sorted(warnings - self._warned):
                log.warning("ResourceSlices: %s", warning)
            self._rendered, self._warned = (offers, made), warnings
        return self._rendered[1]

    async def _publish(self, client: Client, wanted: list[list[Entry]], seen: Mapping[str, Object]) -> None:
        if wanted:
            self._mark(True)
        if self._doubted or any(self._plan(seen, wanted)):
            self._doubted = False
            await self._rounds.wait()
            if tainted := [page for page in wanted if untainted(page) != page]:
                self._has_taints = await self._keeps_taints(client, max(tainted, key=len))
            # The watch may not have caught up with our own writes.
            listed = await client.list_all(SLICES, fieldSelector=self._selector)
            existing = {item["metadata"]["name"]: item for item in listed}
            writes, surplus = self._plan(existing, wanted)
            for item in writes:
                await self._write(client, item, existing.get(item["metadata"]["name"]))
            for name in surplus:
                await client.delete(url(SLICES + "/{}", name))
            if writes or surplus:
                log.info("ResourceSlices: %d devices in %d slices", sum(map(len, wanted)), len(wanted))
        if not wanted:
            self._mark(False)

    async def _keeps_taints(self, client: Client, page: list[Entry]) -> bool:
        """Without DRADeviceTaints the API server drops them in silence, so only a dry run can ask safely."""
        (trial,), _ = plan({}, [page], self._options.node_name, self._node_uid.value)
        trial["metadata"]["name"] += "-trial"
        try:
            stored = await client.create(SLICES, trial, dryRun="All")
        except ApiError:
            return False
        return len(untainted(stored["spec"].get("devices") or [])) == len(untainted(page))

    def _plan(
        self, existing: Mapping[str, Object], wanted: list[list[Entry]]
    ) -> tuple[list[Object], list[str]]:
        if self._dropped_taints or not self._has_taints:
            wanted = [untainted(page) for page in wanted]
        as_sent = dict(existing)
        for name, (stored, sent) in self._altered.items():
            if name in existing and (existing[name]["spec"].get("devices") or []) == stored:
                as_sent[name] = existing[name] | {"spec": existing[name]["spec"] | {"devices": sent}}
        return plan(as_sent, wanted, self._options.node_name, self._node_uid.value)

    async def _write(self, client: Client, item: Object, before: Object | None) -> None:
        name = item["metadata"]["name"]
        if before:
            item["metadata"] = before["metadata"] | item["metadata"]  # with the version, and others' labels
            after = await client.replace(url(SLICES + "/{}", name), item)
        else:
            after = await client.create(SLICES, item)
        stored, sent = after["spec"].get("devices") or [], item["spec"]["devices"]
        if stored == sent:
            self._altered.pop(name, None)
            return
        if len(untainted(stored)) > len(untainted(sent)):
            self._dropped_taints = True
            self.doubt()
        if name not in self._altered and _sharable(stored) < _sharable(sent):
            log.warning(
                "ResourceSlices: the API server dropped allowMultipleAllocations, so a device with a "
                "capacity goes to one claim at a time; turn on the feature gate DRAConsumableCapacity"
            )
        self._altered[name] = stored, sent

    def _mark(self, sliced: bool) -> None:
        """Tells a later agent to look for slices. Without it, the kubelet deletes them after 30 s."""
        with contextlib.suppress(OSError):
            if not sliced:
                self._marker.unlink()
            elif not os.path.exists(self._marker):
                self._marker.parent.mkdir(parents=True, exist_ok=True)
                self._marker.touch()


def _sharable(devices: list[Entry]) -> int:
    return sum(bool(device.get("allowMultipleAllocations")) for device in devices)
