"""Keeps this node's ResourceSlices true: watches them, and writes only when they differ.

The node has one pool, and each page of its devices is one slice. `plan` works out the writes with no I/O,
and `SliceReconciler` makes them.
"""

import asyncio
import contextlib
import functools
import logging
import os
import random
from collections.abc import Mapping, Sequence
from http import HTTPStatus

from hardpoint._util.aio import Latest, RateLimiter, Wakeup, in_daemon_thread, reconcile
from hardpoint._util.logs import ErrorLog
from hardpoint.api.model import DRA_DRIVER, short_hash
from hardpoint.clients.kube import ApiError, Client, Object, url
from hardpoint.config import Options
from hardpoint.core.snapshot import Offer
from hardpoint.kubelet.dra.devices import Entry, pages, untainted
from hardpoint.kubelet.dra.paths import DraPaths
from hardpoint.linux.host import Host

log = logging.getLogger(__name__)

SLICES = "/apis/resource.k8s.io/v1/resourceslices"

_RELIST_SECONDS = 900, 1800
_CONFLICT_SECONDS = 0.5
# These bound flapping hardware, and a fight with another writer.
_ROUND_BURST = 30
_SECONDS_PER_ROUND = 2


def selector(node: str) -> str:
    return f"spec.nodeName={node},spec.driver={DRA_DRIVER}"


def plan(
    existing: Mapping[str, Object], pages: Sequence[Sequence[Entry]], node: str, node_uid: str
) -> tuple[list[Object], list[str]]:
    """The slices to write, and the names of those to delete afterwards."""
    newest = max(map(_generation, existing.values()), default=1)
    wanted = _pool(pages, newest, node, node_uid)
    surplus = sorted(existing.keys() - wanted.keys())
    wrong = [name for name in wanted if name not in existing or not _same(existing[name], wanted[name])]

    # The scheduler reads the newest generation only, and must never find old and new mixed in it.
    changing = wrong + surplus
    is_visible = any(name in existing and _generation(existing[name]) == newest for name in changing)
    if is_visible and len(changing) > 1:
        next_generation = _pool(pages, newest + 1, node, node_uid)
        return list(next_generation.values()), surplus
    return [wanted[name] for name in wrong], surplus


def _pool(pages: Sequence[Sequence[Entry]], generation: int, node: str, node_uid: str) -> dict[str, Object]:
    """One slice for each page, by name."""
    pool = {"name": node, "generation": generation, "resourceSliceCount": len(pages)}
    owner = {"apiVersion": "v1", "kind": "Node", "name": node, "uid": node_uid, "controller": True}
    slices = {}
    for number, page in enumerate(pages):
        # A fixed name makes a repeated create harmless. The hash keeps long node names apart.
        name = f"{node[:200].rstrip('.-')}-hardpoint-{short_hash(node)}-{number}"
        slices[name] = {
            "apiVersion": "resource.k8s.io/v1",
            "kind": "ResourceSlice",
            "metadata": {"name": name, "ownerReferences": [owner]},
            "spec": {"driver": DRA_DRIVER, "nodeName": node, "pool": pool, "devices": page},
        }
    return slices


def _generation(resource_slice: Object) -> int:
    return int(resource_slice["spec"]["pool"]["generation"])


def _devices(resource_slice: Object) -> list[Entry]:
    return resource_slice["spec"].get("devices") or []


def _same(first: Object, second: Object) -> bool:
    return (
        first["metadata"].get("ownerReferences") == second["metadata"].get("ownerReferences")
        and first["spec"]["pool"] == second["spec"]["pool"]
        and _devices(first) == _devices(second)
    )


def _count_shareable(devices: list[Entry]) -> int:
    return sum(bool(device.get("allowMultipleAllocations")) for device in devices)


