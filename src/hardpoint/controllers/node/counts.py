"""Tells the scheduler of a device plugin resource's new count at once.

The kubelet copies its counts to the Node only every 10 s. Until then a waiting pod stays Pending after a
plug, and after a cordon the scheduler sends pod after pod that the kubelet must fail. So the agent writes
what the kubelet is about to write. The figures remain the kubelet's:

- A count is news for a short while, and is written at most twice. The second write corrects a report that
  was under way with the old count. If the Node still differs after that, the kubelet means it.
- A fall is written at once. A rise waits until the kubelet says that it has the devices, since a pod that
  arrived sooner would fail for good.
- The end of a resource's last stream leaves nothing allocatable. That too waits for the kubelet's word,
  since another plugin may have taken the resource over.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from hardpoint._util.aio import Latest, reconcile
from hardpoint.clients.grpc import RpcError
from hardpoint.clients.kube import ApiError, Object
from hardpoint.clients.podresources import list_allocatable
from hardpoint.controllers.node.connection import Told
from hardpoint.controllers.node.facts import status_amount
from hardpoint.controllers.node.mirror import NodeMirror

log = logging.getLogger(__name__)

_NEWS_SECONDS = 30
_WRITES_PER_COUNT = 2
_SHORTEST_PAUSE_SECONDS = 0.01
_ANSWER_SECONDS = 1
_STOP_SECONDS = 1


@dataclass
class _News:
    """A resource's newest count."""

    told: Told
    stream_ended: bool = False
    since: float = field(default_factory=time.monotonic)
    writes: int = 0

    @property
    def age(self) -> float:
        return time.monotonic() - self.since

    def is_due(self, node: Object, resource: str) -> bool:
        if self.writes >= _WRITES_PER_COUNT or self.age > _NEWS_SECONDS:
            return False
        capacity = status_amount(node, "capacity", resource)
        allocatable = status_amount(node, "allocatable", resource)
        if self.stream_ended:
            return bool(allocatable)
        return (capacity, allocatable) != self.told

    def needs_confirmation(self, node: Object, resource: str) -> bool:
        shown = status_amount(node, "allocatable", resource) or 0
        return self.stream_ended or self.told.allocatable > shown


class CountPublisher:
    def __init__(self, mirror: NodeMirror, told: Latest[Mapping[str, Told]], kubelet_root: str) -> None:
        self._mirror = mirror
        self._told = told
        self._kubelet_root = kubelet_root
        self._news: dict[str, _News] = {}

    async def run(self) -> None:
        self._note_news()
        with self._told.listening(self._note_news):
            await reconcile("updating the Node's counts", self._publish, on=[self._told, self._mirror.latest])

    async def publish_stop(self) -> None:
        """Keep new pods away while no agent runs, for the kubelet would fail them. This is a best effort."""
        with contextlib.suppress(TimeoutError, ApiError):
            async with asyncio.timeout(_STOP_SECONDS):
                await self._told.until(lambda told: not told)
                self._note_news()
                while pause := await self._publish():
                    await asyncio.sleep(pause)

    def _note_news(self) -> None:
        open_streams = self._told.value
        for resource, told in open_streams.items():
            known = self._news.get(resource)
            if known is None or known.stream_ended or known.told != told:
                self._news[resource] = _News(told)
        for resource in self._news.keys() - open_streams.keys():
            known = self._news[resource]
            if not known.stream_ended:
                # The kubelet keeps the capacity for five minutes.
                self._news[resource] = _News(Told(known.told.capacity, 0), stream_ended=True)

    async def _publish(self) -> float | None:
        """Write what is ready. Gives the seconds after which to ask the kubelet about the rest."""
        ready, unconfirmed = await self._sort_news()
        if ready and not self._mirror.write_limit.take():
            await self._mirror.write_limit.wait()
            ready, unconfirmed = await self._sort_news()
        if ready:
            await self._write(ready)
        if not unconfirmed:
            return None
        # Waiting for as long as the news is old doubles the pause each time.
        youngest = min(news.age for news in unconfirmed.values())
        return max(youngest, _SHORTEST_PAUSE_SECONDS)

    async def _sort_news(self) -> tuple[dict[str, _News], dict[str, _News]]:
        """Of the counts that the Node lacks: those to write now, and those that wait for the kubelet."""
        node = await self._mirror.current()
        if node is None:
            return {}, {}
        ready: dict[str, _News] = {}
        unconfirmed: dict[str, _News] = {}
        for resource, news in self._news.items():
            if not news.is_due(node, resource):
                continue
            if news.needs_confirmation(node, resource):
                unconfirmed[resource] = news
            else:
                ready[resource] = news
        # A fall does not wait for the kubelet's answer about another resource.
        if unconfirmed and not ready:
            for resource in await self._confirmed(unconfirmed):
                ready[resource] = unconfirmed.pop(resource)
        return ready, unconfirmed

    async def _confirmed(self, candidates: Mapping[str, _News]) -> list[str]:
        """The resources of which the kubelet now has exactly that many healthy devices."""
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                healthy = await list_allocatable(self._kubelet_root)
        except (RpcError, TimeoutError) as error:
            log.debug("the kubelet does not say what is allocatable: %r", error)
            return []
        confirmed = []
        for resource, news in candidates.items():
            still_newest = self._news[resource] is news
            if still_newest and len(healthy.get(resource, ())) == news.told.allocatable:
                confirmed.append(resource)
        return confirmed

    async def _write(self, ready: Mapping[str, _News]) -> None:
        capacity = {}
        allocatable = {}
        for resource, news in ready.items():
            allocatable[resource] = str(news.told.allocatable)
            if not news.stream_ended:
                capacity[resource] = str(news.told.capacity)
        # The patch names no resourceVersion, so that no other write to the Node can hold it up.
        await self._mirror.patch_status({"status": {"capacity": capacity, "allocatable": allocatable}})
        for news in ready.values():
            news.writes += 1
        log.debug("told the scheduler what is allocatable: %s", allocatable)