class SliceReconciler:
    def __init__(
        self,
        options: Options,
        paths: DraPaths,
        offered: Latest[Mapping[str, Offer] | None],
        node_uid: Latest[str],
    ) -> None:
        # This is empty while the slices are known to be true.
        self.problem = Latest("not published yet")
        self._options = options
        self._marker = paths.sliced
        self._offered = offered
        self._node_uid = node_uid
        self._selector = selector(options.node_name)
        self._watched: Latest[Mapping[str, Object] | None] = Latest(None)
        self._wake = Wakeup()
        self._must_list = False
        self._rounds = RateLimiter(_ROUND_BURST, _SECONDS_PER_ROUND)
        self._rendered_offers: Mapping[str, Offer] = {}
        self._rendered_pages: list[list[Entry]] = []
        self._warnings: set[str] = set()
        # A write can lose the taints that a dry run kept, if one of several API servers lacks the gate.
        self._dry_run_kept_taints = True
        self._write_lost_taints = False
        # For each slice that the API server altered, these are the devices that it stored and those sent.
        self._altered: dict[str, tuple[list[Entry], list[Entry]]] = {}

    def doubt(self) -> None:
        """List the slices again, whatever the watch says."""
        self._must_list = True
        self._wake.set()

    async def run(self, client: Client) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch(client))
            tasks.create_task(self._doubt_now_and_then())
            await reconcile(
                "publishing ResourceSlices",
                functools.partial(self._sync, client),
                on=[self._watched, self._offered, self._node_uid],
                wake=self._wake,
            )

    async def _watch(self, client: Client) -> None:
        error_log = ErrorLog(log, "watching ResourceSlices")
        async for slices in client.mirror(SLICES, error_log, fieldSelector=self._selector):
            self._watched.set(slices)

    async def _doubt_now_and_then(self) -> None:
        while True:
            await asyncio.sleep(random.uniform(*_RELIST_SECONDS))
            self.doubt()

    async def _sync(self, client: Client) -> float | None:
        offers = self._offered.value
        watched = self._watched.value
        if offers is None or watched is None or not self._node_uid.value:
            return None
        wanted = await self._render(offers)
        try:
            await self._publish(client, wanted, watched)
        except ApiError as error:
            self.problem.set(str(error))
            self._must_list = True
            if error.status == HTTPStatus.CONFLICT:
                # The kubelet or another agent wrote first, which is routine.
                return _CONFLICT_SECONDS
            raise
        self.problem.set("")
        return None

    async def _render(self, offers: Mapping[str, Offer]) -> list[list[Entry]]:
        if offers != self._rendered_offers:
            rendered, warnings = await in_daemon_thread(lambda: pages(offers, Host(self._options.host_root)))
            for warning in sorted(warnings - self._warnings):
                log.warning("ResourceSlices: %s", warning)
            self._rendered_offers = offers
            self._rendered_pages = rendered
            self._warnings = warnings
        return self._rendered_pages

    async def _publish(
        self, client: Client, wanted: list[list[Entry]], watched: Mapping[str, Object]
    ) -> None:
        if wanted:
            self._set_marker()
        writes, surplus = self._plan(watched, wanted)
        if writes or surplus or self._must_list:
            self._must_list = False
            await self._rounds.wait()
            await self._list_and_write(client, wanted)
        if not wanted:
            with contextlib.suppress(OSError):
                self._marker.unlink()

    async def _list_and_write(self, client: Client, wanted: list[list[Entry]]) -> None:
        tainted = [page for page in wanted if untainted(page) != page]
        if tainted:
            self._dry_run_kept_taints = await self._keeps_taints(client, max(tainted, key=len))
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

    async def _keeps_taints(self, client: Client, page: list[Entry]) -> bool:
        """Without DRADeviceTaints the API server drops them in silence, so only a dry run can ask safely."""
        (trial,) = _pool([page], 1, self._options.node_name, self._node_uid.value).values()
        trial["metadata"]["name"] += "-trial"
        try:
            stored = await client.create(SLICES, trial, dryRun="All")
        except ApiError:
            return False
        return len(untainted(_devices(stored))) == len(untainted(page))

    def _plan(
        self, existing: Mapping[str, Object], wanted: list[list[Entry]]
    ) -> tuple[list[Object], list[str]]:
        if self._write_lost_taints or not self._dry_run_kept_taints:
            wanted = [untainted(page) for page in wanted]
        # A slice that the API server altered counts as what was sent, or it would be written for ever.
        as_sent = dict(existing)
        for name, (stored, sent) in self._altered.items():
            if name in existing and _devices(existing[name]) == stored:
                spec = existing[name]["spec"] | {"devices": sent}
                as_sent[name] = existing[name] | {"spec": spec}
        return plan(as_sent, wanted, self._options.node_name, self._node_uid.value)

    async def _write(self, client: Client, item: Object, before: Object | None) -> None:
        name = item["metadata"]["name"]
        if before:
            # This keeps the resourceVersion, and other programs' labels.
            item["metadata"] = before["metadata"] | item["metadata"]
            after = await client.replace(url(SLICES + "/{}", name), item)
        else:
            after = await client.create(SLICES, item)
        self._note_alterations(name, stored=_devices(after), sent=_devices(item))

    def _note_alterations(self, name: str, stored: list[Entry], sent: list[Entry]) -> None:
        """The API server drops the fields of each feature gate that is off."""
        if stored == sent:
            self._altered.pop(name, None)
            return
        if len(untainted(stored)) > len(untainted(sent)):
            self._write_lost_taints = True
            self.doubt()
        if name not in self._altered and _count_shareable(stored) < _count_shareable(sent):
            log.warning(
                "ResourceSlices: the API server dropped allowMultipleAllocations, so a device with a "
                "capacity goes to one claim at a time; turn on the feature gate DRAConsumableCapacity"
            )
        self._altered[name] = stored, sent

    def _set_marker(self) -> None:
        """Tell a later agent to look for slices. If this fails, the kubelet deletes them after 30 s."""
        with contextlib.suppress(OSError):
            if not os.path.exists(self._marker):
                self._marker.parent.mkdir(parents=True, exist_ok=True)
                self._marker.touch()
